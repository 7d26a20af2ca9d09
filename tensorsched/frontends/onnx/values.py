"""What flows between nodes: small arrays that are known while tracing, and traced tensors.

NumPy's functions take both. A sequence is a list of them, and an empty optional is None.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.measuring import as_size
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.variables import variable
from tensorsched.frontends.onnx.limits import SPECIALISED_ELEMENTS
from tensorsched.frontends.onnx.messages import pb
from tensorsched.frontends.onnx.shape_arithmetic import SMALL as SMALL
from tensorsched.frontends.onnx.shape_arithmetic import (
    as_numbers,
    element_of,
    elements_of,
    is_table,
)
from tensorsched.frontends.regions.spans import span_of
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.extents import most
from tensorsched.ir.types import ELEMENT_TYPES, INDEX
from tensorsched.language import Tensor, evaluate
from tensorsched.language.definition import Array, Computation, definitions_of
from tensorsched.language.local_sizes import has_locals
from tensorsched.language.resizing import specialized
from tensorsched.language.sizes import Size, is_local, is_number
from tensorsched.language.tensor import output_arrays

Known = NDArray[Any]
# A known array or a traced tensor. NumPy's annotations do not allow for the latter.
Data: TypeAlias = Any


# The names of the small inputs that have given a loop its number of trips.
counts_read: ContextVar[set[str]] = ContextVar("counts_read")


class Unsupported(ComputeError):
    """A model has a meaning that we cannot compile."""


class ValueNeeded(Unsupported):
    """Tracing can go on only with the values of these inputs."""

    def __init__(self, what: str, inputs: list[Array]) -> None:
        names = ", ".join(repr(array.name) for array in inputs)
        super().__init__(f"{what} must be known when compiling, and depends on the data in {names}")
        self.inputs = inputs


def type_name(code: int) -> str:
    """NumPy's name, where we have the type."""
    if code not in pb.TensorProto.DataType.values():
        return f"number {code}"
    name = pb.TensorProto.DataType.Name(code).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def numpy_type(code: int) -> np.dtype[Any]:
    if (name := type_name(code)) not in ELEMENT_TYPES:
        raise Unsupported(f"the type {name} is not supported")
    return ELEMENT_TYPES[name].numpy


def dtype_of(x: Data) -> np.dtype[Any]:
    dtype: np.dtype[Any] = x._array.dtype.numpy if isinstance(x, Tensor) else x.dtype
    return dtype


def is_float(x: Data) -> bool:
    return dtype_of(x).kind not in "biu"


def cast(x: Data, dtype: Any) -> Data:
    return x if dtype_of(x) == dtype else x.astype(dtype)


def widened(x: Data) -> Data:
    """16-bit floats as float32, for a result that is rounded only once."""
    return cast(x, np.float32) if is_float(x) and dtype_of(x).itemsize == 2 else x


def tensor(x: Data) -> Data:
    """Traced, even if it is known. An operand that was left out stays None."""
    return None if x is None else variable(x)


def inputs_behind(x: Data) -> list[Array]:
    """The graph's inputs that a value depends on."""
    if not isinstance(x, Tensor):
        return []
    read = [x._array, *(array for stage in definitions_of([x._array]) for array in stage.inputs)]
    return [array for array in dict.fromkeys(read) if array.producer is None and array.data is None]


def _sizes_behind(x: Data) -> list[SizeVar]:
    stages = definitions_of([x._array]) if isinstance(x, Tensor) else []
    return [size for stage in stages for size in stage.sizes]


def is_constant(x: Data) -> bool:
    return not inputs_behind(x) and not _sizes_behind(x)


def is_from_data(x: Data) -> bool:
    """A switch among the model's inputs is specialised on. Data would compile at every call."""
    given = notes.get().arguments.values()
    return any(y.size != 1 or y.dtype.name != "bool" or y not in given for y in inputs_behind(x))


def is_measured(x: Data) -> bool:
    """Whether each call takes a shape from it. Arithmetic on small inputs is specialised on."""
    if not isinstance(x, Tensor) or notes.get().must_unroll:
        return False
    inputs, given = inputs_behind(x), notes.get().arguments.values()
    if not inputs:
        return any(map(has_locals, _sizes_behind(x)))
    arrays = [*inputs, *(stage.outputs[0] for stage in definitions_of([x._array]))]
    is_large = any(most(each.size) > SPECIALISED_ELEMENTS for each in arrays)
    return (
        is_large
        or any(each not in given for each in inputs)
        or any(map(has_locals, _sizes_behind(x)))
    )


def known(x: Data, what: str) -> Known:
    """The value of an operand or an attribute that must be known when compiling."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    if inputs := inputs_behind(x):
        raise ValueNeeded(what, inputs)
    if (computation := Computation([], output_arrays(x))).sizes:  # The trace serves only these.
        sizes = {size.name: int(Size(size)) for size in computation.sizes}
        x = Tensor(specialized(computation, sizes).outputs[0])
    found: Known = evaluate([], x)() if x._array.data is None else x._array.data
    return found


def is_small(shape: Sequence[int]) -> bool:
    return is_number(*shape) and math.prod(shape) <= SMALL


def _numbers(x: Data, what: str) -> list[Any]:
    """The elements, of which some may be sizes."""
    if is_table(x) and (elements := elements_of(x)):
        return as_numbers(elements)
    if not is_measured(x) or is_float(x) or not is_small(x.shape):
        return known(x, what).reshape(-1).tolist()
    pairs = ((element_of(x, at), at) for at in np.ndindex(x.shape))
    return [as_numbers([formula])[0] if formula else _measured(x, at) for formula, at in pairs]


def _measured(x: Data, at: tuple[int, ...]) -> Any:
    scope = notes.get().scope
    if (found := scope.recall(key := (x._array, at))) is None:
        found = scope.memo[key] = as_size(x[at], saturates=True)
    return found


def count_of_trips(x: Data) -> Any:
    """A call reads it from its input. `counts_read` lets an export be specialised on it."""
    if not (inputs := inputs_behind(x)) or is_measured(x):
        return span_of(0, number(x, "the number of trips")).stop
    counts_read.get().update(each.name for each in inputs)
    return as_size(scalar(x), saturates=True)


def extents(x: Data, what: str) -> list[Any]:
    """As `integers`, but a size stays one."""
    if isinstance(x, list):
        return x
    return [_extent(each) for each in _numbers(x, what)]


def _extent(n: Any) -> Any:
    """A size that has passed through a float is no index, so its number is needed or measured."""
    if isinstance(n, Size) and n._expr.dtype is INDEX:
        return n
    return span_of(0, n.astype("int64")).stop if is_local(n) else int(n)


def integers(x: Data, what: str) -> list[int]:
    return [int(each) for each in known(x, what).reshape(-1).tolist()]


def number(x: Data, what: str) -> Any:
    """One number, or one size."""
    if len(found := _numbers(x, what)) != 1:
        raise ComputeError(f"{what} must be one number, got the shape {np.shape(x)}")
    return found[0]


def scalar(x: Data) -> Data:
    """With no axes, from one element in any shape."""
    return x if x is None or not x.ndim else x.reshape(())


def along(x: Data, axis: int, rank: int) -> Data:
    """A vector that broadcasts along one axis of `rank`."""
    return x.reshape([-1 if n == axis else 1 for n in range(rank)]) if x.ndim else x


def replaced(items: Any, position: int, *new: Any) -> tuple[Any, ...]:
    """A shape or indices, with any number of others in the place of one."""
    return (*items[:position], *new, *items[position + 1 :])
