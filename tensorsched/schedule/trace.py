"""Steps as JSON: `[primitive, *arguments]`. Logs hold these, so their meaning never changes.

A stage or a tensor is its number, and a loop is `[stage, number]`. Stages count in the order of
their definitions and then of the steps that add them; a stage's loops count its axes, its reduce
axes, then those that steps make; tensors count as the stages first read or write them.

`["specialize", ranges, steps]` adds a version. A range is `[size, least, most]`, and sizes count as
the stages first use them.
"""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import BLOCK_INDICES, THREAD_INDICES
from tensorsched.language.definition import Array
from tensorsched.schedule import dataflow, gpu, loops, online, operands, partials, versions
from tensorsched.schedule.custom_instruction import Instruction
from tensorsched.schedule.instruction_set import instruction_named
from tensorsched.schedule.layout import Digit
from tensorsched.schedule.legality import verify
from tensorsched.schedule.plan import Loop
from tensorsched.schedule.state import Ranges, State

# The kinds of argument that are one of a few words.
_WORDS: dict[str, tuple[str, ...]] = {
    "scope": ("local", "shared", "global", "warp"),
    "stored type": (operands.AS_IT_IS, *operands.STORED_TYPES),
    "GPU index": (*BLOCK_INDICES, *THREAD_INDICES),
}

SPECIALIZE = "specialize"
# Each primitive, and the kinds of its arguments.
PRIMITIVES: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "split": (loops.split, ("loop", "count")),
    "split_into": (loops.split_into, ("loop", "count")),
    "fuse": (loops.fuse, ("loops",)),
    "reorder": (loops.reorder, ("loops",)),
    "vectorize": (loops.vectorize, ("loop",)),
    "unroll": (loops.unroll, ("loop",)),
    "parallel": (loops.parallel, ("loop",)),
    "tensorize": (loops.tensorize, ("loop", "instruction")),
    "prefetch": (loops.prefetch, ("tensor", "loop", "count")),
    "stream": (loops.stream, ("stage",)),
    "inline": (dataflow.inline, ("stage",)),
    "expand": (dataflow.expand, ("stage",)),
    "compute_at": (dataflow.compute_at, ("stage", "loop")),
    "compute_root": (dataflow.compute_root, ("stage",)),
    "store_at": (dataflow.store_at, ("stage", "loop")),
    "cache_read": (dataflow.cache_read, ("tensor", "scope", "layout", "readers")),
    "cache_operand": (operands.cache_operand, ("stage", "tensors", "stored type", "layout")),
    "cache_write": (dataflow.cache_write, ("stage", "scope")),
    "rfactor": (partials.rfactor, ("loop or loops",)),
    "online_softmax": (online.online_softmax, ("stage", "count")),
    "online_softmax_by_term": (online.online_softmax_by_term, ("stage",)),
    "bind": (gpu.bind, ("loop", "GPU index")),
    "store_in": (gpu.store_in, ("stage", "scope")),
    "pad_rows": (gpu.pad_rows, ("stage", "count")),
    "double_buffer": (gpu.double_buffer, ("stage",)),
    "pipeline": (gpu.pipeline, ("stage", "depth")),
    "swizzle": (gpu.swizzle, ("stage",)),
    "bulk_copy": (gpu.bulk_copy, ("stage",)),
}


def take_step(state: State, name: str, *arguments: Any) -> Any:
    """Apply a primitive and record it, or refuse it and change nothing."""
    return replay_step(state, [name, *(_encode(state, each) for each in arguments)])


def replay_step(state: State, step: Any) -> Any:
    if len(state.trace) >= limits.TRACE_STEPS:
        raise ScheduleError(f"a schedule may have {limits.TRACE_STEPS:,} steps. Use fewer.")
    if isinstance(step, list | tuple) and step[:1] in ([SPECIALIZE], (SPECIALIZE,)):
        return _replay_version(state, step)
    name, arguments = decode_step(state, step)
    with state.all_or_nothing():
        result = PRIMITIVES[name][0](state, *arguments)
        verify(state, state.finish_step())
    state.trace.append([name, *(_encode(state, each) for each in arguments)])
    return result


def _replay_version(state: State, step: Any) -> State:
    _, given, steps = _items(step, "specialize with its ranges and its steps", 3, 3)
    listed, ranges = [], {}
    for each in _items(given, "a list of ranges", least=1):
        size, least, most = _items(each, "a size and its range", 3, 3)
        name = state.sizes[_number(size, "a size", 0, len(state.sizes) - 1)].name
        ranges[name] = _number(least, "a size's least", 0), _number(most, "its most", least)
        listed.append([size, least, most])
    version = versions.specialize(state, ranges)
    try:
        replay(version, steps)
    except ScheduleError:
        state.versions.pop()
        raise
    # The step holds the version's own list, so it follows the steps that are taken later.
    state.trace.append([SPECIALIZE, listed, version.trace])
    return version


def specialize(state: State, ranges: Ranges) -> State:
    numbers = {size.name: n for n, size in enumerate(state.sizes)}
    for name in ranges.keys() - numbers.keys():
        raise ScheduleError(f"no stage has the size {quote(name)}. Name one of: {state.sizes}.")
    return _replay_version(state, [SPECIALIZE, [[numbers[x], *ranges[x]] for x in ranges], []])


def replay(state: State, trace: Any) -> None:
    if not isinstance(trace, list | tuple) or len(trace) > limits.TRACE_STEPS:
        raise ScheduleError(
            f"a trace is a list of up to {limits.TRACE_STEPS:,} steps, as Schedule.trace gives."
        )
    for number, step in enumerate(trace, 1):
        try:
            replay_step(state, step)
        except ScheduleError as error:
            raise ScheduleError(f"step {number} of the trace does not fit: {error}") from None


def _encode(state: State, value: Any) -> Any:
    if isinstance(value, Loop):
        return [value.stage, value.number]
    if isinstance(value, Array):
        return state.array_numbers[value]
    if isinstance(value, Instruction):
        return value.name
    return [_encode(state, each) for each in value] if isinstance(value, list | tuple) else value


def decode_step(state: State, step: Any) -> tuple[str, list[Any]]:
    name, *given = _items(step, "a step", least=1)
    if not isinstance(name, str) or name not in PRIMITIVES:
        raise _unexpected(name, f"one of {', '.join(PRIMITIVES)}")
    kinds = PRIMITIVES[name][1]
    if len(given) != len(kinds):
        raise _unexpected(given, f"the arguments of {name}: {', '.join(kinds)}")
    return name, [_decode(state, kind, value) for kind, value in zip(kinds, given, strict=True)]


def _decode(state: State, kind: str, value: Any) -> Any:
    if kind == "count":
        return _number(value, "a size or a distance", 1)
    if kind == "depth":
        return _number(value, "a pipeline's depth", 1, limits.PIPELINE_DEPTH)
    if kind == "stage":
        return live_stage(state, _number(value, "a stage", 0, len(state.stage_names) - 1))
    if kind == "readers":
        return [_reader(state, each) for each in _items(value, "a list of stages and axes")]
    if kind == "tensor":
        return state.arrays[_number(value, "a tensor", 0, len(state.arrays) - 1)]
    if kind == "tensors":
        return [_decode(state, "tensor", x) for x in _items(value, "a list of tensors", least=1)]
    if kind == "loop or loops":
        is_list = isinstance(_items(value, "a loop", least=1)[0], list | tuple)
        return _decode(state, "loops" if is_list else "loop", value)
    if kind == "loop":
        return _loop(state, value)
    if kind == "loops":
        found = [_loop(state, each) for each in _items(value, "a list of loops", least=1)]
        if len(set(found)) < len(found) or len({loop.stage for loop in found}) > 1:
            names = ", ".join(map(state.describe, found))
            raise ScheduleError(f"got {names}. Name loops of one stage, and each once.")
        return found
    if kind in _WORDS:
        if value not in _WORDS[kind]:
            raise _unexpected(value, f"a {kind}: {', '.join(_WORDS[kind])}")
        return value
    if kind == "layout":
        digits = [_items(each, "a digit", 3, 3) for each in _items(value, "a layout")]
        return [Digit(*map(_number, digit, ["a digit"] * 3, (0, 1, 0))) for digit in digits]
    return instruction_named(value)


def live_stage(state: State, stage: int) -> int:
    if stage not in state.plans:
        name = quote(state.stage_names[stage])
        raise ScheduleError(f"{name} {state.removal_notes[stage]}. Schedule its consumers instead.")
    return stage


def _loop(state: State, value: Any) -> Loop:
    stage, number = _items(value, "a loop", 2, 2)
    plan = state.plans[_decode(state, "stage", stage)]
    loop = plan.history[_number(number, "a loop", 0, len(plan.history) - 1)]
    if loop not in plan.loops:
        names = ", ".join(quote(each.name) for each in plan.loops) or "none"
        note = state.removal_notes.get(loop, "was fused")
        raise ScheduleError(f"{state.describe(loop)} {note}. Its loops are now: {names}.")
    return loop


def _reader(state: State, value: Any) -> int | Loop:
    """A stage, or one of its declared axes. That may have been split or fused since."""
    is_axis = isinstance(value, list | tuple)
    stage, number = _items(value, "an axis", 2, 2) if is_axis else (value, 0)
    plan = state.plans[_decode(state, "stage", stage)]
    if not is_axis:
        return plan.stage
    loop = plan.history[_number(number, "a loop", 0, len(plan.history) - 1)]
    if loop not in (*plan.axes, *plan.reduce_axes):
        raise ScheduleError(
            f"{state.describe(loop)} does not index a read. Name one of .axes or .reduce_axes."
        )
    return loop


def _number(value: Any, what: str, least: int, most: int = limits.TENSOR_ELEMENTS) -> int:
    if type(value) is not int or not least <= value <= most:
        raise _unexpected(value, f"{what}: a whole number from {least} to {most:,}")
    return value


def _items(value: Any, what: str, least: int = 0, most: int = limits.STAGES) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or not least <= len(value) <= most:
        raise _unexpected(value, what)
    return value


def _unexpected(value: Any, wanted: str) -> ScheduleError:
    return ScheduleError(f"got {reprlib.repr(value)}, and expected {wanted}.")
