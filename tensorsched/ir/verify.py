"""The verifier of the loop IR: the rules that every program keeps, whichever pass made it.

Each rule is a sentence and a test. They are listed by the kind of node that they apply to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorsched.ir.expr import Buffer, Const, Expr, Linear, Op, Read, SizeVar, Var
from tensorsched.ir.extents import most
from tensorsched.ir.operators import OPERATORS, operator_named
from tensorsched.ir.printer import format_stmt, quote
from tensorsched.ir.stmt import (
    Barrier,
    Block,
    Command,
    For,
    If,
    Nest,
    Prefetch,
    Program,
    Report,
    Shared,
    Stmt,
    Store,
    children,
    expressions,
    is_collective,
)
from tensorsched.ir.types import BOOL, INDEX, UINT64
from tensorsched.ir.walk import postorder

# Tells whether an expression or a statement is of a form that some pass removes.
Form = Callable[[Expr | Stmt], bool]

_MOST_LINES_SHOWN = 12
# For each kind of loop, the kinds that the loop directly around it may have. None is no loop.
_AROUND: dict[str, tuple[str | None, ...]] = {
    "serial": (None, "serial", "parallel", "unrolled", "threads"),
    "unrolled": (None, "serial", "parallel", "unrolled", "threads"),
    "parallel": (None, "serial", "parallel", "unrolled"),
    "vectorized": (None, "serial", "parallel", "unrolled"),
    "blocks": (None,),
    "threads": ("blocks",),
}


class InvalidProgram(AssertionError):
    """The compiler has a bug. No input should be able to cause this."""


@dataclass(frozen=True)
class Scope:
    """What surrounds a statement."""

    visible: frozenset[Var | Buffer]
    read_only: frozenset[Buffer]
    innermost: For | None = None
    thread: Var | None = None  # In a GPU kernel, the variable that counts a block's threads.
    is_divergent: bool = False  # Whether only some threads of the block may get here.

    @property
    def lane(self) -> Var | None:
        loop = self.innermost
        return loop.var if loop and loop.kind == "vectorized" else None

    def inside(self, stmt: Stmt) -> Scope:
        scope = self
        if any(self.thread in expr.vars for expr in expressions(stmt)):
            scope = replace(scope, is_divergent=True)
        if isinstance(stmt, For):
            thread = stmt.var if stmt.kind == "threads" else self.thread
            return replace(scope, visible=self.visible | {stmt.var}, innermost=stmt, thread=thread)
        if isinstance(stmt, Block) and stmt.buffers:
            return replace(scope, visible=self.visible.union(stmt.buffers))
        return scope


def _fits_signature(node: Op) -> bool:
    signature = operator_named(node.name).signature
    return signature.accepts(node.args) and signature.result_type(node.args) in (node.dtype, None)


_EXPRESSION_RULES: dict[type, dict[str, Callable[[Any], bool]]] = {
    Const: {},
    SizeVar: {},
    Var: {"a variable is an index": lambda var: var.dtype is INDEX},
    Linear: {
        "the terms of a sum are indices, and none is a sum": lambda node: all(
            arg.dtype is INDEX and not isinstance(arg, Linear) for arg in node.args
        ),
    },
    Read: {
        "an access has one index for each dimension": lambda read: (
            len(read.indices) == len(read.buffer.shape)
        ),
        "an access's indices have the type index": lambda read: all(
            each.dtype is INDEX for each in read.indices
        ),
        "a mask is a bool": lambda read: read.mask.dtype is BOOL,
    },
    Op: {
        "an operator is in the table": lambda op: op.name in OPERATORS or op.name[0] == "@",
        "an operator's operands and result fit its signature": _fits_signature,
        "every index check has become a report": lambda op: op.name != "checked",
        "a bitcast keeps the number of bits": lambda op: (
            op.name != "bitcast" or op.dtype.bits == op.args[0].dtype.bits
        ),
    },
}

_STATEMENT_RULES: dict[type, dict[str, Callable[[Any, Scope], bool]]] = {
    For: {
        "a loop's kind is one that may stand here": lambda loop, scope: (
            (scope.innermost and scope.innermost.kind) in _AROUND.get(loop.kind, ())
        ),
        "a GPU kernel has no parallel or vectorized loop": lambda loop, scope: (
            scope.thread is None or loop.kind not in ("parallel", "vectorized")
        ),
        "a loop over blocks holds just one over threads": lambda loop, _: (
            loop.kind != "blocks" or (isinstance(loop.body, For) and loop.body.kind == "threads")
        ),
        "no loop around a loop has the same variable": lambda loop, scope: (
            loop.var not in scope.visible
        ),
        "a loop's bounds are indices": lambda loop, _: loop.start.dtype is loop.stop.dtype is INDEX,
        # A bound may lie outside the range where the loop is empty, so only a sure fault counts.
        "a loop stays within its variable's range": lambda loop, _: (
            loop.start.hi >= 0 and loop.stop.lo <= most(loop.var.extent)
        ),
        "only a serial or parallel loop covers part of that range": lambda loop, _: (
            loop.kind in ("serial", "parallel")
            or (loop.start.hi, loop.stop.lo) == (0, loop.var.extent)
        ),
    },
    If: {
        "a condition is a bool": lambda branch, _: branch.condition.dtype is BOOL,
        "all lanes take the same branch": lambda branch, scope: (
            scope.lane not in branch.condition.vars
        ),
    },
    Block: {
        "a buffer is allocated only once around any statement": lambda block, scope: (
            scope.visible.isdisjoint(block.buffers)
        ),
        "only a GPU kernel has shared memory": lambda block, scope: (
            scope.thread is not None or not any(isinstance(b, Shared) for b in block.buffers)
        ),
    },
    Store: {
        "a store has one value of the buffer's type for each place": lambda store, _: (
            [place.dtype for place in store.places] == [value.dtype for value in store.values]
        ),
        "inputs and constants are not written": lambda store, scope: scope.read_only.isdisjoint(
            place.buffer for place in store.places
        ),
        "all threads of a block reach an operator that a warp executes together": (
            lambda store, scope: (
                (scope.thread is not None and not scope.is_divergent) or not is_collective(store)
            )
        ),
    },
    Report: {"a fault word is a uint64": lambda report, _: report.fault.dtype is UINT64},
    Prefetch: {},
    Command: {
        "only a GPU kernel has commands": lambda _, scope: scope.thread is not None,
        "all threads of a block reach a command of a warpgroup": lambda command, scope: (
            not (scope.is_divergent and is_collective(command))
        ),
    },
    Barrier: {
        "all threads of a block reach a barrier": lambda _, scope: (
            scope.thread is not None and not scope.is_divergent
        ),
    },
}


class Verifier:
    """Checks the versions of one program. It remembers the expressions that it has passed."""

    def __init__(self) -> None:
        # The variables and the buffers that must be in scope wherever an expression stands.
        self._needs: dict[Expr, frozenset[Var | Buffer]] = {}

    def check(self, program: Program, after: str, removed: Mapping[str, Form]) -> None:
        """`after` names the last pass, and `removed` all the forms that must be gone by now."""
        for nest, scope in _nests_of(program):
            try:
                statements = list(_with_scopes(nest.body, scope))
                nodes = postorder(expr for stmt, _ in statements for expr in expressions(stmt))
                for node in nodes:
                    if node not in self._needs:
                        self._check_expression(node)
                for stmt, inner in statements:
                    self._check_statement(stmt, inner)
                parts: list[Expr | Stmt] = [*nodes, *(stmt for stmt, _ in statements)]
                for what, matches in removed.items():
                    for part in filter(matches, parts):
                        raise _broken(f"no {what} is left", part)
            except InvalidProgram as error:
                raise InvalidProgram(f"after {after}, {quote(nest.name)} {error}") from None

    def _check_expression(self, node: Expr) -> None:
        if type(node) not in _EXPRESSION_RULES:
            raise _broken("every reduction has become loops", node)
        for rule, holds in _EXPRESSION_RULES[type(node)].items():
            if not holds(node):
                raise _broken(rule, node)
        needs: frozenset[Var | Buffer] = node.vars if not node.reads else frozenset()
        if node.reads:
            needs = needs.union(*map(self._needs.__getitem__, node.args))
        if isinstance(node, Read):
            needs |= {node.buffer}
        elif isinstance(node, Op) and node.name[0] == "@":
            needs -= node.args[1].vars
        self._needs[node] = needs

    def _check_statement(self, stmt: Stmt, scope: Scope) -> None:
        needs = [self._needs[expr] for expr in expressions(stmt)]
        if isinstance(stmt, Barrier):
            needs = [frozenset(stmt.buffers)]
        for missing in (each for needed in needs for each in needed - scope.visible):
            kind = "variable" if isinstance(missing, Var) else "buffer"
            raise _broken(f"{kind} {quote(missing.name)} is in scope where it is used", stmt)
        for rule, holds in _STATEMENT_RULES[type(stmt)].items():
            if not holds(stmt, scope):
                raise _broken(rule, stmt)


def _nests_of(program: Program) -> Iterator[tuple[Nest, Scope]]:
    """The setup runs before any call, so it has no inputs and no outputs."""
    always = frozenset((*program.constants, *program.derived, *program.temporaries))
    in_setup = Scope(always, frozenset(program.constants))
    in_calls = Scope(
        always.union(program.inputs, program.outputs),
        frozenset((*program.inputs, *program.constants, *program.derived)),
    )
    for nest in program.all_nests:
        scope = in_setup if nest in program.setup else in_calls
        sets = scope.visible, scope.read_only
        own = ({a for a, b in nest.arguments.items() if b in each} for each in sets)
        read_only = scope.read_only.difference(nest.arguments)
        yield nest, Scope(scope.visible | next(own), read_only | next(own))


def _with_scopes(stmt: Stmt, scope: Scope) -> Iterator[tuple[Stmt, Scope]]:
    pending = [(stmt, scope)]
    while pending:
        yield (current := pending.pop())
        if parts := children(current[0]):
            inner = current[1].inside(current[0])
            pending += [(part, inner) for part in reversed(parts)]


def _broken(rule: str, where: Expr | Stmt) -> InvalidProgram:
    lines: Sequence[str] = [f"  {where}"] if isinstance(where, Expr) else format_stmt(where, "  ")
    return InvalidProgram("\n".join([f"breaks the rule that {rule}:", *lines[:_MOST_LINES_SHOWN]]))
