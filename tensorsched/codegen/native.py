"""LLVM IR text to machine code. The text names no triple and no data layout."""

import contextlib
import functools
from collections.abc import Iterator

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from tensorsched.target import Target

_Job = tuple[llvm.ModuleRef, llvm.TargetMachine]


def compile_object(llvm_ir: str, target: Target) -> bytes:
    """A position-independent ELF object."""
    with _optimized(llvm_ir, target) as (module, machine):
        return bytes(machine.emit_object(module))


def compile_as_written(llvm_ir: str, target: Target) -> bytes:
    """The same with no optimisation, in a tenth of the time."""
    with _parsed(llvm_ir, target, level=0) as (module, machine):
        return bytes(machine.emit_object(module))


def optimized_llvm(llvm_ir: str, target: Target) -> str:
    """The IR as the instruction selector gets it."""
    with _optimized(llvm_ir, target) as (module, _):
        return str(module)


def assembly(llvm_ir: str, target: Target) -> str:
    """The assembly of what `compile_object` gives."""
    with _optimized(llvm_ir, target) as (module, machine):
        return str(machine.emit_assembly(module))


def problem_in(llvm_ir: str, target: Target) -> str | None:
    """Why LLVM refuses this text, if it does."""
    try:
        with _parsed(llvm_ir, target, level=0):
            return None
    except RuntimeError as error:
        return str(error).strip()


@contextlib.contextmanager
def _parsed(llvm_ir: str, target: Target, *, level: int) -> Iterator[_Job]:
    machine, header = _machine(target.triple, target.cpu, target.feature_flags, level)
    # Types and constants live as long as their context, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(header + llvm_ir, context) as module:
        module.verify()
        yield module, machine


@contextlib.contextmanager
def _optimized(llvm_ir: str, target: Target) -> Iterator[_Job]:
    with _parsed(llvm_ir, target, level=2) as (module, machine):
        with llvm.create_pipeline_tuning_options(speed_level=2) as options:
            # Vectorising and unrolling are the schedule's decisions.
            options.loop_vectorization = options.slp_vectorization = False
            options.loop_interleaving = options.loop_unrolling = False
            with llvm.create_pass_builder(machine, options) as builder:
                passes = builder.getModulePassManager()
                passes.run(module, builder)
                # `close` resolves to a base class's empty method, and would leak the pipeline.
                NewPassManager._dispose(passes)
                passes.detach()
        yield module, machine


@functools.cache
def _machine(
    triple: str, cpu: str, feature_flags: str, level: int
) -> tuple[llvm.TargetMachine, str]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=feature_flags, opt=level, reloc="pic", codemodel="small"
    )
    # The parser needs the layout for default alignments. No newline, to keep line numbers.
    return machine, f'target datalayout = "{machine.target_data}" target triple = "{triple}" '
