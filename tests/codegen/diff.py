"""Compare the code that two versions of the compiler generate, to show that a change is harmless.

The cases are the benchmarks and a fixed sample of random programs with random schedules. The exit
status is 1 if any case differs or fails to compile.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.cases import EVERY_CASE, GPU_SUITE
from benchmarks.functions import FUNCTIONS
from benchmarks.models.zoo import MODELS
from benchmarks.process import source_tree
from tests.fuzz.cases import make_case
from tests.fuzz.dice import Dice

ROOT = Path(__file__).parents[2]
CPUS = ("cpu:znver3", "cpu:sapphirerapids", "cpu:neoverse-v1")
GPU = "cuda:sm_80"
RANDOM_CASES = {"random": 100, "shaped": 40, "sketch": 60, "bound": 30, "gpu-sketch": 20}
THREADS = 4
LINES_SHOWN = 30

_OPERATOR = """\
from benchmarks.cases import EVERY_CASE, GPU_SUITE
kernel(*(EVERY_CASE | GPU_SUITE)[{name!r}].declare(), {target!r})
"""
_FUNCTION = """\
import functools, numpy
from benchmarks.functions import FUNCTIONS, arguments
function = functools.partial(FUNCTIONS[{name!r}], numpy)
graph(ts.jit(function, target={target!r}, log=False).graph(*arguments({name!r})))
"""
_MODEL = """\
import numpy
model = ts.from_onnx({stem!r} + ".onnx", target={target!r}, log=False)
graph(model.graph(**numpy.load({stem!r} + ".npz")))
"""


def _random_script(kind, number):
    return make_case(Dice.seeded(f"diff/{kind}/{number}"), kind).script


def scripts_for(pattern, models=None):
    """Each case whose name matches, as a script. Both versions run the very same scripts."""
    makers = {}

    def add(group, name, target, template, **fields):
        chip = target.partition(":")[2]
        makers[f"{group}.{name}.{chip}"] = partial(
            template.format, name=name, target=target, **fields
        )

    for target in (*CPUS, GPU):
        for name in GPU_SUITE if target == GPU else EVERY_CASE:
            add("operator", name, target, _OPERATOR)
    for target in (CPUS[0], GPU):
        for name in FUNCTIONS:
            add("function", name, target, _FUNCTION)
    for name in MODELS if models else ():
        add("model", name, CPUS[0], _MODEL, stem=str(models.absolute() / name))
    for kind, count in RANDOM_CASES.items():
        for number in range(count):
            makers[f"fuzz.{kind}.{number}"] = partial(_random_script, kind, number)
    return {name: make() for name, make in makers.items() if re.search(pattern, name)}


def write_code(trees, scripts, folders):
    """Each tree writes its cases to its folder, in a process of its own."""
    clean = {key: value for key, value in os.environ.items() if not key.startswith("TENSORSCHED_")}
    processes = []
    for tree, folder in zip(trees, folders, strict=True):
        settings = {
            "PYTHONPATH": str(tree),
            "PYTHONHASHSEED": "0",
            "TENSORSCHED_NUM_THREADS": str(THREADS),
            "TENSORSCHED_CACHE_DIR": str(scripts.with_name(f"cache-{folder.name}")),
        }
        command = [sys.executable, "-P", ROOT / "tests/codegen/snapshot.py", tree, scripts, folder]
        processes.append(subprocess.Popen(command, env=clean | settings))
    statuses = [process.wait() for process in processes]
    if any(statuses):
        raise SystemExit("a version of the compiler stopped before it had written every case.")


def problem_with(name, old, new):
    """Lines that say how a case differs between two folders. There are none if it is the same."""
    failures = [path for side in (old, new) if (path := side / f"{name}.error").exists()]
    if failures:
        return [f"the {path.parent.name} version fails: {path.read_text()}" for path in failures]
    before, after = ((side / f"{name}.ll").read_text().splitlines(True) for side in (old, new))
    return [] if before == after else difflib.unified_diff(before, after, "old", "new", n=1)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.codegen.diff", description=__doc__)
    add = parser.add_argument
    add("old", help="a commit, or a folder that holds a source tree")
    add("new", nargs="?", default=str(ROOT), help="likewise (default: the working tree)")
    add("--only", default="", metavar="REGEX", help="cases such as 'conv.*znver3' or '^fuzz'")
    add("--models", type=Path, metavar="FOLDER", help="add what benchmarks.models.zoo wrote there")
    add("--keep", type=Path, metavar="FOLDER", help="leave the code in FOLDER/old and FOLDER/new")
    arguments = parser.parse_args(argv)
    try:
        re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    return arguments


def main(argv=None):
    arguments = parse_arguments(argv)
    if not (scripts := scripts_for(arguments.only, arguments.models)):
        raise SystemExit(f"no case matches {arguments.only!r}.")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        versions = {"old": arguments.old, "new": arguments.new}
        trees = [source_tree(name, scratch / f"tree-{side}") for side, name in versions.items()]
        folders = [(arguments.keep or scratch) / side for side in versions]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            for name in scripts:  # An earlier run may have left its own failures there.
                (folder / f"{name}.error").unlink(missing_ok=True)
        (scratch / "scripts.json").write_text(json.dumps(scripts))
        write_code(trees, scratch / "scripts.json", folders)
        problems = {name: lines for name in scripts if (lines := problem_with(name, *folders))}
    for name, lines in list(problems.items())[:1]:
        print(f"The first difference is in {name}:\n", *list(lines)[:LINES_SHOWN], sep="")
    for name in problems:
        print(f"differs: {name}")
    print(f"{len(problems)} of {len(scripts)} cases differ.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
