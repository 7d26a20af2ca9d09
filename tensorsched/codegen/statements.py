"""Statements as LLVM functions: one for each nest, and one for each parallel loop's body.

Each takes its buffers, and then `%frame`, which points to the call's fault word, the
thread pool, the nests' scratch memory and the start of the threads' own. With sizes it also has
the table of those, and the length of each thread's scratch.
"""

from collections.abc import Sequence, Set

from tensorsched.codegen.access import Memory
from tensorsched.codegen.arena import rounded_up
from tensorsched.codegen.column_stores import ColumnStores
from tensorsched.codegen.text import Code, Val
from tensorsched.codegen.unit import Unit
from tensorsched.codegen.values import NO_LANE
from tensorsched.codegen.writer import Writer
from tensorsched.ir.expr import TRUE, Buffer, Expr, Op, Read, Var
from tensorsched.ir.extents import greatest, is_fixed
from tensorsched.ir.stmt import (
    Accumulator,
    Block,
    For,
    Nest,
    Prefetch,
    Report,
    Stmt,
    Store,
    all_expressions,
    expressions,
    statements_in,
)
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.lowering.faults import is_set

_FRAME_POINTER = Val("%frame", "ptr")
_POOL, _SHARED, _PRIVATE, _SIZES, _PRIVATE_BYTES = 1, 2, 3, 4, 5
# LLVM can keep a buffer in registers only if it is on the stack. Threads have small stacks, so
# these bound one buffer, one reduction's totals, and all of a function's buffers together.
_STACK_BUFFER_BYTES, _STACK_TOTALS_BYTES, _STACK_BYTES = 1 << 10, 1 << 14, 1 << 16
# Chains of more dependent operations than this are interleaved with each other.
_LONG_CHAIN = 12


def free_buffers(stmt: Stmt) -> list[Buffer]:
    """The buffers that `stmt` uses and does not allocate."""
    own = {b for part in statements_in(stmt) if isinstance(part, Block) for b in part.buffers}
    used = dict.fromkeys(read.buffer for read in reads_in(all_expressions(stmt)))
    return [buffer for buffer in used if buffer not in own]


def define_nest(unit: Unit, nest: Nest, buffers: Sequence[Buffer]) -> str:
    writer = _Writer(unit, nest, buffers, [], in_task=False)
    writer.statement(nest.body)
    return writer.finish("nest")


class _Writer(Writer):
    def __init__(
        self,
        unit: Unit,
        nest: Nest,
        buffers: Sequence[Buffer],
        variables: Sequence[Var],
        in_task: bool,
    ) -> None:
        self._nest = nest
        self.unit, self.code, self._in_task = unit, Code(), in_task
        pointers = {buffer: Val(f"%buffer{n}", "ptr") for n, buffer in enumerate(buffers)}
        indices = {var: Val(f"%index{n}", "i64") for n, var in enumerate(variables)}
        self.memory = Memory(unit, self.code, pointers)
        self.values = self.memory.values
        self.values.known.update(indices.items())
        self._parameters = [
            str(pointer)
            if nest.arguments.get(buffer, buffer) in unit.overlapping
            else f"ptr noalias {pointer.text}"
            for buffer, pointer in pointers.items()
        ]
        self._parameters += [*map(str, indices.values()), str(_FRAME_POINTER)]
        if in_task:
            self._parameters += ["i64 %begin", "i64 %end", "i64 %slot"]
        self._on_stack: dict[Buffer, Val] = {}
        self._stack_bytes = self._scratch_bytes = 0
        self._scratch = self._field(_PRIVATE if in_task else _SHARED)
        if unit.sizes:
            self.values.load_sizes(self._field(_SIZES), unit.sizes)
        if in_task:
            place = Val("@private_bytes", "ptr")
            if unit.sizes:
                place = self.code.offset(_FRAME_POINTER, "i64", _PRIVATE_BYTES)
            size = self.code.let(f"load i64, {place}", "i64")
            before = self.code.binary("mul", size, Val("%slot", "i64"))
            self._scratch = self.code.offset(self._scratch, "i8", before)

    def _field(self, number: int) -> Val:
        return self.code.let(f"load ptr, {self.code.offset(_FRAME_POINTER, 'ptr', number)}", "ptr")

    def finish(self, role: str) -> str:
        if self.memory.streamed and self.unit.target.arch == "x86_64":
            self.code.do("call void @llvm.x86.sse.sfence()")
        self.code.do("ret void")
        rest = f"({', '.join(self._parameters)}) #0 {{\n{self.code}\n}}"
        return self.unit.define(role, "void", rest)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, For) and stmt.kind == "parallel" and not self._in_task:
            self._parallel(stmt)
        else:
            super().statement(stmt)

    def block(self, block: Block) -> None:
        before = self._scratch_bytes
        for buffer in block.buffers:
            self.memory.pointers[buffer] = self._allocate(buffer)
        super().block(block)
        self._scratch_bytes = before

    def _allocate(self, buffer: Buffer) -> Val:
        size = rounded_up(buffer.bytes)
        small = _STACK_TOTALS_BYTES if isinstance(buffer, Accumulator) else _STACK_BUFFER_BYTES
        if is_fixed(size) and size <= small and self._stack_bytes + size <= _STACK_BYTES:
            self._stack_bytes += size
            self._on_stack[buffer] = self.code.alloca(size)
        if buffer in self._on_stack:  # Another copy of the same tile may have allocated it.
            return self._on_stack[buffer]
        pointer = self.code.offset(self._scratch, "i8", self.values.extent(self._scratch_bytes))
        self._scratch_bytes += size
        if self._in_task:
            self.unit.private_bytes = greatest([self.unit.private_bytes, self._scratch_bytes])
        else:
            self.unit.shared_bytes = greatest([self.unit.shared_bytes, self._scratch_bytes])
        return pointer

    def _parallel(self, loop: For) -> None:
        code, buffers = self.code, free_buffers(loop.body)
        used = {var for expr in all_expressions(loop.body) for var in expr.vars}
        outer = [var for var in self.values.known if isinstance(var, Var) and var in used]
        outer = [var for var in outer if not self.values.known[var].lanes]
        body = _Writer(self.unit, self._nest, buffers, outer, in_task=True)
        body.loop(loop, Val("%begin", "i64"), Val("%end", "i64"))
        start = self.values(loop.start)
        count = code.binary("sub", self.values(loop.stop), start)
        given = [*map(self.memory.pointers.__getitem__, buffers), *map(self.values, outer)]
        given += [_FRAME_POINTER, start]
        closure = code.alloca(8 * len(given))
        for n, value in enumerate(given):
            code.do(f"store {value}, {code.offset(closure, 'i64', n)}")
        task = _define_task(self.unit, body.finish("body"), given)
        pay = None if self._nest.threads_pay is TRUE else self.values(self._nest.threads_pay)
        with code.only_if(code.compare("icmp sgt", count, 0)):
            with code.only_if(pay):
                pool = self._field(_POOL)
                share = code.let(f"load ptr, {pool}", "ptr")
                code.do(f"call void {share.text}({pool}, ptr @{task}, {closure}, {count})")
            if pay:
                with code.only_if(code.binary("xor", pay, 1)):
                    code.do(f"call void @{task}({closure}, i64 0, {count}, i64 0)")

    def run(self, statements: Sequence[Stmt]) -> None:
        values = self.values
        places = [place for each in statements if isinstance(each, Store) for place in each.places]
        written = {place.buffer for place in places}
        reads: list[Read] = []
        if values.lane is not NO_LANE:
            reads = reads_in(expr for each in statements for expr in expressions(each))
        steady = [read for read in reads if read.buffer not in written]
        self.memory.find_transposes(steady)
        self.memory.find_neighbouring_gathers(steady)
        unread = written - {read.buffer for read in reads_in(_values_of(statements))}
        any_order = unread if reads and not self._nest.is_update else set()
        unordered = [place for place in places if place.buffer in any_order]
        self.memory.find_weaves(unordered)
        with values.straight_run(written):
            # Interleave only as many chains as leave registers for constants and temporaries.
            chains = self.unit.target.vector_registers // 4
            stores = ColumnStores(self.memory, unordered)
            for n, stmt in enumerate(statements):
                if reads and n % chains == 0:
                    batch = _unaffected(_values_of(statements[n : n + chains]), written)
                    values.interleave([value for value in batch if value.depth > _LONG_CHAIN])
                if isinstance(stmt, Store):
                    results = [values(value) for value in stmt.values]
                    for place, result in zip(stmt.places, results, strict=True):
                        stores.store(place, result, stmt.streaming)
                    values.stored()
                elif isinstance(stmt, Prefetch):
                    self.memory.prefetch(stmt.place)
                elif isinstance(stmt, Report):
                    self._report(stmt)

    def _report(self, report: Report) -> None:
        code, values = self.code, self.values
        has_failed = code.across("or", code.freeze(values(is_set(report.fault))))
        with code.only_if(has_failed, unlikely=True), values.scope():
            word = code.across("umax", code.freeze(values(report.fault)))
            if self._in_task:
                code.let(f"atomicrmw umax {_FRAME_POINTER}, {word} monotonic", "i64")
                return
            # A plain store lets the word stay in a register.
            earlier = code.let(f"load i64, {_FRAME_POINTER}", "i64")
            word = code.call(
                "llvm.umax", word, word, word.like(1)
            )  # LLVM then sees that it is set.
            code.do(f"store {code.call('llvm.umax', word, word, earlier)}, {_FRAME_POINTER}")
            if not any(isinstance(each, For) for each in statements_in(self._nest.body)):
                # In a loop that inlines this nest, the usual path then knows that its indices fit.
                code.do("ret void")
                code.start(code.name("unreached"))


def _values_of(statements: Sequence[Stmt]) -> list[Expr]:
    return [value for each in statements if isinstance(each, Store) for value in each.values]


def _unaffected(exprs: Sequence[Expr], written: Set[Buffer]) -> list[Expr]:
    """The largest parts of `exprs` that read no `written` buffer, such as a reduction's terms."""
    affected: dict[Expr, None] = {}
    for node in postorder(exprs, lambda node: node.reads):
        is_stale = isinstance(node, Read) and node.buffer in written
        if is_stale or any(arg in affected for arg in node.args):
            affected[node] = None
    # The other operators emit some of their operands only in a branch, or with other lanes.
    plain = [x for x in affected if isinstance(x, Op) and x.name != "rarely" and x.name[0] != "@"]
    return [x for x in (*exprs, *(arg for x in plain for arg in x.args)) if x not in affected]


def _define_task(unit: Unit, body: str, given: Sequence[Val]) -> str:
    """What the pool calls: it unpacks the closure, whose last item is the loop's start."""
    code, closure = Code(), Val("%closure", "ptr")
    *args, start = (
        code.let(f"load {each.type}, {code.offset(closure, 'i64', n)}", each.element)
        for n, each in enumerate(given)
    )
    args += [code.binary("add", start, Val(end, "i64")) for end in ("%begin", "%end")]
    code.do(f"call void @{body}({', '.join(map(str, args))}, i64 %slot)")
    code.do("ret void")
    rest = f"({closure}, i64 %begin, i64 %end, i64 %slot) #0 {{\n{code}\n}}"
    return unit.define("task", "void", rest)
