"""NumPy's rules for the type of a result."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.ir.operators import OPERATORS
from tensorsched.ir.types import BFLOAT16, ELEMENT_TYPES, FLOAT16, FLOAT32, DType

# An operand's type. A weak one, such as a literal, is just `int` or `float`, and adopts the type of
# the other operand.
Kind = DType | type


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
    # NumPy does not know bfloat16. It promotes as float16 does, and mixing the two gives float32.
    given: list[Any] = [
        (FLOAT16 if kind is BFLOAT16 else kind).numpy if isinstance(kind, DType) else kind
        for kind in kinds
    ]
    ufunc = OPERATORS[operator].promotes_like or OPERATORS[operator].evaluate
    assert isinstance(ufunc, np.ufunc)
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
