"""Statements of the loop IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from tensorsched.ir.expr import FALSE, TRUE, Buffer, Expr, Op, Read, SizeVar, Var
from tensorsched.ir.operators import operator_named
from tensorsched.ir.walk import postorder

LoopKind = Literal[
    "serial", "parallel", "unrolled", "vectorized",
    # A schedule binds loops to these, and `lane` spreads a tile over a warp.
    "blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x", "threadIdx.y", "threadIdx.z", "lane",
    # In the loop IR they have become the two outermost loops of a GPU kernel.
    "blocks", "threads",
]  # fmt: skip
BLOCK_INDICES: tuple[LoopKind, ...] = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_INDICES: tuple[LoopKind, ...] = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


class Accumulator(Buffer):
    """A reduction's running totals, which LLVM can keep in registers once loops are unrolled."""


class ScanState(Accumulator):
    """A scan's previous elements. Unlike totals, they must be rounded just as the step says."""


@dataclass(frozen=True, eq=False)
class Shared(Buffer):
    """A buffer in a GPU's shared memory, which all the threads of a block see.

    `lowering.gpu.shared_memory` explains the swizzle, and chooses the offset.
    """

    swizzle_bytes: int = 0
    offset: int = 0


class Staged(Shared):
    """The slots of a pipeline, along the first dimension. Copies into them are asynchronous."""


class Arrivals(Shared):
    """An `mbarrier` for each slot of a pipeline, which counts the bytes that bulk copies bring."""


@dataclass(frozen=True, eq=False)
class For:
    """Run `body` for `var` in [start, stop), which lies within the variable's own range.

    A vectorized loop covers that whole range at once and holds no other loop.
    """

    var: Var
    start: Expr
    stop: Expr
    kind: LoopKind
    body: Stmt


@dataclass(frozen=True, eq=False)
class If:
    condition: Expr
    then: Stmt
    otherwise: Stmt


@dataclass(frozen=True, eq=False)
class Block:
    """Statements in order, and the buffers that live as long as they run."""

    body: tuple[Stmt, ...]
    buffers: tuple[Buffer, ...] = ()


@dataclass(frozen=True, eq=False)
class Store:
    """Evaluate all values, then write each to its place, where that place's mask holds."""

    places: tuple[Read, ...]
    values: tuple[Expr, ...]
    streaming: bool = False  # Whether to bypass the caches, where the hardware can.
    atomic: str = ""  # On a GPU, the operator that combines each value with what its place holds.


# A fault has the offending index in this many low bits, and its own number above them.
FAULT_INDEX_BITS = 48


@dataclass(frozen=True, eq=False)
class Report:
    """Make the call fail if the uint64 `fault` is not zero. Execution goes on."""

    fault: Expr


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint to fetch `place` into cache. It cannot fault, so `place` may be outside its buffer."""

    place: Read


@dataclass(frozen=True, eq=False)
class Barrier:
    """Waits for all the threads of the block. `buffers` are those whose accesses it orders."""

    buffers: tuple[Shared, ...]


CommandName = Literal[
    "copies.commit",  # Closes a group of this thread's asynchronous copies.
    "copies.wait",  # (n): waits until at most n such groups are in flight.
    "fence",  # Lets `wgmma` and bulk copies see what this thread has done to shared memory.
    "wgmma.fence",  # Lets `wgmma` see what the thread has written to its registers.
    "wgmma.commit",  # Closes a group of `wgmma`.
    "wgmma.wait",  # (n): waits until at most n such groups are in flight.
    "mbarrier.init",  # (mbarrier)
    "mbarrier.inval",  # (mbarrier)
    "mbarrier.expect",  # (mbarrier, bytes): the current phase ends when these have come.
    "mbarrier.wait",  # (mbarrier, parity): waits for the end of a phase.
    "bulk_copy",  # (destination, mbarrier, source, *coordinates)
]


class BulkView(NamedTuple):
    """A tensor as a bulk copy sees it, contiguous axis first. The strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Command:
    """Starts, orders or waits for a GPU's asynchronous work. A read stands for its address."""

    name: CommandName
    operands: tuple[Expr, ...] = ()
    view: BulkView | None = None


Stmt = For | If | Block | Store | Report | Prefetch | Barrier | Command
NOTHING = Block(())


@dataclass(frozen=True, eq=False)
class Nest:
    """A root stage with all that is attached to it.

    Several nests may share one body. `arguments` then maps the body's buffers to this nest's.
    """

    name: str
    body: Stmt
    arguments: Mapping[Buffer, Buffer] = field(default_factory=dict)
    threads_pay: Expr = TRUE  # Where this test of the sizes fails, parallel loops run in order.
    is_update: bool = False  # Whether it writes into what an earlier nest has filled.
    # If it only copies one whole buffer to another, those two. Where they are one, it is skipped.
    copies: tuple[Buffer, Buffer] | None = None
    # The number of each of its stages, the root's first, with the variables of that stage's loops.
    stages: Mapping[int, Iterable[Var]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Version:
    """The nests that a call runs if its sizes pass this test, and that of no earlier version."""

    condition: Expr
    nests: tuple[Nest, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """`setup` runs once and fills `derived` from the constants; `nests` run on every call.

    A call whose sizes suit one of the `versions` runs that one's nests instead.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    derived: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    setup: tuple[Nest, ...]
    nests: tuple[Nest, ...]
    faults: tuple[str, ...]  # The message for each fault code, from 1. It follows "index N".
    sizes: tuple[SizeVar, ...] = ()  # in the order in which a call passes them
    versions: tuple[Version, ...] = ()

    @property
    def all_versions(self) -> tuple[Version, ...]:
        return *self.versions, Version(TRUE, self.nests)

    @property
    def all_nests(self) -> list[Nest]:
        return [*self.setup, *(nest for version in self.all_versions for nest in version.nests)]

    def with_nests(self, change: Callable[[Nest], Nest]) -> Program:
        setup, nests = tuple(map(change, self.setup)), tuple(map(change, self.nests))
        versions = tuple(replace(v, nests=tuple(map(change, v.nests))) for v in self.versions)
        return replace(self, setup=setup, nests=nests, versions=versions)

    def map_nests(self, change: Callable[[Stmt], Stmt]) -> Program:
        return self.with_nests(lambda nest: replace(nest, body=change(nest.body)))


def block(statements: Iterable[Stmt], buffers: tuple[Buffer, ...] = ()) -> Stmt:
    body: list[Stmt] = []
    for statement in statements:
        if isinstance(statement, Block) and not statement.buffers:
            body.extend(statement.body)
        else:
            body.append(statement)
    if not body:
        return NOTHING
    return body[0] if len(body) == 1 and not buffers else Block(tuple(body), buffers)


def when(condition: Expr, then: Stmt, otherwise: Stmt = NOTHING) -> Stmt:
    if condition is TRUE or condition is FALSE or then is otherwise:
        return then if condition is TRUE else otherwise
    return If(condition, then, otherwise)


def loop(var: Var, start: Expr, stop: Expr, kind: LoopKind, body: Stmt) -> Stmt:
    return NOTHING if body is NOTHING or start.lo >= stop.hi else For(var, start, stop, kind, body)


def children(stmt: Stmt) -> tuple[Stmt, ...]:
    if isinstance(stmt, For):
        return (stmt.body,)
    if isinstance(stmt, If):
        return stmt.then, stmt.otherwise
    return stmt.body if isinstance(stmt, Block) else ()


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions of the statement itself, not of its children."""
    if isinstance(stmt, Store):
        return *stmt.places, *stmt.values
    if isinstance(stmt, For):
        return stmt.start, stmt.stop
    if isinstance(stmt, If):
        return (stmt.condition,)
    if isinstance(stmt, Report):
        return (stmt.fault,)
    if isinstance(stmt, Command):
        return stmt.operands
    return (stmt.place,) if isinstance(stmt, Prefetch) else ()


def remake(stmt: Stmt, exprs: Sequence[Expr], parts: Sequence[Stmt]) -> Stmt:
    """`stmt` with other expressions and children, leaving out what can no longer happen."""
    if isinstance(stmt, Store):
        count = len(stmt.places)
        places = tuple([place for place in exprs[:count] if isinstance(place, Read)])
        if all(place.mask is FALSE for place in places) or places == tuple(exprs[count:]):
            return NOTHING
        return Store(places, tuple(exprs[count:]), stmt.streaming, stmt.atomic)
    if isinstance(stmt, For):
        return loop(stmt.var, exprs[0], exprs[1], stmt.kind, parts[0])
    if isinstance(stmt, If):
        return when(exprs[0], *parts)
    if isinstance(stmt, Block):
        return block(parts, stmt.buffers)
    if isinstance(stmt, Report):
        return Report(exprs[0]) if exprs[0].args else NOTHING
    if isinstance(stmt, Barrier):
        return stmt
    if isinstance(stmt, Command):
        return replace(stmt, operands=tuple(exprs)) if exprs else stmt
    assert isinstance(exprs[0], Read)
    return Prefetch(exprs[0])


def map_children(stmt: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    parts = children(stmt)
    return remake(stmt, expressions(stmt), [change(part) for part in parts]) if parts else stmt


def statements_in(stmt: Stmt) -> Iterator[Stmt]:
    pending = [stmt]
    while pending:
        current = pending.pop()
        yield current
        pending.extend(reversed(children(current)))


def all_expressions(stmt: Stmt) -> list[Expr]:
    return [expr for part in statements_in(stmt) for expr in expressions(part)]


def is_collective(stmt: Stmt) -> bool:
    """Whether `stmt` has a barrier or a warp's operator, at which threads wait for each other."""
    for part in statements_in(stmt):
        if isinstance(part, Barrier) or (isinstance(part, Command) and "wgmma" in part.name):
            return True
    nodes = postorder(all_expressions(stmt), lambda node: node.reads)
    return any(isinstance(x, Op) and operator_named(x.name).is_collective for x in nodes)


def map_expressions(stmt: Stmt, change: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Stmt:
    """Change every expression below `stmt` in one batch, so that shared nodes are seen once."""
    before = all_expressions(stmt)
    after = dict(zip(before, change(before), strict=True))
    if all(old is new for old, new in after.items()):
        return stmt
    return _with_expressions(stmt, after)


def _with_expressions(stmt: Stmt, after: Mapping[Expr, Expr]) -> Stmt:
    exprs = [after[expr] for expr in expressions(stmt)]
    return remake(stmt, exprs, [_with_expressions(child, after) for child in children(stmt)])
