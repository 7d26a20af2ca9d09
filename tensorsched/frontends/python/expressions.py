"""Rewrites expressions and simple statements into calls of the hooks that `calls.py` lists.

    a[i] = f(b) if c else 0        hooks.target(load(a))[load(i)] = hooks.chosen(
                                       load(c), lambda: hooks.callee(load(f))(load(b)), lambda: 0)

Inner functions and classes stay as they are. Each is converted when it is called.
"""

import ast
from typing import Any

HOOKS = "_ts_hooks"
_MAKING = ast.BinOp | ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp
_COUNTING = "range", "enumerate", "zip", "reversed", "ndindex", "product", "count"
_FOLDING = "sum", "min", "max", "any", "all"


def name(text: str, context: type[ast.expr_context] = ast.Load) -> ast.Name:
    return ast.Name(text, context())


def hook(which: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(name(HOOKS), which, ast.Load()), [*args], [])


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [*map(ast.arg, names)], None, [], [], None, [])


def deferred(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(parameters(*names), body)


def _last_name(node: ast.expr) -> str:
    return getattr(node, "id", getattr(node, "attr", ""))


class Expressions(ast.NodeTransformer):
    """`first` is the name of the function's first parameter, which `super()` needs."""

    def __init__(self, first: str) -> None:
        self._first, self._is_in_raise = first, False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(
            node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda | ast.pattern
        ):
            return node
        new = super().visit(node)
        if isinstance(new, _MAKING | ast.UnaryOp | ast.Compare | ast.GeneratorExp):
            new = (
                hook("made", new) if isinstance(getattr(new, "ctx", ast.Load()), ast.Load) else new
            )
        for each in new if isinstance(new, list) else [new]:
            if each is not node and not hasattr(each, "lineno"):
                ast.copy_location(each, node)
        return new

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return hook("load", node) if isinstance(node.ctx, ast.Load) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        owner = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            return hook("attribute", owner, ast.Constant(node.attr))
        return ast.Attribute(hook("target", owner), node.attr, node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        wrapper = "source" if isinstance(node.ctx, ast.Load) else "target"
        return ast.Subscript(
            hook(wrapper, self.visit(node.value)), self.visit(node.slice), node.ctx
        )

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return [node]
        own = node.target.id
        return [ast.Assign([name(own, ast.Store)], hook("changing", name(own))), node]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        """A name that a nested body assigns cannot have an annotation."""
        return self.visit(ast.Assign([node.target], node.value)) if node.value else ast.Pass()

    def visit_Call(self, node: ast.Call) -> ast.expr:
        called, has_one = _last_name(node.func), len(node.args) == 1 and not node.keywords
        if isinstance(node.func, ast.Name) and called == "super" and not node.args:
            node.args = [name("__class__"), name(self._first)]
        is_folding = isinstance(node.func, ast.Name) and called in _FOLDING and has_one
        if is_folding and isinstance(items := node.args[0], ast.GeneratorExp | ast.ListComp):
            loops = self._loops(items.generators, items.elt)
            is_lazy = ast.Constant(isinstance(items, ast.GeneratorExp))
            return hook("folded", self.visit(node.func), deferred(loops, "_ts_fold"), is_lazy)
        self.generic_visit(node)
        node.func = hook("callee", node.func)
        return node

    def _loops(self, clauses: list[ast.comprehension], element: ast.expr) -> ast.expr:
        """A comprehension as calls of `_ts_fold`. A list of one item binds each clause's target."""
        if not clauses:
            return ast.Call(
                ast.Attribute(name("_ts_fold"), "add", ast.Load()), [self.visit(element)], []
            )
        clause, inner = clauses[0], self._loops(clauses[1:], element)
        for test in reversed(clause.ifs):
            inner = hook("chosen", self.test(test), deferred(inner), deferred(ast.Constant(None)))
        bound = ast.comprehension(clause.target, ast.List([name("_ts_item")], ast.Load()), [], 0)
        given = [self.iterable(clause.iter), deferred(ast.ListComp(inner, [bound]), "_ts_item")]
        return ast.Call(ast.Attribute(name("_ts_fold"), "over", ast.Load()), given, [])

    def iterable(self, node: ast.expr) -> ast.expr:
        """What a loop runs over. `range` and its kin take traced values only here."""
        if not isinstance(node, ast.Call) or _last_name(node.func) not in _COUNTING:
            return self.visit(node)  # type: ignore[no-any-return]
        given = [*map(self.iterable, node.args)], [*map(self.visit, node.keywords)]
        return ast.copy_location(ast.Call(hook("counting", self.visit(node.func)), *given), node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        self.generic_visit(node)
        node.iter = hook("consumed", node.iter)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.Starred:
        self.generic_visit(node)
        node.value = hook("consumed", node.value) if isinstance(node.ctx, ast.Load) else node.value
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.withitem:
        self.generic_visit(node)
        node.context_expr = hook("entering", node.context_expr)
        return node

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp):
            return self._joined(node, [*map(self.test, node.values)])
        return ast.copy_location(hook("truth", self.visit(node)), node)

    def _joined(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        which, result = "both" if isinstance(node.op, ast.And) else "either", values[-1]
        for value in reversed(values[:-1]):
            result = ast.copy_location(hook(which, value, deferred(result)), node)
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._joined(node, [*map(self.visit, node.values)])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return hook("negation", self.test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        sides = (deferred(self.visit(each)) for each in (node.body, node.orelse))
        return hook("chosen", self.test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot):
            test = hook("identical", node.left, *node.comparators)
            return (
                test if isinstance(node.ops[0], ast.Is) else hook("negation", hook("truth", test))
            )
        if len(node.ops) == 1:
            return node
        links: list[ast.expr] = []
        for op, right in zip(node.ops, node.comparators, strict=True):
            links += [
                deferred(ast.Compare(name("a"), [op], [name("b")]), "a", "b"),
                deferred(right),
            ]
        return hook("chained", node.left, *links)

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        self._is_in_raise = True
        self.generic_visit(node)
        self._is_in_raise, node.exc = False, node.exc and hook("raised", node.exc)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.FormattedValue:
        text = ast.Constant(ast.unparse(node.value))
        self.generic_visit(node)
        node.value = hook("shown", node.value, text) if self._is_in_raise else node.value
        return node

    def visit_Try(self, node: ast.Try) -> ast.Try:
        self.generic_visit(node)
        if node.handlers and not is_reraising(node):
            node.body = [ast.With([ast.withitem(hook("handling"))], node.body)]
        return node


def is_reraising(node: ast.Try) -> bool:
    """Whether every exception leaves it again."""
    lasts = [handler.body[-1] for handler in node.handlers]
    return all(isinstance(each, ast.Raise) and each.exc is None for each in lasts)
