"""Finds the matrix product in a stage, for a GPU's tensor cores.

It is a sum of products, or an online softmax's weighted sum. A test of indices may leave terms out.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

from tensorsched.ir import make
from tensorsched.ir.expr import TRUE, Expr, Var, is_op
from tensorsched.ir.types import FLOAT32
from tensorsched.language.definition import Definition
from tensorsched.language.kinds import Reduction
from tensorsched.schedule.custom_instruction import Instruction, operands_in
from tensorsched.schedule.rescaling import rescaling, single_terms


@dataclass(frozen=True)
class Product:
    """The sum of `a * b` where `guard` holds. In a softmax, `a` is the score of a weight."""

    a: Expr
    b: Expr
    guard: Expr
    is_softmax: bool

    def oriented(self, rows: Set[Var], columns: Set[Var]) -> "Product | None":
        """The product with `a` the same along the axes `columns`, and `b` along `rows`.

        A term is left out by making its factors zero, so only a softmax's guard, which makes a
        weight zero, may differ between the rows.
        """
        if self.guard.vars & columns or (self.guard.vars & rows and not self.is_softmax):
            return None
        if not (self.a.vars & columns or self.b.vars & rows):
            return self
        if self.is_softmax or self.a.vars & rows or self.b.vars & columns:
            return None
        return replace(self, a=self.b, b=self.a)


def product_in(definition: Definition, instruction: Instruction) -> Product | None:
    if (reduction := definition.reduction) is None:
        return None
    guard, terms = _unguarded(reduction)
    if reduction.monoid is not rescaling(FLOAT32):
        plain = replace(definition, kind=replace(reduction, terms=terms))
        operands = operands_in(plain, instruction)
        return Product(operands[0], operands[1], guard, is_softmax=False) if operands else None
    factor, narrow = terms[2].args[-1:], instruction._operands[1].dtype
    if not factor or terms != single_terms(terms[0], factor[0]) or not is_op(factor[0], "cast"):
        return None
    (value,) = factor[0].args
    fits = value.dtype is narrow and narrow.is_float and narrow.bits == 16
    return Product(terms[0], value, guard, is_softmax=True) if fits else None


def _unguarded(reduction: Reduction) -> tuple[Expr, tuple[Expr, ...]]:
    """The test of indices without which the terms are neutral, and the terms where it holds."""
    guard: Expr = TRUE
    terms = reduction.terms
    while is_op(terms[0], "select"):
        test, pairs = terms[0].args[0], zip(terms, reduction.monoid.identity, strict=True)
        is_guard = all(is_op(x, "select") and x.args[::2] == (test, zero) for x, zero in pairs)
        if test.reads or not is_guard or not all(is_op(x, "nonneg") for x in make.conjuncts(test)):
            break
        guard, terms = make.op("and", guard, test), tuple(each.args[1] for each in terms)
    return guard, terms
