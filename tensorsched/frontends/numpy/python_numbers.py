"""Python's own arithmetic on traced ints, floats and bools, whose results are again such numbers.

Python raises where compiled code would wrap around or divide by zero. For numbers that come from
the arguments alone, the tape of `numbers.py` finds that out before a call. Any other number is
*computed*: it depends on a loop, a branch or an array, and its operators carry their own checks.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.numbers import COMPUTED, WRAPPING
from tensorsched.frontends.numpy.variables import Variable, is_weak, raising_if, slot_of, variable
from tensorsched.language import Value, floor
from tensorsched.language.value import as_value

_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.divide: operator.truediv, np.floor_divide: operator.floordiv,
    np.remainder: operator.mod, np.power: operator.pow, np.matmul: operator.matmul,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
    np.left_shift: operator.lshift, np.right_shift: operator.rshift,
    np.less: operator.lt, np.less_equal: operator.le, np.equal: operator.eq,
    np.greater: operator.gt, np.greater_equal: operator.ge, np.not_equal: operator.ne,
    np.negative: operator.neg, np.positive: operator.pos,
    np.absolute: operator.abs, np.invert: operator.invert,
}  # fmt: skip
# Of two Python bools these give a bool. Every other operator takes them for 0 and 1.
_ON_BOOLS = np.bitwise_and, np.bitwise_or, np.bitwise_xor
_TOO_WIDE = "OverflowError: a Python int does not fit in 64 bits. Use a float, or mask it"


def as_python_number(x: Any, kind: type) -> Variable:
    """A computed int, float or bool with the value of the scalar `x`."""
    dtype = {int: "int64", float: "float64", bool: "bool"}[kind]
    number = variable(x if isinstance(x, Variable) else np.array(x, dtype))
    if kind is int and ("float" in number.dtype or number.dtype == "uint64"):
        own = number
        error = "OverflowError: this number is NaN, or too large for an int of 64 bits"
        number = raising_if(own, lambda: ~(abs(_float(own[()])) < 2.0**63), error)
    number = ufuncs.astype(number, dtype)
    number.kind, number.slot = np.generic if kind is bool else kind, COMPUTED
    return number


def applied(ufunc: np.ufunc, operands: Sequence[Any]) -> Variable:
    gathered, slots = notes.get(), [*map(slot_of, operands)]
    if ufunc not in _ON_BOOLS or any(map(is_weak, operands)):
        operands = [each if is_weak(each) else _bool_as_int(each) for each in operands]
    if ufunc is np.power and all(getattr(x, "kind", type(x)) is int for x in operands):
        operands = operands[0], _exponent_of_int(operands[1])
    if gathered.scope.parent or COMPUTED in slots:
        result = _checked(ufunc, operands)
    else:
        result = _weak(ufuncs.call(ufunc, *operands))
        result.slot = gathered.tape.operation(_OPERATORS[ufunc], slots, result._array)
    if result.kind is int and (
        narrows := [x.narrow for x in operands if getattr(x, "narrow", None)]
    ):
        return _wrapped_if_numpys(result, narrows)
    if result.kind is int and ufunc in (np.add, np.subtract):
        first, second = operands[:: -1 if ufunc is np.add and type(operands[0]) is int else 1]
        if type(second) is int and abs(second) < 2**31:
            root, shift = first.shifted or (first, 0)
            result.shifted = root, shift + (second if ufunc is np.add else -second)
    return result


def _wrapped_if_numpys(exact: Variable, narrows: Sequence[tuple[str, Any]]) -> Variable:
    """The result is a NumPy scalar too, if any operand is one."""
    types, flags = zip(*narrows, strict=True)
    narrow, is_numpys = np.result_type(*types).name, functools.reduce(np.logical_or, flags)
    low_bits = ufuncs.astype(exact if exact.wrapped is None else exact.wrapped, narrow)
    result = _weak(ufuncs.where(is_numpys, ufuncs.astype(low_bits, "int64"), exact))
    result.narrow = narrow, is_numpys
    return result


def _weak(result: Variable) -> Variable:
    if result.dtype != "bool":
        result.kind = float if "float" in result.dtype else int
    result.slot = COMPUTED
    return result


def _exponent_of_int(exponent: Any) -> Any:
    if not isinstance(exponent, Variable):
        return float(exponent) if exponent < 0 else int(exponent)
    if exponent.formula is None or as_value(exponent.formula)._expr.lo < 0:
        raise ComputeError(
            "a Python int to a traced int's power is a float or an int by that one's sign. Make "
            "the base a float, as in 2.0 ** n, write 1 << n, or name the argument in static=."
        )
    return exponent


def _bool_as_int(operand: Any) -> Any:
    if not isinstance(operand, Variable):
        return int(operand)
    result = ufuncs.astype(operand, "int64")
    result.kind = int
    return result


def _element(operand: Any) -> Value:
    return operand[()] if isinstance(operand, Variable) else as_value(operand)


def _checked(ufunc: np.ufunc, operands: Sequence[Any]) -> Variable:
    last = operands[-1]
    low_bits = [getattr(x, "wrapped", None) for x in operands]
    low_bits = [x if low is None else low for x, low in zip(operands, low_bits, strict=True)]
    is_masked = ufunc is np.bitwise_and and any(type(x) is int and x >= 0 for x in operands)
    if is_masked or (ufunc is np.remainder and type(last) is int and last > 0 == last & (last - 1)):
        return _weak(ufuncs.call(ufunc, *low_bits))
    result = plain = _weak(ufuncs.call(ufunc, *operands))
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        if isinstance(last, Variable) or not last:
            error = "ZeroDivisionError: division by zero"
            result = _weak(raising_if(plain, lambda: _element(last) == 0, error))
    elif plain.kind is float and ufunc is np.power and getattr(last, "kind", type(last)) is float:
        error = "ValueError: Python's ** gives a complex number here. Use np.power, which gives NaN"
        result = _weak(raising_if(plain, lambda: _is_complex(*map(_element, operands)), error))
    elif plain.kind is int and ufunc in _OVERFLOWS:
        test = _OVERFLOWS[ufunc]
        result = _weak(
            raising_if(plain, lambda: test(*map(_element, [plain, *operands])), _TOO_WIDE)
        )
    if plain.kind is int and _OPERATORS[ufunc] in WRAPPING:
        is_plain = all(a is b for a, b in zip(low_bits, operands, strict=True))
        result.wrapped = plain if is_plain else _weak(ufuncs.call(ufunc, *low_bits))
        result.wrapped = None if result.wrapped is result else result.wrapped
    if plain.kind is int and ufunc is not np.remainder:
        growth = sum(getattr(each, "growth", 0) for each in operands)
        result.growth = growth * (2 if ufunc in (np.multiply, np.left_shift, np.power) else 1)
        is_scaled = ufunc is np.multiply and any(type(x) is int and x > 2**32 for x in operands)
        notes.get().unrolling.wide_ints += bool(growth and is_scaled)
    if plain.kind is int and ufunc in _REACHES and None not in (ends := [*map(_reach, operands)]):
        result.reach = min(_REACHES[ufunc](*ends), 2**63)
        notes.get().unrolling.wide_ints += result.reach == 2**63
    return result


def _reach(number: Any) -> Any:
    """A bound on the magnitude of an int that comes from loops' indices alone, or else None."""
    if not isinstance(number, Variable):
        return abs(number)
    if number.formula is None:
        return number.reach
    return max(-number.formula._expr.lo, number.formula._expr.hi)


_REACHES: dict[np.ufunc, Callable[..., int]] = {
    **dict.fromkeys((np.add, np.subtract), operator.add),
    np.multiply: operator.mul,
    np.left_shift: lambda a, b: a << min(b, 64),
    np.power: lambda a, b: a ** min(b, 64),
    np.negative: abs,
}


def _is_wide(estimate: Value) -> Value:
    """The margin is for the rounding of floats."""
    return abs(estimate) >= 2.0**63 * (1 - 2.0**-48)


def _is_complex(base: Value, exponent: Value) -> Value:
    return (base < 0) & (floor(exponent) < exponent)


def _float(value: Value) -> Value:
    return value.astype("float64")


_OVERFLOWS: dict[np.ufunc, Callable[..., Value]] = {
    np.add: lambda result, a, b: ((a ^ result) & (b ^ result)) < 0,
    np.subtract: lambda result, a, b: ((a ^ b) & (a ^ result)) < 0,
    np.multiply: lambda result, a, b: _is_wide(_float(a) * _float(b)),
    np.left_shift: lambda result, a, b: (result >> b) != a,
    np.power: lambda result, a, b: _is_wide(_float(a) ** _float(b)),
}
