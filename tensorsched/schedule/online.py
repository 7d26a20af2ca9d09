"""Online softmax: computes `softmax(x) @ v` in one pass over each row.

The plain form needs a row's maximum before any weight, so the whole row must be stored. Here the
row is cut into pieces. Each piece has its own maximum, and its weights and sums are relative to
that. The pieces are then combined by a reduction that rescales whichever side has the lower
maximum. `find_softmax` says which stages this applies to.

A causal softmax leaves its masked terms out. Here they take part with a weight of 0, so a value
that is not finite gives NaN even where it is masked.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorsched.errors import ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, ZERO, Const, Expr, Read, Var, is_op
from tensorsched.ir.printer import quote
from tensorsched.ir.types import FLOAT32, FLOAT64
from tensorsched.ir.walk import reads_in, replace_nodes, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.kinds import Reduction
from tensorsched.schedule.dataflow import new_stage, without_reduction
from tensorsched.schedule.rescaling import finite, rescaling, single_terms
from tensorsched.schedule.state import State


@dataclass(frozen=True)
class Softmax:
    """The parts of a softmax whose weights are `exp(score - shift(peak))`.

    `peak` is the row's maximum and `total` the sum of its weights. The stage `mixed` sums
    `weight * factor`.
    """

    score: Expr
    peak: Read
    weight: Read
    factor: Expr
    total: Read
    mixed: int


def find_softmax(state: State, stage: int) -> Softmax | None:
    weights = state.plans[stage].definition
    (result, *others), (array, *_) = weights.results, weights.outputs
    if others or weights.sizes or not weights.is_map or not (array.size and weights.axes):
        return None
    if array.dtype not in (FLOAT32, FLOAT64) or not is_op(result, "exp"):
        return None
    if not is_op(result.args[0], "sub"):
        return None
    score, shift = result.args[0].args
    peaks, along = reads_in([shift]), weights.axes[-1]
    mask = _mask_of(state, score)
    if len(peaks) != 1 or along in shift.vars:
        return None
    if not _reduces(state, peaks[0], "max", (mask, score), along):
        return None
    for mixed in state.consumers(stage):
        plan = state.plans[mixed]
        guard, term = _only_term(plan.definition, "add") or (TRUE, None)
        is_plain = all(x in plan.loops and x not in plan.kinds for x in plan.reduce_axes)
        if term is None or not is_op(term, "mul") or not is_plain:
            continue
        (key,) = plan.definition.reduce_axes
        for weight, factor in (term.args, term.args[::-1]):
            if not isinstance(weight, Read) or weight.buffer is not array:
                continue
            *row, last = weight.indices
            if (
                last is not key
                or key.extent != along.extent
                or any(key in x.vars or x.reads for x in row)
            ):
                continue
            (own_mask,) = substitute([mask], dict(zip(weights.axes, weight.indices, strict=True)))
            for total in reads_in(plan.definition.results) if guard in (TRUE, own_mask) else ():
                if _reduces(state, total, "add", (own_mask, weight), key):
                    return Softmax(score, peaks[0], weight, factor, total, mixed)
    return None


def _mask_of(state: State, score: Expr) -> Expr:
    """The test of indices outside which the score is -inf, and so its weight is 0."""
    if isinstance(score, Read) and score.buffer in state.producers:
        source = _source(state, score)
        result = source.results[source.outputs.index(score.buffer)]
        (score,) = substitute([result], dict(zip(source.axes, score.indices, strict=True)))
    return _guarded(score, Const(-math.inf, score.dtype))[0]


def _guarded(term: Expr, neutral: Expr) -> tuple[Expr, Expr]:
    is_guarded = is_op(term, "select") and is_op(term.args[0], "nonneg")
    return (term.args[0], term.args[1]) if is_guarded and term.args[2] is neutral else (TRUE, term)


def _only_term(definition: Definition, operator: str) -> tuple[Expr, Expr] | None:
    """The test of indices that guards the term, if any, and the term without it."""
    reduction = definition.reduction
    if reduction is None or (len(reduction.terms), len(reduction.axes)) != (1, 1):
        return None
    (combined,), monoid = reduction.monoid.combined, reduction.monoid
    is_plain = is_op(combined, operator) and set(combined.args) == {*monoid.left, *monoid.right}
    found = _guarded(reduction.terms[0], monoid.identity[0])
    return found if is_plain and len(definition.results) == 1 else None


def _source(state: State, read: Read) -> Definition:
    assert isinstance(read.buffer, Array)
    return state.plans[state.producers[read.buffer]].definition


def _reduces(
    state: State, read: Read, operator: str, wanted: tuple[Expr, Expr], along: Var
) -> bool:
    """Whether the element that is read reduces a term by `operator`, as `along` runs.

    `wanted` has the softmax's mask, which may guard the term, and the term.
    """
    if read.buffer not in state.producers:
        return False
    source = _source(state, read)
    theirs = _only_term(source, operator)
    if theirs is None or source.reduce_axes[0].extent != along.extent:
        return False
    axes = (*source.axes, *source.reduce_axes)
    exprs = *wanted, *substitute(theirs, dict(zip(axes, (*read.indices, along), strict=True)))
    # An axis of one element may be written as its variable, or as 0.
    single = {var: ZERO for each in exprs for var in each.vars if var.extent == 1}
    mask, term, guard, their_term = substitute(exprs, single)
    masked = make.select(guard, their_term, Const(-math.inf, their_term.dtype))
    return guard in (TRUE, mask) and term in (their_term, masked)


def _finished(state: State, read: Read, total: Expr) -> Expr:
    """The value of the element that `read` names, with `total` in place of its reduction."""
    source = _source(state, read)
    assert source.reduction is not None
    names = (*source.axes, *source.reduction.state)
    return substitute(source.results, dict(zip(names, (*read.indices, total), strict=True)))[0]


def _softmax_of(state: State, stage: int) -> Softmax:
    if found := find_softmax(state, stage):
        return found
    raise ScheduleError(
        f"{quote(state.plans[stage].name)} is not the weights of a softmax. It must be "
        "exp(x - max(x)) along its last axis, with a reader that sums it times another factor, and "
        "whose result uses its plain sum. Inline the stages between those first, and leave that "
        "sum unscheduled."
    )


def online_softmax(state: State, stage: int, size: int) -> tuple[Array, ...]:
    found, old = _softmax_of(state, stage), state.plans[stage].definition
    plan, (*rows, along) = state.plans[found.mixed], old.axes
    mixed, (*row, _) = plan.definition, found.weight.indices
    piece, step = Var("piece", -(-along.extent // size)), Var("k", min(size, along.extent))
    key = index.add(index.mul(piece, size), step)

    def by_piece(
        name: str, axes: Sequence[Var], like: Reduction | None, term: Expr, var: Var
    ) -> Array:
        assert like is not None
        (at_key,) = substitute([term], {var: key})
        padded = make.select(index.less(key, along.extent), at_key, like.monoid.identity[0])
        reduction = replace(like, axes=(step,), terms=(padded,))
        made = Definition(f"{old.name}.{name}", (*axes, piece), like.state, kind=reduction)
        return new_stage(state, made, "global").definition.outputs[0]

    peaks = by_piece("peaks", rows, _source(state, found.peak).reduction, found.score, along)
    reference = finite(Read(peaks, (*rows, index.floordiv(along, size))))
    power = make.op("exp", make.op("sub", found.score, reference))
    local = Definition(f"{old.name}.weights", old.axes, (power,))
    (weights,) = new_stage(state, local, "global").definition.outputs
    sums = by_piece("sums", rows, mixed.reduction, Read(weights, old.axes), along)
    product = make.op("mul", Read(weights, found.weight.indices), found.factor)
    parts = by_piece("parts", mixed.axes, mixed.reduction, product, mixed.reduce_axes[0])

    terms = Read(peaks, (*row, piece)), Read(sums, (*row, piece)), Read(parts, (*mixed.axes, piece))
    _reduce_online(state, old, found, piece, terms)
    return peaks, weights, sums, parts


def online_softmax_by_term(state: State, stage: int) -> tuple[Array, ...]:
    """Each term is a piece of its own, so no stage stands between the scores and the sum."""
    found, old = _softmax_of(state, stage), state.plans[stage].definition
    score, made = found.score, tuple[Array, ...]()
    if isinstance(score, Read) and score.buffer in state.producers:
        source, readers = _source(state, score), state.consumers(state.producers[score.buffer])
        if source.reduction and len(source.kind.state) == 1 and len(readers) == 2:
            # The scale and the mask move to the reader, which can then skip or fold them.
            bare = replace(source, results=source.kind.state)
            made = new_stage(state, bare, "global").definition.outputs
            score = _finished(state, score, Read(made[0], score.indices))
    (score,) = substitute([score], dict(zip(old.axes, found.weight.indices, strict=True)))
    mask, score = _guarded(score, Const(-math.inf, score.dtype))
    pairs = zip(single_terms(score, found.factor), rescaling(score.dtype).identity, strict=True)
    (key,) = state.plans[found.mixed].definition.reduce_axes
    _reduce_online(state, old, found, key, tuple(make.select(mask, *pair) for pair in pairs))
    return made


def _reduce_online(
    state: State, weights: Definition, found: Softmax, piece: Var, terms: tuple[Expr, ...]
) -> None:
    """Makes the weighted sum combine `terms`: each piece's peak, sum and weighted sum."""
    plan, dtype = state.plans[found.mixed], weights.outputs[0].dtype
    mixed = plan.definition
    totals = peak, total, part = tuple(Var(name, 1, dtype) for name in ("peak", "sum", "part"))
    (shift,) = replace_nodes(
        weights.results[0].args[0].args[1:], {found.peak: _finished(state, found.peak, peak)}
    )
    (shift,) = substitute([shift], dict(zip(weights.axes, found.weight.indices, strict=True)))
    # This is 1 unless the shift is not the peak, and gives NaN where the plain form does.
    scale = make.op("exp", make.op("sub", finite(peak), shift))
    whole = {
        found.total: _finished(state, found.total, make.op("mul", total, scale)),
        mixed.kind.state[0]: make.op("mul", part, scale),
    }
    reduction = Reduction(rescaling(dtype), (piece,), terms, totals)
    online = replace(mixed, results=replace_nodes(mixed.results, whole), kind=reduction)
    state.put(without_reduction(state, plan, "online_softmax").with_reduction_of(online))
