"""Rewrites `if`, `for` and `while` into inner functions, which a hook then runs or traces.

    for i in range(n):     def _ts_body(_ts_item):
        s += x[i]              nonlocal i, s
                               i = _ts_item
                               s += x[i]
                           hooks.for_statement(range(n), _ts_body, None, lambda: [s], lambda: [i])

All names stay the outer function's own. The two lambdas are never called. Their closures give the
hook the cells of the names that the body assigns: first the live ones, and then the others.
"""

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from tensorsched.frontends.python.analysis import Analysis
from tensorsched.frontends.python.expressions import Expressions, deferred, hook, name, parameters

_LOOPS = ast.For | ast.While


def assigned_in(nodes: Iterable[ast.AST]) -> set[str]:
    """These may include names of inner scopes."""
    found = set()
    for node in (inner for each in nodes for inner in ast.walk(each)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(own := getattr(node, "name", None), str):
            found.add(own)
    return found


def function_of(title: str, arguments: ast.arguments, body: Sequence[ast.stmt]) -> ast.FunctionDef:
    return ast.FunctionDef(title, arguments, [*body] or [ast.Pass()], [], None)  # type: ignore[call-overload, no-any-return, unused-ignore]


class Statements(Expressions):
    """`own` are the function's local names, and `declarations` its `global` and `nonlocal` ones.

    With no `analysis`, loops and branches stay Python's own.
    """

    def __init__(
        self,
        first: str,
        own: set[str],
        declarations: Sequence[ast.Global | ast.Nonlocal],
        analysis: Analysis | None,
    ) -> None:
        super().__init__(first)
        self._own, self._declarations, self._analysis = own, declarations, analysis
        self._outer = {each for declaration in declarations for each in declaration.names}

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module([*statements], [])
        self.generic_visit(module)
        return [*self._declarations, *module.body]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        is_store = isinstance(node, ast.Assign | ast.AugAssign | ast.Delete | ast.Return | ast.Expr)
        outer = sorted(assigned_in([node]) & self._outer) if is_store and self._outer else []
        new = super().visit(node)
        if not outer:
            return new
        notice = ast.copy_location(ast.Expr(hook("assigning", ast.Constant(outer[0]))), node)
        return [notice, *(new if isinstance(new, list) else [new])]

    def _function(self, title: str, body: Sequence[ast.stmt], *given: str) -> ast.FunctionDef:
        names = sorted(assigned_in(body) & self._own)
        shared: list[ast.stmt] = [ast.Nonlocal(names)] if names else []
        return function_of(title, parameters(*given), [*shared, *self.block(body)])

    def _cells(self, node: ast.stmt) -> list[ast.expr]:
        assert self._analysis is not None
        assigned, live = assigned_in([node]) & self._own, self._analysis.live(node)
        groups = sorted(assigned & live), sorted(assigned - live)
        return [deferred(ast.List([*map(name, each)], ast.Load())) for each in groups]

    def visit_If(self, node: ast.If) -> Any:
        if self._analysis is None:
            return self.generic_visit(node)
        cells = self._cells(node)
        sides = [self._function("_ts_if", node.body), self._function("_ts_else", node.orelse)]
        given = self.test(node.test), name("_ts_if"), name("_ts_else")
        return [*sides, ast.Expr(hook("if_statement", *given, *cells))]

    def visit_While(self, node: ast.While) -> Any:
        if self._analysis is None:
            return self.generic_visit(node)
        return self._loop(node, ast.Constant(None), node.body, node.test)

    def visit_For(self, node: ast.For) -> Any:
        if self._analysis is None:
            self.generic_visit(node)
            node.iter = hook("consumed", node.iter)
            return node
        first = ast.copy_location(ast.Assign([node.target], name("_ts_item")), node.target)
        return self._loop(
            node, self.iterable(node.iter), [first, *node.body], self._analysis.going(node)
        )

    def _loop(
        self, node: ast.For | ast.While, items: ast.expr, body: list[ast.stmt], test: Any
    ) -> list[ast.stmt]:
        is_nest = any(isinstance(x, _LOOPS) for each in node.body for x in ast.walk(each))
        cells, going = self._cells(node), deferred(self.test(test)) if test else ast.Constant(None)
        given = name("_ts_body"), going, *cells, ast.Constant(is_nest)
        call = (
            hook("for_statement", items, *given)
            if isinstance(node, ast.For)
            else hook("while_statement", *given)
        )
        return [self._function("_ts_body", body, "_ts_item"), ast.Expr(call)]
