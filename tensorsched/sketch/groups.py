"""Finds fusion groups: producers that can run piece by piece inside the loops of their consumer.

The goal is for intermediate results to stay in a cache. The last stage of a group is its *anchor*,
and the others are its *members*. The anchor is cut into *pieces* along the axes that all of them
share, and each member computes only what one piece needs. For a softmax of 1024 rows of 512:

    m[1024] = max of each row of x         for piece in parallel(342):
    e[1024, 512] = exp(x - m)                m[3] = ...
    r[1024] = 1 / sum of each row of e       e[3, 512] = ...
    y[1024, 512] = e * r                     r[3] = ...
                                             3 rows of y = ...

A producer stays out if a stage outside the group reads it, if it is read at anything but a positive
multiple of a shared axis plus a small window, or if taking it in would leave fewer pieces than
threads. Contractions join only when the operands that every piece reads again are small, as the
keys and values are in attention. This module finds the group; `cpu.py` and `gpu/fusion.py`
schedule it.
"""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tensorsched.ir import index
from tensorsched.ir.borders import interior
from tensorsched.ir.expr import Expr, Var
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Definition
from tensorsched.lowering import costs
from tensorsched.sketch.block_sums import find_block_sums
from tensorsched.sketch.column_reductions import needs_whole_rows
from tensorsched.sketch.context import Context
from tensorsched.sketch.splitting import MAX_TERMS

# These are hand-set limits. The first two bound the time that the search for a group takes.
_MAX_MEMBERS, _MAX_READS = 24, 24
# On a CPU, producers that are read through a stencil are left to `pipelines.py`.
_MAX_GPU_HALO = 16
# In the last round of pieces, at most one thread may be idle for so many pieces.
_MOST_IDLE = 5
# A piece of a contraction needs this many rows to fill one or two register tiles.
MIN_PIECE_ROWS = 12


@dataclass(frozen=True)
class MatchedAxis:
    """The axis of a stage that advances with one of the anchor's.

    The `halo` is how many elements of it a piece needs beyond its own, as under a stencil.
    """

    axis: Var
    halo: int = 0


# For one stage: its axis for each of the anchor's that it follows.
AxisMap = dict[Var, MatchedAxis]


@dataclass
class Group:
    """`shared` has the anchor's axes that every member follows, along which pieces may be cut.

    `axes` has an entry for each stage: the anchor first, and each member after its consumers.
    """

    shared: list[Var]
    axes: dict[int, AxisMap] = field(default_factory=dict)

    @property
    def members(self) -> list[int]:
        return list(self.axes)[1:]


def is_contraction(definition: Definition) -> bool:
    """Whether a reduction reuses each of two reads along a different axis, as a matmul does."""
    if definition.reduction is None:
        return False
    reduce_axes = set(definition.reduce_axes)
    reads = [read for read in reads_in(definition.reduction.terms) if read.vars & reduce_axes]
    # Only a constant stride counts as varying. An index like `c // 8`, as in a grouped convolution,
    # stays the same for several iterations, and so the read is still reused along `c`.
    varying = [
        {axis for axis in definition.axes for x in read.indices if index.stride(x, axis)}
        for read in reads[:_MAX_READS]
    ]
    return any(a - b and b - a for a in varying for b in varying)


def find_group(context: Context, anchor: int, rank: Mapping[int, int]) -> Group:
    """The group for a CPU, with contractions if that pays. `rank` puts producers first."""
    if context.definition(anchor).update:
        return Group([], {anchor: {}})
    if _has_contraction_nearby(context, anchor):
        group = grow_group(context, anchor, rank, contractions=True)
        definitions = [context.definition(number) for number in group.axes]
        has_reducing_member = any(each.reduction for each in definitions[1:])
        if (
            has_reducing_member
            and any(map(is_contraction, definitions))
            and context.knob(anchor, "fuse_products", [False, True], _fusing_pays(context, group))
        ):
            return group
    if is_contraction(context.definition(anchor)):
        return Group([], {anchor: {}})
    return grow_group(context, anchor, rank, contractions=False)


def _has_contraction_nearby(context: Context, anchor: int) -> bool:
    """Whether the anchor, or one of the nearest stages that it depends on, is a contraction."""
    near = [anchor]
    for number in near:
        if is_contraction(context.definition(number)):
            return True
        producers = context.producers(number)
        near += [each for each in producers if each not in near and len(near) < _MAX_MEMBERS]
    return False


def _fusing_pays(context: Context, group: Group) -> bool:
    """Whether a group with contractions saves more memory traffic than it adds.

    It keeps the intermediate results in a cache, but every piece reads the other operands again.
    """
    target = context.target
    intermediates = {a for number in group.members for a in context.definition(number).outputs}
    # Bytes between integer products cost too little traffic to repay the smaller tiles of a piece.
    if all(array.dtype.bits == 8 for array in intermediates):
        return False
    saved = sum(array.bytes for array in intermediates)
    stages = [
        (context.definition(number), matches[group.shared[-1]].axis)
        for number, matches in group.axes.items()
    ]
    reread = sum(_bytes_reread(*each) for each in stages)
    weights = sum(_bytes_of_weights(context, stage) for stage, _ in stages)
    rows = math.prod(axis.extent for axis in group.shared)
    return (
        max(reread, weights) <= max(saved, 2 * target.l1_bytes)
        and weights <= target.l2_bytes // 2
        and not _is_better_whole(context, *stages[0])
        and rows >= MIN_PIECE_ROWS * target.threads
    )


def _bytes_of_weights(context: Context, stage: Definition) -> int:
    """Each piece unpacks narrow weights again, so they count as the totals' type."""
    narrow = {
        read.buffer: math.prod(axis.extent for axis in read.vars) * stage.expressions[0].dtype.bytes
        for read in (reads_in(stage.reduction.terms) if stage.reduction else ())
        if read.dtype.bytes < 4
    }
    return sum(narrow.get(x, x.bytes) for x in stage.inputs if x in context.constant)


def _bytes_reread(definition: Definition, rows: Var) -> int:
    """The size of the operands that do not depend on `rows`, which every piece therefore reads."""
    return sum(r.buffer.bytes for r in reads_in(definition.expressions) if rows not in r.vars)


def _is_better_whole(context: Context, definition: Definition, rows: Var) -> bool:
    """Whether a contraction would read more again than cutting it into pieces keeps in a cache."""
    by_row = [read.buffer for read in reads_in(definition.expressions) if rows in read.vars]
    kept = max(array.bytes for array in (*by_row, *definition.outputs))
    is_heavy = _bytes_reread(definition, rows) > max(kept, context.target.l1_bytes)
    return is_heavy and is_contraction(definition)


class Producers:
    """Gives each stage that could be attached to an anchor, if all its consumers were taken.

    The latest producer comes first, so all its consumers have been decided by then.
    """

    def __init__(self, context: Context, rank: Mapping[int, int], anchor: int) -> None:
        self._context, self._rank = context, rank
        self._taken, self._seen, self._heap = set[int](), set[int](), list[tuple[int, int]]()
        self.take(anchor)

    def take(self, number: int) -> None:
        self._taken.add(number)
        for producer in set(self._context.producers(number)) - self._seen:
            self._seen.add(producer)
            if producer in self._rank and self._context.can_attach(producer):
                heapq.heappush(self._heap, (-self._rank[producer], producer))

    def next(self, suits: Callable[[Definition], object]) -> int | None:
        while self._heap:
            _, number = heapq.heappop(self._heap)
            is_private = self._taken.issuperset(self._context.state.consumers(number))
            # A product in blocks has a nest of its own.
            is_free = is_private and not find_block_sums(self._context, number)
            if is_free and suits(self._context.definition(number)):
                return number
        return None


def grow_group(context: Context, anchor: int, rank: Mapping[int, int], contractions: bool) -> Group:
    """Add producers greedily. `contractions` says whether members may be contractions."""
    head = context.definition(anchor)
    scanned = head.scan_var
    max_halo = _MAX_GPU_HALO if context.target.gpu and not contractions else 0
    axes = _batches_first(head) if contractions else head.axes
    all_axes = [axis for axis in axes if axis.extent > 1 and axis is not scanned]
    group = Group(all_axes, {anchor: {axis: MatchedAxis(axis) for axis in all_axes}})
    pending = Producers(context, rank, anchor)
    while len(group.axes) <= _MAX_MEMBERS and (number := pending.next(costs.points)) is not None:
        member = context.definition(number)
        terms = math.prod(axis.extent for axis in member.reduce_axes)
        if number in context.stored_whole:
            continue
        if terms > MAX_TERMS or (is_contraction(member) and not contractions):
            continue
        if needs_whole_rows(context, member):
            continue
        matches = _match_axes(context, group, number, max_halo)
        kept = [axis for axis in group.shared if axis in matches]
        if contractions and kept:
            # Contractions are cut into rows. The first member may drop the trailing axes to get
            # there, but no later one may drop more: attention's keys would take the rows away.
            keeps_rows = kept == group.shared or (
                group.shared == all_axes and kept == all_axes[: len(kept)]
            )
            if not keeps_rows or _is_better_whole(context, member, matches[kept[-1]].axis):
                continue
        if kept and (kept == group.shared or _may_narrow(context, head, member, kept)):
            is_open = not contractions and not context.target.gpu
            if is_open and not context.knob(number, "attach_to_group", [False, True], True):
                continue
            group.shared, group.axes[number] = kept, matches
            pending.take(number)
    return group


def _batches_first(head: Definition) -> list[Var]:
    """A stage's axes, with a contraction's batch axes before its rows whatever its layout is."""
    reads = reads_in(head.reduction.terms) if head.reduction and is_contraction(head) else []
    outer = sorted(head.axes[:-1], key=lambda axis: not all(axis in r.vars for r in reads))
    return [*outer, *head.axes[-1:]]


def _may_narrow(context: Context, head: Definition, member: Definition, kept: list[Var]) -> bool:
    """Whether a member is worth taking in, if pieces can then be cut only along `kept`."""
    axes = [axis for axis in _batches_first(head) if axis.extent > 1]
    pieces = math.prod(axis.extent for axis in kept)
    if kept[-1] is axes[-1]:  # Along the last axis, a piece is at least one cache line.
        pieces //= costs.CACHE_LINE // head.outputs[0].dtype.bytes
    # Losing the outermost axis makes pieces strided, which only a member with much work repays.
    is_worth_it = kept[0] is axes[0] or 2 * costs.points(member) >= math.prod(head.shape)
    threads = context.target.threads
    is_balanced = pieces >= _MOST_IDLE * (-pieces % threads) or bool(context.target.gpu)
    return is_worth_it and pieces >= max(threads, 2) and is_balanced


def _match_axes(context: Context, group: Group, number: int, max_halo: int) -> AxisMap:
    """For each shared axis, the axis of the stage that all its readers advance along with it."""
    member, found = context.definition(number), {}
    readers = {each: context.definition(each) for each in context.state.consumers(number)}
    reads = [
        (reader, read)
        for reader, definition in readers.items()
        for read in reads_in(definition.expressions)
        if read.buffer in member.outputs
    ]
    for shared in group.shared:
        for n, axis in enumerate(member.axes):
            uses = [
                (group.axes[reader][shared], interior(read.indices[n]), readers[reader].reduce_axes)
                for reader, read in reads
            ]
            halo = _halo(uses)
            is_scanned = member.kind.scan_axis == n
            if halo is not None and halo <= max_halo and not is_scanned:
                found[shared] = MatchedAxis(axis, halo)
    return found


def _halo(uses: list[tuple[MatchedAxis, Expr, tuple[Var, ...]]]) -> int | None:
    """How many elements neighbouring pieces both need, along one axis of a producer.

    Each use is a reader's matched axis, the index that it reads at, and its reduction axes. Gives
    None unless every index is the same positive multiple of that axis, plus a bounded offset.
    """
    steps, lowest, highest = set(), [], []
    for match, position, window in uses:
        step = index.stride(position, match.axis)
        offset = index.sub(position, index.mul(match.axis, step or 0))
        if not step or step < 0 or offset.reads or not offset.vars <= set(window):
            return None
        steps.add(step)
        lowest.append(offset.lo)
        highest.append(offset.hi + match.halo * step)
    return max(max(highest) - min(lowest) + 1 - steps.pop(), 0) if len(steps) == 1 else None
