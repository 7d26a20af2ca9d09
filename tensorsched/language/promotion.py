"""NumPy's rules for the type of a result."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.ir.types import BFLOAT16, ELEMENT_TYPES, FLOAT16, FLOAT32, DType

# A weak operand is known by its Python type alone, int or float, and takes on the other's type.
Kind = DType | type

_UFUNCS: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.true_divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "neg": np.negative},
    **{"abs": np.absolute, "min": np.minimum, "max": np.maximum, "not": np.invert},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"shl": np.left_shift, "shr": np.right_shift, "erf": np.tanh},
    **{"eq": np.maximum, "ne": np.maximum, "lt": np.maximum, "le": np.maximum},
}


def element_type(dtype: object) -> DType:
    """The type that a user names by a string, a NumPy type or a Python type."""
    name = dtype if isinstance(dtype, str) and dtype in ELEMENT_TYPES else None
    if name is None and dtype is not None:
        try:
            name = np.dtype(dtype).name  # type: ignore[call-overload]
        except (TypeError, ValueError, SyntaxError):
            name = None
    if name not in ELEMENT_TYPES:
        raise ComputeError(f"{dtype!r} is not a supported type. Use {', '.join(ELEMENT_TYPES)}.")
    return ELEMENT_TYPES[name]


@cache
def operand_type(operator: str, kinds: Sequence[Kind]) -> DType:
    """The one type in which `operator` works on such operands."""
    # NumPy does not know bfloat16. It promotes as float16 does, and the two meet in float32.
    given: list[Any] = [
        (FLOAT16 if kind is BFLOAT16 else kind).numpy if isinstance(kind, DType) else kind
        for kind in kinds
    ]
    ufunc = _UFUNCS.get(operator) or getattr(np, operator)
    try:
        found = ELEMENT_TYPES[ufunc.resolve_dtypes((*given, None))[0].name]
    except (TypeError, KeyError):
        names = " and ".join(k.name if isinstance(k, DType) else k.__name__ for k in kinds)
        raise ComputeError(
            f"{ufunc.__name__} is not defined on {names}. Convert with .astype() first."
        ) from None
    if found is FLOAT16 and BFLOAT16 in kinds:
        return FLOAT32 if FLOAT16 in kinds else BFLOAT16
    return found
