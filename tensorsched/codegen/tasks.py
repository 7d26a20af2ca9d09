"""Emits the code by which threads share the trips of a loop, each taking runs of them."""

from collections.abc import Sequence

from tensorsched.codegen import heap
from tensorsched.codegen.text import Code, Val, literal
from tensorsched.ir.control import Loop

_CLOSURE, _BEGIN, _END = Val("%closure", "ptr"), Val("%begin", "i64"), Val("%end", "i64")


def shared(
    code: Code,
    name: str,
    given: Sequence[Val],
    pool: Val,
    loop: Loop,
    bounds: Sequence[Val],
    blocks: int,
) -> tuple[str, Val]:
    """Runs the loop, and gives the text of its task and the fault word.

    The function `name` takes `given`, a heap of so many `blocks`, a pool, a start and a stop. While
    threads share the loop, that pool has one thread, so the kernels inside do not ask for more.
    """
    assert loop.least_shared is not None
    start, stop = bounds
    distance = code.binary("sub", *((stop, start) if loop.step > 0 else (start, stop)))
    trips = code.binary("sdiv", code.binary("add", distance, abs(loop.step) - 1), abs(loop.step))
    pays = code.compare("icmp sge", trips, loop.least_shared)
    share, alone = code.let(f"load ptr, {pool}", "ptr"), code.alloca(16)
    code.do(f"store {share}, {alone}")
    code.do(f"store i64 1, {code.offset(alone, 'i64', 1)}")
    fields = [literal(0), start, code.select(pays, alone, pool), *given]
    closure = code.alloca(8 * len(fields))
    for n, value in enumerate(fields):
        code.do(f"store {value}, {code.offset(closure, 'i64', n)}")
    with code.only_if(pays):
        code.do(f"call void {share.text}({pool}, ptr @{name}.task, {closure}, {trips})")
    with code.only_if(code.binary("xor", pays, 1)):
        code.do(f"call void @{name}.task({closure}, i64 0, {trips}, i64 0)")
    return _task(name, fields[1:], loop.step, blocks), code.let(f"load i64, {closure}", "i64")


def _task(name: str, fields: Sequence[Val], step: int, blocks: int) -> str:
    """The closure has the fault word, and then the fields."""
    code = Code()
    first, pool, *given = (
        code.let(f"load {each.type}, {code.offset(_CLOSURE, 'i64', n)}", each.element)
        for n, each in enumerate(fields, 1)
    )
    bounds = (code.binary("add", first, code.binary("mul", x, step)) for x in (_BEGIN, _END))
    with heap.table(code, blocks) as table:
        fault = code.call(name, literal(0), *given, table, pool, *bounds)
    with code.only_if(code.compare("icmp ne", fault, 0), unlikely=True):
        code.let(f"atomicrmw umax {_CLOSURE}, {fault} monotonic", "i64")
    code.do("ret void")
    head = f"define internal void @{name}.task({_CLOSURE}, {_BEGIN}, {_END}, i64 %slot) noinline #0"
    return f"{head} {{\n{code}\n}}"
