"""Element-wise functions, in the types that NumPy itself picks."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.formulas import COMPARISONS, SUPPORTED, Formula, applied
from tensorsched.frontends.numpy.formulas import logaddexp as logaddexp
from tensorsched.frontends.numpy.measuring import as_length
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.slopes import PULLBACKS
from tensorsched.frontends.numpy.variables import (
    Variable,
    checked_to_fit,
    dtype_of,
    holds_tensors,
    is_weak,
    size_as_operand,
    slot_of,
    variable,
)
from tensorsched.language import Tensor, Value, compute
from tensorsched.language import functions as f
from tensorsched.language.derivatives import Pullback, with_pullback
from tensorsched.language.promotion import element_type
from tensorsched.language.value import as_value, convert
from tensorsched.ops import checks
from tensorsched.ops.elements import broadcast_read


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
    operand = variable(operand) if holds_tensors(operand) else size_as_operand(operand)
    if isinstance(operand, Tensor):
        return variable(operand).kind if is_weak(operand) else dtype_of(operand)
    return type(operand) if is_weak(operand) else np.asarray(operand).dtype


def result_type(*operands: Any) -> np.dtype[Any]:
    operands = tuple(map(size_as_operand, operands))
    types = [x if isinstance(x, str | type | np.dtype) else _type_of(x) for x in operands]
    pairs = zip(operands, types, strict=True)
    return np.result_type(*((0 if t is int else 0.0) if is_weak(x) else t for x, t in pairs))


def _rounded_if_wide(operand: Any, needed: np.dtype[Any]) -> Any:
    """Python's integers may be wider than any literal, and NumPy rounds them for a float loop."""
    is_wide = type(operand) is int and operand.bit_length() > 63
    return float(operand) if is_wide and needed.kind == "f" else operand


def _beside(operand: Any, operands: Sequence[Any]) -> Any:
    """An int that may be a NumPy scalar must not take on a type that would not hold that one."""
    if not isinstance(operand, Variable) or not operand.narrow:
        return operand
    others = [_type_of(each) for each in operands if not is_weak(each)]
    is_held = all(np.can_cast(operand.narrow[0], each) or each.kind == "f" for each in others)
    return operand if is_held else astype(operand, "int64")


def call(ufunc: np.ufunc, *operands: Any, dtype: Any = None) -> Variable:
    name, operands = ufunc.__name__, tuple(map(size_as_operand, operands))
    if name in COMPARISONS:
        return mapped(name, COMPARISONS[name], *operands)
    if name not in SUPPORTED:
        raise ComputeError(f"the ufunc {name} cannot be traced. Write it with ts.compute.")
    operands = tuple(_beside(each, operands) for each in operands)
    signature = (*[None] * len(operands), dtype and np.dtype(dtype))
    *types, result = ufunc.resolve_dtypes((*map(_type_of, operands), None), signature=signature)
    operands = tuple(map(checked_to_fit, operands, types))
    operands = tuple(map(_rounded_if_wide, operands, types))

    def formula(*values: Value) -> Value:
        args = [converted(*pair) for pair in zip(values, types, strict=True)]
        return applied(name, *args).astype(result)

    found = mapped(name, formula, *operands)
    return stating(found, PULLBACKS[name], *operands) if name in PULLBACKS else found


def stating(result: Variable, pullback: Pullback, *operands: Any) -> Variable:
    """An element-wise result of these operands, with a derivative of its own."""
    shape, dtype = result.shape, result._array.dtype.name

    def spread(*tensors: Tensor) -> list[Tensor]:
        return [*map(broadcast, tensors)]

    def broadcast(x: Tensor) -> Tensor:
        return compute(shape, lambda *i: broadcast_read(x, i).astype(dtype), name=x.name)

    return with_pullback(result, pullback, [*map(variable, operands)], spread)


def astype(x: Any, dtype: Any, /, copy: bool = True) -> Variable:
    if not copy and dtype_of(variable(x)) == element_type(dtype).numpy:
        return variable(x)
    result = mapped("astype", lambda value: value.astype(dtype), x)
    return result.as_array() if getattr(x, "kind", None) is np.ndarray else result


def where(condition: Any, x: Any = None, y: Any = None, /) -> Variable:
    if x is None is y:
        return np.nonzero(condition)  # type: ignore[return-value]
    if x is None or y is None:
        raise ValueError("either both or neither of x and y should be given")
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
    sizes = tuple(checks.extent(as_length(x), "an extent", 0) for x in checks.listed(shape))
    dtype = dtype or result_type(fill)
    if checks.broadcast([sizes, getattr(fill, "shape", ())], "the shapes") != sizes:
        raise ComputeError(f"cannot fill the shape {sizes} from the shape {fill.shape}.")
    fill = checked_to_fit(fill, element_type(dtype).numpy)
    result = compute(sizes, lambda *i: _element(fill, i).astype(dtype), name="full")
    return variable(result).as_array()
