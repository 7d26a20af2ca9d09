"""A program as LLVM IR, with the entry points that `module` describes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tensorsched.codegen import arena
from tensorsched.codegen.module import Launches, Module, parameters_of
from tensorsched.codegen.native import assembly, compile_object
from tensorsched.codegen.statements import FRAME, define_nest, free_buffers
from tensorsched.codegen.text import Code, Val, literal
from tensorsched.codegen.unit import Unit
from tensorsched.ir.expr import Buffer
from tensorsched.ir.stmt import NOTHING, Nest, Program
from tensorsched.target import Target, resolve_target

_Call = tuple[str, Sequence[Buffer]]
_ARENA = Val("%arena", "ptr")
# LLVM's time grows faster than a function's length, so long runs of calls are divided.
_CALLS_A_FUNCTION = 32


@dataclass(frozen=True)
class Emitted:
    program: Program
    llvm_ir: str
    arena_bytes: int
    thread_bytes: int
    launches: Launches | None = None
    setup_only: tuple[int, ...] = ()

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
    entries = {"ts_run": _calls(unit, program.nests)}
    if program.derived:
        entries["ts_setup"] = _calls(unit, program.setup)
    placed = {
        name: arena.place([[b for b in used if b not in slots] for _, used in calls], {})
        for name, calls in entries.items()
    }
    temporary_bytes = max(size for _, size in placed.values())
    arena_bytes = temporary_bytes + unit.shared_bytes
    texts = []
    for name, calls in entries.items():
        code, frame = Code(), Val("%frame", "ptr")
        code.do(f"{frame.text} = alloca {FRAME}")
        scratch = [code.offset(_ARENA, "i8", start) for start in (temporary_bytes, arena_bytes)]
        for n, field in enumerate([literal(0), Val("%pool", "ptr"), *scratch]):
            code.do(f"store {field}, {code.offset(frame, 'i64', n)}")
        for start in range(0, len(calls), _CALLS_A_FUNCTION):
            part = _define_calls(unit, calls[start:][:_CALLS_A_FUNCTION], slots, placed[name][0])
            code.do(f"call void @{part}(ptr %buffers, {_ARENA}, {frame})")
        code.do(f"ret {code.let(f'load i64, {frame}', 'i64')}")
        texts.append(f"define i64 @{name}(ptr %buffers, {_ARENA}, ptr %pool) #0 {{\n{code}\n}}")
    read = {buffer for _, used in entries["ts_run"] for buffer in used}
    setup_only = tuple(n for n, each in enumerate(program.constants) if each not in read)
    llvm_ir = "\n\n".join([*texts, str(unit)])
    return Emitted(program, llvm_ir, arena_bytes, unit.private_bytes, setup_only=setup_only)


def _calls(unit: Unit, nests: Sequence[Nest]) -> list[_Call]:
    used = [(nest.body, free_buffers(nest.body)) for nest in nests if nest.body is not NOTHING]
    return [(define_nest(unit, body, buffers), buffers) for body, buffers in used]


def _define_calls(
    unit: Unit, calls: Sequence[_Call], slots: dict[Buffer, int], offsets: dict[Buffer, int]
) -> str:
    code, table = Code(), Val("%buffers", "ptr")

    def pointer(buffer: Buffer) -> Val:
        if buffer in slots:
            return code.let(f"load ptr, {code.offset(table, 'ptr', slots[buffer])}", "ptr")
        return code.offset(_ARENA, "i8", offsets[buffer])

    for function, buffers in calls:
        args = "".join(f"{pointer(buffer)}, " for buffer in buffers)
        code.do(f"call void @{function}({args}ptr %frame)")
    code.do("ret void")
    return unit.define("calls", "void", f"({table}, {_ARENA}, ptr %frame) #0 {{\n{code}\n}}")
