"""The file of results. Each line adds fields to a step: a test, a file of them, or a case."""

import contextlib
import json
from pathlib import Path
from typing import Any

STARTED, PASSED, SKIPPED, FAILED = "started", "passed", "skipped", "failed"
FINISHED = PASSED, SKIPPED, FAILED


class Results:
    """Several processes add to it at once, and any of them may be killed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, step: str, **fields: object) -> None:
        # The line break comes first too, in case the last writer died within its line.
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"\n{json.dumps({'step': step, **fields})}\n".encode())

    def read(self) -> dict[str, dict[str, Any]]:
        """A step that starts again forgets its earlier fields."""
        steps: dict[str, dict[str, Any]] = {}
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            with contextlib.suppress(ValueError):
                fields = json.loads(line)
                is_new = fields.get("state", FAILED) not in FINISHED
                steps[fields["step"]] = fields if is_new else steps.get(fields["step"], {}) | fields
        return steps

    def is_finished(self, step: str) -> bool:
        return self.read().get(step, {}).get("state") in FINISHED
