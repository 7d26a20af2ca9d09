"""Emits what a module works out from a call's sizes before it runs: shapes and scratch memory."""

import functools
from collections.abc import Iterable, Sequence

from tensorsched import limits
from tensorsched.codegen.module import TOO_LARGE, UNFIT
from tensorsched.codegen.text import Code, Val, literal
from tensorsched.codegen.unit import Unit
from tensorsched.codegen.values import Values
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, Buffer, Const, Expr, SizeVar
from tensorsched.ir.extents import is_fixed
from tensorsched.ir.stmt import Program
from tensorsched.ir.types import FLOAT64
from tensorsched.target import resolve_target

SIZES, ANSWERS = Val("%sizes", "ptr"), Val("%answers", "ptr")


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
    too_large = values(_any_is_too_large([*program.outputs, *program.temporaries]))
    status = code.select(too_large, literal(TOO_LARGE), status)
    code.do(f"ret {code.select(values(conditions), status, literal(UNFIT))}")
    return f"define i64 @ts_sizes({SIZES}, {ANSWERS}) nounwind {{\n{code}\n}}"


def _any_is_too_large(buffers: Iterable[Buffer]) -> Expr:
    """The products are taken in floats, since one of int64 could wrap around to a small number."""
    found: Expr = FALSE
    for shape in dict.fromkeys(each.shape for each in buffers if not is_fixed(*each.shape)):
        factors = [make.cast(index.as_index(extent), FLOAT64) for extent in shape]
        count = functools.reduce(functools.partial(make.op, "mul"), factors)
        found = make.op("or", found, make.op("lt", Const(limits.TENSOR_ELEMENTS, FLOAT64), count))
    return found
