"""Folds the constant scales between one integer tensor and the next into one factor for each term.

A quantised model turns integers into floats, adds them or a bias, and rounds them again:

    y = rint(((a - 3) * sa + (b - 7) * sb) / sy)         y = rint(a * fa + b * fb + shift)

That saves the division and most other steps for each element. The factors are worked out in
float64, so a result differs only where it lay within a rounding error of a tie. Bounds on the way,
as from a ReLU, move to the end. The pass gives up where a term is not an integer times a constant.

It also leaves a formula alone unless some product with a scale is rounded before the division. In
`rint((a + b) / 10)` the ties are exact, and must go where NumPy sends them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import as_defined, can_fault, changed, values_of
from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Op, Read, Var, is_op
from tensorsched.ir.intervals import interval_of
from tensorsched.ir.types import FLOAT32, INT32
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Array, Definition
from tensorsched.language.elementwise import Values

# These hand-set limits bound the search for one formula, and the NumPy work on its constants.
_MAX_STEPS, _MAX_CHANNELS = 64, 2**16
# With this many significant bits, a factor's products with 8-bit integers are exact in float32.
_EXACT_BITS = 16


@dataclass(frozen=True)
class _Linear:
    """`clip(sum(integer * factor) + shift, low, high)`. Arrays have a dimension for each axis."""

    terms: tuple[tuple[Expr, Values], ...]
    shift: Values
    low: float = -math.inf
    high: float = math.inf
    is_scaled: bool = False  # by a factor whose products are rounded
    is_requantized: bool = False  # and divided after that

    @property
    def is_clipped(self) -> bool:
        return self.low > -math.inf or self.high < math.inf

    @property
    def is_constant(self) -> bool:
        return not self.terms and not self.is_clipped

    @property
    def number(self) -> float | None:
        return self.shift.item() if self.is_constant and self.shift.size == 1 else None

    def plus(self, other: _Linear) -> _Linear | None:
        if self.is_clipped or other.is_clipped:
            return None
        return _Linear(
            self.terms + other.terms,
            self.shift + other.shift,
            is_scaled=self.is_scaled or other.is_scaled,
            is_requantized=self.is_requantized or other.is_requantized,
        )

    def times(self, factor: Values) -> _Linear | None:
        terms = tuple((integer, own * factor) for integer, own in self.terms)
        scaled = replace(self, terms=terms, shift=self.shift * factor)
        if not self.is_clipped:
            return scaled
        if factor.size > 1 or not (number := factor.item()) > 0:
            return None
        return replace(scaled, low=self.low * number, high=self.high * number)


def fold_scales(graph: Graph) -> Graph:
    return graph.rewritten(_folded)


def _folded(stage: Definition) -> Sequence[Array] | None:
    if (
        not stage.is_map
        or not any(is_op(x, "rint") for x in postorder(stage.results))
        or can_fault(stage)
    ):
        return None

    def rule(node: Expr) -> Expr:
        if is_op(node, "cast") and node.dtype.is_integer:
            return _unconverted(node)
        if not is_op(node, "rint") or node.dtype is not FLOAT32:
            return node
        with np.errstate(all="ignore"):
            form = _Reader(stage.axes).form_of(node.args[0])
            value = _written(form, stage) if form and form.terms and form.is_requantized else None
        return value or node

    simpler = changed(stage, rule)
    return None if simpler is stage else simpler.outputs


def _unconverted(cast: Expr) -> Expr:
    """An 8-bit integer itself, if it only becomes a float, loses a zero point and regains it."""
    value, offset = cast.args[0], 0.0
    while (
        is_op(value, "add")
        and isinstance(step := value.args[1], Const)
        and step.value in range(-255, 256)
    ):
        value, offset = value.args[0], offset + step.value
    if value.dtype is not FLOAT32 or offset:
        return cast
    while is_op(value, "cast") and value.dtype in (FLOAT32, INT32):
        value = value.args[0]
    return value if value.dtype is cast.dtype and value.dtype.bits == 8 else cast


class _Reader:
    def __init__(self, axes: Sequence[Var]) -> None:
        self._axes, self._steps = axes, 0
        self._one = np.ones([1] * len(axes))

    def form_of(self, node: Expr) -> _Linear | None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            return None
        if (values := values_of(node, self._axes, _MAX_CHANNELS)) is not None:
            return _Linear((), values.astype(np.float64))
        if node.dtype.is_integer:
            return self._of_integer(node)
        if node.dtype is not FLOAT32:
            return None
        if isinstance(node, Read):
            return None if (defined := as_defined(node)) is node else self.form_of(defined)
        if is_op(node, "cast") and node.args[0].dtype.is_integer:
            return self.form_of(node.args[0])
        if not isinstance(node, Op) or not is_op(node, "add", "sub", "mul", "div", "min", "max"):
            return None
        left = self.form_of(node.args[0])
        right = left and self.form_of(node.args[1])
        return _combined(node.name, left, right) if left and right else None

    def _of_integer(self, node: Expr) -> _Linear:
        """A small integer's zero point joins the shift. For a total, that would cancel digits."""
        if is_op(node, "sub") and isinstance(zero := node.args[1], Const):
            low, high = interval_of(node)
            if node.dtype.bits > 16 and high - low < 2**16:
                return _Linear(((node.args[0], self._one),), -zero.value * self._one)
        return _Linear(((node, self._one),), 0 * self._one)


def _combined(name: str, left: _Linear, right: _Linear) -> _Linear | None:
    if left.is_constant and name not in ("sub", "div"):
        left, right = right, left
    if name in ("add", "sub"):
        other = right if name == "add" else right.times(np.array(-1.0))
        return other and left.plus(other)
    if name in ("mul", "div") and not right.is_constant:
        return None
    if name == "mul":
        rounds = bool((np.frexp(right.shift)[0] * 2**_EXACT_BITS % 1).any())
        return replace(left, is_scaled=left.is_scaled or rounds).times(right.shift)
    if name == "div":
        return replace(left, is_requantized=left.is_scaled).times(1 / right.shift)
    if (bound := right.number) is None or math.isnan(bound):
        return None
    pick = max if name == "max" else min
    return replace(left, low=pick(left.low, bound), high=pick(left.high, bound))


def _written(form: _Linear, stage: Definition) -> Expr | None:
    def constant(values: Values) -> Expr:
        data = values.astype(np.float32).squeeze()
        if (data == data.flat[0]).all():
            return Const(data.item(0), FLOAT32)
        used = tuple(axis for axis, n in zip(stage.axes, values.shape, strict=True) if n > 1)
        return Read(Array(stage.name, data.shape, FLOAT32, data=data), used)

    constants = form.shift, *(factor for _, factor in form.terms)
    if not all(each.size and np.isfinite(each.astype(np.float32)).all() for each in constants):
        return None
    (first, factor), *others = form.terms
    if not others and not form.is_clipped and (factor == 1).all() and (form.shift % 1 == 0).all():
        return make.op("add", make.cast(first, FLOAT32), constant(form.shift))  # Nothing to round.
    parts = [make.op("mul", make.cast(x, FLOAT32), constant(factor)) for x, factor in form.terms]
    parts += [constant(form.shift)] if form.shift.any() else []
    value = reduce(lambda a, b: make.op("add", a, b), parts)
    for name, bound, unbounded in ("max", form.low, -math.inf), ("min", form.high, math.inf):
        value = value if bound == unbounded else make.op(name, value, Const(bound, FLOAT32))
    return make.op("rint", value)
