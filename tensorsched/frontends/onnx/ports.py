"""A model's inputs and outputs as it declares them, and the checks of a call against that."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorsched.frontends.onnx import sub_byte
from tensorsched.frontends.onnx.messages import pb
from tensorsched.frontends.onnx.values import Data, Unsupported, dtype_of, numpy_type
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.sizes import is_number


class Port(NamedTuple):
    """A size is a number, a name or None. What the model does not declare is None too.

    For a sequence or an optional, `dtype` and `shape` are those of the tensors inside.
    """

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None
    is_sequence: bool = False
    is_optional: bool = False


def port_of(info: pb.ValueInfoProto) -> Port:
    declared, is_optional = info.type, info.type.HasField("optional_type")
    declared = declared.optional_type.elem_type if is_optional else declared
    is_sequence = declared.HasField("sequence_type")
    declared = declared.sequence_type.elem_type if is_sequence else declared
    if (kind := declared.WhichOneof("value")) not in ("tensor_type", None):
        raise Unsupported(f"the type {str(kind).removesuffix('_type')} is not supported")
    tensor = declared.tensor_type
    sizes = tuple(
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else each.dim_param or None
        for each in tensor.shape.dim
    )
    code = tensor.elem_type
    is_plain = not is_optional and not is_sequence
    dtype = ((is_plain and sub_byte.sub_byte_type(code)) or numpy_type(code)).name if code else None
    shape = sizes if tensor.HasField("shape") else None
    return Port(info.name, dtype, shape, is_sequence, is_optional)


def converted(value: Any, port: Port) -> Any:
    """Python's numbers and lists of them take the declared type. Arrays keep their own."""
    if port.is_sequence and isinstance(value, list | tuple):
        return [converted(each, port._replace(is_sequence=False)) for each in value]
    if kind := sub_byte.TYPES.get(port.dtype or ""):
        is_narrow = isinstance(value, np.ndarray | np.generic) and value.dtype.name == kind.name
        held = port._replace(dtype=kind.holder.name)
        return value.astype(kind.holder) if is_narrow else converted(value, held)
    if not isinstance(value, int | float | list | tuple) or isinstance(value, np.generic):
        return value
    try:
        dtype = ELEMENT_TYPES[port.dtype].numpy if port.dtype else None
        array = np.asarray(value, dtype)
        if array.dtype.kind in "biu" and not np.array_equal(array, value):
            raise ValueError("that would change the numbers")
    except (OverflowError, TypeError, ValueError) as error:
        raise TypeError(f"input {port.name!r} cannot be made {port.dtype}: {error}") from None
    return array


def refuse_misfits(ports: Mapping[str, Port], values: Mapping[str, Data]) -> None:
    bound: dict[str, tuple[int, str]] = {}
    for name, value in values.items():
        port = ports[name]
        if value is None and port.is_optional:
            continue
        items = value if port.is_sequence else [value]
        if not isinstance(items, list) or not all(hasattr(each, "ndim") for each in items):
            wanted = "a list of arrays" if port.is_sequence else "an array"
            raise TypeError(f"input {name!r} must be {wanted}, got {type(value).__name__}")
        kind = sub_byte.TYPES.get(port.dtype or "")
        for each in items:
            if (kind.holder.name if kind else port.dtype) not in (None, dtype_of(each).name):
                raise TypeError(
                    f"input {name!r} must be {port.dtype}, got {each.dtype}. Use .astype() first"
                )
            if port.shape is not None and not _fits(each.shape, port.shape):
                raise ValueError(f"input {name!r} must have shape {port.shape}, got {each.shape}")
            if not port.is_sequence:
                _bind(port, each.shape, bound)


def _bind(port: Port, shape: tuple[int, ...], bound: dict[str, tuple[int, str]]) -> None:
    """A name stands for one size, but many models reuse one loosely, and other runtimes let them.

    Exporters write such as "?" and "-1" for any size.
    """
    for name, size in zip(port.shape or (), shape, strict=False):
        if isinstance(name, str) and name.isidentifier():
            first, source = bound.setdefault(name, (size, port.name))
            if is_number(size, first) and size != first:
                message = (
                    f"the dimension {name!r} is {size} in input {port.name!r}, and {first} in "
                    f"{source!r}. If the two may differ, give them different names in the model"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)


def _fits(shape: tuple[int, ...], declared: tuple[int | str | None, ...]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(n == m for n, m in pairs if isinstance(m, int))
