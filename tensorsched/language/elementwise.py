"""The arrays that NumPy evaluates operators on, and the function for each operator."""

from typing import Any

from numpy.typing import NDArray

from tensorsched.ir.meaning import meaning as meaning

Values = NDArray[Any]
