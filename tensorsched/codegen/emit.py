"""A program as LLVM IR, with the entry points that `module` describes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorsched import limits
from tensorsched.codegen import arena
from tensorsched.codegen.module import Launches, Module, parameters_of
from tensorsched.codegen.native import assembly, compile_object
from tensorsched.codegen.sizing import SIZES, define_sizes, values_of_sizes
from tensorsched.codegen.statements import define_nest, free_buffers
from tensorsched.codegen.text import Code, Val, literal
from tensorsched.codegen.unit import Unit
from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer
from tensorsched.ir.stmt import NOTHING, Nest, Program
from tensorsched.language.arguments import size_sources
from tensorsched.target import Target, resolve_target

_BUFFERS, _ARENA = Val("%buffers", "ptr"), Val("%arena", "ptr")
# LLVM's time grows faster than a function's length, so long runs of calls are divided.
_CALLS_A_FUNCTION = 32


class _Call(NamedTuple):
    function: str
    buffers: Sequence[Buffer]
    unless_same: tuple[Buffer, Buffer] | None


@dataclass(frozen=True)
class Emitted:
    program: Program
    llvm_ir: str
    arena_bytes: int
    thread_bytes: int
    launches: Launches | None = None
    setup_only: tuple[int, ...] = ()
    condition: str = ""
    most_scratch: int = 0
    is_inlined: bool = False

    def compiled(self, target: Target) -> Module:
        return replace(self.described(), code=self._code(target))

    def described(self) -> Module:
        """The module's description, with no machine code yet."""
        program = self.program
        return Module(
            code=b"",
            inputs=parameters_of(program.inputs),
            outputs=parameters_of(program.outputs),
            constants=parameters_of(program.constants),
            derived=parameters_of(program.derived),
            arena_bytes=self.arena_bytes,
            thread_bytes=self.thread_bytes,
            faults=program.faults,
            launches=self.launches,
            setup_only=self.setup_only,
            sizes=size_sources(program.inputs, program.sizes),
            condition=self.condition,
            most_scratch=self.most_scratch,
            is_inlined=self.is_inlined,
        )

    def _code(self, target: Target) -> bytes:
        if target.gpu is None or self.launches is None:
            return compile_object(self.llvm_ir, target)
        if not target.gpu.simulated:
            return assembly(self.llvm_ir, target).encode()
        from tensorsched.codegen.gpu.simulated import for_the_host

        return compile_object(for_the_host(self.llvm_ir, self.launches), resolve_target("cpu"))


def emit(program: Program, target: Target, overlapping: Collection[int] = ()) -> Emitted:
    """The buffers in the slots `overlapping` may be the same memory as each other."""
    if target.gpu:
        from tensorsched.codegen.gpu.kernels import emit_kernels

        llvm_ir, launches, arena_bytes = emit_kernels(program, target)
        return Emitted(program, llvm_ir, arena_bytes, 0, launches)
    unit = Unit(target)
    given = (*program.inputs, *program.outputs, *program.constants, *program.derived)
    slots = {buffer: n for n, buffer in enumerate(given)}
    unit.overlapping.update(given[n] for n in overlapping)
    if program.sizes:
        return _with_sizes(unit, program, slots)
    entries = {"ts_run": _Run(unit, program.nests, slots)}
    if program.derived:
        entries["ts_setup"] = _Run(unit, program.setup, slots)
    temporary_bytes = max(each.temporary_bytes for each in entries.values())
    arena_bytes = temporary_bytes + unit.shared_bytes
    texts = [each.fixed_entry(name, temporary_bytes, arena_bytes) for name, each in entries.items()]
    llvm_ir = "\n\n".join([*texts, str(unit)])
    setup_only = _unread(program, [entries["ts_run"]])
    emitted = Emitted(program, llvm_ir, arena_bytes, unit.private_bytes, setup_only=setup_only)
    return replace(emitted, most_scratch=arena_bytes + unit.private_bytes * limits.TENSOR_ELEMENTS)


def _unread(program: Program, runs: Sequence["_Run"]) -> tuple[int, ...]:
    read = {buffer for run in runs for call in run.calls for buffer in call.buffers}
    return tuple(n for n, each in enumerate(program.constants) if each not in read)


def _with_sizes(unit: Unit, program: Program, slots: dict[Buffer, int]) -> Emitted:
    """`ts_run` tests the sizes, and each version lays out the arena for itself."""
    code, runs = Code(), []
    table = code.let(f"load ptr, {code.offset(_BUFFERS, 'ptr', len(slots))}", "ptr")
    values = values_of_sizes(code, table, program.sizes)
    unit.sizes, needs = [size.name for size in program.sizes], []
    for version in program.all_versions:
        unit.shared_bytes = unit.private_bytes = 0
        runs.append(run := _Run(unit, version.nests, slots))
        needs.append((run.temporary_bytes + unit.shared_bytes, unit.private_bytes))
        with code.only_if(values(version.condition)), values.scope():
            starts = map(values.extent, (run.temporary_bytes, needs[-1][0]))
            fields = [*(code.offset(_ARENA, "i8", start) for start in starts), table]
            run.write(code, [*fields, values(index.as_index(unit.private_bytes))], program)
            code.start(code.name("unreached"))
    code.do("unreachable")
    texts = [_entry("ts_run", code)]

    chosen = [*map(index.as_index, needs.pop())]
    for version, own in zip(reversed(program.versions), reversed(needs), strict=True):
        pairs = zip(map(index.as_index, own), chosen, strict=True)
        chosen = [make.select(version.condition, *pair) for pair in pairs]
    values = values_of_sizes(Code(), SIZES, program.sizes)
    texts.append(define_sizes(values, program, [*map(values, chosen)], literal(0)))

    unit.sizes, unit.shared_bytes, unit.private_bytes = (), 0, 0
    setup = _Run(unit, program.setup if program.derived else (), slots)
    arena_bytes = setup.temporary_bytes + unit.shared_bytes
    if program.derived:
        texts.append(setup.fixed_entry("ts_setup", setup.temporary_bytes, arena_bytes))
    llvm_ir, setup_only = "\n\n".join([*texts, str(unit)]), _unread(program, runs)
    emitted = Emitted(program, llvm_ir, arena_bytes, unit.private_bytes, setup_only=setup_only)
    return replace(emitted, most_scratch=chosen[0].hi + chosen[1].hi * limits.TENSOR_ELEMENTS)


def _entry(name: str, code: Code) -> str:
    return f"define i64 @{name}({_BUFFERS}, {_ARENA}, ptr %pool) #0 {{\n{code}\n}}"


class _Run:
    """Nests that run in turn: the calls of their functions, and the places of their buffers."""

    def __init__(self, unit: Unit, nests: Sequence[Nest], slots: dict[Buffer, int]) -> None:
        self._unit, self._slots = unit, slots
        self.calls: list[_Call] = []
        for nest in (each for each in nests if each.body is not NOTHING):
            own = free_buffers(nest.body)
            used = [nest.arguments.get(b, b) for b in own]
            may_be_same = nest.copies and unit.overlapping.issuperset(nest.copies)
            self.calls.append(
                _Call(define_nest(unit, nest, own), used, nest.copies if may_be_same else None)
            )
        temporaries = [[b for b in call.buffers if b not in slots] for call in self.calls]
        self._offsets, self.temporary_bytes = arena.place(temporaries, {})

    def fixed_entry(self, name: str, temporary_bytes: int, arena_bytes: int) -> str:
        code = Code()
        self.write(code, [code.offset(_ARENA, "i8", x) for x in (temporary_bytes, arena_bytes)])
        return _entry(name, code)

    def write(self, code: Code, fields: Sequence[Val], sized: Program | None = None) -> None:
        """`fields` are those of the frame after the pool."""
        frame = code.alloca(8 * (2 + len(fields)))
        for n, field in enumerate([literal(0), Val("%pool", "ptr"), *fields]):
            code.do(f"store {field}, {code.offset(frame, 'i64', n)}")
        for start in range(0, len(self.calls), _CALLS_A_FUNCTION):
            part = self._define_calls(self.calls[start:][:_CALLS_A_FUNCTION], sized)
            code.do(f"call void @{part}({_BUFFERS}, {_ARENA}, {frame})")
        code.do(f"ret {code.let(f'load i64, {frame}', 'i64')}")

    def _define_calls(self, calls: Sequence[_Call], sized: Program | None) -> str:
        code, slots = Code(), self._slots
        if sized:
            table = code.let(f"load ptr, {code.offset(_BUFFERS, 'ptr', len(slots))}", "ptr")
            values = values_of_sizes(code, table, sized.sizes)

        def pointer(buffer: Buffer) -> Val:
            if buffer in slots:
                return code.let(f"load ptr, {code.offset(_BUFFERS, 'ptr', slots[buffer])}", "ptr")
            offset = self._offsets[buffer]
            return code.offset(_ARENA, "i8", values.extent(offset) if sized else offset)

        for function, buffers, unless_same in calls:
            args = "".join(f"{pointer(buffer)}, " for buffer in buffers)
            with code.only_if(unless_same and code.compare("icmp ne", *map(pointer, unless_same))):
                code.do(f"call void @{function}({args}ptr %frame)")
        code.do("ret void")
        rest = f"({_BUFFERS}, {_ARENA}, ptr %frame) #0 {{\n{code}\n}}"
        return self._unit.define("calls", "void", rest)
