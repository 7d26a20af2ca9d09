"""Finds the syntax tree of a function.

Its file may have been edited since it was imported. So the text counts only if it compiles to the
very code that the function has.
"""

import __future__

import ast
import functools
import linecache
import types
import warnings
from collections.abc import Iterator

Definition = ast.FunctionDef | ast.Lambda


def definition_of(code: types.CodeType, space: dict[str, object]) -> Definition | None:
    """None if there is no readable source. `space` has the function's globals."""
    linecache.checkcache(code.co_filename)
    module = _parsed("".join(linecache.getlines(code.co_filename, space)))
    for statement in module.body:
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            found = [each for each in ast.walk(statement) if _may_define(each, code)]
            # A notebook compiles each statement apart, which gives slightly different code.
            units = module, _alone(statement)
            if found and (
                _is_rewritten(code) or any(code in _codes(x, flags_of(code)) for x in units)
            ):
                return found[-1]  # type: ignore[return-value]
    return None


def flags_of(code: types.CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def compiled(module: ast.Module, filename: str, flags: int) -> list[types.CodeType]:
    """The module's code and all that is nested in it. Its import has given any warnings already."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):
        return [*_nested(compile(module, filename, "exec", flags, dont_inherit=True))]


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=64)
def _alone(statement: ast.stmt) -> ast.Module:
    return ast.Module([statement], [])


@functools.lru_cache(maxsize=64)
def _codes(module: ast.Module, flags: int) -> list[types.CodeType]:
    try:
        return compiled(module, "", flags)
    except SyntaxError:
        return []


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _may_define(node: ast.AST, code: types.CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return (node.name, _first_line(node)) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or (node.lineno, "<lambda>") != (
        code.co_firstlineno,
        code.co_name,
    ):
        return False
    # A line may have several. This one's body must hold the text of every instruction.
    body, places = node.body, code.co_positions()
    spans = [((a, c), (b, d)) for a, b, c, d in places if a and b and c is not None and d]
    first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return bool(spans) and all(first <= start and end <= last for start, end in spans)


def _is_rewritten(code: types.CodeType) -> bool:
    """Test runners rewrite `assert`, with names that no source can have."""
    return any(name.startswith("@") for each in _nested(code) for name in each.co_names)
