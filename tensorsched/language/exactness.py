"""The conditions under which compiled arithmetic on sizes gives what Python's does.

Python's integers never wrap, and some of its powers are floats, complex numbers or errors. A trace
is guarded on these conditions. They estimate magnitudes in floats, which cannot wrap themselves.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence

from tensorsched import limits
from tensorsched.ir import index, make, polynomials
from tensorsched.ir.expr import TRUE, Expr, Linear, is_op
from tensorsched.ir.extents import folded
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder
from tensorsched.language.value import Value, apply, as_value

# Half of what int64 holds, which leaves room for the rounding of an estimate.
_LIMIT = 2.0**62


def never_wraps(expr: Expr, shapes: Sequence[Sequence[int]]) -> Expr:
    """Whether all the parts of an index fit in 64 bits. `shapes` are those of existing arrays."""
    if expr.dtype is not INDEX:
        return TRUE
    terms, offset = index.terms_of(_magnitude(expr))
    products = [(polynomials.factors_of(term)[1], weight) for term, weight in terms.items()]
    counts = [Counter[object](shape) for shape in shapes]

    def highest(factors: Sequence[Expr]) -> int:
        counts_elements = any(Counter[object](factors) <= each for each in counts)
        most = math.prod(each.hi for each in factors)
        return min(most, limits.TENSOR_ELEMENTS) if counts_elements else most

    if offset + sum(weight * highest(factors) for factors, weight in products) < _LIMIT:
        return TRUE
    estimate = as_value(float(offset))
    for factors, weight in products:
        estimate += math.prod(map(Value, factors), start=as_value(float(weight)))
    return (estimate < _LIMIT)._expr


def _magnitude(expr: Expr) -> Expr:
    """A polynomial of the sizes that no part of the index exceeds, in either sign."""
    found: dict[Expr, Expr] = {}
    for node in postorder([expr]):
        parts = [found[arg] for arg in node.args]
        if isinstance(node, Linear):
            pairs = zip(parts, map(abs, node.coefficients), strict=True)
            found[node] = index.weighted_sum(pairs, abs(node.offset))
        elif is_op(node, "mul") and node.dtype is INDEX:
            found[node] = functools.reduce(index.mul, parts)
        elif parts:
            found[node] = index.weighted_sum((part, 1) for part in parts)
        else:
            found[node] = node if node.sizes else index.as_index(abs(node.lo))
    return found[expr]


def is_as_in_python(name: str, operands: Sequence[Value], result: Value) -> Expr:
    """For an operator outside the index algebra, whose operands are right."""
    a, b, tests = operands[0], operands[-1], []
    if name in ("shl", "shr") or (name == "pow" and not result._expr.dtype.is_float):
        tests.append(b >= 0)
    elif name == "pow":
        tests.append(_decided(a != 0) | _decided(b >= 0))
        tests += [a >= 0] if b._expr.dtype.is_float else []
    if result._expr.dtype.is_integer and name in ("add", "sub", "mul", "pow", "shl"):
        estimate = a * apply("pow", 2.0, b) if name == "shl" else apply(name, a * 1.0, b)
        tests.append(abs(estimate) < _LIMIT)
    return make.all_of(_decided(test)._expr for test in tests)


def _decided(test: Value) -> Value:
    """A test of literals alone as a constant, so that it does not show among the guards."""
    return test if test._expr.sizes else Value(folded(test._expr))
