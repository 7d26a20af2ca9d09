"""Runs every front end's differential test in full, and fails if any finds a wrong answer.

python -m tests.frontends
"""

import subprocess
import sys

CAMPAIGNS = [
    "tests.frontends.programs",
    "tests.frontends.write_programs",
    "tests.frontends.hard_programs",
    "tests.frontends.onnx_models.random_graphs",
    "tests.frontends.pytorch.opinfo",
]


def main():
    failed = []
    for campaign in CAMPAIGNS:
        print(f"== {campaign}", flush=True)
        if subprocess.run([sys.executable, "-m", campaign]).returncode:
            failed.append(campaign)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
