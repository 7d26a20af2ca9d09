"""Python's operators on expressions of one type, so that expansions read as formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr
from tensorsched.ir.types import BFLOAT16, ELEMENT_TYPES, FLOAT16, FLOAT32, FLOAT64, DType, Number

FRACTION_BITS = {FLOAT16: 10, BFLOAT16: 7, FLOAT32: 23, FLOAT64: 52}
BIAS = {FLOAT16: 15, BFLOAT16: 127, FLOAT32: 127, FLOAT64: 1023}


def unsigned(dtype: DType) -> DType:
    return ELEMENT_TYPES[f"uint{dtype.bits}"]


def bits_of(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype.numpy).view(unsigned(dtype).numpy))


def _operator(name: str, swapped: bool = False) -> Callable[[Term, Operand], Term]:
    def method(self: Term, other: Operand) -> Term:
        return apply(name, other, self) if swapped else apply(name, self, other)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """An expression with operators. Unlike a user's `Value`, it never promotes a type."""

    expr: Expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def bits(self) -> Term:
        return self.view(unsigned(self.dtype))

    def view(self, dtype: DType) -> Term:
        return Term(make.bitcast(self.expr, dtype))

    def cast(self, dtype: DType) -> Term:
        return Term(make.cast(self.expr, dtype))

    def literal(self, value: Number) -> Term:
        return Term(Const(value, self.dtype))

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __invert__(self) -> Term:
        return apply("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    equals, differs = _operator("eq"), _operator("ne")
    at_most, at_least = _operator("min"), _operator("max")


Operand = Term | Number


def _alike(operands: Sequence[Operand]) -> list[Expr]:
    """Plain numbers take the type of the terms beside them."""
    dtype = next(each.dtype for each in operands if isinstance(each, Term))
    return [each.expr if isinstance(each, Term) else Const(each, dtype) for each in operands]


def apply(name: str, *operands: Operand) -> Term:
    return Term(make.op(name, *_alike(operands)))


def muladd(a: Operand, b: Operand, c: Operand) -> Term:
    return apply("muladd", a, b, c)


def where(condition: Term, then: Operand, otherwise: Operand) -> Term:
    return Term(make.select(condition.expr, *_alike((then, otherwise))))


def rarely(condition: Term, then: Operand, otherwise: Operand) -> Term:
    return Term(make.select(condition.expr, *_alike((then, otherwise)), name="rarely"))
