"""Emits a graph's module, which only calls the modules of its kernels, its parts, in turn."""

import itertools
import re
from collections import abc
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorsched.caching import cached_property
from tensorsched.codegen import arena
from tensorsched.codegen.emit import Emitted
from tensorsched.codegen.module import Call, Calls, Module, parameters_of
from tensorsched.codegen.native import compile_as_written
from tensorsched.ir.expr import Buffer
from tensorsched.ir.stmt import FAULT_INDEX_BITS, Program
from tensorsched.target import Target

_OWN_SYMBOL = re.compile(r"@(?!llvm\.)(?=\w)")


class PlannedCall(NamedTuple):
    """A call of one part's entry point, with the buffer for each of its slots."""

    part: int
    entry: str
    buffers: abc.Sequence[Buffer | None]


@dataclass(frozen=True)
class Sequence:
    """A graph's calls. A buffer may take over the memory of the one that it `overwrites`."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    parts: tuple[Module, ...]
    setup: abc.Sequence[PlannedCall]
    run: abc.Sequence[PlannedCall]
    overwrites: abc.Mapping[Buffer, Buffer]

    @cached_property
    def program(self) -> Program:
        """A program that lists the buffers and the faults, and has no loops."""
        given = {None, *self.inputs, *self.outputs, *self.constants}
        in_setup, in_run = (
            dict.fromkeys(b for step in steps for b in step.buffers if b and b not in given)
            for steps in (self.setup, self.run)
        )
        derived = tuple(buffer for buffer in in_setup if buffer in in_run)
        temporaries = tuple(b for b in in_setup | in_run if (b in in_setup) != (b in in_run))
        faults = tuple(fault for part in self.parts for fault in part.faults)
        return Program(
            self.inputs, self.outputs, self.constants, derived, temporaries, (), (), faults
        )


def module_of(sequence: Sequence, target: Target) -> Module:
    program = sequence.program
    imports = [f"declare i64 @part{n}.ts_run(ptr, ptr, ptr)" for n in range(len(sequence.parts))]
    emitted = _emitted(sequence, {"ts_run": sequence.run}, imports)
    slots = _slots(program, program.temporaries)
    setup, run = (
        tuple(Call(s.part, s.entry, tuple(slots[b] if b else -1 for b in s.buffers)) for s in steps)
        for steps in (sequence.setup, sequence.run)
    )
    placed, _ = _placed(sequence, sequence.run)
    offsets = tuple(placed.get(each, 0) for each in program.temporaries)
    return replace(
        emitted.described(),
        code=compile_as_written(emitted.llvm_ir, target),
        calls=Calls(sequence.parts, setup, run, parameters_of(program.temporaries), offsets),
    )


def joined(sequence: Sequence, texts: abc.Sequence[str]) -> Emitted:
    """One self-contained LLVM module, given the LLVM IR of each part."""
    entries = {"ts_run": sequence.run}
    if sequence.program.derived:
        entries["ts_setup"] = sequence.setup
    private = [text.replace("define i64 @ts_", "define internal i64 @ts_") for text in texts]
    named = [_OWN_SYMBOL.sub(f"@part{n}.", text) for n, text in enumerate(private)]
    return _emitted(sequence, entries, named)


def _slots(program: Program, others: abc.Sequence[Buffer] = ()) -> dict[Buffer, int]:
    given = (*program.inputs, *program.outputs, *program.constants, *program.derived, *others)
    return {buffer: n for n, buffer in enumerate(given)}


def _placed(sequence: Sequence, steps: abc.Sequence[PlannedCall]) -> tuple[dict[Buffer, int], int]:
    temporaries = set(sequence.program.temporaries)
    used = [[b for b in step.buffers if b and b in temporaries] for step in steps]
    return arena.place(used, sequence.overwrites)


def _emitted(
    sequence: Sequence,
    entries: abc.Mapping[str, abc.Sequence[PlannedCall]],
    parts: abc.Sequence[str],
) -> Emitted:
    """The arena holds the temporaries first, and then the arena of whichever part is running."""
    program, texts, arena_bytes, thread_bytes = sequence.program, [], 0, 0
    slots = _slots(program)
    for name, steps in entries.items():
        offsets, end = _placed(sequence, steps)
        texts.append(_function(name, steps, sequence.parts, slots, offsets, end))
        for part in (sequence.parts[step.part] for step in steps):
            arena_bytes = max(arena_bytes, end + part.arena_bytes)
            thread_bytes = max(thread_bytes, part.thread_bytes)
    read = {buffer for step in sequence.run for buffer in step.buffers}
    setup_only = tuple(n for n, each in enumerate(program.constants) if each not in read)
    llvm_ir = "\n\n".join([*texts, *parts])
    return Emitted(program, llvm_ir, arena_bytes, thread_bytes, setup_only=setup_only)


def _function(
    name: str,
    steps: abc.Sequence[PlannedCall],
    parts: abc.Sequence[Module],
    slots: abc.Mapping[Buffer, int],
    offsets: abc.Mapping[Buffer, int],
    scratch: int,
) -> str:
    """An entry point that returns at the first fault.

    Each part numbers its faults from 1, so the number of faults in earlier parts is added.
    """
    faults_before = [0, *itertools.accumulate(len(part.faults) for part in parts)]
    lines = [
        f"%table = alloca [{max((len(step.buffers) for step in steps), default=0)} x ptr]",
        f"%scratch = getelementptr i8, ptr %arena, i64 {scratch}",
    ]
    for n, step in enumerate(steps):
        for place, buffer in enumerate(step.buffers):
            pointer = f"%b{n}.{place}" if buffer else "null"
            if buffer and buffer in slots:
                lines.append(f"{pointer}.at = getelementptr ptr, ptr %buffers, i64 {slots[buffer]}")
                lines.append(f"{pointer} = load ptr, ptr {pointer}.at")
            elif buffer:
                lines.append(f"{pointer} = getelementptr i8, ptr %arena, i64 {offsets[buffer]}")
            lines.append(f"%t{n}.{place} = getelementptr ptr, ptr %table, i64 {place}")
            lines.append(f"store ptr {pointer}, ptr %t{n}.{place}")
        callee = f"@part{step.part}.{step.entry}"
        lines.append(f"%r{n} = call i64 {callee}(ptr %table, ptr %scratch, ptr %pool)")
        if parts[step.part].faults:
            lines += [
                f"%fine{n} = icmp eq i64 %r{n}, 0",
                f"br i1 %fine{n}, label %next{n}, label %fault{n}",
                f"fault{n}:",
                f"%code{n} = add i64 %r{n}, {faults_before[step.part] << FAULT_INDEX_BITS}",
                f"ret i64 %code{n}",
                f"next{n}:",
            ]
    body = "\n  ".join([*lines, "ret i64 0"])
    # There is nothing to optimise, and LLVM's time grows faster than a function's length.
    signature = f"i64 @{name}(ptr %buffers, ptr %arena, ptr %pool) noinline nounwind optnone"
    return f"define {signature} {{\n  {body}\n}}"
