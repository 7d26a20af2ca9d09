"""The modules' imports form no circle, and every module can be reached by its dotted name.

The source is read and not run, so imports inside functions and under TYPE_CHECKING count too.
"""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@functools.cache
def sources():
    paths = [
        path for package in ("tensorsched", "autotune") for path in ROOT.glob(f"{package}/**/*.py")
    ]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    return {
        name.removesuffix(".__init__"): ast.parse(path.read_bytes())
        for name, path in zip(names, paths, strict=True)
    }


def imported_by(tree, modules):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def circle_in(modules):
    """`ir` is left out, since an expression's `repr` needs the printer, which needs all of it."""
    outside_ir = {name for name in modules if not name.startswith("tensorsched.ir.")}
    graph = {name: outside_ir.intersection(imported_by(modules[name], modules)) for name in modules}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def hidden_in(modules):
    """The modules whose names their package also binds to something else."""

    def bound_by(package, node):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return [node.name]
        if isinstance(node, ast.ImportFrom) and node.module != package:
            return [alias.asname or alias.name for alias in node.names]
        if isinstance(node, ast.Name):
            return [node.id] if isinstance(node.ctx, ast.Store) else []
        return [name for child in ast.iter_child_nodes(node) for name in bound_by(package, child)]

    packages = {name.rpartition(".")[0] for name in modules} & modules.keys()
    bound = {f"{each}.{name}" for each in packages for name in bound_by(each, modules[each])}
    return sorted(bound & modules.keys())


def test_no_modules_import_each_other_in_a_circle():
    assert circle_in(sources()) is None


def test_no_function_hides_a_module_of_the_same_name():
    assert hidden_in(sources()) == []


@pytest.mark.parametrize("opening", ["if TYPE_CHECKING:", "def later():"])
def test_a_planted_circle_is_found(opening):
    texts = {"p.a": "from p.b import B", "p.b": f"{opening}\n    from p import a"}
    assert set(circle_in({name: ast.parse(text) for name, text in texts.items()})) == {*texts}


def test_a_planted_hidden_module_is_found():
    texts = {"p": "from p.build import build\nfrom p import ops", "p.build": "", "p.ops": ""}
    assert hidden_in({name: ast.parse(text) for name, text in texts.items()}) == ["p.build"]
