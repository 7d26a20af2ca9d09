"""The arrays that a computation is called with, checked against its declaration."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, SizeVar
from tensorsched.ir.printer import quote
from tensorsched.language.elementwise import Values

_DLPACK_GPUS = 2, 13  # DLPack's numbers for a CUDA device's own memory, and for managed memory


def input_arrays(inputs: Sequence[Buffer], given: Sequence[object]) -> list[Values]:
    """Views of the arguments where possible, with whatever strides they have."""
    return list(map(checked_array, inputs, given, input_labels(inputs, given)))


class SizeSource(NamedTuple):
    """A size, its range, and the argument and axis that a call reads it from."""

    name: str
    least: int
    most: int
    argument: int
    axis: int


def size_sources(inputs: Sequence[Buffer], sizes: Sequence[SizeVar]) -> tuple[SizeSource, ...]:
    places: dict[str, tuple[int, int]] = {}
    for n, buffer in enumerate(inputs):
        for axis, extent in enumerate(map(index.as_index, buffer.shape)):
            if isinstance(extent, SizeVar):
                places.setdefault(extent.name, (n, axis))
    return tuple(SizeSource(x.name, x.lo, x.hi, *places.get(x.name, (-1, -1))) for x in sizes)


def refuse_hidden_sizes(inputs: Sequence[Buffer], sizes: Sequence[SizeVar]) -> None:
    for source in size_sources(inputs, sizes):
        if source.argument < 0:
            raise ComputeError(
                f"no input has the size {quote(source.name)} alone as an extent, so a call could "
                "not tell its value. Give some input that extent, and derive the others from it."
            )


class CallSizes:
    """The sizes that one call's arguments have. `declared` inputs may be buffers or parameters."""

    def __init__(
        self, declared: Sequence[Any], sources: Sequence[SizeSource], given: Sequence[object]
    ) -> None:
        self._declared, self._sources = declared, sources
        self._labels = input_labels(declared, given)
        self._shapes = [
            () if type(x) in (bool, int, float) else _shape_of(x, label)
            for x, label in zip(given, self._labels, strict=True)
        ]
        for n, (each, shape) in enumerate(zip(declared, self._shapes, strict=True)):
            if len(shape) != len(each.shape):
                raise ValueError(self._misfit(n))
        self.values = {x.name: self._shapes[x.argument][x.axis] for x in sources}
        for x in sources:
            if not x.least <= self.values[x.name] <= x.most:
                raise ValueError(f"{self._origin(x)}, and must be from {x.least} to {x.most}")

    def _origin(self, source: SizeSource) -> str:
        return (
            f"{quote(source.name)} is {self.values[source.name]}, from axis {source.axis} of "
            f"{self._labels[source.argument]}"
        )

    def _misfit(self, n: int) -> str:
        wanted = ", ".join(map(str, shape := self._declared[n].shape)) + "," * (len(shape) == 1)
        return f"{self._labels[n]} must have shape ({wanted}), got {self._shapes[n]}"

    def refuse_others(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """`shapes` are the inputs' shapes at these sizes."""
        for n, (wanted, shape) in enumerate(zip(shapes, self._shapes, strict=True)):
            if wanted != shape:
                extents = zip(self._declared[n].shape, wanted, shape, strict=True)
                wrong = " ".join(str(text) for text, a, b in extents if a != b)
                named = [x for x in self._sources if quote(x.name) in wrong]
                raise ValueError(". ".join([self._misfit(n), *map(self._origin, named)]))


def _shape_of(value: Any, label: str) -> tuple[int, ...]:
    return tuple(value.shape if hasattr(value, "shape") else _view(value, label).shape)


def input_labels(inputs: Sequence[Buffer], given: Sequence[object]) -> list[str]:
    """What errors call each argument, once there are as many as there should be."""
    if len(given) != len(inputs):
        names = ", ".join(quote(each.name) for each in inputs)
        raise TypeError(f"expected {len(inputs)} arguments ({names}), got {len(given)}")
    return [f"argument {n} ({quote(each.name)})" for n, each in enumerate(inputs, 1)]


def output_targets(outputs: Sequence[Buffer], out: object) -> list[Values]:
    """Views of what `out=` names."""
    return list(map(output_target, outputs, listed_outputs(outputs, out)))


def listed_outputs(outputs: Sequence[Buffer], out: object) -> Sequence[Any]:
    given = out if isinstance(out, tuple | list) else [out]
    if len(given) != len(outputs):
        raise TypeError(f"out must have {len(outputs)} arrays, one an output, got {len(given)}")
    return given


def output_target(output: Buffer, value: object) -> Values:
    label = f"out ({quote(output.name)})"
    if isinstance(value, int | float | np.generic):
        raise TypeError(f"{label} must be an array, got {type(value).__name__}")
    target = checked_array(output, value, label)
    if not target.flags.writeable:
        raise ValueError(f"{label} must be writeable, got a read-only array")
    return target


def checked_array(buffer: Buffer, value: Any, label: str) -> Values:
    if type(value) in (bool, int, float) and not buffer.shape:
        return _number(buffer, value, label)
    array = _view(value, label)
    if not np.can_cast(array.dtype, buffer.dtype.numpy, "equiv"):  # Either byte order will do.
        raise TypeError(f"{label} must be {buffer.dtype}, got {array.dtype}")
    if array.shape != buffer.shape:
        raise ValueError(f"{label} must have shape {buffer.shape}, got {array.shape}")
    return array


def foreign_array(value: Any) -> Values:
    """A view of another library's tensor, through DLPack or the buffer protocol."""
    if is_negated(value):  # This takes a copy, so a write would not reach the caller.
        array = np.from_dlpack(value.resolve_neg())
        array.flags.writeable = False
        return array
    return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(memoryview(value))


def is_on_a_gpu(value: Any) -> bool:
    if hasattr(value, "is_cuda"):  # PyTorch takes much longer to answer by either protocol.
        return bool(value.is_cuda)
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_GPUS
    return hasattr(value, "__cuda_array_interface__")


def on_the_host(array: Any) -> Any:
    """A copy of an array that is on a GPU. Any other is given back."""
    if isinstance(array, np.ndarray) or not is_on_a_gpu(array):
        return array
    if hasattr(array, "is_cuda"):
        return array.detach().cpu()
    return array.get() if hasattr(array, "get") else np.array(array)


def is_negated(value: Any) -> bool:
    """Whether a tensor's values are the negatives of its memory, as in PyTorch's `z.conj().imag`.

    PyTorch keeps that sign as a flag, which neither DLPack nor CUDA's array interface passes on.
    """
    return hasattr(value, "is_neg") and bool(value.is_neg())


def _view(value: Any, label: str) -> Values:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    try:
        return foreign_array(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise TypeError(
            f"{label} must be an array in this machine's memory, got {type(value).__name__}"
        ) from error


def _number(buffer: Buffer, value: bool | int | float, label: str) -> Values:
    dtype = buffer.dtype
    if not (dtype.is_float or type(value) is bool or (dtype.is_integer and type(value) is int)):
        raise TypeError(f"{label} must be {dtype}, got the {type(value).__name__} {value}")
    try:
        with np.errstate(over="ignore"):
            return np.array(float(value) if dtype.is_float else value, dtype.numpy)
    except OverflowError:
        raise ValueError(f"{label} must be {dtype}, got an integer that does not fit") from None
