"""The precision in which NumPy evaluates each operator. Callers silence NumPy's warnings."""

from functools import partial

from tensorsched.ir.expr import Op
from tensorsched.ir.operators import Function, operator_named
from tensorsched.ir.signature import Slot
from tensorsched.ir.types import BFLOAT16, FLOAT32, FLOAT64, DType


def meaning(node: Op) -> Function:
    """The function from the values of the node's operands to its own."""
    operator, source = operator_named(node.name), node.args[0].dtype
    function = operator.evaluate
    assert function is not None, f"{node.name} has no meaning for a single element"
    if operator.signature.result is Slot.ANY:
        return partial(function, source, node.dtype)
    if not source.is_float or node.name == "checked":
        return operator.on_integers or function
    if source is not FLOAT64 and (operator.is_math or node.name == "muladd"):
        return _widened(function, FLOAT64, node.dtype)
    return _widened(function, FLOAT32, node.dtype) if source is BFLOAT16 else function


def _widened(function: Function, wide: DType, dtype: DType) -> Function:
    return lambda *args: function(*(x.astype(wide.numpy) for x in args)).astype(dtype.numpy)
