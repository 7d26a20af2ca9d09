"""Emits what a module works out from a call's sizes before it runs: shapes and scratch memory."""

import functools
import math
from collections.abc import Iterable, Sequence

from tensorsched import limits
from tensorsched.codegen.module import TOO_LARGE, UNFIT
from tensorsched.codegen.text import Code, Val, literal
from tensorsched.codegen.unit import Unit
from tensorsched.codegen.values import Values
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, Buffer, Const, Expr, Linear, SizeVar, is_op
from tensorsched.ir.extents import is_fixed, most
from tensorsched.ir.stmt import Program
from tensorsched.ir.types import FLOAT64, INDEX
from tensorsched.ir.walk import postorder
from tensorsched.lowering.arithmetic import expand_arithmetic
from tensorsched.lowering.math import expand_math
from tensorsched.target import resolve_target

SIZES, ANSWERS = Val("%sizes", "ptr"), Val("%answers", "ptr")
_SAFE_IN_INT64 = 2**62


def values_of_sizes(code: Code, table: Val, sizes: Sequence[SizeVar]) -> Values:
    """Emits expressions of these sizes, whose values are in `table`. Every CPU gets the same."""
    values = Values(Unit(resolve_target("cpu:x86-64")), code, lambda read: Val("poison", "i64"))
    values.load_sizes(table, [size.name for size in sizes])
    return values


def define_sizes(
    values: Values, program: Program, scratch: Sequence[Val], status: Val, conditions: Expr = TRUE
) -> str:
    """Ends `ts_sizes`, which `codegen.module` describes, given the bytes of its two arenas."""
    code = values.code
    extents = [extent for each in (*program.inputs, *program.outputs) for extent in each.shape]
    for n, value in enumerate([*scratch, *(values(index.as_index(each)) for each in extents)]):
        code.do(f"store {value}, {code.offset(ANSWERS, 'i64', n)}")
    too_large = values(any_is_too_large([*program.inputs, *program.outputs, *program.temporaries]))
    status = code.select(too_large, literal(TOO_LARGE), status)
    # A guard comes straight from a trace, and may use operators that no chip has, as `n**0.5` does.
    target = values.unit.target
    (conditions,) = expand_math(expand_arithmetic([conditions], target), target)
    code.do(f"ret {code.select(values(conditions), status, literal(UNFIT))}")
    return f"define i64 @ts_sizes({SIZES}, {ANSWERS}) nounwind {{\n{code}\n}}"


def any_is_too_large(buffers: Iterable[Buffer]) -> Expr:
    """Products are taken in floats, since one of int64 could wrap around to a small number.

    That goes for the products within an extent too, such as `m * n`.
    """
    shapes = dict.fromkeys(each.shape for each in buffers if not is_fixed(*each.shape))
    large = [shape for shape in shapes if math.prod(map(most, shape)) > limits.TENSOR_ELEMENTS]
    tests = [_exceeds(shape, limits.TENSOR_ELEMENTS) for shape in large]
    for node in postorder([index.as_index(extent) for shape in shapes for extent in shape]):
        if node.dtype is INDEX and max(-node.lo, node.hi) > _SAFE_IN_INT64:
            if is_op(node, "mul"):
                tests.append(_exceeds(node.args, _SAFE_IN_INT64))
            elif isinstance(node, Linear):
                terms = zip(node.args, node.coefficients, strict=True)
                tests += [_exceeds(term, _SAFE_IN_INT64 // len(node.args)) for term in terms]
    return functools.reduce(functools.partial(make.op, "or"), tests) if tests else FALSE


def _exceeds(factors: Iterable[int | Expr], limit: int) -> Expr:
    """Whether the magnitude of the factors' product is above `limit`."""
    floats = [make.cast(index.as_index(factor), FLOAT64) for factor in factors]
    product = functools.reduce(functools.partial(make.op, "mul"), floats)
    return make.op("lt", Const(float(limit), FLOAT64), make.op("abs", product))
