"""LLVM IR text to machine code. The text names no triple and no data layout.

llvmlite holds one lock during each of its calls, so one thread's compilation would stall all
others, even those that only load cached code. LLVM itself is thread-safe between contexts and
target machines. Each compilation has its own, and so makes its long calls without that lock.
"""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_char_p, string_at
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from llvmlite.binding.newpassmanagers import NewPassManager

from tensorsched.forks import NO_FORK
from tensorsched.target import Target

# A module with this line has a user's own loops, which no schedule has seen. LLVM vectorizes them.
SCALAR_LOOPS = "; It has loops of scalar steps."
# A GPU's module with this has instructions that only sm_90 has, which need CUDA 12's driver.
HOPPER_ONLY = " asm sideeffect "


class _Settings(NamedTuple):
    """All that decides a target machine. At `level` 0 nothing is optimised."""

    triple: str
    cpu: str
    feature_flags: str
    level: int


# A machine caches its subtarget, which is slow to build, so idle ones are kept for reuse.
_idle_machines: defaultdict[_Settings, list[llvm.TargetMachine]] = defaultdict(list)
_calls_under_way: set[object] = set()
# Whether this process was forked while another thread was inside LLVM. That thread may have held
# one of LLVM's own locks, so the child leaves compiling to a fresh process.
_was_interrupted = False

# LLVM 22 looks for checksums in every short loop, in a time that is exponential in the length of a
# chain of selects, such as an unrolled running maximum. An unknown option would end the process.
if llvm.llvm_version_info[0] == 22:
    llvm.set_option("tensorsched", "-disable-loop-idiom-hashrecognize")


def compile_object(llvm_ir: str, target: Target) -> bytes:
    """A position-independent ELF object."""
    return _translated(llvm_ir, "object", _settings(target, level=2))


def compile_as_written(llvm_ir: str, target: Target) -> bytes:
    """The same with no optimisation, in a tenth of the time."""
    return _translated(llvm_ir, "object", _settings(target, level=0))


def optimized_llvm(llvm_ir: str, target: Target) -> str:
    """The IR as the instruction selector gets it."""
    return _translated(llvm_ir, "llvm", _settings(target, level=2)).decode()


def assembly(llvm_ir: str, target: Target) -> str:
    """The assembly of what `compile_object` gives."""
    settings = _settings(target, level=2)
    if target.gpu and HOPPER_ONLY in llvm_ir:
        settings = settings._replace(cpu="sm_90a", feature_flags="+ptx80")
    return _translated(llvm_ir, "assembly", settings).decode()


def problem_in(llvm_ir: str, target: Target) -> str | None:
    """Why LLVM refuses this text, if it does."""
    try:
        _translated(llvm_ir, "llvm", _settings(target, level=0))
    except RuntimeError as error:
        return str(error).strip()
    return None


def _settings(target: Target, *, level: int) -> _Settings:
    return _Settings(target.triple, target.cpu, target.feature_flags, level)


def _translated(llvm_ir: str, output: str, settings: _Settings) -> bytes:
    if _was_interrupted:
        return _translated_elsewhere(llvm_ir, output, settings)
    # Types and constants live as long as their context, so each module gets its own.
    with (
        _machine(settings) as machine,
        llvm.create_context() as context,
        _parsed(llvm_ir, machine, context) as module,
    ):
        if settings.level:
            _optimize(module, machine, vectorizes=SCALAR_LOOPS in llvm_ir)
        if output == "object":
            return bytes(machine.emit_object(module))
        return str(module if output == "llvm" else machine.emit_assembly(module)).encode()


def _translated_elsewhere(llvm_ir: str, output: str, settings: _Settings) -> bytes:
    with NO_FORK:  # These are slow to import, and rarely needed.
        import subprocess
        import tempfile

        from tensorsched.processes import start_python

    # A pipe would never end if this process forked again while writing to it.
    with tempfile.TemporaryFile() as text:
        text.write(llvm_ir.encode())
        text.seek(0)
        request = __name__, "translate_input", output, *settings
        process = start_python(*request, stdin=text, stderr=subprocess.PIPE)
    result, problem = process.communicate()
    if process.returncode:
        raise RuntimeError(problem.decode(errors="replace"))
    return result


def translate_input(output: str, *settings: Any) -> None:
    """The fresh process: IR comes on standard input, and the result goes to standard output."""
    try:
        result = _translated(sys.stdin.buffer.read().decode(), output, _Settings(*settings))
    except RuntimeError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(result)


@contextlib.contextmanager
def _machine(settings: _Settings) -> Iterator[llvm.TargetMachine]:
    idle = _idle_machines[settings]
    try:
        machine = idle.pop()
    except IndexError:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple(settings.triple).create_target_machine(
            settings.cpu, settings.feature_flags, settings.level, reloc="pic", codemodel="small"
        )
        machine.__class__ = _UnlockedMachine
    try:
        yield machine
    finally:
        idle.append(machine)


def _parsed(llvm_ir: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    # The parser needs the layout for default alignments. No newline, to keep line numbers.
    header = f'target datalayout = "{machine.target_data}" target triple = "{machine.triple}" '
    with ffi.OutputString() as problem:
        pointer = _unlocked(
            "ParseAssembly", context, c_char_p((header + llvm_ir).encode()), problem
        )
        if problem:
            raise RuntimeError(f"LLVM IR parsing error\n{problem}")
    module = llvm.ModuleRef(pointer, context)
    with ffi.OutputString() as problem:
        if _unlocked("VerifyModule", module, problem):
            module.close()
            raise RuntimeError(str(problem))
    return module


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, vectorizes: bool) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        # Vectorising and unrolling are the schedule's decisions.
        options.loop_vectorization = options.loop_interleaving = vectorizes
        options.slp_vectorization = options.loop_unrolling = False
        with llvm.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()
            _unlocked("RunNewModulePassManager", passes, module, builder)
            # `close` resolves to a base class's empty method, and would leak the pipeline.
            NewPassManager._dispose(passes)
            passes.detach()


class _UnlockedMachine(llvm.TargetMachine):  # type: ignore[misc]
    """A machine whose `emit_object` and `emit_assembly` do not take llvmlite's lock."""

    def _emit_to_memory(self, module: llvm.ModuleRef, use_object: bool = False) -> bytes:
        with ffi.OutputString() as problem:
            buffer = _unlocked("TargetMachineEmitToMemory", self, module, use_object, problem)
            if not buffer:
                raise RuntimeError(str(problem))
        try:
            return string_at(
                ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
            )
        finally:
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def _unlocked(name: str, *arguments: object) -> Any:
    """Calls one of llvmlite's C functions without its lock."""
    _calls_under_way.add(call := object())
    try:
        return getattr(ffi.lib, f"LLVMPY_{name}")._cfn(*arguments)
    finally:
        _calls_under_way.discard(call)


def _after_fork() -> None:
    global _was_interrupted
    _was_interrupted = bool(_calls_under_way)


os.register_at_fork(after_in_child=_after_fork)
