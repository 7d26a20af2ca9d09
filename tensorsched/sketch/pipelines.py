"""Finds pipelines: chains and pyramids of stencils that run as one nest.

The last stage is the *anchor*, and the producers that run inside its loops are the *members*.
Producers are tried from the anchor backwards. One joins if the best tiling with it is estimated to
be faster than the best without it, plus its own time at the root. One that stays out anchors a
pipeline of its own later, as the coarse levels of a pyramid do. `pipeline_loops.py` builds the
nest.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tensorsched.ir.expr import Buffer, is_op
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Definition
from tensorsched.language.ranges import is_unbounded
from tensorsched.lowering import costs
from tensorsched.sketch.context import Context
from tensorsched.sketch.footprints import Footprint, Numbers, footprints_read, own_footprint, union
from tensorsched.sketch.groups import Producers, is_contraction
from tensorsched.sketch.pipeline_tiles import Tilings, cycles_alone, long_axes

# These are hand-set limits. The first two bound the time that the search takes.
_MOST_MEMBERS, _MOST_LONG_AXES = 32, 4
# The tuner may try any choice whose estimate is within this factor of the best.
TOLERANCE = 1.6
# An axis that may be much longer than it seems counts as this many times as long, for the caches.
_STRETCH = 4


@dataclass(frozen=True)
class Pipeline:
    """`stages` has the anchor first. `arrays` has those outside the pipeline that it reads."""

    stages: dict[int, Footprint]
    arrays: dict[Buffer, Footprint]
    tilings: Tilings
    gathered: frozenset[Buffer] = frozenset()  # A task may read any part of these, but not all.

    def with_stage(self, number: int, stage: Definition, own: Footprint) -> "Pipeline":
        arrays = {x: used for x, used in self.arrays.items() if x not in stage.outputs}
        for array, used in footprints_read(stage, own).items():
            arrays[array] = union([used, arrays.get(array, used)], array.shape)
        tilings = self.tilings.with_stage(stage, own, is_anchor=not self.stages)
        if not self.stages:
            for array in stage.outputs:
                tilings = tilings.with_array(array, own)
        reads = reads_in(stage.expressions)
        gathered = {x.buffer for x in reads if any(is_op(y, "clamp") for y in postorder(x.indices))}
        return Pipeline({**self.stages, number: own}, arrays, tilings, self.gathered | gathered)

    def cycles(self, threads: int) -> Numbers:
        """The estimate for each tiling."""
        tilings = self.tilings
        for array, used in self.arrays.items():
            is_anywhere = array in self.gathered and all(x.axis is None for x in used)
            tilings = (
                tilings.with_gathers(array) if is_anywhere else tilings.with_array(array, used)
            )
        return tilings.cycles(threads)


def find_pipeline(context: Context, anchor: int, rank: Mapping[int, int]) -> Pipeline | None:
    """None unless a producer that could join is read through a stencil, or tiles pay anyway."""
    head, threads = context.definition(anchor), context.target.threads
    axes = long_axes(head.shape)
    if not _may_join(head) or head.scan_var or not 0 < len(axes) <= _MOST_LONG_AXES:
        return None
    if not _has_stencil(context, anchor, rank) and not _outgrows_a_cache(context, head):
        return None
    growth = _STRETCH ** len(context.symbolic.intersection(head.axes))
    empty = Pipeline({}, {}, Tilings.of(head.shape, context.target))
    pipeline = empty.with_stage(anchor, head, own_footprint(head))
    best, pending = pipeline.cycles(threads).min(), Producers(context, rank, anchor)
    while len(pipeline.stages) <= _MOST_MEMBERS and (number := pending.next(_may_join)) is not None:
        member = context.definition(number)
        larger = pipeline.with_stage(number, member, _needed(member, pipeline.arrays))
        joined = larger.cycles(threads).min()
        apart = best + cycles_alone(member, context.target, growth)
        may_pay, pays = joined < TOLERANCE * apart, bool(joined < apart)
        if may_pay and context.knob(number, "join", [False, True], pays):
            pipeline, best = larger, joined
            pending.take(number)
        else:
            context.stored_whole.add(number)
    if len(pipeline.stages) > 1:
        return pipeline
    if _outgrows_a_cache(context, head) and context.knob(anchor, "tiled", [False, True], True):
        return pipeline
    return None


def _outgrows_a_cache(context: Context, stage: Definition) -> bool:
    """Whether a stencil in plain order would lose a plane or a row before it reads that again."""
    for array, used in footprints_read(stage, own_footprint(stage)).items() if stage.is_map else ():
        for n, reach in enumerate(used[:-1]):
            if reach.axis is not None and reach.halo > 0:
                kept = (reach.halo + 1) * array.strides[n] * array.dtype.bytes
                if kept > context.target.l2_bytes // 2:
                    return True
    return False


def _may_join(stage: Definition) -> bool:
    is_ragged = any(map(is_unbounded, stage.reduce_axes))
    return not (stage.update or is_ragged or is_contraction(stage)) and costs.points(stage) > 0


def _needed(member: Definition, arrays: Mapping[Buffer, Footprint]) -> Footprint:
    used = union((arrays[x] for x in member.outputs if x in arrays), member.shape)
    if (n := member.kind.scan_axis) is None:
        return used
    whole = used[n]._replace(axis=None, scale=0 * used[n].scale, lo=0, hi=member.shape[n] - 1)
    return (*used[:n], whole, *used[n + 1 :])


def _has_stencil(context: Context, anchor: int, rank: Mapping[int, int]) -> bool:
    """Whether any producer that could join is needed with a halo, or at another scale."""
    head, pending = context.definition(anchor), Producers(context, rank, anchor)
    number, arrays = pending.next(_may_join), dict[Buffer, Footprint]()
    stage, own = head, own_footprint(head)
    for _ in range(_MOST_MEMBERS):
        if number is None:
            break
        for array, used in footprints_read(stage, own).items():
            arrays[array] = union([used, arrays.get(array, used)], array.shape)
        stage = context.definition(number)
        own = _needed(stage, arrays)
        if any(x.axis is not None and (x.halo > 0 or x.scale != 1) for x in own):
            return True
        pending.take(number)
        number = pending.next(_may_join)
    return False
