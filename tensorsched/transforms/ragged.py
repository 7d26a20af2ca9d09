"""Numbers the terms of a reduction whose ranges come from data, as those of a sparse matrix do.

A scatter cannot run over such a range, since its points form a box. One flat variable takes the
place of the rows and their terms, and a table gives the row of each of its values:

    counts  2 0 3          starts  0 2 2          rows  0 0 2 2 2          k = p - starts[rows[p]]
"""

from collections.abc import Callable, Sequence

from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Const, Expr, Read, Var, is_op
from tensorsched.ir.types import INT64
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.kinds import Scan
from tensorsched.language.ranges import is_unbounded
from tensorsched.transforms.expressions import NotDifferentiable, conjunction
from tensorsched.transforms.stages import filled, finished, mapped, or_zero, updated, zero


def flattened(
    axis: Var, conditions: Sequence[Expr], measure: Callable[[Array], int]
) -> tuple[Var, dict[Var, Expr]]:
    """The flat variable, and what `axis` and the variables of its rows are in terms of that.

    One of the `conditions` ends the range. `measure` makes an extent of a scalar.
    """
    tests = (x.args[0] for x in conditions if is_op(x, "nonneg") and x.reads)
    stop = next(index.add(index.add(x, axis), 1) for x in tests if index.stride(x, axis) == -1)
    variables = sorted(stop.vars, key=lambda each: each.serial)
    if any(map(is_unbounded, variables)):
        raise NotDifferentiable("one of its ranges from data depends on another")
    rows = Buffer("rows", tuple(each.extent for each in variables), INT64)

    def digits(number: Expr) -> dict[Var, Expr]:
        if len(variables) == 1:
            return {variables[0]: number}
        pairs = zip(variables, rows.strides, strict=True)
        return {x: index.mod(index.floordiv(number, step), x.extent) for x, step in pairs}

    row, is_wanted = (
        Var("row", rows.size),
        conjunction(x for x in conditions if x.vars <= stop.vars),
    )
    (count,) = substitute(
        [or_zero(is_wanted, make.cast(index.maximum(stop, 0), INT64))], digits(row)
    )
    counts = mapped("counts", [row], count)
    ends = _running("ends", counts, "add")
    total = or_zero(index.less(0, rows.size), Read(ends, (index.sub(rows.size, 1),)))
    point = Var("term", measure(mapped("terms", [], total)))
    starts = mapped("starts", [row], make.op("sub", Read(ends, (row,)), Read(counts, (row,))))
    marks = updated(
        "rows",
        filled("rows", Buffer("rows", (point.extent,), INT64)),
        [row],
        [_as_index(Read(starts, (row,)), point.extent)],
        make.cast(row, INT64),
        mask=make.op("lt", Const(0, INT64), Read(counts, (row,))),
    )
    own = _as_index(Read(_running("rows", marks, "max"), (point,)), rows.size)
    offset = make.op("sub", make.cast(point, INT64), Read(starts, (own,)))
    return point, {**digits(own), axis: _as_index(offset, axis.extent)}


def _as_index(data: Expr, extent: int) -> Expr:
    return make.op("clamp", data, index.as_index(extent))


def _running(name: str, values: Array, combiner: str) -> Array:
    step, previous = Var("i", values.size), Var("previous", dtype=INT64)
    result = make.op(combiner, previous, Read(values, (step,)))
    return finished(
        Definition(name, (step,), (result,), kind=Scan(0, (zero(INT64),), (previous,)))
    )[0]
