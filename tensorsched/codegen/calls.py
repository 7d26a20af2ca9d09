"""Emits a graph's module, which only calls the modules of its kernels, its parts, in turn."""

import itertools
import re
from collections import abc
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorsched.caching import cached_property
from tensorsched.codegen import arena
from tensorsched.codegen.emit import Emitted
from tensorsched.codegen.module import Call, Calls, Module, answer_count, parameters_of
from tensorsched.codegen.native import compile_as_written
from tensorsched.codegen.sizing import SIZES, define_sizes, values_of_sizes
from tensorsched.codegen.text import Code, Val, literal
from tensorsched.codegen.values import Values
from tensorsched.ir import index
from tensorsched.ir.expr import TRUE, Buffer, Expr, SizeVar
from tensorsched.ir.stmt import FAULT_INDEX_BITS, Program
from tensorsched.target import Target

_OWN_SYMBOL = re.compile(r"@(?!llvm\.)(?=\w)")
_BUFFERS, _ARENA, _NULL = Val("%buffers", "ptr"), Val("%arena", "ptr"), Val("null", "ptr")


class PlannedCall(NamedTuple):
    """A call of one part's entry point, with the buffer for each of its slots."""

    part: int
    entry: str
    buffers: abc.Sequence[Buffer | None]
    sizes: abc.Sequence[Expr] = ()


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
    sizes: tuple[SizeVar, ...] = ()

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
            self.inputs,
            self.outputs,
            self.constants,
            derived,
            temporaries,
            (),
            (),
            faults,
            self.sizes,
        )

    @cached_property
    def placement(self) -> tuple[dict[Buffer, int], int]:
        """Where each temporary of `run` starts in the arena, and where the last of them ends."""
        return _placed(self, self.run)


def module_of(sequence: Sequence, target: Target) -> Module:
    program = sequence.program
    imports = [f"declare i64 @part{n}.ts_run(ptr, ptr, ptr)" for n in range(len(sequence.parts))]
    imports += [
        f"declare i64 @part{n}.ts_sizes(ptr, ptr)" for n, x in enumerate(sequence.parts) if x.sizes
    ]
    emitted = _emitted(sequence, {"ts_run": sequence.run}, imports, TRUE)
    slots = _slots(program, program.temporaries)
    setup, run = (
        tuple(Call(s.part, s.entry, tuple(slots[b] if b else -1 for b in s.buffers)) for s in steps)
        for steps in (sequence.setup, sequence.run)
    )
    placed = {} if sequence.sizes else sequence.placement[0]
    offsets = tuple(placed.get(each, 0) for each in program.temporaries)
    return replace(
        emitted.described(),
        code=compile_as_written(emitted.llvm_ir, target),
        calls=Calls(sequence.parts, setup, run, parameters_of(program.temporaries), offsets),
    )


def joined(sequence: Sequence, texts: abc.Sequence[str], guard: Expr) -> Emitted:
    """One self-contained LLVM module, given the LLVM IR of each part."""
    entries = {"ts_run": sequence.run}
    if sequence.program.derived:
        entries["ts_setup"] = sequence.setup
    private = [text.replace("define i64 @ts_", "define internal i64 @ts_") for text in texts]
    named = [_OWN_SYMBOL.sub(f"@part{n}.", text) for n, text in enumerate(private)]
    emitted = _emitted(sequence, entries, named, guard)
    return emitted if guard is TRUE else replace(emitted, condition=str(guard))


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
    guard: Expr,
) -> Emitted:
    """The arena holds the temporaries first, and then the arena of whichever part is running."""
    program, texts, arena_bytes, thread_bytes = sequence.program, [], 0, 0
    slots = _slots(program)
    for name, steps in entries.items():
        offsets, end = _placed(sequence, steps)
        is_sized = name == "ts_run" and bool(sequence.sizes)
        texts.append(_function(name, steps, sequence, slots, offsets, end, is_sized))
        if is_sized:
            texts.append(_sizes_function(sequence, end, guard))
            continue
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
    sequence: Sequence,
    slots: abc.Mapping[Buffer, int],
    offsets: abc.Mapping[Buffer, int],
    scratch: int,
    is_sized: bool,
) -> str:
    """An entry point that returns at the first fault.

    Each part numbers its faults from 1, so the number of faults in earlier parts is added.
    """
    code, parts, values = Code(), sequence.parts, None
    faults_before = [0, *itertools.accumulate(len(part.faults) for part in parts)]

    def slot(number: int) -> Val:
        return code.let(f"load ptr, {code.offset(_BUFFERS, 'ptr', number)}", "ptr")

    def in_arena(offset: int) -> Val:
        return code.offset(_ARENA, "i8", values.extent(offset) if values else offset)

    if is_sized:
        values = values_of_sizes(code, slot(len(slots)), sequence.sizes)
    table = code.alloca(8 * max((len(step.buffers) + 1 for step in steps), default=0))
    size_tables, own_arena = _size_tables(values, steps) if values else {}, in_arena(scratch)
    for step in steps:
        pointers = [
            _NULL if b is None else slot(slots[b]) if b in slots else in_arena(offsets[b])
            for b in step.buffers
        ]
        pointers += [size_tables[tuple(step.sizes)]] if step.sizes else []
        for place, pointer in enumerate(pointers):
            code.do(f"store {pointer}, {code.offset(table, 'ptr', place)}")
        callee = f"part{step.part}.{step.entry}"
        fault = code.call(callee, literal(0), table, own_arena, "ptr %pool")
        if parts[step.part].faults:
            with code.only_if(code.compare("icmp ne", fault, 0)):
                before = faults_before[step.part] << FAULT_INDEX_BITS
                code.do(f"ret {code.binary('add', fault, before)}")
                code.start(code.name("unreached"))
    code.do("ret i64 0")
    # There is nothing to optimise, and LLVM's time grows faster than a function's length.
    signature = f"i64 @{name}({_BUFFERS}, {_ARENA}, ptr %pool) noinline nounwind optnone"
    return f"define {signature} {{\n{code}\n}}"


def _size_tables(values: Values, steps: abc.Sequence[PlannedCall]) -> dict[tuple[Expr, ...], Val]:
    """A table for each list of sizes that some part is given."""
    code, tables = values.code, {}
    for sizes in dict.fromkeys(tuple(step.sizes) for step in steps if step.sizes):
        tables[sizes] = code.alloca(8 * len(sizes))
        for n, size in enumerate(sizes):
            code.do(f"store {values(size)}, {code.offset(tables[sizes], 'i64', n)}")
    return tables


def _sizes_function(sequence: Sequence, temporary_bytes: int, guard: Expr) -> str:
    """Asks each part what it needs, and adds the most that any does to the graph's own."""
    values = values_of_sizes(code := Code(), SIZES, sequence.sizes)
    tables, status, scratch = _size_tables(values, sequence.run), literal(0), [literal(0)] * 2
    answers = code.alloca(8 * max(map(answer_count, sequence.parts), default=2))
    for number, sizes in dict.fromkeys((step.part, tuple(step.sizes)) for step in sequence.run):
        part = sequence.parts[number]
        own = [literal(part.arena_bytes), literal(part.thread_bytes)]
        if sizes:
            refusal = code.call(f"part{number}.ts_sizes", status, tables[sizes], answers)
            status = code.binary("or", status, refusal)
            own = [code.let(f"load i64, {code.offset(answers, 'i64', n)}", "i64") for n in (0, 1)]
        scratch = [code.call("llvm.smax", a, a, b) for a, b in zip(scratch, own, strict=True)]
    scratch[0] = code.binary("add", scratch[0], values(index.as_index(temporary_bytes)))
    return define_sizes(values, sequence.program, scratch, status, guard)
