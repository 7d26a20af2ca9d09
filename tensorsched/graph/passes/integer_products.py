"""Multiplies 8-bit integers themselves, where a sum multiplies the numbers that they stand for.

A quantised number is `(q - zero) * scale`. If the zero points and the scales of both factors stay
the same throughout a sum, they can leave it:

    y[i, j] = sum((a[i, k] - za) * sa * (w[k, j] - zw[j]) * sw[j])

    products[i, j] = sum(int32(a[i, k]) * int32(w[k, j]))
    columns[j] = sum(int32(w[k, j]) - zw[j])
    rows[i] = sum(int32(a[i, k]))
    y[i, j] = float32(products[i, j] - za * columns[j] - zw[j] * rows[i]) * (sa * sw[j])

Chips have instructions for the first sum, and with constant weights the second runs only once.
Transposes, reshapes and padding between the integers and the sum are repeated on the integers,
where padding with 0 becomes padding with the zero point. So is the maximum of a pool.

The pass leaves a sum alone if it is so long that int32 might not hold it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import (
    array_of,
    can_fault,
    declared,
    is_sum,
    reduced,
    stored,
    values_of,
)
from tensorsched.ir import make
from tensorsched.ir.expr import TRUE, Buffer, Const, Expr, Op, Read, Var, is_op
from tensorsched.ir.index import as_index
from tensorsched.ir.types import INT8, INT32, UINT8, DType
from tensorsched.ir.walk import postorder, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.reductions import monoid_of

_BYTES = INT8, UINT8
# The difference of two 8-bit integers is at most 255, so this many products surely fit in int32.
_MAX_TERMS = int(INT32.highest) // 255**2
# NumPy evaluates zero points and pools' borders of up to this many points. It is set by hand.
_MAX_POINTS = 2**20


@dataclass(frozen=True)
class _Quantized:
    """The value `(integer - zero) * scale`. `zero` has the integer's type.

    Where `inside` is false, the value is -inf instead, as in the padding of a pool.
    """

    integer: Expr
    zero: Expr | None = None
    scale: Expr | None = None
    inside: Expr = TRUE

    @property
    def parameter_vars(self) -> frozenset[Var]:
        return frozenset[Var]().union(*(x.vars for x in (self.zero, self.scale) if x))

    def at(self, places: dict[Var, Expr]) -> _Quantized:
        integer, inside = substitute([self.integer, self.inside], places)
        zero, scale = (x and substitute([x], places)[0] for x in (self.zero, self.scale))
        return _Quantized(integer, zero, scale, inside)


def use_integer_products(graph: Graph) -> Graph:
    if not any(array.dtype in _BYTES for stage in graph.definitions for array in stage.inputs):
        return graph
    return graph.rewritten(_Finder().rule)


class _Finder:
    """Follows quantised values through a graph's operators, producers first."""

    def __init__(self) -> None:
        # Each form is written in the axes of its array's producer.
        self._forms: dict[Buffer, _Quantized] = {}

    def rule(self, stage: Definition) -> Sequence[Array] | None:
        if len(stage.results) > 1 or can_fault(stage):
            return None
        first = stage.expressions[0]
        if stage.is_map and first.dtype not in _BYTES:
            self._remember(stage)
        elif is_sum(stage) and is_op(first, "mul"):
            left, right = map(self._forms_in(first, stage).get, first.args)
            return _integer_product(stage, left, right) if left and right else None
        elif stage.reduction and stage.reduction.monoid is monoid_of("max", first.dtype):
            form = self._forms_in(first, stage).get(first)
            if form and (scaled := _integer_maximum(stage, form)):
                self._remember(scaled)
                return scaled.outputs
        return None

    def _remember(self, stage: Definition) -> None:
        (result,) = stage.results
        if form := self._forms_in(result, stage).get(result):
            self._forms[stage.outputs[0]] = replace(form, integer=_repeated(form.integer, stage))

    def _forms_in(self, root: Expr, stage: Definition) -> dict[Expr, _Quantized]:
        found: dict[Expr, _Quantized] = {}
        for node in postorder([root], lambda node: node.reads):
            if node.dtype in _BYTES:
                found[node] = _Quantized(node)
            elif isinstance(node, Read) and node.buffer in self._forms:
                source = array_of(node).producer
                assert source is not None
                places = dict(zip(source.axes, node.indices, strict=True))
                found[node] = self._forms[node.buffer].at(places)
            elif isinstance(node, Op) and (form := _after(node, found, stage)):
                found[node] = form
        return found


def _after(node: Op, found: dict[Expr, _Quantized], stage: Definition) -> _Quantized | None:
    """The form of an operation's result, given those of its operands."""
    first, last, dtype = found.get(node.args[0]), found.get(node.args[-1]), node.dtype
    if any(found[arg].inside is not TRUE for arg in node.args if arg in found):
        return None
    if node.name == "cast" and first:
        # Every signed type of 16 bits or more holds the difference of two 8-bit integers.
        is_exact = (
            dtype.is_float and dtype.bits >= 32 if first.scale else dtype.kind in ("int", "float")
        )
        return first if is_exact else None
    if node.name == "sub" and first and not first.zero and not first.scale:
        zero = _zero_point(node.args[1], last, first.integer.dtype, stage)
        return replace(first, zero=zero) if zero else None
    if node.name in ("mul", "div") and dtype.is_float and dtype.bits >= 32:
        is_last = (
            last and node.name == "mul" and (not first or first.integer.vars < last.integer.vars)
        )
        form, factor = (last, node.args[0]) if is_last else (first, node.args[1])
        before = make.cast(form.scale, dtype) if form and form.scale else Const(1, dtype)
        is_first = node.name == "mul" and before is Const(1, dtype)
        return form and replace(
            form, scale=factor if is_first else make.op(node.name, before, factor)
        )
    if node.name == "select" and (form := found.get(node.args[1])):
        return _padded(form, node.args[0], node.args[2])
    return None


def _padded(form: _Quantized, inside: Expr, fill: Expr) -> _Quantized | None:
    if inside.reads or inside.vars & form.parameter_vars or not isinstance(fill, Const):
        return None
    integer, dtype = form.integer, form.integer.dtype
    if fill.value == -math.inf:
        lowest = Const(dtype.lowest, dtype)
        return replace(form, integer=make.select(inside, integer, lowest), inside=inside)
    zero = form.zero or Const(0, dtype)
    return replace(form, integer=make.select(inside, integer, zero)) if fill.value == 0 else None


def _zero_point(
    expr: Expr, form: _Quantized | None, dtype: DType, stage: Definition
) -> Expr | None:
    """What is subtracted from an integer of this type, in that type, if it holds it."""
    if form and not form.zero and not form.scale and form.integer.dtype is dtype:
        return form.integer
    values = values_of(expr, (*stage.axes, *stage.reduce_axes), _MAX_POINTS)
    if values is None or not all(dtype.convert(x) == x for x in set(values.ravel().tolist())):
        return None
    return make.cast(expr, dtype)


def _repeated(integer: Expr, stage: Definition) -> Expr:
    """An operator that pads or reshapes gets a twin for the integers. Other reads stay in place."""
    if isinstance(integer, Read) and all(isinstance(x, Var | Const) for x in integer.indices):
        return integer

    def element(indices: tuple[Var, ...]) -> Expr:
        return substitute([integer], dict(zip(stage.axes, indices, strict=True)))[0]

    return Read(declared(stage.name, stage.shape, element), stage.axes)


def _integer_product(stage: Definition, a: _Quantized, b: _Quantized) -> Sequence[Array] | None:
    assert stage.reduction is not None
    name, axes, over, (total,) = stage.name, stage.axes, stage.reduce_axes, stage.reduction.state
    is_long = math.prod(axis.hi + 1 for axis in over) > _MAX_TERMS
    if (is_long and total.dtype is not INT32) or (a.parameter_vars | b.parameter_vars) & set(over):
        return None
    if total.dtype.bits < INT32.bits:  # Its narrower totals fill more lanes.
        return None
    left, right = make.cast(a.integer, INT32), make.cast(b.integer, INT32)
    term = make.op("mul", left, right)
    if term is stage.expressions[0] or make.all_of([a.inside, b.inside]) is not TRUE:
        return None

    def sum_of(what: str, term: Expr) -> Expr:
        return reduced(f"{name}.{what}", [axis for axis in axes if axis in term.vars], term, over)

    value: Expr = reduced(name, axes, term, over)
    a_zero, b_zero = (_unless_zero(form.zero, axes) for form in (a, b))
    if a_zero:
        columns = sum_of("columns", make.op("sub", right, b_zero) if b_zero else right)
        value = make.op("sub", value, _hoisted(f"{name}.offset", axes, a_zero, columns))
    if b_zero:
        value = make.op(
            "sub", value, _hoisted(f"{name}.offset", axes, b_zero, sum_of("rows", left))
        )
    value = make.cast(value, total.dtype)
    if scales := [make.cast(form.scale, total.dtype) for form in (a, b) if form.scale]:
        scale = _hoisted(f"{name}.scale", axes, *scales) if scales[1:] else scales[0]
        value = make.op("mul", value, scale)
    results = substitute(stage.results, {total: value})
    return Definition(f"{name}.scaled", axes, results).with_new_outputs().outputs


def _integer_maximum(stage: Definition, form: _Quantized) -> Definition | None:
    """A positive scale keeps the order. A window of padding alone would have to give -inf."""
    assert stage.reduction is not None
    axes, over, (total,) = stage.axes, stage.reduce_axes, stage.reduction.state
    if (
        form.parameter_vars
        or not isinstance(form.scale, Const)
        or not 0 < form.scale.value < math.inf
    ):
        return None
    inside = values_of(form.inside, (*axes, *over), _MAX_POINTS)
    windows = tuple(range(len(axes), len(stage.variables) - 1))
    if (
        inside is None
        or not inside.any(windows).all()
        or any(as_index(x.extent).lo < 1 for x in over)
    ):
        return None
    value = make.cast(reduced(stage.name, axes, form.integer, over, "max"), INT32)
    value = make.op("sub", value, make.cast(form.zero, INT32)) if form.zero else value
    value = make.op("mul", make.cast(value, total.dtype), make.cast(form.scale, total.dtype))
    results = substitute(stage.results, {total: value})
    return Definition(f"{stage.name}.scaled", axes, results).with_new_outputs()


def _unless_zero(zero: Expr | None, axes: Sequence[Var]) -> Expr | None:
    values = None if zero is None else values_of(zero, axes, _MAX_POINTS)
    return (
        None
        if zero is None or (values is not None and not values.any())
        else make.cast(zero, INT32)
    )


def _hoisted(name: str, axes: Sequence[Var], a: Expr, b: Expr) -> Expr:
    """`a * b`, as an operator of its own if that has no more elements than one of the two."""
    product = make.op("mul", a, b)
    return stored(name, axes, product) if product.vars in (a.vars, b.vars) else product
