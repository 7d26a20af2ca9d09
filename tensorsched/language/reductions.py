"""Reductions: the built-in ones, and users' own."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import Expr, Monoid, Reduce, Var
from tensorsched.ir.printer import quote
from tensorsched.ir.types import FLOAT32, INT32, INT64, DType
from tensorsched.language.functions import isnan, maximum, minimum, where
from tensorsched.language.promotion import element_type, operand_type
from tensorsched.language.ranges import ReduceAxis, is_unbounded
from tensorsched.language.tensor import checked_shape
from tensorsched.language.value import Operand, Value, as_value, convert, kind_of, stored

Axes = Value | Sequence[Value]


def _axes_of(axis: Axes) -> list[ReduceAxis]:
    given = axis if isinstance(axis, list | tuple) else [axis]
    axes = [each for each in given if isinstance(each, ReduceAxis)]
    if len({each._var for each in axes}) != len(given):
        raise ComputeError(
            f"cannot reduce over {axis!r}. Give distinct axes, each made by ts.reduce_axis."
        )
    checked_shape([x._var.extent for x in axes if not is_unbounded(x._var)], "the reduction")
    return axes


def conform(values: Any, dtypes: Sequence[DType], what: str) -> tuple[Expr, ...]:
    """Converts what a user's function returned to a state's types. Refuses to narrow a value."""
    given = [as_value(each) for each in (values if isinstance(values, tuple | list) else [values])]
    if len(given) != len(dtypes):
        raise ComputeError(f"{what} has {len(given)} values where {len(dtypes)} are needed.")
    for value, dtype in zip(given, dtypes, strict=True):
        if operand_type("max", (kind_of(value), dtype)) is not dtype:
            raise ComputeError(
                f"{what} is {value.dtype} where {dtype} is needed. Convert it with .astype()."
            )
    return tuple(convert(value, dtype) for value, dtype in zip(given, dtypes, strict=True))


def _monoid(combine: Callable[[Any, Any], Any], identity: Any, dtypes: Sequence[DType]) -> Monoid:
    left, right = (tuple(Var(side, dtype=dtype) for dtype in dtypes) for side in "ab")
    sides = [tuple(map(Value, side)) for side in (left, right)]
    several = isinstance(identity, tuple | list)
    result = combine(*(side if several else side[0] for side in sides))
    combined = conform(result, dtypes, "the result of the reducer's combine")
    neutral = conform(identity, dtypes, "the reducer's identity")
    free = any(not each.vars <= {*left, *right} for each in combined)
    if free or any(each.reads for each in combined) or any(e.vars or e.reads for e in neutral):
        raise ComputeError(
            "a reducer may use only its two arguments and numbers. "
            "Move tensors and indices into the value that is reduced."
        )
    return Monoid(left, right, combined, neutral)


def _reduce(monoid: Monoid, terms: Sequence[Expr], axis: Axes) -> tuple[Value, ...]:
    given = _axes_of(axis)
    if not given:
        return tuple(map(Value, terms))
    axes, in_range = tuple(x._var for x in given), make.all_of(x._in_range for x in given)
    terms = [make.select(in_range, *pair) for pair in zip(terms, monoid.identity, strict=True)]
    return tuple(Value(Reduce(monoid, axes, tuple(terms), n)) for n in range(len(terms)))


def reducer(combine: Callable[[Any, Any], Any], identity: Any) -> Callable[..., Any]:
    """Make a reduction, called like `ts.sum`, from `combine(a, b)` and its neutral element.

    Schedules regroup and reorder the terms, so `combine` must be associative and commutative.
    With a tuple as identity, `a`, `b`, the reduced value and the result are tuples too.
    """
    several = isinstance(identity, tuple | list)
    monoid_for = cache(lambda dtypes: _monoid(combine, identity, dtypes))

    def reduce(value: Any, /, axis: Axes) -> Any:
        given = value if isinstance(value, tuple | list) else [value]
        if len(given) != (len(identity) if several else 1):
            raise ComputeError(
                f"this reducer has the identity {identity!r}, and is given {len(given)} values. "
                "Give one for each component."
            )
        terms = [stored(as_value(each)) for each in given]
        results = _reduce(monoid_for(tuple(term.dtype for term in terms)), terms, axis)
        return results if several else results[0]

    vars(reduce)["monoid_for"] = None if several else monoid_for
    return reduce


def monoid_of(combine: object, dtype: DType) -> Monoid:
    """What an update's `combine` stands for, on elements of this type."""
    for word, function in (("add", sum), ("mul", prod), ("max", max), ("min", min)):
        if combine is function or (isinstance(combine, str) and combine == word):
            return _builtin(function.__name__, dtype)
    if monoid_for := getattr(combine, "monoid_for", None):
        found: Monoid = monoid_for((dtype,))
        return found
    raise ComputeError(
        f'cannot combine with {combine!r}. Give "add", "mul", "max", "min", a ts.reducer of single '
        "values, or None to overwrite."
    )


@cache
def _builtin(name: str, dtype: DType) -> Monoid:
    rules: dict[str, tuple[Callable[[Value, Value], Value], Any]] = {
        "sum": (lambda a, b: a + b, 0),
        "prod": (lambda a, b: a * b, 1),
        "max": (maximum, dtype.lowest),
        "min": (minimum, dtype.highest),
    }
    combine, identity = rules[name]
    return _monoid(combine, dtype.convert(identity), [dtype])


def _widened(term: Expr) -> Expr:
    return make.cast(term, FLOAT32) if term.dtype.is_float and term.dtype.bits < 32 else term


def _simple(name: str, value: Operand, axis: Axes, dtype: object = None) -> Value:
    term = stored(as_value(value))
    if dtype is not None:
        term = make.cast(term, element_type(dtype))
    wide = _widened(term)
    (total,) = _reduce(_builtin(name, wide.dtype), [wide], axis)
    return Value(make.cast(total._expr, term.dtype))


def sum(value: Operand, /, axis: Axes, *, dtype: object = None) -> Value:
    """The sum, in the value's own type unless given. 16-bit floats accumulate in float32."""
    return _simple("sum", value, axis, dtype)


def prod(value: Operand, /, axis: Axes, *, dtype: object = None) -> Value:
    """The product, in the value's own type unless given."""
    return _simple("prod", value, axis, dtype)


def max(value: Operand, /, axis: Axes) -> Value:
    """The greatest value, or NaN if any is. Of no values, the lowest that the type holds."""
    return _simple("max", value, axis)


def min(value: Operand, /, axis: Axes) -> Value:
    """The least value, or NaN if any is. Of no values, the highest that the type holds."""
    return _simple("min", value, axis)


@cache
def _position_monoid(greatest: bool, dtype: DType, position_type: DType) -> Monoid:
    def combine(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        better, tied = a[0] > b[0] if greatest else a[0] < b[0], a[0] == b[0]
        if dtype.is_float:
            better, tied = better | (isnan(a[0]) & ~isnan(b[0])), tied | (isnan(a[0]) & isnan(b[0]))
        keep = better | (tied & (a[1] < b[1]))
        return where(keep, a[0], b[0]), where(keep, a[1], b[1])

    worst = dtype.convert(dtype.lowest if greatest else dtype.highest)
    return _monoid(combine, (worst, position_type.highest), [dtype, position_type])


def _position(greatest: bool, value: Operand, axis: Axes) -> Value:
    position: Expr = index.as_index(0)
    axes = _axes_of(axis)
    for each in (x._var for x in axes):
        if each.extent == 0:
            raise ComputeError(
                f"axis {quote(each.name)} is empty, so no position holds its "
                f"{'greatest' if greatest else 'least'} value. Handle the empty case apart."
            )
        position = index.add(index.mul(position, each.extent), each)
    term, narrow = _widened(stored(as_value(value))), position.hi < INT32.highest
    if shifted := [x for x in axes if x._expr is not x._var]:
        if len(axes) > 1:
            raise ComputeError(
                f"axis {quote(shifted[0]._var.name)} has a start, so it gives no position among "
                "several axes. Reduce over it alone."
            )
        position, narrow = shifted[0]._expr, False
    terms = [term, make.cast(position, INT32 if narrow else INT64)]
    _, found = _reduce(_position_monoid(greatest, term.dtype, terms[1].dtype), terms, axis)
    return found.astype("int64")


def argmax(value: Operand, /, axis: Axes) -> Value:
    """The position of the first NaN, else of the first maximum; row-major over several axes."""
    return _position(True, value, axis)


def argmin(value: Operand, /, axis: Axes) -> Value:
    """The position of the first NaN, else of the first minimum; row-major over several axes."""
    return _position(False, value, axis)
