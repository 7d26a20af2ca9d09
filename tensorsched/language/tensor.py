"""The handle that users hold for a tensor, and the two kinds that are not computed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr, Read
from tensorsched.ir.extents import is_fixed, typical
from tensorsched.ir.printer import format_buffer, quote
from tensorsched.ir.types import INDEX, INT64, UINT64
from tensorsched.language.arguments import refuse_hidden_sizes
from tensorsched.language.definition import Array, Computation, copy_of
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import extent_of, for_users
from tensorsched.language.snapshots import snapshot
from tensorsched.language.tables import near_a_line
from tensorsched.language.value import Operand, Value, as_value

Shape = SupportsIndex | Iterable[SupportsIndex]

_LEAST_ROW = 16

# While a front end traces a function, new handles are of its subclass. Not so within an element.
traced_as: ContextVar[type[Tensor] | None] = ContextVar("traced_as", default=None)


class Tensor:
    """A placeholder, a constant or a computed tensor. `A[i, j]` is one element of it."""

    __slots__ = ("_array",)

    def __new__(cls, *_: object) -> Tensor:
        return object.__new__(traced_as.get() or cls)

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def name(self) -> str:
        return self._array.name

    @property
    def shape(self) -> tuple[int, ...]:
        """Each item is an int, or an expression of the sizes from `ts.size`."""
        return for_users(self._array.shape)

    @property
    def ndim(self) -> int:
        return len(self._array.shape)

    @property
    def dtype(self) -> str:
        return self._array.dtype.name

    def __repr__(self) -> str:
        return f"<Tensor {format_buffer(self._array)}>"

    def __iter__(self) -> NoReturn:
        raise TypeError(f"tensor {quote(self.name)} is one tensor, not a sequence of them")

    def __getitem__(self, key: Operand | Sequence[Operand]) -> Value:
        given = tuple(key) if isinstance(key, tuple | list) else (key,)
        name = quote(self.name)
        if len(given) != self.ndim or any(isinstance(each, slice) for each in given):
            raise ComputeError(
                f"{name} has shape {self.shape}, and is read with {len(given)} indices or with a "
                "slice. Give one integer expression for each dimension."
            )
        positions: list[Expr] = []
        checks: list[tuple[Expr, ...]] = []
        for axis, (each, extent) in enumerate(zip(given, self._array.shape, strict=True)):
            expr = index_operand(each, axis, self.name)
            if expr.dtype is not INDEX and self._array.producer and self._has_rows_along(axis):
                expr = near_a_line(expr, extent) or expr
            if expr.dtype is not INDEX:
                checks.append((expr, size := index.as_index(extent), index.as_index(axis)))
                expr = make.op("clamp", expr, size)
            positions.append(expr)
        element: Expr = Read(self._array, tuple(positions))
        for check in checks:
            element = make.op("checked", element, *check)
        return Value(element)

    def _has_rows_along(self, axis: int) -> bool:
        """Whether more than a pixel lies behind each index of the axis."""
        return typical(self._array.strides[axis]) >= _LEAST_ROW


def index_operand(given: Operand, axis: int, tensor: str) -> Expr:
    """An expression of the index algebra, or else an int64 that comes from data."""
    expr = as_value(int(given) if isinstance(given, np.integer) else given)._expr
    if not expr.dtype.is_integer:
        raise ComputeError(
            f"index {axis} of {quote(tensor)} is {expr.dtype}, not an integer. "
            'Divide with //, or convert with .astype("int64").'
        )
    if expr.dtype is UINT64:  # so that a huge index cannot pass for a negative one
        expr = make.op("min", expr, Const(INT64.highest, UINT64))
    return expr if expr.dtype is INDEX else make.cast(expr, INT64)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ComputeError(f"a name must be a string that is not empty, got {name!r}.")
    return name


def checked_shape(shape: Any, name: str) -> tuple[int, ...]:
    try:
        sizes = tuple(map(extent_of, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        sizes = (-1,)
    fixed = [size for size in sizes if is_fixed(size)]
    if any(size < 0 for size in fixed):
        raise ComputeError(
            f"{quote(name)} cannot have the size {shape!r}. Give whole numbers from 0, and "
            "ts.size(name) for one that each call sets."
        )
    if len(sizes) > limits.RANK or math.prod(filter(None, fixed)) > limits.TENSOR_ELEMENTS:
        raise ComputeError(
            f"{quote(name)} is too large: the limits are {limits.RANK} dimensions and "
            f"{limits.TENSOR_ELEMENTS:,} elements. Work on it in parts."
        )
    return sizes


def placeholder(shape: Shape, dtype: object = "float32", *, name: str = "input") -> Tensor:
    """An argument of the kernel. One of shape () also takes a Python number."""
    return Tensor(Array(checked_name(name), checked_shape(shape, name), element_type(dtype)))


def constant(array: object, *, name: str = "constant") -> Tensor:
    """A tensor known at build time: a snapshot of `array`, which may change afterwards."""
    try:
        data = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise ComputeError(f"constant {quote(name)} must be a numeric array: {error}") from None
    dtype = element_type(data.dtype)
    data = snapshot(data, dtype.numpy)
    return Tensor(Array(checked_name(name), checked_shape(data.shape, name), dtype, data=data))


def borrowed_constant(array: np.ndarray[Any, Any], *, name: str = "constant") -> Tensor:
    """A constant that is not copied. The front end that lends `array` sees to it staying as it is.

    If it is a view of a read-only `mmap`, its pages are handed back once they have been packed.
    """
    dtype = element_type(array.dtype)
    data = np.asarray(array, dtype.numpy, order="C")
    return Tensor(Array(checked_name(name), checked_shape(data.shape, name), dtype, data=data))


def arrays_of(tensors: object, role: str) -> list[Array]:
    """The tensors behind an argument that takes one or a list."""
    listed: list[Any] = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    for each in listed:
        if not isinstance(each, Tensor):
            raise ComputeError(
                f"{role} must be tensors, got {type(each).__name__}. "
                "Declare them with ts.placeholder and ts.compute."
            )
    return [each._array for each in listed]


def output_arrays(outputs: object) -> list[Array]:
    """Each output has memory of its own, so one that is given or repeated becomes a copy."""
    arrays: dict[Array, None] = {}
    for array in arrays_of(outputs, "outputs"):
        if array.producer is None or array in arrays:
            (array,) = copy_of(array, f"{array.name}.copy").outputs
        arrays[array] = None
    if not arrays:
        raise ComputeError("there are no outputs. Give at least one tensor to compute.")
    return list(arrays)


def computation_of(inputs: object, outputs: object) -> Computation:
    computation = Computation(arrays_of(inputs, "inputs"), output_arrays(outputs))
    refuse_hidden_sizes(computation.inputs, computation.distinct_sizes)
    return computation
