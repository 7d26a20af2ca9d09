"""What the modules that stand in for NumPy's functions share."""

from collections.abc import Callable
from typing import Any

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.variables import fresh, variable
from tensorsched.frontends.numpy.views import broadcast_to
from tensorsched.language import Tensor, compute

Function = Callable[..., Any]
# What stands for each of NumPy's functions, by a name such as "sum" or "linalg.norm".
Table = dict[str, Function]


def by_name(*functions: Function) -> Table:
    """The table of functions that are named as NumPy's are."""
    return {each.__name__: each for each in functions}


def array(operand: Any) -> Any:
    """As `np.array`: a traced copy, which is not weak even if the operand is a Python number."""
    return fresh(variable(operand))


def floats(operand: Any) -> Any:
    """As `array`, with integers and bools as float64."""
    x = array(operand)
    return x if "float" in x.dtype else x.astype("float64")


def part(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    """A slice along one axis."""
    return x[(*[slice(None)] * axis, slice(start, stop))]


def mask_for(x: Tensor, where: Any) -> Any:
    """A `where=` argument, in the shape of `x`."""
    mask = array(where)
    if mask.dtype != "bool" and hasattr(where, "dtype"):
        raise ComputeError(f"where= must hold bools, got {mask.dtype}. Compare it, as in m != 0.")
    return broadcast_to(mask if mask.dtype == "bool" else mask != 0, x.shape)


def failing_where(is_wrong: Any, result: Any, name: str) -> Any:
    """`result`, but a call raises an IndexError that says `name` if any of `is_wrong` holds.

    A read out of range is the one error that compiled code can raise.
    """
    only = compute((1, *result.shape), lambda _, *i: result[i], name=name)
    return compute(result.shape, lambda *i: only[(is_wrong[i].astype("int64"), *i)], name="check")
