"""Each nest as a kernel, which takes a pointer to each of its tensors and one to the fault word."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tensorsched import limits
from tensorsched.codegen import arena
from tensorsched.codegen.gpu.commands import Commands
from tensorsched.codegen.gpu.counters import start_counters
from tensorsched.codegen.gpu.memory import GLOBAL, SHARED, Row, ThreadMemory, runs_of
from tensorsched.codegen.gpu.values import ThreadValues
from tensorsched.codegen.module import Launch, Launches, parameters_of
from tensorsched.codegen.statements import free_buffers
from tensorsched.codegen.text import Code, Val
from tensorsched.codegen.unit import Unit
from tensorsched.codegen.writer import Writer
from tensorsched.errors import ScheduleError
from tensorsched.ir.expr import Buffer, Read
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import (
    NOTHING,
    Barrier,
    Command,
    For,
    Nest,
    Program,
    Report,
    Stmt,
    Store,
    statements_in,
)
from tensorsched.ir.walk import reads_in
from tensorsched.lowering.gpu.shared_memory import (
    SWIZZLE_ROWS,
    bytes_for,
    own_buffers,
    room_for,
)
from tensorsched.target import Target

_SHARED_MEMORY = Val("@shared", SHARED)
_LINES_BYTES = SWIZZLE_ROWS * 128  # The widest swizzle repeats at multiples of this address.
_FAULT = Val("%fault", GLOBAL)


def emit_kernels(program: Program, target: Target) -> tuple[str, Launches, int]:
    """The LLVM IR, what to launch, and the bytes that the temporaries take."""
    unit, texts, written = Unit(target), list[str](), dict[Stmt, tuple[Launch, list[Buffer]]]()
    given = (*program.inputs, *program.outputs, *program.constants, *program.derived)
    slots = {buffer: n for n, buffer in enumerate((*given, *program.temporaries))}
    sequences, offsets, arena_bytes = [], dict[Buffer, int](), 0
    for nests in (program.setup, program.nests):
        launches, steps = [], []
        for nest in (each for each in nests if each.body is not NOTHING):
            if nest.body not in written:
                writer = _KernelWriter(unit, nest, f"kernel{len(texts)}")
                written[nest.body] = writer.launch, writer.tensors
                texts.append(writer.text)
            launch, tensors = written[nest.body]
            used = [nest.arguments.get(buffer, buffer) for buffer in tensors]
            launches.append(replace(launch, name=nest.name, slots=tuple(slots[b] for b in used)))
            steps.append([buffer for buffer in used if slots[buffer] >= len(given)])
        placed, size = arena.place(steps, {})
        sequences.append(tuple(launches))
        offsets, arena_bytes = offsets | placed, max(arena_bytes, size)
    shared = f"{_SHARED_MEMORY.text} = external addrspace(3) global [0 x i8], align {_LINES_BYTES}"
    starts = tuple(offsets.get(buffer, 0) for buffer in program.temporaries)
    plan = Launches(sequences[0], sequences[1], parameters_of(program.temporaries), starts)
    return "\n\n".join([shared, *texts, *unit.functions()]), plan, arena_bytes


class _KernelWriter(Writer):
    def __init__(self, unit: Unit, nest: Nest, function: str) -> None:
        blocks = nest.body
        assert isinstance(blocks, For) and isinstance(blocks.body, For) and unit.target.gpu
        threads, self.unit, self.code = blocks.body, unit, Code()
        self.tensors = free_buffers(blocks)
        if len(self.tensors) > limits.KERNEL_TENSORS:
            raise ScheduleError(
                f"{quote(nest.name)} uses {len(self.tensors):,} tensors, and a GPU kernel takes at "
                f"most {limits.KERNEL_TENSORS}. Leave a stage in between stored."
            )
        self.pointers = {each: Val(f"%buffer{n}", GLOBAL) for n, each in enumerate(self.tensors)}
        shared, private = own_buffers(blocks)
        self.pointers |= {x: self.code.offset(_SHARED_MEMORY, "i8", x.offset) for x in shared}
        self.pointers |= {buffer: self.code.alloca(room_for(buffer)) for buffer in private}
        steady = {blocks.var, threads.var}
        self.memory = ThreadMemory(self.code, self.pointers, steady, unit.target.gpu.simulated)
        self.values = ThreadValues(unit, self.memory)
        self.commands = Commands(self.memory, self.tensors)
        for loop, register in ((blocks, "ctaid"), (threads, "tid")):
            read = (
                f"call range(i32 0, {loop.var.extent}) i32 @llvm.nvvm.read.ptx.sreg.{register}.x()"
            )
            self.values.known[loop.var] = self.code.let(read, "i32")
        self.statement(threads.body)
        self.code.do("ret void")

        changed = _written_in(list(statements_in(blocks)))
        parameters = [
            f"{GLOBAL} noalias{' readonly' * (b not in changed)} {self.pointers[b].text}"
            for b in self.tensors
        ]
        parameters += [str(_FAULT), *self.commands.parameters()]
        self.text = (
            f"define ptx_kernel void @{function}({', '.join(parameters)}) nounwind "
            f'"no-builtins" "nvvm.maxntid"="{threads.var.extent}" {{\n{self.code}\n}}'
        )
        self.launch = Launch(
            nest.name,
            function,
            blocks.var.extent,
            threads.var.extent,
            bytes_for(shared),
            slots=(),
            own=parameters_of([*shared, *private]),
            sites=tuple(self.memory.sites or ()),
            is_update=nest.is_update,
            maps=tuple(self.commands.maps),
        )

    def before_loop(self, loop: For) -> Callable[[], None]:
        return start_counters(self.values, loop)

    def run(self, statements: Sequence[Stmt]) -> None:
        memory, values, written = self.memory, self.values, _written_in(statements)
        stores = [
            pair
            for each in statements
            if isinstance(each, Store)
            for pair in zip(each.places, each.values, strict=True)
        ]
        copies = memory.async_copies(stores) if self.unit.target.has("cp.async") else {}
        stores = [(place, value) for place, value in stores if place not in copies]
        reads = reads_in(value for _, value in stores)
        memory.expect_loads(read for read in reads if read.buffer not in written)
        # A store may be delayed and joined with its neighbours only if nothing here reads it.
        read_back = {read.buffer for read in reads}
        runs = runs_of(memory.joinable(x for x, _ in stores if x.buffer not in read_back))
        waiting: dict[Read, Val] = {}
        with values.straight_run(written):
            for stmt in statements:
                if isinstance(stmt, Store) and stmt.atomic:
                    memory.combine(stmt.atomic, stmt.places[0], values(stmt.values[0]))
                elif isinstance(stmt, Store):
                    self._store(stmt, copies, runs, waiting)
                elif isinstance(stmt, Report):
                    word = self.code.freeze(values(stmt.fault))
                    with self.code.only_if(self.code.compare("icmp ne", word, 0), unlikely=True):
                        self.code.let(f"atomicrmw umax {_FAULT}, {word} monotonic", "i64")
                elif isinstance(stmt, Barrier):
                    memory.hook_sync("barrier", *stmt.buffers[:1])
                    self.code.do("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")
                elif isinstance(stmt, Command):
                    self.commands.emit(stmt)
        memory.expect_loads(())

    def _store(
        self,
        stmt: Store,
        copies: Mapping[Read, list[Row]],
        runs: Mapping[Row, list[Row]],
        waiting: dict[Read, Val],
    ) -> None:
        pairs = zip(stmt.places, stmt.values, strict=True)
        results = {place: self.values(value) for place, value in pairs if place not in copies}
        for place in stmt.places:
            if place in copies:
                if copies[place][0][0] is place:
                    self.memory.copy_async(copies[place])
                continue
            waiting[place] = results[place]
            run = [row[0] for row in runs.get((place,), [(place,)])]
            if all(each in waiting for each in run):
                self.memory.store(run, [waiting.pop(each) for each in run])
        self.values.stored()


def _written_in(statements: Sequence[Stmt]) -> set[Buffer]:
    return {x.buffer for each in statements if isinstance(each, Store) for x in each.places}
