"""Inlining: decides which stages are never stored, but computed where they are read.

An element-wise stage is inlined if computing it again at each read costs less than storing it. A
reduction is merged with a consumer that only finishes each total, which is called its *epilogue*.

    e[i, j] = exp(x[i, j])
    y[i, j] = e[i, j] + 1                   y[i, j] = exp(x[i, j]) + 1

    c[i, j] = sum(A[i, k] * B[k, j])        total = sum(A[i, k] * B[k, j])
    y[i, j] = max(c[i, j], 0)               y[i, j] = max(total, 0)

If a matmul read `e`, it would compute each `exp` once for every column, so there `e` stays stored.
Outputs and scans are never inlined. Nor is a stage that would make its consumer's expression too
large, or one that reads only constants and can run once at build time. But a stage that widens the
operand of a product always is, so that narrow weights stay narrow in memory.

Inlining moves a stage's reads to where its consumers run. If an update has overwritten that array
by then, the update needs a copy of all of it. So a small reader of an update's base stays stored.
"""

import math
from collections import defaultdict
from collections.abc import Container, Sequence

from tensorsched.ir.borders import is_choice
from tensorsched.ir.expr import Expr, Read, Var, is_op
from tensorsched.ir.operators import MATH_FUNCTIONS
from tensorsched.ir.walk import postorder, reads_in, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.overlaps import is_in_step, may_write_over, reshaped_from
from tensorsched.language.ranges import is_unbounded
from tensorsched.lowering import costs
from tensorsched.lowering.setup import is_better_inlined, is_cheap, widens
from tensorsched.lowering.storage import MOST_CHANNELS
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule.operands import factors_of
from tensorsched.sketch.column_reductions import needs_whole_rows
from tensorsched.sketch.context import Context
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.maps import is_stencil, load_cost
from tensorsched.sketch.pipeline_tiles import cycles_per_byte
from tensorsched.sketch.scans import is_one_row
from tensorsched.sketch.stage_loops import stride_in
from tensorsched.sketch.updates import vector_axis

# The size of a merged expression is capped, so that a long chain is scheduled in linear time.
MAX_NODES = 300

# These are hand-set estimates, in operations for each element of the producer.
# What it costs to store an element and load it again.
_STORE_COST = 2.0
# A stencil tolerates more repetition, because its unrolled rows share most of it, and because a
# single loop overlaps all the reads and writes.
_STORE_COST_IN_STENCILS = 16.0
# A large stage that no group can keep in a cache goes to memory and back.
_STORE_COST_IN_MEMORY = 24.0
# Up to the first extra cost a stage is always inlined, and above the second never. Between them,
# the tuner may try both.
_SURELY_CHEAP, _SURELY_COSTLY = _STORE_COST / 8, 64.0
# The tuner may inline a stage at the root if that costs at most this many times what it saves.
_ROOT_TOLERANCE = 2
# A guard costs something only in the edge tiles, unless it differs between the lanes of a vector.
_GUARD_COST, _LANE_GUARD_COST = 0.06, 2.0
# A gather loads its lanes one by one.
_GATHER_COST = 16.0
# An update or a scan that is not vectorized would do more operations than this faster in a stage
# that is, if it has enough points.
_SCALAR_OPERATIONS, _LEAST_VECTORIZED_POINTS = 3, 64


def inline_stages(context: Context, kept: Container[int] = ()) -> None:
    """Inline every stage for which that pays, except those in `kept`."""
    stages = [number for number in context.state.stages() if number not in kept]
    writes = _Writes(context)

    def is_free(number: int) -> bool:
        if not _is_intermediate(context, number) or writes.need_stored(number):
            return False
        return not _ends_an_epilogue(context, number)

    # The rules for products keep an operand narrow, and convert it where that suits them best.
    has_narrow = any(array.dtype.bytes < 4 for array in context.state.arrays)
    for number in (
        _unpacking_stages(context, stages) if has_narrow and not context.target.gpu else ()
    ):
        is_wider = is_free(number) and widens(context.definition(number))
        if is_wider and recomputations(context, number) is not None:
            context.stage(number).inline()
    for number in stages:
        if is_free(number) and _inlining_pays(context, number):
            context.stage(number).inline()
    # In `x * tanh(x)`, the first sweep saw two consumers of `x`. Now that they are one stage,
    # inlining `x` repeats nothing.
    for number in reversed(stages):
        is_once = is_free(number) and recomputations(context, number) == 0
        if is_once and not _is_slower_inlined(context, number):
            context.stage(number).inline()
    for number in stages:
        if is_free(number) and _has_epilogue(context, number):
            context.stage(number).inline()


def inline_at_the_root(context: Context, number: int) -> bool:
    """Inlines a stage that no consumer has taken in, if storing all of it would cost more.

    `inline_stages` assumes that a stored stage stays in a cache, but here it does not.
    """
    producer, target = context.definition(number), context.target
    size = sum(array.bytes for array in producer.outputs)
    if size <= target.l2_bytes * target.threads or not context.can_attach(number):
        return False
    consumers = [context.definition(each) for each in context.state.consumers(number)]
    if any(each.update or each.scan_var or is_contraction(each) for each in consumers):
        return False
    if (repeats := recomputations(context, number)) is None or context.has_updates:
        return False

    # The consumers' loops were chosen for reads that run along the stage's last axis.
    lanes = lanes_for(producer, target)
    if any(stride_in(x, producer.axes[-1]) not in (0, 1, None) for x in reads_in(producer.results)):
        return False

    def traffic(array: Array) -> float:
        return array.bytes * float(cycles_per_byte(array.bytes, target))

    extra = repeats * _cost_beyond_a_load(producer)
    extra += sum(_cost_of_shuffles(context, producer, each) for each in consumers)
    added = extra * math.prod(producer.shape) / lanes / costs.PER_CYCLE
    for array in producer.inputs:
        source = context.state.producers.get(array)
        is_private = source is not None and context.state.consumers(source) == [number]
        # A private producer could have been attached to this stage, and will now be stored.
        added += traffic(array) * (len(consumers) - 1 + 3 * is_private)
    saved = sum(map(traffic, producer.outputs)) * (2 + len(consumers))
    if added > _ROOT_TOLERANCE * saved or not context.knob(
        number, "inline", [False, True], added < saved
    ):
        return False
    context.stage(number).inline()
    return True


def _is_intermediate(context: Context, number: int) -> bool:
    state = context.state
    return number in state.plans and not (
        state.is_output(number) or state.is_written_in_place(number)
    )


class _Writes:
    """The updates of a computation, by the arrays that they could overwrite."""

    def __init__(self, context: Context) -> None:
        self._context, state = context, context.state
        self._order = {number: n for n, number in enumerate(state.stages())}
        self._updates: defaultdict[Array, list[int]] = defaultdict(list)
        for start in self._order:
            update, copy = state.update_started_by(start), start
            while update is not None and (source := reshaped_from(context.definition(copy))):
                self._updates[source].append(update)
                if (copy := state.producers.get(source, -1)) < 0:
                    break

    def need_stored(self, number: int) -> bool:
        context = self._context
        producer, consumers = context.definition(number), context.state.consumers(number)
        for consumer in map(context.definition, consumers):
            # A scan along rows has a row in each lane, so it transposes each of its reads.
            is_across = consumer.axes and consumer.scan_var is consumer.axes[-1]
            if is_across and is_stencil(producer):
                return True
            # A sparse product reads rows that its data picks, so it cannot pack them itself.
            if any(map(is_unbounded, consumer.reduce_axes)) and _transposes(producer):
                return True
            is_scalar = is_one_row(consumer) or (consumer.update and vector_axis(consumer) is None)
            is_costly = is_scalar and costs.arithmetic(producer.results) > _SCALAR_OPERATIONS
            if is_costly and costs.points(consumer) >= _LEAST_VECTORIZED_POINTS:
                return True
        for array in producer.inputs:
            for update in self._updates.get(array, ()):
                is_late = any(self._order[x] > self._order[update] for x in consumers)
                if is_late and 2 * producer.outputs[0].size <= array.size:
                    return True
                if update in consumers and self._has_hazard(producer, update, array):
                    return True
        return False

    def _has_hazard(self, producer: Definition, update: int, array: Array) -> bool:
        stage = self._context.definition(update)
        places = (
            dict(zip(producer.axes, read.indices, strict=True))
            for read in _reads_of(producer, stage.expressions)
        )
        inlined = [x for place in places for x in substitute(producer.expressions, place)]
        return not may_write_over(stage, array, inlined)


def _ends_an_epilogue(context: Context, number: int) -> bool:
    """Whether a stage rounds a product's totals to bytes, and its consumer could not go on there.

    Inlining it would then store the totals, which take four times the bytes.
    """
    stage, consumers = context.definition(number), context.state.consumers(number)
    if not stage.is_map or stage.outputs[0].dtype.bits != 8:
        return False

    def totals_read_by(reader: int) -> bool:
        sources = (
            x for x in context.producers(reader) if _multiplies_integers(context.definition(x))
        )
        return any(_has_epilogue(context, source) for source in sources)

    if not totals_read_by(number):
        return False
    consumer = context.definition(consumers[0])
    reads = _reads_of(stage, consumer.expressions)
    is_in_order = consumer.is_map and all(is_in_step(read, consumer) for read in reads)
    return len(consumers) > 1 or not is_in_order or totals_read_by(consumers[0])


def _multiplies_integers(stage: Definition) -> bool:
    return bool(
        stage.reduction and stage.outputs[0].dtype.is_integer and factors_of(stage.reduction)
    )


def _transposes(stage: Definition) -> bool:
    last = stage.axes[-1:] if stage.is_map else ()
    return any(stride_in(x, axis) not in (0, 1) for axis in last for x in reads_in(stage.results))


def _reads_of(producer: Definition, exprs: tuple[Expr, ...]) -> list[Read]:
    return [read for read in reads_in(exprs) if read.buffer in producer.outputs]


def _unpacking_stages(context: Context, stages: Sequence[int]) -> list[int]:
    """The cheap stages that read only constants, or that lead only to sums of products."""
    found: dict[int, None] = {}

    def takes_narrow(number: int) -> bool:
        reduction = context.definition(number).reduction
        return number in found or bool(reduction and factors_of(reduction))

    for number in reversed(stages):
        stage, consumers = context.definition(number), context.state.consumers(number)
        is_operand = bool(consumers) and all(map(takes_narrow, consumers))
        if (is_operand or stage.outputs[0] in context.constant) and is_cheap(stage):
            found[number] = None
    return list(reversed(found))


def _moves_work_into_calls(context: Context, producer: Definition, consumer: Definition) -> bool:
    """Whether work that could be done once, at build time, would be done in every call."""
    loses_constant = (
        producer.outputs[0] in context.constant and consumer.outputs[0] not in context.constant
    )
    return loses_constant and not is_better_inlined(producer)


def recomputations(context: Context, number: int) -> float | None:
    """How many extra times inlining would compute each element, or None if it is ruled out."""
    producer = context.definition(number)
    if not producer.is_map:
        return None
    evaluations, nodes = 0, producer.node_count
    consumers = [context.definition(each) for each in context.state.consumers(number)]
    for consumer in consumers:
        # This is tested first, since searching a huge consumer for each producer is quadratic.
        if consumer.node_count > MAX_NODES:
            return None
        reads = _reads_of(producer, consumer.expressions)
        if consumer.node_count + len(reads) * nodes > MAX_NODES:
            return None
        if _moves_work_into_calls(context, producer, consumer):
            return None
        places = {read.indices for read in reads}
        # A map unrolls its channels, which then share what does not depend on them.
        used = {var for read in reads for var in read.vars}
        shared = [x.extent for x in consumer.axes if x.extent <= MOST_CHANNELS and x not in used]
        elements = math.prod(consumer.shape) // (max([*shared, 1]) if consumer.is_map else 1)
        in_terms = consumer.reduction and _reads_of(producer, consumer.reduction.terms)
        evaluations += len(places) * (costs.points(consumer) if in_terms else elements)
    return evaluations / max(math.prod(producer.shape), 1) - 1


def _inlining_pays(context: Context, number: int) -> bool:
    if (repeats := recomputations(context, number)) is None:
        return False
    producer = context.definition(number)
    consumers = [context.definition(each) for each in context.state.consumers(number)]
    extra = repeats * _cost_beyond_a_load(producer)
    if repeats > 0 and all(each.is_map and is_stencil(each) for each in consumers):
        extra = repeats * _cost_in_stencils(context, producer, consumers)
    if repeats > 0 or (repeats == 0 and is_stencil(producer)):
        extra += sum(_cost_of_shuffles(context, producer, each) for each in consumers)
    if is_stencil(producer):
        extra += _cost_of_a_longer_loop(context, producer, consumers)
    # As a reduction's epilogue, the stage is stored in place of the totals, at no extra cost.
    is_epilogue = extra > 0 and any(_has_epilogue(context, x) for x in context.producers(number))
    if extra > _SURELY_COSTLY or (extra <= _SURELY_CHEAP and not is_epilogue):
        return extra <= _SURELY_COSTLY
    is_shared = not any(each.reduction for each in consumers) and len(consumers) == 1
    pays = extra <= (_STORE_COST_IN_STENCILS if is_shared else _STORE_COST) and not is_epilogue
    is_large = producer.outputs[0].bytes > context.target.l3_bytes // 4
    if is_large and not is_epilogue and any(needs_whole_rows(context, x) for x in consumers):
        pays = extra <= _STORE_COST_IN_MEMORY
    return context.knob(number, "inline", [False, True], pays)


def _cost_in_stencils(context: Context, producer: Definition, consumers: list[Definition]) -> float:
    """Each tap would repeat a transpose, and a wide type would leave the stencil fewer lanes."""
    cost, lanes = _cost_beyond_a_load(producer), lanes_for(producer, context.target)
    for read in reads_in(producer.results) if producer.axes else ():
        if abs(stride_in(read, producer.axes[-1]) or 0) > MOST_CHANNELS:
            cost += lanes
    return cost * max(1, *(lanes_for(each, context.target) / lanes for each in consumers))


def _is_slower_inlined(context: Context, number: int) -> bool:
    """Whether a stage is a stencil that would get shuffled loads, or a slower loop."""
    if not is_stencil(producer := context.definition(number)):
        return False
    consumers = [context.definition(each) for each in context.state.consumers(number)]
    shuffles = (_cost_of_shuffles(context, producer, each) for each in consumers)
    return any(shuffles) or _cost_of_a_longer_loop(context, producer, consumers) > 0


def _cost_of_a_longer_loop(
    context: Context, producer: Definition, consumers: list[Definition]
) -> float:
    """What a long stencil loses inside its consumers, even if nothing is computed twice.

    A reduction's tiles are large, so many of them touch a border. Narrow integers fill only part of
    each register in a map of wider ones. And a core overlaps the latency of a gather or a math
    function only between short iterations.
    """
    if context.target.gpu or (cost := _cost_beyond_a_load(producer)) <= _STORE_COST_IN_STENCILS:
        return 0
    if any(x.reduction for x in consumers) and any(map(is_choice, postorder(producer.results))):
        return cost
    lanes = lanes_for(producer, context.target)
    fewest = min([lanes, *(lanes_for(each, context.target) for each in consumers if each.is_map)])
    nodes = postorder(x for each in consumers if each.is_map for x in each.results)
    waits = cost > _SURELY_COSTLY and any(is_op(x, "clamp", *MATH_FUNCTIONS) for x in nodes)
    return cost * (lanes / fewest - 1 + waits / 2)


def _cost_of_shuffles(context: Context, producer: Definition, consumer: Definition) -> float:
    """If a map reads the producer with a shuffle or a gather, each inlined load becomes one."""
    lane = next((x for x in reversed(consumer.axes) if x.extent > MOST_CHANNELS), None)
    if not consumer.is_map or lane is None or lane is not consumer.axes[-1]:
        return 0
    lanes, loads = lanes_for(consumer, context.target), len(reads_in(producer.results))
    each = sum(load_cost(read, lane, lanes) - 1 for read in _reads_of(producer, consumer.results))
    return each * (loads - 1) * math.prod(consumer.shape) / max(math.prod(producer.shape), 1)


def _cost_beyond_a_load(producer: Definition) -> float:
    """How much more it costs to compute an element than to load it."""
    cost: float = max(costs.operations_per_point(producer) - 1, 0)
    for node in postorder(producer.results):
        if costs.is_guard(node):
            on_lanes = producer.axes and producer.axes[-1] in node.args[0].vars
            cost += _LANE_GUARD_COST if on_lanes else _GUARD_COST
        elif isinstance(node, Read) and any(
            x.vars and not isinstance(x, Var) for x in node.indices
        ):
            cost += _GUARD_COST  # Once inlined, a read with a computed index cannot be packed.
            if producer.axes and any(x.reads and producer.axes[-1] in x.vars for x in node.indices):
                cost += _GATHER_COST
    return cost


def _has_epilogue(context: Context, number: int) -> bool:
    """Whether a stage is a reduction whose only consumer reads each total exactly once."""
    producer, consumers = context.definition(number), context.state.consumers(number)
    if not producer.reduction or len(consumers) != 1 or context.state.is_output(number):
        return False
    consumer = context.definition(consumers[0])
    if not consumer.is_map or _moves_work_into_calls(context, producer, consumer):
        return False
    first, *others = _reads_of(producer, consumer.results)
    varying = [axis for axis in consumer.axes if axis.extent > 1]
    indices = [x for x in first.indices if x.lo != x.hi]
    # A range from data needs its own axes outermost, so the epilogue must not reorder them.
    if any(map(is_unbounded, producer.reduce_axes)) and indices != varying:
        return False
    # A tile of dot products runs along the last axis, and is slow to store across it.
    if _multiplies_integers(producer) and indices[-1:] != varying[-1:]:
        return False
    return (
        all(read.indices == first.indices for read in others)
        and all(x.lo >= 0 and x.hi < n for x, n in zip(first.indices, producer.shape, strict=True))
        and len(indices) == len(varying)
        and set(indices) == set(varying)
        and producer.node_count + consumer.node_count <= 2 * MAX_NODES
    )
