"""Decides which stages are not stored at all."""

import math
from collections.abc import Container

from tensorsched.ir.expr import Expr, Read, Var
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Definition
from tensorsched.sketch import costs
from tensorsched.sketch.work import Context

# A cap on the merged expression keeps the time for a long chain linear.
MOST_NODES = 300
# In operations for each element: what storing it costs, and what could still be a gain.
_STORING, _DOUBTFUL = 2.0, 64.0
# There, unrolled rows share most of the repeats, and one loop overlaps all reads and writes.
_STORING_IN_STENCILS = 16.0
# A guard costs something only in the tiles at an edge, unless it differs between lanes.
_GUARD, _GUARD_ON_LANES = 0.06, 2.0


def inline_stages(context: Context, spared: Container[int] = ()) -> None:
    stages = [number for number in context.state.stages() if number not in spared]
    for number in stages:
        if _is_inner(context, number) and _inlining_pays(context, number):
            context.stage(number).inline()
    # Where a value's uses have met again in one stage, as in x * tanh(x), nothing is repeated.
    for number in reversed(stages):
        if _is_inner(context, number) and _repeats(context, number) == 0:
            context.stage(number).inline()
    for number in stages:
        if _is_inner(context, number) and _has_epilogue(context, number):
            context.stage(number).inline()


def _is_inner(context: Context, number: int) -> bool:
    return number in context.state.plans and not context.state.is_output(number)


def _reads_of(producer: Definition, exprs: tuple[Expr, ...]) -> list[Read]:
    return [read for read in reads_in(exprs) if read.buffer in producer.outputs]


def _crosses_into_calls(context: Context, producer: Definition, consumer: Definition) -> bool:
    """Whether work that could be done once, at build time, would be done in every call."""
    early = [each.outputs[0] in context.constant for each in (producer, consumer)]
    expands = producer.outputs[0].size > 2 * sum(array.size for array in producer.inputs)
    return early == [True, False] and not expands


def _repeats(context: Context, number: int) -> float | None:
    """How many times more each element is worked out if inlined. None if it must not be."""
    producer = context.definition(number)
    if producer.reduction or producer.scan:
        return None
    evaluations, nodes = 0, producer.node_count
    consumers = [context.definition(each) for each in context.state.consumers(number)]
    for consumer in consumers:
        if consumer.node_count > MOST_NODES:  # Each of its many producers would search it.
            return None
        reads = _reads_of(producer, consumer.expressions)
        if consumer.node_count + len(reads) * nodes > MOST_NODES:
            return None
        if _crosses_into_calls(context, producer, consumer):
            return None
        places = {read.indices for read in reads}
        in_terms = consumer.reduction and _reads_of(producer, consumer.reduction.terms)
        evaluations += len(places) * (
            costs.points(consumer) if in_terms else consumer.outputs[0].size
        )
    return evaluations / max(math.prod(producer.shape), 1) - 1


def _inlining_pays(context: Context, number: int) -> bool:
    if (repeats := _repeats(context, number)) is None:
        return False
    producer = context.definition(number)
    consumers = [context.definition(each) for each in context.state.consumers(number)]
    extra = repeats * _cost_beyond_a_load(producer)
    # As the end of a reduction it is stored at no cost.
    is_epilogue = extra > 0 and any(_has_epilogue(context, x) for x in context.sources(number))
    if extra > _DOUBTFUL or (extra <= _STORING / 8 and not is_epilogue):
        return extra <= _DOUBTFUL
    is_stencil = not any(each.reduction for each in consumers) and len(consumers) == 1
    pays = extra <= (_STORING_IN_STENCILS if is_stencil else _STORING) and not is_epilogue
    return context.knob(number, "inline", [False, True], pays)


def _cost_beyond_a_load(producer: Definition) -> float:
    cost: float = max(costs.operations_per_point(producer) - 1, 0)
    for node in postorder(producer.results):
        if costs.is_guard(node):
            on_lanes = producer.axes and producer.axes[-1] in node.args[0].vars
            cost += _GUARD_ON_LANES if on_lanes else _GUARD
        elif isinstance(node, Read) and any(
            x.vars and not isinstance(x, Var) for x in node.indices
        ):
            cost += _GUARD  # such a read cannot be packed
    return cost


def _has_epilogue(context: Context, number: int) -> bool:
    """Whether a reduction's only consumer just finishes each total."""
    producer, consumers = context.definition(number), context.state.consumers(number)
    if not producer.reduction or len(consumers) != 1 or context.state.is_output(number):
        return False
    consumer = context.definition(consumers[0])
    if consumer.reduction or consumer.scan or _crosses_into_calls(context, producer, consumer):
        return False
    first, *others = _reads_of(producer, consumer.results)
    varying = [axis for axis in consumer.axes if axis.extent > 1]
    moving = [x for x in first.indices if x.lo != x.hi]
    return (
        all(read.indices == first.indices for read in others)
        and all(x.lo >= 0 and x.hi < n for x, n in zip(first.indices, producer.shape, strict=True))
        and len(moving) == len(varying)
        and set(moving) == set(varying)
        and producer.node_count + consumer.node_count <= 2 * MOST_NODES
    )
