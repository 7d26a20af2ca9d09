"""Inlining for a GPU, which differs from a CPU's around contractions and for small stages.

A contraction is fastest if it copies its operands to shared memory as they lie, since that can run
ahead of the products. So only reshapes, slices and transposes are inlined into it. The last stage
before those that calculates anything is stored, usually as the end of the kernel that feeds it:

    h = layer_norm(x)                     one kernel, and not statistics that the product applies
    q = heads(h @ w + b)                  the bias is the product's epilogue
    s = q @ transpose(k)                  reads q and k where they lie
"""

import math
from collections.abc import Iterator

from tensorsched.ir.expr import Read, is_op
from tensorsched.ir.walk import postorder, reads_in, substitute
from tensorsched.language.definition import Definition
from tensorsched.lowering import costs
from tensorsched.lowering.setup import is_better_inlined
from tensorsched.sketch.context import Context
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.inlining import inline_stages, recomputations
from tensorsched.sketch.stage_loops import stride_in

# These are hand-set estimates.
# A block's tile is about this wide. An operand with no more uses of each element is copied only
# once, so it may as well be computed in that copy.
_TILE_SIDE = 128
# A GPU does about this many simple operations in the time of one launch.
_OPERATIONS_OF_A_LAUNCH, _CHEAP_OPERATIONS = 1 << 24, 4


def viewed_by(stage: Definition) -> Read | None:
    """If a stage only reshapes, slices, broadcasts or transposes an array, its read of that."""
    first, *others = stage.results
    if others or not stage.is_map or not isinstance(first, Read):
        return None
    return None if any(x.reads for x in first.indices) else first


def inline_for_a_gpu(context: Context, kept: set[int]) -> None:
    """Adds the operands that must not be computed as they are copied to `stored_whole`."""
    uses, views = dict[int, int](), dict[int, None]()
    for number in context.state.stages():
        if is_contraction(stage := context.definition(number)):
            views |= dict.fromkeys(_sort_views(context, stage, kept))
            for read in _operands(stage):
                if (source := _calculated_by(context, read)) is not None:
                    count = math.prod(x.extent for x in stage.axes if x not in read.vars)
                    uses[source] = uses.get(source, 0) + count
        elif stage.reduce_axes[1:] and stage.axes:
            kept.update(_transposed_filters(context, stage))
    for number in views:
        if number not in kept:
            context.stage(number).inline()
    inline_stages(context, kept | uses.keys())
    # Only now is it plain which of them unpack narrow weights, or broadcast small arrays.
    if growing := {x for x in uses if is_better_inlined(context.definition(x))}:
        uses = {x: count for x, count in uses.items() if x not in growing}
        inline_stages(context, kept | uses.keys())
    for number, count in uses.items():
        follows_rows = any(_reduces_rows(context, x) for x in context.producers(number))
        is_softmax = is_op(context.definition(number).results[0], "exp") and follows_rows
        if (count > _TILE_SIDE or follows_rows) and not is_softmax:
            context.stored_whole.add(number)
    for number in context.state.stages():
        if number not in kept and number not in uses and _saves_a_launch(context, number):
            context.stage(number).inline()


def _operands(stage: Definition) -> list[Read]:
    assert stage.reduction is not None
    return [x for x in reads_in(stage.reduction.terms) if not x.vars.isdisjoint(stage.reduce_axes)]


def _behind(context: Context, read: Read) -> Iterator[tuple[int | None, Read]]:
    """The same element in each array behind views, with the stage that makes that array."""
    while True:
        yield (number := context.state.producers.get(read.buffer)), read  # type: ignore[call-overload]
        if number is None or not context.can_attach(number):
            return
        if (source := viewed_by(view := context.definition(number))) is None:
            return
        (read,) = substitute([source], dict(zip(view.axes, read.indices, strict=True)))  # type: ignore[assignment]


def _calculated_by(context: Context, read: Read) -> int | None:
    *_, (number, _) = _behind(context, read)
    if number is None or not (stage := context.definition(number)).is_map:
        return None
    is_padding = costs.is_guard(stage.results[0]) and len(reads_in(stage.results)) == 1
    if is_padding and not costs.arithmetic(stage.results):
        return _calculated_by(context, reads_in(stage.results)[0])
    return number if context.can_attach(number) else None


def _sort_views(context: Context, stage: Definition, kept: set[int]) -> Iterator[int]:
    """Gives the views to inline, and adds those that a block should copy from to `kept`."""
    chains = [[*_behind(context, read)] for read in _operands(stage)]
    sources = [chain[-1][1] for chain in chains]
    batch = {axis for axis in stage.axes if all(axis in read.vars for read in sources)}
    for chain, source in zip(chains, sources, strict=True):
        views = [(number, read) for number, read in chain[:-1] if number is not None]
        # Index arithmetic should run once for each element, and not at each use. And queries and
        # keys may be parts of one array, of which each needs its own copy.
        divisions = (x for x in postorder(source.indices) if is_op(x, "floordiv", "mod"))
        is_shared = sum(each.buffer is source.buffer for each in sources) > 1
        own: list[int] = []
        if views and _is_along_rows(stage, views[0][1]) and not _is_along_rows(stage, source):
            context.stored_whole.add(views[0][0])
            own = [views[0][0]]
        elif is_shared or any(x.vars - batch for x in divisions):
            private = [x for x in views if not context.state.consumers(x[0])[1:]]
            in_order = [
                x
                for x in private
                if x[1].indices[-1:] and x[1].indices[-1].vars <= source.indices[-1].vars
            ]
            own = [number for number, _ in (in_order or private)[:1]]
        others = [number for number, _ in views if number not in own]
        kept.difference_update(others)
        kept.update(own)
        yield from others


def _transposed_filters(context: Context, stage: Definition) -> Iterator[int]:
    """A depthwise convolution reads its small filters many times, so their order matters."""
    for read in _operands(stage):
        (number, _), *others = _behind(context, read)
        strides = [stride_in(x, stage.axes[-1]) for x in (read, *(x for _, x in others[-1:]))]
        is_small = read.buffer.size < stage.outputs[0].size
        if number is not None and is_small and strides[0] == 1 != strides[-1]:
            yield number


def _is_along_rows(stage: Definition, read: Read) -> bool:
    """Whether a tile of the operand is contiguous along its terms, or along its side."""
    own = [x for x in stage.axes if x.extent > 1 and x in read.vars]
    terms = [x for x in stage.reduce_axes if x.extent > 1]
    return any(stride_in(read, x) in (1, None) for x in (*own[-1:], *terms[-1:]))


def _reduces_rows(context: Context, number: int) -> bool:
    stage = context.definition(number)
    return stage.reduction is not None and not is_contraction(stage)


def _saves_a_launch(context: Context, number: int) -> bool:
    """Whether a stage is so cheap that computing it at each use takes less than launching it."""
    stage = context.definition(number)
    operations = costs.arithmetic(stage.results) + len(reads_in(stage.results))
    if not stage.is_map or operations > _CHEAP_OPERATIONS or not context.can_attach(number):
        return False
    if any(_reduces_rows(context, x) for x in context.producers(number)):
        return False
    for consumer in map(context.definition, context.state.consumers(number)):
        operands = _operands(consumer) if is_contraction(consumer) else ()
        if any(read.buffer in stage.outputs for read in operands) or consumer.update:
            return False
    repeats = recomputations(context, number)
    return (
        repeats is not None and repeats * costs.points(stage) * operations < _OPERATIONS_OF_A_LAUNCH
    )
