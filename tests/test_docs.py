"""The manual stays true: its examples run, its links lead somewhere, and its lists are complete."""

import importlib.util
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
import tensorsched as ts
from benchmarks import chart
from tensorsched.graph.passes import PASSES
from tensorsched.target import _NAMED

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS = re.compile(r"<!-- needs: (.*?) -->")
BLOCK = re.compile(r"^```python[ \t]*\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def examples(text):
    """The page with all but its Python blocks blanked, so that line numbers are the page's."""
    code = ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


def runnable(text):
    """A page as far as the first of its needs that is not installed."""
    for needed in () if os.environ.get("TENSORSCHED_REQUIRE_TOOLS") else NEEDS.finditer(text):
        if not all(map(importlib.util.find_spec, needed[1].split())):
            return text[: needed.start()]
    return text


SLOWEST = "tuning.md", "gpu-tutorial.md", "training-tutorial.md"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(x, id=x.name, marks=[pytest.mark.long] * (x.name in SLOWEST))
        for x in PAGES
        if examples(read(x))
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    if not (code := examples(runnable(read(page)))):
        pytest.skip(f"needs {NEEDS.search(read(page))[1]}")
    # What a page tunes goes to the user's log, where it must not meet other tests.
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    (script := tmp_path / f"{page.name}.py").write_text(code, "utf-8")
    done = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link into the repository."""
    found = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(page)), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file, at) for file, at in links(page) if at and at not in anchors(file)] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) - {file for file, _ in links(readme)} == set()


def first_column(page):
    """The pieces of code in the first cells of a page's tables."""
    cells = re.findall(r"^\| (.*?) \|", read(page), re.MULTILINE)
    return re.findall(r"`(.*?)`", " ".join(cells))


def parameters(value):
    """Without annotations; nothing for what users do not call."""
    is_error = isinstance(value, type) and issubclass(value, Exception)
    if is_error or value is ts.Tensor or inspect.ismodule(value):
        return ""
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(value).parameters.values()]
    return str(inspect.Signature(bare)).replace("'", '"')


def test_the_reference_has_exactly_the_public_names_and_their_signatures():
    public = [
        f"{prefix}.{name}{parameters(getattr(module, name))}"
        for prefix, module in {"ts": ts, "ops": ts.ops, "autotune": autotune}.items()
        for name in module.__all__
    ]
    assert sorted(first_column("api.md")) == sorted(public)


def test_the_reference_has_every_pass_setting_and_chip():
    assert first_column("passes.md") == list(PASSES)
    source = (ROOT / "tensorsched/settings.py").read_text(encoding="utf-8")
    wanted = {*re.findall(r"TENSORSCHED_\w+", source), *_NAMED}
    assert wanted - set(re.findall(r"`(.*?)`", read("settings.md"))) == set()


def test_the_chart_is_current():
    assert read("speed.svg") == chart.drawn(chart.groups()), "run: python -m benchmarks.chart"


def test_the_chart_reads_both_kinds_of_table():
    page = """
| Case | Untuned | Speed-up, untuned | Speed-up, tuned |
|---|--:|--:|--:|
| blur | 632 | 1.56 | **1.64** |

| Model | Cold | Cached |
|---|--:|--:|
| ResNet | 9 s | 1 s |

| Model | ONNX Runtime | Untuned | Tuned | Winograd |
|---|--:|--:|--:|--:|
| ResNet | 50.3 | 46.6 (1.08\N{MULTIPLICATION SIGN}) | 45.7 (1.10\N{MULTIPLICATION SIGN}) | |
| Geometric mean | | 1.08 | 1.10 | |
"""
    assert chart.speed_ups(page) == [[("blur", 1.56, 1.64)], [("ResNet", 1.08, 1.10)]]
