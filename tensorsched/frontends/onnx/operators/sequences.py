"""Sequences, which are lists while tracing, and optionals, which are a value or None."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import parts_of, squeeze
from tensorsched.frontends.onnx.program import Body
from tensorsched.frontends.onnx.values import Data, integers, number, replaced


@operator("SequenceEmpty")
@operator("SequenceConstruct")
def construct(*items: Data, dtype: int = 1) -> Data:
    return list(items)


@operator("SequenceLength")
def length(items: Data) -> Data:
    return np.array(len(items), np.int64)


@operator("SequenceAt")
def item_at(items: Data, position: Data) -> Data:
    return items[number(position, "the position")]


@operator("SequenceInsert")
def insert(items: Data, item: Data, position: Data = None) -> Data:
    place = len(items) if position is None else number(position, "the position")
    if abs(place) > len(items):
        raise ComputeError(f"a sequence of {len(items)} has no position {place}")
    return [*items[:place], item, *items[place:]]


@operator("SequenceErase")
def erase(items: Data, position: Data = None) -> Data:
    place = -1 if position is None else number(position, "the position")
    return list(replaced(items, range(len(items))[place]))


@operator("SequenceMap")
def map_over(items: Data, *others: Data, body: Body) -> Data:
    columns = [each if isinstance(each, list) else [each] * len(items) for each in others]
    rows = [body(*row) for row in zip(items, *columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(len(body.program.outputs)))


@operator("ConcatFromSequence")
def joined(items: Data, *, axis: int, new_axis: int = 0) -> Data:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@operator("SplitToSequence")
def split(x: Data, split: Data = None, *, axis: int = 0, keepdims: int = 1) -> Data:
    size = x.shape[axis := normalize_axis_index(axis, x.ndim)]
    sizes = [1] if split is None else integers(split, "the split")
    if split is None or not split.ndim:
        sizes = [min(sizes[0], size - start) for start in range(0, size, sizes[0])]
    parts = parts_of(x, sizes, axis)
    return parts if keepdims or split is not None else [squeeze(each, [axis]) for each in parts]


@operator("Optional")
def optional(x: Data = None, *, type: str = "") -> Data:
    return x


@operator("OptionalHasElement")
def has_element(x: Data = None) -> Data:
    return np.array(x is not None)


@operator("OptionalGetElement")
def element(x: Data) -> Data:
    if x is None:
        raise ComputeError("the optional is empty")
    return x
