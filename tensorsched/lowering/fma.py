"""Fuses a multiplication and an addition of floats into one operation with one rounding.

    total[i] = total[i] + a * b      becomes      total[i] = muladd(a, b, total[i])
    (x * 2.0 + 3.0) * x + 4.0        becomes      muladd(x * 2.0 + 3.0, x, 4.0)

Only these two forms are fused: a reduction's step, and the later steps of a polynomial in Horner's
form, whose addend is a constant. Anywhere else the addend may be the same product, already rounded
and negated. Fusing would then give that rounding error in place of 0, and `sqrt(a * a - b * b)`
would be NaN for a == b.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Read, is_op
from tensorsched.ir.stmt import Accumulator, Stmt, Store, map_expressions, statements_in
from tensorsched.ir.walk import rewrite


def fuse_multiply_adds(stmt: Stmt) -> Stmt:
    # An epilogue reads the totals too, but there they are finished values like any other.
    steps = [
        value
        for part in statements_in(stmt)
        if isinstance(part, Store) and _is_total(part.places[0])
        for value in part.values
    ]
    fused = dict(zip(steps, rewrite(steps, partial(_fused, _is_reduction_step)), strict=True))

    def change(exprs: Sequence[Expr]) -> Sequence[Expr]:
        return rewrite([fused.get(expr, expr) for expr in exprs], partial(_fused, _is_horner_step))

    return map_expressions(stmt, change)


def _fused(is_safe: Callable[[Expr, Expr], bool], node: Expr) -> Expr:
    if node.dtype.is_float and node.dtype.bits >= 32 and is_op(node, "add"):
        for product, addend in (node.args, node.args[::-1]):
            if is_op(product, "mul") and is_safe(product, addend):
                return make.op("muladd", *product.args, addend)
    return node


def _is_total(node: Expr) -> bool:
    return isinstance(node, Read) and type(node.buffer) is Accumulator


def _is_reduction_step(product: Expr, addend: Expr) -> bool:
    return _is_total(addend)


def _is_horner_step(product: Expr, addend: Expr) -> bool:
    return isinstance(addend, Const) and any(map(_is_polynomial, product.args))


def _is_polynomial(node: Expr) -> bool:
    """Whether `node` is a product plus a coefficient."""
    if is_op(node, "muladd"):
        return isinstance(node.args[2], Const)
    has_coefficient = is_op(node, "add", "sub") and any(isinstance(x, Const) for x in node.args)
    return has_coefficient and any(is_op(x, "mul") for x in node.args)
