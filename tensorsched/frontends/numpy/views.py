"""What NumPy does without a copy: slices, transposes, broadcasts and reshapes."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided

from tensorsched import limits, ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import measuring
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.variables import Variable, View, variable
from tensorsched.ir.extents import ceil_div, typical
from tensorsched.language import Tensor, Value, compute, where
from tensorsched.language.declare import update_of
from tensorsched.language.gathers import as_gather, is_solvable
from tensorsched.language.local_sizes import LocalSize
from tensorsched.language.overlaps import reshaped_from
from tensorsched.language.sizes import (
    Size,
    answer_to,
    at_least,
    at_most,
    extent_of,
    in_order,
    is_local,
    is_number,
    is_one,
    settled,
)
from tensorsched.language.value import as_value
from tensorsched.ops import checks
from tensorsched.ops.elements import within

# NumPy refuses an array of more than 2**63 elements, so this leaves room for several such axes.
_PROBED_EXTENT = 1 << 8
# These are hand-set. An array of so few elements is computed again faster than a kernel is called,
# and so many writes, as to the borders of a grid, are fused into the map that computes an array.
_SMALL_ARRAY, _FUSED_WRITES = 256, 4

# For each point of an update, the indices that it writes at and the value.
Body = Callable[..., tuple[Sequence[Any], Any]]


@dataclass(frozen=True)
class _Window:
    """Index n of the source is `starts[n] + sum(steps[n][m] * i[m])`, for a view's indices `i`."""

    name: str
    shape: tuple[int, ...]
    starts: list[int]
    steps: list[tuple[int, ...]]

    def read(self, source: Tensor) -> Tensor:
        def element(*i: Value) -> Value:
            pairs = zip(self.starts, self.steps, strict=True)
            return source[[sum(map(operator.mul, steps, i), start) for start, steps in pairs]]

        return compute(self.shape, element, name=self.name)

    def write(self, source: Variable, value: Tensor) -> None:
        write_points(source, self.shape, self.seen_from_base(lambda *i: (i, value[i])))

    def seen_from_base(self, body: Body) -> Body:
        """The same writes, with the source's indices in place of the view's."""
        moving = [[m for m, step in enumerate(steps) if not _is_zero(step)] for steps in self.steps]
        long = [m for m, size in enumerate(self.shape) if not is_one(size)]
        is_empty = any(is_number(size) and not size for size in self.shape)
        is_plain = sorted(m for axes in moving for m in axes) == long
        if not is_empty and (not is_plain or any(len(axes) > 1 for axes in moving)):
            raise ComputeError(f"the view that {self.name} gives is read-only. Change a .copy().")

        def moved(*i: Value) -> tuple[Sequence[Any], Any]:
            at, value = body(*i)
            pairs = zip(self.starts, self.steps, strict=True)
            return [_position(start, steps, at) for start, steps in pairs], value

        return moved

    def whole_axis(self, source: Tensor, axis: int) -> int | None:
        """If the view's axis is one of the source's, unchanged, that one."""
        for n, steps in enumerate(self.steps):
            is_whole = source._array.shape[n] == extent_of(self.shape[axis])
            if is_one(steps[axis]) and is_whole and is_one(sum(map(abs, steps))):
                return n
        return None


class _Reshaped:
    """The window of a reshape of dense memory.

    An argument is taken to be dense. Once that bears on a result, each call checks it.
    """

    def __init__(self, source: Variable, shape: tuple[int, ...]) -> None:
        self._shape, self._first = shape, source._owner._held

    def read(self, source: Variable) -> Tensor:
        if source._owner._held is not self._first:
            _require_dense(source._owner)
        return ops.reshape(source, self._shape)

    def write(self, source: Variable, value: Tensor) -> None:
        _require_dense(source._owner)
        source.write(ops.reshape(value, source.shape))


def _require_dense(x: Variable) -> None:
    gathered = notes.get()
    if id(x) in gathered.arguments:
        gathered.tape.require_dense([*gathered.arguments].index(id(x)))


def _position(start: int, steps: Sequence[int], at: Sequence[Any]) -> Any:
    terms = [
        x if is_one(step) else x * step
        for x, step in zip(at, steps, strict=True)
        if not _is_zero(step)
    ]
    return functools.reduce(operator.add, terms if terms and _is_zero(start) else [*terms, start])


def _is_zero(start: int) -> bool:
    return is_number(start) and not start


def write_points(
    x: Variable, shape: Sequence[int], body: Body, picked: Sequence[int] = (), combine: Any = None
) -> None:
    """Change `x` as `ts.update` would. The indices along its axes `picked` come from data.

    The writes go straight to the array that `x` is a view of, so they cost nothing for the rest of
    the view. An index from data must be checked against the view's extent, though.
    """
    x._array  # noqa: B018  This refuses a variable whose contents are no longer known.
    while x._view and isinstance(window := x._view.window, _Window):
        axes = [window.whole_axis(x._view.base, axis) for axis in picked]
        if None in axes:
            break
        x, body = x._view.base, window.seen_from_base(body)
        picked = [axis for axis in axes if axis is not None]
    if any(is_number(size) and not size for size in shape):
        return
    result = update_of(x._array, shape, body, combine, "assign")
    stage = result._array.producer
    assert stage is not None
    is_steady = not any(isinstance(size, LocalSize) for size in stage.sizes)
    if not picked and is_steady and is_solvable(stage) and _suits_a_map(x, math.prod(stage.shape)):
        result = Tensor(as_gather(stage))
    x.write(variable(result))
    x.writes += 1


def _suits_a_map(x: Variable, points: int) -> bool:
    """Whether to compute all of the array again. That fuses with its neighbours, but takes time
    for the elements that stay."""
    source, size = x._array.producer, typical(x._array.size)
    is_computed = source and source.is_map and reshaped_from(source) is None
    is_once = notes.get().scope.parent is None  # In a loop, a small kernel is inlined.
    is_cheap = (is_once and size <= _SMALL_ARRAY) or 2 * typical(points) > size
    return is_cheap or bool(is_once and is_computed and x.writes < _FUSED_WRITES)


def _view(x: Variable, window: _Window) -> Variable:
    return variable(window.read(x)).viewing(x, View(x, window))


def strided(
    x: Variable, shape: tuple[int, ...], starts: list[int], steps: list[tuple[int, ...]]
) -> Variable:
    return _view(x, _Window("view", shape, starts, steps))


def viewed(name: str, function: Callable[[Any], Any], a: Any) -> Any:
    """What `function` gives, which is a view or a list of them, found by asking NumPy.

    A symbolic extent is probed with some number. If its axis comes out whole and in one view, as
    it does from a transpose, the same holds at every size. Otherwise the trace needs its number.
    """
    x = variable(a)
    shape, windows = x.shape, None
    if not is_number(*shape):
        probed = [size if is_number(size) else _PROBED_EXTENT + n for n, size in enumerate(shape)]
        with contextlib.suppress(ValueError):
            kind, found = _probed(name, function, probed)
            windows = [_at_any_size(window, probed, shape) for window in found]
    if windows is None:
        kind, windows = _probed(name, function, [*map(int, shape)])
    views = [_view(x, window) for window in windows]
    return views[0] if kind is np.ndarray else kind(views)


def _probed(
    name: str, function: Callable[[Any], Any], shape: list[int]
) -> tuple[type, list[_Window]]:
    """For each axis, `function` is run on an array whose addresses are the indices along it."""
    lines = [np.empty(size, np.uint8) for size in shape]
    probes = [
        as_strided(line, shape, [int(n == axis) for n in range(len(shape))])
        for axis, line in enumerate(lines)
    ]
    results = [function(each) for each in probes or [np.empty((), np.uint8)]]

    def window(arrays: Sequence[Any]) -> _Window:
        own, pairs = arrays[0].shape, list(zip(arrays, lines, strict=False))
        starts = [array.ctypes.data - line.ctypes.data for array, line in pairs]
        steps = [
            tuple(step * (size > 1) for step, size in zip(array.strides, own, strict=True))
            for array, _ in pairs
        ]
        return _Window(name, own, starts, steps)

    if isinstance(results[0], np.ndarray):
        return np.ndarray, [window(results)]
    return type(results[0]), [window(parts) for parts in zip(*results, strict=True)]


def _at_any_size(window: _Window, probed: Sequence[int], shape: Sequence[int]) -> _Window:
    own, starts = list(window.shape), list(window.starts)
    for n, size in enumerate(shape):
        if not is_number(size):
            ((axis, step),) = [each for each in enumerate(window.steps[n]) if each[1]]
            if window.shape[axis] != probed[n] or sum(bool(x[axis]) for x in window.steps) > 1:
                raise ValueError("the axis is cut, or runs together with another")
            own[axis], starts[n] = size, 0 if step > 0 else size - 1
    return _Window(window.name, tuple(own), starts, window.steps)


def sliced(x: Variable, items: Sequence[Any]) -> Variable:
    """`x[items]`, for integers, slices, None and one ellipsis."""
    parts = [
        p
        for item in items
        for p in ((item.start, item.stop, item.step) if type(item) is slice else [item])
    ]
    if is_number(*x.shape, *parts) and not any(isinstance(x, Variable) for x in parts):
        view: Variable = viewed("slice", lambda array: array[tuple(items)], x)
        return view
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"the index does not fit an array of {x.ndim} dimensions")
    shape, starts, moves = list[int](), list[int](), list[tuple[int, int]]()
    for item in (p for each in items for p in ([slice(None)] * spare if each is ... else [each])):
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(starts)]
        start, count, step = (
            _range_of(item, size) if type(item) is slice else (_index_of(item, size), 1, 0)
        )
        starts.append(start)
        moves.append((len(shape), 0 if is_one(count) else step))
        shape += [count] if type(item) is slice else []
    steps = [tuple(step if m == axis else 0 for m in range(len(shape))) for axis, step in moves]
    return _view(x, _Window("slice", tuple(shape), starts, steps))


def _index_of(item: Any, size: int) -> int:
    position: int = item if not is_number(item) else operator.index(item)
    if is_local(position, size):
        error = "IndexError: an index is out of bounds for its axis"
        measuring.require(position >= -size, error)
        measuring.require(position < size, error)
        is_back = answer_to(position < 0)
        if is_back is None:
            return cast(int, settled(within(as_value(position), size)))
        return position + size if is_back else position
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of bounds for an axis with size {size}")
    return position + size if position < 0 else position


def _from_the_start(position: Any, size: int) -> Any:
    return settled(where(position < 0, position + size, position))


def _range_of(item: slice, size: int) -> tuple[int, int, int]:
    """As `slice.indices`, but with a count for the stop. Each test of a size becomes a guard."""
    step = 1 if item.step is None else measuring.as_size(item.step, 2)
    if not is_local(step):
        step = operator.index(step)
    elif answer_to(step < 0) is not True:
        measuring.require(step > 0, "ValueError: a slice's step from data must be above 0")
    if not step:
        raise ValueError("slice step cannot be zero")
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def end(given: Any, default: int, usual: int) -> int:
        if given is None:
            return default
        if isinstance(given, Variable):
            if given.formula is None:
                return measuring.slice_end(given, size, lowest, highest, usual)
            given = given.formula
        given = given if isinstance(given, Size) else operator.index(given)
        if is_number(given):  # ONNX writes the ends of int64 for "no end".
            given = min(max(given, -2 * limits.TENSOR_ELEMENTS), 2 * limits.TENSOR_ELEMENTS)
        if (is_back := answer_to(given < 0)) is None:
            return at_least(at_most(_from_the_start(given, size), highest), lowest)
        return in_order(given + size, lowest)[1] if is_back else in_order(given, highest)[0]

    first, last = (lowest, highest)[:: 1 if step > 0 else -1]
    # Where data gives the bounds, the rules aim at the middle, or at a short run from there.
    start = end(item.start, first, middle := measuring.typical_number(size) // 2)
    beyond = (
        measuring.typical_number(start) + measuring.typical_number(step) * measuring.USUAL_LENGTH
    )
    stop = end(item.stop, last, middle if item.start is None else beyond)
    span = in_order(stop - start if step > 0 else start - stop, 0)[1]
    return start, ceil_div(span, abs(step)), step


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Variable:
    x, sizes = variable(array), tuple(checks.listed(shape))
    if is_number(*x.shape, *sizes):
        view: Variable = viewed("broadcast_to", lambda each: np.broadcast_to(each, shape), x)
        return view
    is_negative = any(size < 0 for size in sizes)
    if is_negative or checks.broadcast([sizes, x.shape], "the shapes") != sizes:
        raise ValueError(f"cannot broadcast the shape {x.shape} to {sizes}")
    pairs = enumerate(x.shape, len(sizes) - x.ndim)
    moves = [n if not is_one(size) and size == sizes[n] else None for n, size in pairs]
    steps = [tuple(int(m == n) for m in range(len(sizes))) for n in moves]
    return _view(x, _Window("broadcast_to", sizes, [0] * x.ndim, steps))


def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Variable:
    x, windows = variable(x), checks.listed(window_shape)
    axes = [*range(x.ndim)] if axis is None else normalize_axis_tuple(axis, x.ndim, "axis", True)
    if len(windows) != len(axes):
        raise ValueError(f"{len(axes)} axes cannot have the window shape {window_shape}")
    shape = [*x.shape, *(checks.extent(each, "a window's extent", 0) for each in windows)]
    for along, window in zip(axes, shape[x.ndim :], strict=True):
        if shape[along] < window:
            raise ValueError(f"the window shape {window_shape} does not fit the shape {x.shape}")
        shape[along] -= window - 1
    sources = [*zip([*range(x.ndim), *axes], shape, strict=True)]
    steps = [tuple(int(m == n and not is_one(size)) for m, size in sources) for n in range(x.ndim)]
    return _view(x, _Window("sliding_window_view", tuple(shape), [0] * x.ndim, steps))


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Variable]:
    x = variable(ary)
    axis = normalize_axis_index(axis, x.ndim)
    if _is_count(indices_or_sections):
        count = checks.integer(indices_or_sections, "the number of sections", 1)
        each, extra = x.shape[axis] // count, x.shape[axis] % count
        cuts = [n * each + at_most(extra, n) for n in range(1, count)]
    else:
        cuts = checks.listed(indices_or_sections)
    parts = itertools.starmap(slice, itertools.pairwise([0, *cuts, None]))
    return [sliced(x, [*[slice(None)] * axis, part, ...]) for part in parts]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Variable]:
    parts = array_split(ary, indices_or_sections, axis)
    if _is_count(indices_or_sections) and variable(ary).shape[axis] % len(parts):
        raise ValueError(f"axis {axis} does not divide into {len(parts)} equal sections")
    return parts


def _is_count(given: Any) -> bool:
    return not isinstance(given, Sequence) and not getattr(given, "ndim", 0)


def reshape(a: Any, /, shape: Any, order: str = "C") -> Variable:
    checks.choice(order, ("C",), "a traced reshape's order")
    x, shape = variable(a), tuple(map(measuring.as_length, checks.listed(shape)))
    result = variable(ops.reshape(x, shape))
    result.is_dense = x.is_dense
    return result.viewing(x, View(x, _Reshaped(x, result.shape)) if x.is_dense else None)


def along_axis(a: Any, axis: int | None) -> tuple[Variable, int]:
    """An operand and one of its axes. With none named, as for a scalar, it is made flat."""
    x = reshape(a, -1) if axis is None or not np.ndim(a) else variable(a)
    return x, normalize_axis_index(axis or 0, x.ndim)
