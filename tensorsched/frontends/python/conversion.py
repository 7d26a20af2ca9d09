"""Makes the converted twin of a function. It shares that one's globals, cells and lines."""

import ast
import contextlib
import copy
import inspect
import types
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from tensorsched.frontends.python import source
from tensorsched.frontends.python.analysis import Analysis
from tensorsched.frontends.python.expressions import HOOKS, hook, name, parameters
from tensorsched.frontends.python.statements import Statements, function_of

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These look into their caller's frame, which is another one in converted code.
_INSPECTING = {"locals", "globals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}
_JUMPS = ast.Return | ast.Break | ast.Continue
_TITLE = "_ts_function"

_codes: WeakKeyDictionary[types.CodeType, dict[str, types.CodeType | None]] = WeakKeyDictionary()


def converted(function: types.FunctionType, hooks: object) -> types.FunctionType | None:
    """None if it must run as it is."""
    code = function.__code__
    by_file = _codes.setdefault(code, {})  # Equal code may come from several files.
    if code.co_filename not in by_file:
        by_file[code.co_filename] = None
        with contextlib.suppress(
            Exception
        ):  # With syntax that the analysis lacks, it runs as it is.
            by_file[code.co_filename] = _converted_code(code, function.__globals__)
    if (new := by_file[code.co_filename]) is None:
        return None
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[HOOKS] = types.CellType(hooks)
    closure = tuple(cells[each] for each in new.co_freevars)
    twin = types.FunctionType(new, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
    return twin


def _converted_code(code: types.CodeType, space: dict[str, object]) -> types.CodeType | None:
    found = None if code.co_flags & _SUSPENDS else source.definition_of(code, space)
    if found is None or any(map(_needs_its_own_frame, ast.walk(found))):
        return None
    function = _plain(copy.deepcopy(found), code)
    declarations = [x for x in _own_nodes(function) if isinstance(x, ast.Global | ast.Nonlocal)]
    given = [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)]
    own = {x for x in (*code.co_varnames, *code.co_cellvars) if x.isidentifier()}
    analysis = Analysis(function) if _has_control_flow(function) else None
    if analysis:
        function, own = analysis.function, own | analysis.flags
    body = Statements(given[0] if given else "self", own, declarations, analysis).block(
        function.body
    )
    # A name that only inner bodies assign must still be this function's.
    bindings = [ast.AnnAssign(name(x, ast.Store), ast.Constant(0), None, 1) for x in own - {*given}]
    function.body = [*body, *(bindings if analysis else ())]
    outer = function_of("_ts_outer", parameters(HOOKS, *code.co_freevars), [function])
    module = ast.Module([ast.copy_location(outer, found)], [])
    _locate(module, found)
    codes = source.compiled(module, code.co_filename, source.flags_of(code))
    new = next(each for each in codes if each.co_name == _TITLE)
    return new.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _needs_its_own_frame(node: ast.AST) -> bool:
    """A private name means another outside its class, and `:=` cannot move into a lambda."""
    word = getattr(node, "id", "") or getattr(node, "attr", "")
    is_private = word.startswith("__") and not word.endswith("__")
    called = getattr(node, "func", None)
    inspects = (getattr(called, "id", "") or getattr(called, "attr", "")) in _INSPECTING
    is_lazy = isinstance(
        node, ast.BoolOp | ast.IfExp | ast.Compare | ast.GeneratorExp | ast.ListComp
    )
    moved = (
        ast.walk(node.test if isinstance(node, ast.While) else node)
        if is_lazy or isinstance(node, ast.While)
        else ()
    )
    return is_private or inspects or any(isinstance(each, ast.NamedExpr) for each in moved)


def _plain(definition: source.Definition, code: types.CodeType) -> ast.FunctionDef:
    """With `if` for `assert`, and no decorators, defaults, annotations or `except as`."""
    arguments = definition.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for each in ast.walk(arguments):
        if isinstance(each, ast.arg):
            each.annotation = None
    body: Any = definition.body
    function = function_of(
        _TITLE, arguments, body if isinstance(body, list) else [ast.Return(body)]
    )
    _Simplifier().generic_visit(ast.copy_location(function, definition))
    _locate(function, definition)
    return function


class _Simplifier(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.ExceptHandler) and node.name:  # The analysis takes no such name.
            caught = ast.Assign([name(node.name, ast.Store)], hook("caught"))
            node.name, node.body = None, [ast.copy_location(caught, node), *node.body]
        if not isinstance(node, ast.Assert):
            return node if isinstance(node, _INNER) else self.generic_visit(node)
        error = ast.Call(name("AssertionError"), [node.msg] if node.msg else [], [])
        check = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error)], [])
        return ast.copy_location(check if __debug__ else ast.Pass(), node)


_INNER = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _INNER):
            yield child
            yield from _own_nodes(child)


def _has_control_flow(function: ast.FunctionDef) -> bool:
    """Whether it has any, and all of it is of the kinds that the analysis follows exactly."""
    nodes = [*_own_nodes(function)]
    for node in nodes:
        has_last_part = isinstance(node, ast.Try) and (node.orelse or node.finalbody)
        is_left_early = has_last_part and any(isinstance(x, _JUMPS) for x in _own_nodes(node))
        if is_left_early or isinstance(node, ast.Match | ast.TryStar):
            return False
    return any(isinstance(node, ast.If | ast.For | ast.While) for node in nodes)


def _locate(node: ast.AST, parent: ast.AST) -> None:
    """Each new node stands where the nearest old one around it does."""
    if "lineno" in node._attributes:
        parent = node if hasattr(node, "lineno") else ast.copy_location(node, parent)
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == HOOKS:
        # Python puts the call of a method on the line where its name ends.
        node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    for child in ast.iter_child_nodes(node):
        _locate(child, parent)
