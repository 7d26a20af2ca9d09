"""Traversals of expressions. They visit a shared node once and use no recursion."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tensorsched.ir.expr import Expr, Read, Var, is_op
from tensorsched.ir.make import rebuild

_Node = TypeVar("_Node", bound=Hashable)


def postorder(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node, operands first. A node that `enter` refuses is left out, with all below it."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterable[Expr]]] = [(None, iter(roots))]
    while stack:
        parent, children = stack[-1]
        for child in children:
            if child in seen:
                continue
            seen.add(child)
            if enter is None or enter(child):
                if child.args:
                    stack.append((child, iter(child.args)))
                    break
                order.append(child)
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def in_order(roots: Iterable[_Node], before: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """All that can be reached from the roots, each after those that come `before` it."""
    order, seen = list[_Node](), set[_Node]()
    stack: list[tuple[Any, Iterable[_Node]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(before(node))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def rewrite(
    roots: Sequence[Expr],
    rule: Callable[[Expr], Expr],
    enter: Callable[[Expr], bool] | None = None,
) -> tuple[Expr, ...]:
    """Apply `rule` once to each node that `enter` admits, after rewriting its operands."""
    done: dict[Expr, Expr] = {}
    for node in postorder(roots, enter):
        args = tuple([done.get(arg, arg) for arg in node.args])
        done[node] = rule(node if args == node.args else rebuild(node, args))
    return tuple([done.get(root, root) for root in roots])


def substitute(roots: Sequence[Expr], values: Mapping[Var, Expr]) -> tuple[Expr, ...]:
    """Replace variables, all at once."""
    done: dict[Expr, Expr] = {}
    for node in postorder(roots, lambda node: not node.vars.isdisjoint(values)):
        if isinstance(node, Var):
            done[node] = values[node]
        else:
            done[node] = rebuild(node, tuple([done.get(arg, arg) for arg in node.args]))
    return tuple([done.get(root, root) for root in roots])


def replace_nodes(roots: Sequence[Expr], values: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """Replace whole subexpressions, all at once."""
    done = dict(values)
    for node in postorder(roots, lambda node: node not in values):
        args = tuple([done.get(arg, arg) for arg in node.args])
        if args != node.args:
            done[node] = rebuild(node, args)
    return tuple([done.get(root, root) for root in roots])


def reads_in(roots: Iterable[Expr]) -> list[Read]:
    return [node for node in postorder(roots, lambda node: node.reads) if isinstance(node, Read)]


def checked_read(node: Expr) -> Read | None:
    """The read that a "checked" node is about. Other checks may stand between the two."""
    while is_op(node, "checked", "select"):
        node = node.args[is_op(node, "select")]
    return node if isinstance(node, Read) else None
