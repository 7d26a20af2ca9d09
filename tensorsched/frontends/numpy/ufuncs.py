"""Element-wise functions, in the types that NumPy itself picks."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.inverses import FORMULAS, copysign
from tensorsched.frontends.numpy.variables import (
    Variable,
    dtype_of,
    is_weak,
    notes,
    require_fit,
    size_as_operand,
    slot_of,
    variable,
)
from tensorsched.language import Tensor, Value, compute
from tensorsched.language import functions as f
from tensorsched.language.promotion import element_type
from tensorsched.language.value import apply, as_value, convert
from tensorsched.ops import checks
from tensorsched.ops.elements import broadcast_read, widened

Formula = Callable[..., Value]


def _truth(x: Value) -> Value:
    return x.astype("bool")


def _fmod(a: Value, b: Value) -> Value:
    """With the sign of `a`."""
    if "float" in a.dtype:
        return copysign(abs(a) % abs(b), a)
    rest = a % b
    return f.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def logaddexp(a: Value, b: Value) -> Value:
    return f.where(a == b, a + math.log(2), f.maximum(a, b) + f.log1p(f.exp(-abs(a - b))))


def _sinh(x: Value) -> Value:
    half = f.expm1(abs(x) / 2)  # so that only the result itself can overflow
    inverse = 1 / (half + 1)
    large = (half + 1) / 2 * (half + 1) - inverse * inverse / 2
    return copysign(f.where(half < 1, half * (1 + inverse) * (half + 1 + inverse) / 2, large), x)


def _cosh(x: Value) -> Value:
    half = f.exp(abs(x) / 2)
    return half / 2 * half + 0.5 / half / half


def _logarithm(x: Value, scale: float) -> Value:
    """Whole at the powers of its base, where code that floors it would be one off."""
    quotient = f.log(x) * scale
    whole = f.rint(quotient)
    return f.where(abs(quotient - whole) <= abs(whole) * np.finfo(x.dtype).eps, whole, quotient)


# By the ufuncs' names. These compare exactly, with no conversion first.
_COMPARISONS: dict[str, Formula] = {
    **{"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt},
    **{"less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge},
}
_EXACT: dict[str, Formula] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod},
    **{"power": f.pow, "negative": operator.neg, "positive": operator.pos, "copysign": copysign},
    **{"absolute": f.abs, "fabs": f.abs, "maximum": f.maximum, "minimum": f.minimum},
    **{"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor},
    **{"invert": operator.invert, "left_shift": operator.lshift, "right_shift": operator.rshift},
    **{name: getattr(f, name) for name in ("floor", "ceil", "trunc", "rint", "sqrt", "isnan")},
    **{name: getattr(f, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{"erf": f.erf, "fmod": _fmod},
    "square": lambda x: x * x,
    "sign": lambda x: f.where((x > 0) | (x < 0), f.where(x > 0, 1, -1).astype(x.dtype), abs(x)),
    "reciprocal": lambda x: 1 / x,
    "fmax": lambda a, b: f.where(f.isnan(b) | (a > b), a, b),
    "fmin": lambda a, b: f.where(f.isnan(b) | (a < b), a, b),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda x: ~_truth(x),
}
# These take several steps, so 16-bit floats are widened first.
_COMPOSED: dict[str, Formula] = {
    **FORMULAS,
    "logaddexp": logaddexp,
    "sinh": _sinh,
    "cosh": _cosh,
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: _logarithm(x, math.log2(math.e)),
    "log10": lambda x: _logarithm(x, math.log10(math.e)),
    "tan": lambda x: f.sin(x) / f.cos(x),
    "expit": lambda x: 1 / (1 + f.exp(-x)),
}
SUPPORTED = frozenset({*_COMPARISONS, *_EXACT, *_COMPOSED})


def mapped(name: str, formula: Formula, *operands: Any) -> Variable:
    """`formula` of the elements that broadcasting brings together. Numbers become literals."""
    given = [each if _is_literal(each) else variable(each) for each in operands]
    shapes = [each.shape for each in given if isinstance(each, Tensor)]

    def element(*i: Value) -> Value:
        return formula(*(_element(each, i) for each in given))

    shape = checks.broadcast(shapes or [()], f"{name}'s shapes")
    return variable(compute(shape, element, name=name))


def _is_literal(operand: object) -> bool:
    is_array = isinstance(operand, np.ndarray | np.generic)
    return np.ndim(operand) == 0 if is_array else type(operand) in (bool, int, float)  # type: ignore[arg-type]


def _element(operand: Any, indices: Sequence[Value]) -> Value:
    if not isinstance(operand, Tensor):
        return as_value(operand)
    return Value(broadcast_read(operand, indices)._expr, weak=is_weak(operand))


def converted(value: Value, dtype: object) -> Value:
    return Value(convert(value, element_type(dtype)))


def _type_of(operand: Any) -> Any:
    """A dtype, or for a weak operand `int` or `float`."""
    operand = size_as_operand(operand)
    if isinstance(operand, Tensor):
        return variable(operand).kind if is_weak(operand) else dtype_of(operand)
    return type(operand) if is_weak(operand) else np.asarray(operand).dtype


def result_type(*operands: Any) -> np.dtype[Any]:
    operands = tuple(map(size_as_operand, operands))
    types = [x if isinstance(x, str | type | np.dtype) else _type_of(x) for x in operands]
    pairs = zip(operands, types, strict=True)
    return np.result_type(*((0 if t is int else 0.0) if is_weak(x) else t for x, t in pairs))


def call(ufunc: np.ufunc, *operands: Any, dtype: Any = None) -> Variable:
    name, operands = ufunc.__name__, tuple(map(size_as_operand, operands))
    if name in _COMPARISONS:
        return mapped(name, _COMPARISONS[name], *operands)
    if name not in SUPPORTED:
        raise ComputeError(f"the ufunc {name} cannot be traced. Write it with ts.compute.")
    signature = (*[None] * len(operands), dtype and np.dtype(dtype))
    *types, result = ufunc.resolve_dtypes((*map(_type_of, operands), None), signature=signature)
    for operand, needed in zip(operands, types, strict=True):
        require_fit(operand, needed)

    def formula(*values: Value) -> Value:
        args = [converted(*pair) for pair in zip(values, types, strict=True)]
        found = _EXACT[name](*args) if name in _EXACT else _COMPOSED[name](*map(widened, args))
        return found.astype(result)

    return mapped(name, formula, *operands)


def astype(x: Any, dtype: Any, /, copy: bool = True) -> Variable:
    if not copy and dtype_of(variable(x)) == element_type(dtype).numpy:
        return variable(x)
    result = mapped("astype", lambda value: value.astype(dtype), x)
    return result.as_array() if getattr(x, "kind", None) is np.ndarray else result


def where(condition: Any, x: Any = None, y: Any = None, /) -> Variable:
    if x is None or y is None:
        raise ComputeError("the size of np.where(condition) depends on data. Give it x and y too.")
    dtype = result_type(x, y)

    def formula(test: Value, a: Value, b: Value) -> Value:
        return f.where(test, a.astype(dtype), b.astype(dtype))

    return mapped("where", formula, condition, x, y).as_array()


def _held_to(nearer: np.ufunc, bound: Any, end: int) -> Any:
    """A Python int beyond the `end` of a type's range clips nothing, and must not wrap."""
    if type(bound) is int:
        return nearer(bound, end, dtype=object)
    if isinstance(bound, Variable) and bound.kind is int:
        end = min(end, np.iinfo(np.int64).max)
        pick = max if nearer is np.maximum else min
        slot = notes.get().tape.step(pick, slot_of(bound), slot_of(end))
        bound = call(nearer, bound, end)
        bound.kind, bound.slot = int, slot
    return bound


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = (a_min if min is None else min), (a_max if max is None else max)
    lowest, highest = map(size_as_operand, bounds)
    if (dtype := result_type(a)).kind in "iu":
        lowest = _held_to(np.maximum, lowest, np.iinfo(dtype).min)
        highest = _held_to(np.minimum, highest, np.iinfo(dtype).max)
    a = call(np.positive, a) if lowest is None else call(np.maximum, a, lowest)
    return a if highest is None else call(np.minimum, a, highest)


def rounded(a: Any, decimals: int = 0) -> Variable:
    x = variable(a)
    if dtype_of(x).kind in "iub" and decimals >= 0:
        return astype(x, x.dtype)
    scale = 10.0 ** abs(decimals)
    there, back = (operator.mul, operator.truediv)[:: 1 if decimals >= 0 else -1]
    return mapped("round", lambda v: back(f.rint(there(v, scale)), scale).astype(v.dtype), x)


def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Variable:
    like = variable(a)
    return full(like.shape if shape is None else shape, fill_value, dtype or like.dtype)


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Variable:
    """`order` makes no difference to a value."""
    fill = fill_value if _is_literal(fill_value) else variable(fill_value)
    sizes, dtype = tuple(checks.listed(shape)), dtype or result_type(fill)
    if checks.broadcast([sizes, getattr(fill, "shape", ())], "the shapes") != sizes:
        raise ComputeError(f"cannot fill the shape {sizes} from the shape {fill.shape}.")
    require_fit(fill, element_type(dtype).numpy)
    result = compute(sizes, lambda *i: _element(fill, i).astype(dtype), name="full")
    return variable(result).as_array()
