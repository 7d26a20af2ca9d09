"""What NumPy does without a copy: slices, transposes, broadcasts and reshapes."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import as_strided

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.variables import Variable, View, variable
from tensorsched.language import Tensor, Value, compute, where
from tensorsched.ops import checks
from tensorsched.ops.elements import Index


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

    def written(self, source: Tensor, value: Tensor) -> Tensor:
        """`source` with `value` in the view's place."""
        if 0 in self.shape:
            return source
        moving = [[m for m, step in enumerate(steps) if step] for steps in self.steps]
        long = [m for m, size in enumerate(self.shape) if size > 1]
        if sorted(m for axes in moving for m in axes) != long or any(len(x) > 1 for x in moving):
            raise ComputeError(f"the view that {self.name} gives is read-only. Change a .copy().")

        def element(*i: Value) -> Value:
            at: list[Index] = [0] * len(self.shape)
            tests: list[Any] = []
            for position, start, steps, axes in zip(
                i, self.starts, self.steps, moving, strict=True
            ):
                step, size = (steps[axes[0]], self.shape[axes[0]]) if axes else (1, 1)
                place = (position - start) // step
                tests += [(position - start) % step == 0, place >= 0, place < size]
                if axes:
                    at[axes[0]] = place
            return where(functools.reduce(operator.and_, tests, True), value[at], source[i])

        return compute(source.shape, element, name="assign")


def viewed(name: str, function: Callable[[Any], Any], a: Any) -> Any:
    """What `function` gives, which is a view or a list of them, found by asking NumPy.

    For each axis it is run on an array whose addresses are the indices along that axis.
    """
    x = variable(a)
    lines = [np.empty(size, np.uint8) for size in x.shape]
    probes = [
        as_strided(line, x.shape, [int(n == axis) for n in range(x.ndim)])
        for axis, line in enumerate(lines)
    ]
    results = [function(each) for each in probes or [np.empty((), np.uint8)]]

    def view(arrays: list[Any]) -> Variable:
        shape, pairs = arrays[0].shape, list(zip(arrays, lines, strict=False))
        starts = [array.ctypes.data - line.ctypes.data for array, line in pairs]
        steps = [
            tuple(step * (size > 1) for step, size in zip(array.strides, shape, strict=True))
            for array, _ in pairs
        ]
        window = _Window(name, shape, starts, steps)
        return variable(window.read(x)).viewing(x, View(x, window.read, window.written))

    if isinstance(results[0], np.ndarray):
        return view(results)
    return type(results[0])(view(list(parts)) for parts in zip(*results, strict=True))


def reshape(a: Any, /, shape: Any, order: str = "C") -> Variable:
    checks.choice(order, ("C",), "a traced reshape's order")
    x = variable(a)
    return variable(ops.reshape(x, shape)).viewing(x, None)


def along_axis(a: Any, axis: int | None) -> tuple[Variable, int]:
    """An operand and one of its axes. With none named, as for a scalar, it is made flat."""
    x = reshape(a, -1) if axis is None or not np.ndim(a) else variable(a)
    return x, normalize_axis_index(axis or 0, x.ndim)
