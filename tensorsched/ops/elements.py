"""The small steps that operators' definitions share."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from tensorsched.errors import ComputeError
from tensorsched.ir import index as index_algebra
from tensorsched.ir import make
from tensorsched.language import Tensor, Value, compute, guards, maximum, reduce_axis, reductions
from tensorsched.language.local_sizes import has_locals
from tensorsched.language.sizes import extent_of, is_number, is_one, settled
from tensorsched.language.value import apply

Index = Value | int


def stage(axes: Mapping[str, int], body: Callable[[dict[str, Index]], Value], name: str) -> Tensor:
    """`ts.compute` with named axes, whose indices reach `body` by those names."""

    def element(*indices: Value) -> Value:
        return body(dict(zip(axes, indices, strict=True)))

    parameters = [inspect.Parameter(label, inspect.Parameter.POSITIONAL_ONLY) for label in axes]
    element.__dict__["__signature__"] = inspect.Signature(parameters)
    return compute(tuple(axes.values()), element, name=name)


def running_over(extents: Mapping[str, int]) -> dict[str, Index]:
    """A reduction's indices. One with a single value is plain 0, and makes no loop."""
    return {label: 0 if is_one(n) else reduce_axis(n, name=label) for label, n in extents.items()}


def total(value: Value, indices: Iterable[Index]) -> Value:
    return reductions.sum(value, [each for each in indices if isinstance(each, Value)])


def greatest(value: Value, indices: Iterable[Index]) -> Value:
    return reductions.max(value, [each for each in indices if isinstance(each, Value)])


def broadcast_read(tensor: Tensor, indices: Sequence[Index]) -> Value:
    """The element that NumPy's broadcasting puts at `indices`."""
    pairs = zip(indices[len(indices) - tensor.ndim :], tensor.shape, strict=True)
    return tensor[[0 if stretches(size, index) else index for index, size in pairs]]


def stretches(size: int, index: Index) -> bool:
    """Whether an axis of this size is broadcast along `index`.

    An index that stays inside the axis reads the right element either way, so it needs no guard.
    """
    return is_one(size) if is_number(size) or _is_inside(index, size) else size == 1


def _is_inside(index: Index, size: int) -> bool:
    inside, tracing = apply("lt", index, size), guards.current.get()
    if tracing and has_locals(inside._expr):
        return True  # Only an extent that is always 1 stretches, and the read is checked.
    return settled(inside) is True


def within(position: Value, extent: int) -> Value:
    """An index from data that is known to be in range, and so needs no check that could raise."""
    bound = index_algebra.as_index(extent_of(extent))
    return Value(make.op("clamp", position.astype("int64")._expr, bound))


def working_type(dtype: str) -> str:
    """The type to calculate in, for results of `dtype` that are rounded only once."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def widened(value: Value) -> Value:
    return value.astype(working_type(value.dtype))


def result_type(function: str, operands: Sequence[Tensor], out_dtype: object = None) -> str:
    """The type that the operands promote to, or else `out_dtype`."""
    promoted = functools.reduce(maximum, [reduce_axis(1).astype(each.dtype) for each in operands])
    if out_dtype is None:
        return promoted.dtype
    dtype = promoted.astype(out_dtype).dtype
    if any(_kind(dtype) < _kind(each.dtype) for each in operands):
        raise ComputeError(
            f"{function} cannot widen {promoted.dtype} to the out_dtype {dtype}. "
            "Convert its result with .astype() in a ts.compute."
        )
    return dtype


def _kind(dtype: str) -> int:
    return 2 if "float" in dtype else 1 if "int" in dtype else 0


def sum_of_products(factors: Iterable[Value], indices: Iterable[Index], dtype: str) -> Value:
    """In the working type of `dtype`, to which each factor is converted first."""
    converted = [factor.astype(working_type(dtype)) for factor in factors]
    return total(functools.reduce(operator.mul, converted), indices)
