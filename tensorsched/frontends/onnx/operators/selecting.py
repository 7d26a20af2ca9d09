"""Operators whose results have shapes that come from data."""

from typing import Any

import numpy as np

from tensorsched.frontends.numpy.compaction import argwhere, flatnonzero
from tensorsched.frontends.numpy.indexing import take
from tensorsched.frontends.numpy.measuring import USUAL_LENGTH, measured
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import Data, is_constant, known, scalar, tensor
from tensorsched.frontends.regions.functions import cond, fori_loop, while_loop
from tensorsched.language.sizes import at_least, at_most


@operator("NonZero")
def non_zero(x: Data) -> Data:
    return (np.argwhere(known(x, "the operand")) if is_constant(x) else argwhere(x)).T


@operator("Compress")
def compress(x: Data, condition: Data, *, axis: int | None = None) -> Data:
    if is_constant(condition):
        return take(x, np.flatnonzero(known(condition, "the condition")), axis)
    return take(x, flatnonzero(condition), axis)


@operator("Unique")
def unique(x: Data, *, axis: int | None = None, sorted: int = 1) -> Data:
    values, firsts, inverse, counts = np.unique(tensor(x), True, True, True, axis)
    if sorted:
        return values, firsts, inverse.reshape(-1), counts
    order = np.argsort(firsts)
    ranks = np.argsort(order)[inverse.reshape(-1)]
    return take(values, order, axis or 0), firsts[order], ranks, counts[order]


def _corners(boxes: Data, is_centred: int) -> Data:
    """Rows of the lowest and the highest ends along both axes, and of the areas."""
    a, b, c, d = (boxes[..., n] for n in range(4))
    if is_centred:
        ends = a - c / 2, b - d / 2, a + c / 2, b + d / 2
    else:
        ends = np.minimum(a, c), np.minimum(b, d), np.maximum(a, c), np.maximum(b, d)
    return np.stack([*ends, (ends[2] - ends[0]) * (ends[3] - ends[1])], -1)


def _overlaps(box: Data, others: Data, threshold: Data) -> Data:
    """Whether the intersection over the union passes the threshold for any of the others."""
    height, width = (
        np.maximum(np.minimum(box[n + 2], others[n + 2]) - np.maximum(box[n], others[n]), 0)
        for n in (0, 1)
    )
    shared = height * width
    return np.any(shared / (box[4] + others[4] - shared) > threshold)


@operator("NonMaxSuppression")
def suppress(
    boxes: Data,
    scores: Data,
    most: Data = None,
    overlap: Data = None,
    least: Data = None,
    *,
    center_point_box: int = 0,
) -> Data:
    """For each image and class, takes the best box that overlaps no taken one, again and again."""
    scores, corners = tensor(scores), _corners(tensor(boxes), center_point_box)
    images, classes, count = scores.shape
    most, overlap = (0 if x is None else scalar(x)[()] for x in (most, overlap))
    room = at_most(count, max(int(most), 0)) if isinstance(most, int | np.integer) else count
    is_good = np.ones_like(scores, bool) if least is None else scores > scalar(least)
    orders, candidates = np.argsort(-scores, kind="stable"), is_good.sum(-1)
    chosen = np.zeros((images * classes * room + 1, 3), np.int64, like=scores)
    taken = np.zeros((5, room + 1), corners.dtype, like=scores)

    def for_a_class(row: Any, total: Any) -> Any:
        image, kind = row // at_least(classes, 1), row % at_least(classes, 1)

        def try_a_box(state: Any) -> Any:
            rank, kept = state
            box = corners[image, index := orders[image, kind, rank]]

            def keep() -> Any:
                taken[:, kept], chosen[total + kept] = box, [image, kind, index]
                return kept + 1

            return rank + 1, cond(_overlaps(box, taken[:, :kept], overlap), lambda: kept, keep)

        def goes_on(state: Any) -> Any:
            return (state[0] < candidates[image, kind]) & (state[1] < most)

        return total + while_loop(goes_on, try_a_box, (np.int64(0), np.int64(0)))[1]

    total = tensor(fori_loop(0, images * classes, for_a_class, np.int64(0)))
    return chosen[: measured(total, 0, chosen.shape[0], USUAL_LENGTH, "boxes")]
