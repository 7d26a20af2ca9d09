"""Makes a graph's module, which calls the modules of its kernels, its parts."""

import re
from collections import abc
from dataclasses import replace

from tensorsched.codegen.emit import Emitted
from tensorsched.codegen.glue import Glue
from tensorsched.codegen.module import Call, Calls, Module, answer_count, parameters_of
from tensorsched.codegen.native import compile_as_written, compile_object
from tensorsched.codegen.sequence import PlannedCall, Sequence
from tensorsched.codegen.sizing import SIZES, define_sizes, values_of_sizes
from tensorsched.codegen.text import Code, literal
from tensorsched.codegen.unit import ATTRIBUTES
from tensorsched.ir import index
from tensorsched.ir.expr import TRUE, Buffer, Expr
from tensorsched.ir.stmt import Program
from tensorsched.target import Target

_OWN_SYMBOL = re.compile(r"@(?!llvm\.)(?=\w)")
_ENTRY = re.compile(r"^define i64 (@ts_\w+\(.*\))( #0)?", re.MULTILINE)
_INLINED = 'attributes #1 = { alwaysinline nounwind "no-builtins" }'


def module_of(sequence: Sequence, texts: abc.Mapping[int, str], target: Target) -> Module:
    """`texts` has the LLVM IR of the parts that are inlined. The others are linked at load."""
    program, parts = sequence.program, []
    for n, part in enumerate(sequence.parts):
        if part.is_inlined:
            parts.append(_private(n, texts[n], part))
            continue
        parts.append(f"declare i64 @part{n}.ts_run(ptr, ptr, ptr)")
        parts += [f"declare i64 @part{n}.ts_sizes(ptr, ptr)"] if part.sizes else []
    emitted = _emitted(sequence, parts, TRUE, has_setup=False)
    slots = _slots(program, program.temporaries)
    # Only a straight line of calls can be run one by one.
    steps = sequence.calls if list(sequence.run) == sequence.calls else []
    setup, run = (
        tuple(Call(s.part, s.entry, tuple(slots[b] if b else -1 for b in s.buffers)) for s in each)
        for each in (sequence.setup, steps)
    )
    placed = {} if sequence.sizes else sequence.placement[0]
    offsets = tuple(placed.get(each, 0) for each in program.temporaries)
    compiled = compile_object if sequence.uses.lasting or texts else compile_as_written
    return replace(
        emitted.described(),
        code=compiled(emitted.llvm_ir, target),
        calls=Calls(sequence.parts, setup, run, parameters_of(program.temporaries), offsets),
    )


def joined(sequence: Sequence, texts: abc.Sequence[str], guard: Expr) -> Emitted:
    """One self-contained LLVM module, given the LLVM IR of each part."""
    parts = [_private(n, *pair) for n, pair in enumerate(zip(texts, sequence.parts, strict=True))]
    emitted = _emitted(sequence, parts, guard, has_setup=bool(sequence.program.derived))
    return emitted if guard is TRUE else replace(emitted, condition=str(guard))


def _private(number: int, text: str, part: Module) -> str:
    """A part's text with names of its own. An entry is inlined only where its call says so."""
    if part.is_inlined:
        text = _ENTRY.sub(r'define i64 \1 "no-builtins"', text).replace(" #0 {", " #1 {")
    text = text.replace("define i64 @ts_", "define internal i64 @ts_")
    return _OWN_SYMBOL.sub(f"@part{number}.", text)


def _slots(program: Program, others: abc.Sequence[Buffer] = ()) -> dict[Buffer, int]:
    given = (*program.inputs, *program.outputs, *program.constants, *program.derived, *others)
    return {buffer: n for n, buffer in enumerate(given)}


def _emitted(sequence: Sequence, parts: abc.Sequence[str], guard: Expr, has_setup: bool) -> Emitted:
    """The arena holds the temporaries first, and then the arena of whichever part is running."""
    program, slots = sequence.program, _slots(sequence.program)
    offsets, end = sequence.placement
    texts = [Glue(sequence, slots, offsets, end).entry("ts_run", sequence.run)]
    # Calls with local sizes take what more they need from the heap.
    steady = [call for call in sequence.calls if not sequence.latest_size(call.sizes)]
    fixed = [] if sequence.sizes else [(end, steady)]
    if sequence.sizes:
        texts.append(_sizes_function(sequence, steady, end, guard))
    if has_setup:
        offsets, end = sequence.placed([x.buffers for x in sequence.setup], {*program.temporaries})
        texts.append(Glue(sequence, slots, offsets, end).entry("ts_setup", sequence.setup))
        fixed.append((end, list(sequence.setup)))
    arena_bytes = thread_bytes = 0
    for end, calls in fixed:
        called = [sequence.parts[call.part] for call in calls]
        arena_bytes = max(arena_bytes, end + max((x.arena_bytes for x in called), default=0))
        thread_bytes = max([thread_bytes, *(x.thread_bytes for x in called)])
    read = {buffer for used in sequence.uses.steps for buffer in used}
    setup_only = tuple(n for n, each in enumerate(program.constants) if each not in read)
    attributes = [ATTRIBUTES, _INLINED] if sequence.uses.lasting else []
    llvm_ir = "\n\n".join([*texts, *parts, *attributes])
    return Emitted(program, llvm_ir, arena_bytes, thread_bytes, setup_only=setup_only)


def _sizes_function(
    sequence: Sequence, calls: abc.Sequence[PlannedCall], temporary_bytes: int, guard: Expr
) -> str:
    """Asks each part what it needs, and adds the most that any does to the graph's own."""
    values = values_of_sizes(code := Code(), SIZES, sequence.sizes)
    status, scratch = literal(0), [literal(0)] * 2
    answers = code.alloca(8 * max(map(answer_count, sequence.parts), default=2))
    table = code.alloca(8 * max((len(call.sizes) for call in calls), default=0))
    for number, sizes in dict.fromkeys((call.part, tuple(call.sizes)) for call in calls):
        part = sequence.parts[number]
        own = [literal(part.arena_bytes), literal(part.thread_bytes)]
        for n, size in enumerate(sizes):
            code.do(f"store {values(size)}, {code.offset(table, 'i64', n)}")
        if sizes:
            refusal = code.call(f"part{number}.ts_sizes", status, table, answers)
            status = code.binary("or", status, refusal)
            own = [code.let(f"load i64, {code.offset(answers, 'i64', n)}", "i64") for n in (0, 1)]
        scratch = [code.call("llvm.smax", a, a, b) for a, b in zip(scratch, own, strict=True)]
    scratch[0] = code.binary("add", scratch[0], values(index.as_index(temporary_bytes)))
    return define_sizes(values, sequence.program, scratch, status, guard)
