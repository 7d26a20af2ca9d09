"""`python -m benchmarks.tutorial [PAGE]` runs a tutorial's code, which prints each step's speed."""

import re
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"

if __name__ == "__main__":
    page = (DOCS / (sys.argv[1:] or ["tutorial.md"])[0]).read_text("utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), {})
