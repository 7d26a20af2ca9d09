"""Finds the producers that can run piece by piece inside their consumer, as a softmax's do."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorsched.ir import index
from tensorsched.ir.expr import Expr, Var
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Definition
from tensorsched.sketch import costs
from tensorsched.sketch.splitting import MOST_TERMS
from tensorsched.sketch.work import Context

_MOST_MEMBERS = 24
_WIDEST_HALO = 16
# A piece with fewer rows would not fill a register tile or two.
TILE_ROWS = 12


@dataclass(frozen=True)
class Tie:
    """A stage's `axis` moves with one of the anchor's, and needs `halo` more elements of it."""

    axis: Var
    halo: int = 0


Ties = dict[Var, Tie]


@dataclass
class Group:
    """The anchor and then the members, consumers first. All are tied to the `shared` axes."""

    shared: list[Var]
    ties: dict[int, Ties] = field(default_factory=dict)

    @property
    def members(self) -> list[int]:
        return list(self.ties)[1:]


def is_contraction(definition: Definition) -> bool:
    """Whether a reduction uses each of two reads many times over, along different axes."""
    if definition.reduction is None:
        return False
    reads = [
        r for r in reads_in(definition.reduction.terms) if r.vars & set(definition.reduce_axes)
    ]
    # A read that only divides an index, as in a grouped convolution, stands still for a while.
    moved = [
        {axis for axis in definition.axes for x in read.indices if index.stride(x, axis)}
        for read in reads[:_MOST_MEMBERS]
    ]
    return any(a - b and b - a for a in moved for b in moved)


def find_group(context: Context, anchor: int, rank: Mapping[int, int]) -> Group:
    """`rank` orders the stages, producers first."""
    if is_contraction(context.definition(anchor)) or _reaches_contraction(context, anchor):
        group = grow_group(context, anchor, rank, contractions=True)
        definitions = [context.definition(number) for number in group.ties]
        has_sum = any(each.reduction for each in definitions[1:])
        if (
            has_sum
            and any(map(is_contraction, definitions))
            and context.knob(anchor, "fuse_products", [False, True], _fusing_pays(context, group))
        ):
            return group
    if is_contraction(context.definition(anchor)):
        return Group([], {anchor: {}})
    return grow_group(context, anchor, rank, contractions=False)


def _reaches_contraction(context: Context, anchor: int) -> bool:
    near = [anchor]
    for number in near:
        if is_contraction(context.definition(number)):
            return True
        sources = context.sources(number)
        near += [each for each in sources if each not in near and len(near) < _MOST_MEMBERS]
    return False


def _fusing_pays(context: Context, group: Group) -> bool:
    """Each piece reads the contractions' other operands again, so those must be the smaller."""
    made = {array for number in group.members for array in context.definition(number).outputs}
    stages = [
        (context.definition(n), ties[group.shared[-1]].axis) for n, ties in group.ties.items()
    ]
    again = sum(_bytes_read_again(*each) for each in stages)
    weights = sum(a.bytes for stage, _ in stages for a in stage.inputs if a in context.constant)
    pieces = math.prod(axis.extent for axis in group.shared)
    return (
        max(again, weights) <= max(sum(array.bytes for array in made), 2 * context.target.l1_bytes)
        and weights <= context.target.l2_bytes // 2
        and not _is_better_whole(context, *stages[0])
        and pieces >= TILE_ROWS * context.target.threads
    )


def _bytes_read_again(definition: Definition, rows: Var) -> int:
    return sum(r.buffer.bytes for r in reads_in(definition.expressions) if rows not in r.vars)


def _is_better_whole(context: Context, definition: Definition, rows: Var) -> bool:
    """Whether a product's weights outweigh the rows that pieces would keep in the cache."""
    moving = [read.buffer for read in reads_in(definition.expressions) if rows in read.vars]
    kept = max(array.bytes for array in (*moving, *definition.outputs))
    is_heavy = _bytes_read_again(definition, rows) > max(kept, context.target.l1_bytes)
    return is_heavy and is_contraction(definition)


def grow_group(context: Context, anchor: int, rank: Mapping[int, int], contractions: bool) -> Group:
    state, head = context.state, context.definition(anchor)
    along = head.axes[head.scan.axis] if head.scan else None
    axes = _batches_first(head) if contractions else head.axes
    shared = [axis for axis in axes if axis.extent > 1 and axis is not along]
    group = Group(shared, {anchor: {axis: Tie(axis) for axis in shared}})
    pending, seen, number = list[tuple[int, int]](), set[int](), anchor
    while len(group.ties) <= _MOST_MEMBERS:
        if number in group.ties:
            for source in set(context.sources(number)) - seen:
                seen.add(source)
                if source in rank and context.is_movable(source):
                    heapq.heappush(pending, (-rank[source], source))
        if not pending:
            break
        _, number = heapq.heappop(pending)
        member = context.definition(number)
        terms = math.prod(axis.extent for axis in member.reduce_axes)
        if not set(state.consumers(number)) <= set(group.ties) or not costs.points(member):
            continue
        if terms > MOST_TERMS or (is_contraction(member) and not contractions):
            continue
        ties = _ties(context, group, number, 0 if contractions else _WIDEST_HALO)
        kept = [axis for axis in group.shared if axis in ties]
        if contractions and kept:
            # Products are cut into rows. An operand that all rows share must not undo that.
            keeps_rows = kept == group.shared or (
                group.shared == shared and kept == shared[: len(kept)]
            )
            if not keeps_rows or _is_better_whole(context, member, ties[kept[-1]].axis):
                continue
        if kept and (kept == group.shared or _may_narrow(context, head, member, kept)):
            group.shared, group.ties[number] = kept, ties
    return group


def _batches_first(head: Definition) -> list[Var]:
    """A product's rows come after its batches, however its result is laid out."""
    reads = reads_in(head.reduction.terms) if head.reduction and is_contraction(head) else []
    outer = sorted(head.axes[:-1], key=lambda axis: not all(axis in r.vars for r in reads))
    return [*outer, *head.axes[-1:]]


def _may_narrow(context: Context, head: Definition, member: Definition, kept: list[Var]) -> bool:
    """Whether pieces that are cut along the `kept` axes alone are still good ones."""
    long = [axis for axis in _batches_first(head) if axis.extent > 1]
    pieces = math.prod(axis.extent for axis in kept)
    if kept[-1] is long[-1]:
        pieces //= costs.CACHE_LINE // head.outputs[0].dtype.bytes
    matters = kept[0] is long[0] or 2 * costs.points(member) >= math.prod(head.shape)
    return matters and pieces >= max(context.target.threads, 2)


def _ties(context: Context, group: Group, number: int, widest_halo: int) -> Ties:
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
                (group.ties[reader][shared], read.indices[n], readers[reader].reduce_axes)
                for reader, read in reads
            ]
            halo = _halo(uses)
            is_scanned = member.scan is not None and member.scan.axis == n
            if halo is not None and halo <= widest_halo and not is_scanned:
                found[shared] = Tie(axis, halo)
    return found


def _halo(uses: list[tuple[Tie, Expr, tuple[Var, ...]]]) -> int | None:
    """None unless each index is the same multiple of its tied axis, plus a window."""
    steps, lowest, highest = set(), [], []
    for tie, position, window in uses:
        step = index.stride(position, tie.axis)
        rest = index.sub(position, index.mul(tie.axis, step or 0))
        if not step or step < 0 or rest.reads or not rest.vars <= set(window):
            return None
        steps.add(step)
        lowest.append(rest.lo)
        highest.append(rest.hi + tie.halo * step)
    return max(max(highest) - min(lowest) + 1 - steps.pop(), 0) if len(steps) == 1 else None
