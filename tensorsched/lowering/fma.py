"""Joins a multiplication and an addition of floats into one operation."""

from collections.abc import Sequence

from tensorsched.ir import make
from tensorsched.ir.expr import Expr, is_op
from tensorsched.ir.walk import rewrite
from tensorsched.target import Target


def fuse_multiply_adds(exprs: Sequence[Expr], target: Target) -> tuple[Expr, ...]:
    return rewrite(exprs, _fused)


def _fused(node: Expr) -> Expr:
    if not (node.dtype.is_float and node.dtype.bits >= 32 and is_op(node, "add", "sub")):
        return node
    left, right = node.args
    if is_op(right, "mul"):
        a, b = right.args
        return make.op("muladd", a if is_op(node, "add") else make.op("neg", a), b, left)
    # Not `a * b - c`: where c is the greatest of such products, as in softmax, it must give 0.
    if is_op(left, "mul") and is_op(node, "add"):
        return make.op("muladd", *left.args, right)
    return node
