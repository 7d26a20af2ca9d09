"""`python -m benchmarks.tutorial` runs the tutorial's code, which prints each step's speed."""

import re
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs" / "tutorial.md"

if __name__ == "__main__":
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    exec("\n".join(blocks), {})
