"""Runs the passes of `malt`, the library form of TensorFlow's AutoGraph, that prepare a function.

They turn `break`, `continue` and an early `return` into flags, so that every block runs to its end.
Then they find the names that are live before and after each loop and branch.
"""

import ast
from typing import Any

from tensorsched.frontends.python.expressions import name

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_HIDDEN = "_ts_hidden"
_PLACE = "lineno", "col_offset", "end_lineno", "end_col_offset"


class Analysis:
    """`function` has no jumps left. `captured` are the names that always count as live, such
    as those that inner functions mention.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        from malt.converters import break_statements, continue_statements, return_statements
        from malt.pyct import anno, cfg, naming, qual_names, transformer
        from malt.pyct.static_analysis import activity, liveness, reaching_fndefs

        self._anno, hider = anno, _Hider()
        hider.generic_visit(function)
        self.captured = {x.id for y in hider.hidden for x in ast.walk(y) if isinstance(x, ast.Name)}
        # The library's flow graph has no edge from the middle of a `try` to its handlers.
        self.captured.update(*(_names_in(x) for x in ast.walk(function) if isinstance(x, ast.Try)))
        for node in ast.walk(function):
            if hasattr(node, "lineno"):  # The library's copies of a node keep only its annotations.
                anno.setanno(node, anno.Basic.ORIGIN, [getattr(node, x) for x in _PLACE])
        is_endless = _is_endless(function.body[-1])
        namer = naming.Namer(dict.fromkeys(self.captured | _names_in(function)))
        context = transformer.Context(transformer.EntityInfo("", "", "", (), {}), namer, None)
        if any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(function)) or any(
            isinstance(node, ast.For | ast.While) and node.orelse for node in ast.walk(function)
        ):
            function = break_statements.transform(function, context)
            function = continue_statements.transform(function, context)
        if any(
            isinstance(x, ast.Return) and x is not function.body[-1] for x in ast.walk(function)
        ):
            function.body += [] if is_endless else [ast.Return(ast.Constant(None))]
            before = set(namer.generated_names)
            function = return_statements.transform(function, context, default_to_null_return=False)
            (flag,) = (x for x in namer.generated_names - before if x.startswith("do_return"))
            function.body.insert(0, ast.Assign([name(flag, ast.Store)], ast.Constant(False)))
        graphs = cfg.build(function)
        function = activity.resolve(qual_names.resolve(function), context, None)
        function = liveness.resolve(
            reaching_fndefs.resolve(function, context, graphs), context, graphs
        )
        self._place(function, function)
        self.flags: set[str] = namer.generated_names
        self.function: ast.FunctionDef = _Restorer(hider.hidden).visit(function)

    def _place(self, node: ast.AST, parent: ast.AST) -> None:
        place = self._anno.getanno(node, self._anno.Basic.ORIGIN, default=None)
        if "lineno" in node._attributes:
            vars(node).update(
                zip(_PLACE, place or [getattr(parent, x) for x in _PLACE], strict=True)
            )
            parent = node
        for child in filter(None, [*ast.iter_child_nodes(node), self.going(node)]):
            self._place(child, parent)

    def going(self, loop: ast.AST) -> Any:
        """The test that a `for` loop needs before each trip, if it has had a jump."""
        return self._anno.getanno(loop, self._anno.Basic.EXTRA_LOOP_TEST, default=None)

    def live(self, node: ast.stmt) -> set[str]:
        """The names whose values matter after a branch, or around a loop."""
        static = self._anno.Static
        found = set(self._anno.getanno(node, static.LIVE_VARS_OUT))
        if not isinstance(node, ast.If):
            found |= self._anno.getanno(node, static.LIVE_VARS_IN)
        return {*map(str, found), *self.captured, *_names_in(self.going(node) or ast.Pass())}


def _is_endless(last: ast.stmt) -> bool:
    """Whether it is a `while True` that only `return` leaves, so that None is no result."""

    def breaks(node: ast.AST) -> bool:
        inner = [] if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
        return isinstance(node, ast.Break) or any(map(breaks, inner))

    is_always = isinstance(last, ast.While) and getattr(last.test, "value", None) in (True, 1)
    return is_always and not any(map(breaks, ast.iter_child_nodes(last)))


def _names_in(tree: ast.AST) -> set[str]:
    return {getattr(x, "id", "") or getattr(x, "arg", "") for x in ast.walk(tree)} - {"", None}


class _Hider(ast.NodeTransformer):
    """Keeps inner functions and classes from the library, which would convert them too."""

    def __init__(self) -> None:
        self.hidden: list[ast.AST] = []

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, _SCOPES | ast.Lambda):
            return self.generic_visit(node)
        stand_in = name(f"{_HIDDEN}{len(self.hidden)}")
        self.hidden.append(node)
        if isinstance(node, ast.Lambda):
            return stand_in
        return ast.Assign([name(node.name, ast.Store)], stand_in)


class _Restorer(ast.NodeTransformer):
    def __init__(self, hidden: list[ast.AST]) -> None:
        self._hidden = {f"{_HIDDEN}{n}": each for n, each in enumerate(hidden)}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._hidden.get(node.id, node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        return node.value if isinstance(node.value, _SCOPES) else node
