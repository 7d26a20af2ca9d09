"""The scalar values that users combine inside a `compute`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr
from tensorsched.ir.operators import COMPARISONS
from tensorsched.ir.types import BOOL, FLOAT64, INDEX, INT64, UINT64, DType
from tensorsched.language.promotion import Kind, element_type, operand_type

# Index arithmetic whose result may exceed this leaves the index algebra, and wraps as int64 does.
_INDEX_RANGE, _FACTOR_OF_A_SIZE = 2**56, 2**31
_ON_BOOL = {"add": "or", "mul": "and", "max": "or", "min": "and"}


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return apply(name, other, self) if swapped else apply(name, self, other)

    return method


class Value:
    """One element's worth of a computation. Python's operators combine values."""

    __slots__ = ("_expr", "_weak")
    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to our operators

    def __init__(self, expr: Expr, weak: bool = False) -> None:
        if expr.depth > limits.EXPRESSION_DEPTH:
            raise ComputeError(
                f"an expression is nested more than {limits.EXPRESSION_DEPTH:,} deep, which is "
                "the limit. Use a reduction or ts.scan, or make part of it a ts.compute."
            )
        self._expr, self._weak = expr, weak or expr.dtype is INDEX

    @property
    def dtype(self) -> str:
        return stored(self).dtype.name

    def astype(self, dtype: object) -> Value:
        """Convert. Floats become integers by truncating and saturating, and NaN becomes 0."""
        return Value(make.cast(stored(self), element_type(dtype)))

    def __repr__(self) -> str:
        return repr(self._expr)

    def __bool__(self) -> NoReturn:
        raise ComputeError(
            f"{str(self)[:200]} has no truth value until the kernel runs. Use ts.where for `if`, "
            "& | ~ for `and or not`, (a < b) & (b < c) for a < b < c, and ts.maximum for max()."
        )

    def __float__(self, *_: object, **__: object) -> NoReturn:
        raise ComputeError(
            f"{str(self)[:200]} is no number until the kernel runs. Use the functions of ts in "
            "place of math's and NumPy's, .astype() to convert, and ts.constant to index a table."
        )

    __index__ = __array__ = __trunc__ = __float__

    def __round__(self, digits: object = None) -> NoReturn:
        raise ComputeError(
            f"{str(self)[:200]} is no number until the kernel runs. Use ts.rint for round()."
        )

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Value, Value]:
        return apply("floordiv", other, self), apply("mod", other, self)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("ne", self, other)

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)


Operand = Value | bool | int | float | np.generic


def as_value(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, np.generic | np.ndarray) and operand.ndim == 0:
        return Value(Const(operand.item(), element_type(operand.dtype)))
    if isinstance(operand, bool):
        return Value(Const(operand, BOOL))
    if isinstance(operand, float):
        return Value(Const(operand, FLOAT64), weak=True)
    if isinstance(operand, int):
        if not INT64.lowest <= operand <= UINT64.highest:
            raise ComputeError("an integer literal does not fit in 64 bits. Write it as a float.")
        return Value(Const(operand, INDEX))
    if isinstance(operand, np.ndarray):
        mend = "Wrap the array in ts.constant, and index that"
    else:
        mend = "Index a tensor to get an element, as in A[i, j] or A[()]"
    raise ComputeError(f"expected a number or an element, got {type(operand).__name__}. {mend}.")


def stored(value: Value) -> Expr:
    """The value as a tensor would hold it."""
    expr = value._expr
    if expr.dtype is not INDEX:
        return expr
    return make.cast(expr, UINT64 if expr.hi > INT64.highest and not expr.sizes else INT64)


def kind_of(value: Value) -> Kind:
    if value._weak:
        return float if value._expr.dtype.is_float else int
    return value._expr.dtype


def convert(value: Value, dtype: DType) -> Expr:
    """An implicit conversion, which like NumPy refuses a literal that does not fit."""
    expr = value._expr
    literal = isinstance(expr, Const) and expr.dtype is INDEX and dtype.is_integer
    if literal and not dtype.lowest <= expr.lo <= dtype.highest:
        raise ComputeError(
            f"{expr.lo} does not fit in {dtype}. Widen the other operand with .astype() first."
        )
    return make.cast(expr, dtype)


def apply(name: str, *operands: Operand) -> Value:
    """An operator on values, after NumPy's promotion."""
    values = [as_value(operand) for operand in operands]
    exprs = [value._expr for value in values]
    if all(expr.dtype is INDEX for expr in exprs):
        result = _on_indices(name, exprs)
        if result is not None and _is_index(result):
            return Value(result)
    if name in COMPARISONS and all(expr.dtype.is_integer for expr in exprs):
        return Value(_compare_integers(name, *values))
    dtype = operand_type(name, tuple(kind_of(value) for value in values))
    args = [convert(value, dtype) for value in values]
    weak = all(value._weak for value in values) and name not in COMPARISONS
    if not dtype.is_float and name in ("floor", "ceil", "trunc"):
        return Value(args[0], weak)
    if dtype is BOOL:
        return Value(args[0] if name == "abs" else make.op(_ON_BOOL.get(name, name), *args))
    return Value(make.op(name, *args), weak)


def _is_index(expr: Expr) -> bool:
    """Products of sizes have huge bounds, yet count real elements. Only huge factors overflow."""
    if max(-expr.lo, expr.hi) < _INDEX_RANGE:
        return True
    return bool(expr.sizes) and max(map(abs, index.terms_of(expr)[0].values())) < _FACTOR_OF_A_SIZE


def _on_indices(name: str, args: list[Expr]) -> Expr | None:
    """The result within the index algebra, if it has one."""
    if not all(map(_is_index, args)):
        return None
    if name in ("add", "sub", "mul", "min", "max", *COMPARISONS):
        return make.op(name, *args)
    a, negated = args[0], index.mul(args[0], -1)
    if name in ("neg", "not", "abs"):
        magnitude = index.maximum(index.maximum(a, negated), 0)
        return {"neg": negated, "not": index.sub(negated, 1), "abs": magnitude}[name]
    if name in ("floordiv", "mod") and args[1].is_of_sizes and args[1].lo >= 0:
        return make.op(name, *args)
    if len(args) == 1 or args[1].lo != args[1].hi:
        return None
    n = args[1].lo
    if name == "floordiv" and n:
        return index.floordiv(a if n > 0 else negated, abs(n))
    if name == "mod" and n:
        return index.mod(a, n) if n > 0 else index.mul(index.mod(negated, -n), -1)
    if name in ("shl", "shr") and 0 <= n < 56:
        return index.mul(a, 1 << n) if name == "shl" else index.floordiv(a, 1 << n)
    if name == "and" and n >= 0 and n & (n + 1) == 0:
        return index.mod(a, n + 1)
    return None


def _compare_integers(name: str, left: Value, right: Value) -> Expr:
    """Compares exactly, as NumPy does, even if no one type holds both sides."""
    for own, other in ((left, right), (right, left)):
        dtype, expr = stored(own).dtype, other._expr
        fits = expr.dtype is INDEX and dtype.lowest <= expr.lo and expr.hi <= dtype.highest
        if fits or expr.dtype is dtype:
            return make.op(name, make.cast(left._expr, dtype), make.cast(right._expr, dtype))
    a, b = stored(left), stored(right)
    dtype = operand_type(name, (a.dtype, b.dtype))
    if dtype.is_integer:
        return make.op(name, make.cast(a, dtype), make.cast(b, dtype))
    signed = b if a.dtype is UINT64 else a
    negative = make.op("lt", signed, Const(0, signed.dtype))
    if_negative = name == "ne" or (name != "eq" and signed is a)
    unsigned = make.op(name, make.cast(a, UINT64), make.cast(b, UINT64))
    return make.select(negative, Const(if_negative, BOOL), unsigned)
