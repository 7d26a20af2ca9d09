"""Declares new stages from expressions whose reads are already known to be safe."""

from collections.abc import Sequence
from dataclasses import replace

from tensorsched.ir import make
from tensorsched.ir.expr import TRUE, Buffer, Const, Expr, Monoid, Op, Read, Var
from tensorsched.ir.types import FLOAT32, DType
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.kinds import Reduction, Scan, Update
from tensorsched.language.reductions import monoid_of
from tensorsched.language.tensor import Tensor


def finished(stage: Definition) -> tuple[Array, ...]:
    """Gives a stage its outputs. Wrapping one in a `Tensor` records it in the current trace."""
    outputs = stage.with_new_outputs().outputs
    Tensor(outputs[0])
    return outputs


def axes_for(shape: Sequence[int]) -> tuple[Var, ...]:
    return tuple(Var(f"i{n}", extent) for n, extent in enumerate(shape))


def copies_of(variables: Sequence[Var]) -> dict[Var, Var]:
    """No two stages may share a variable."""
    return {each: Var(each.name, each.extent, each.dtype) for each in variables}


def with_own_variables(stage: Definition) -> Definition:
    own, kind = copies_of(stage.variables), stage.kind
    if isinstance(kind, Reduction | Scan):
        kind = replace(kind, state=tuple(own[each] for each in kind.state))
    if isinstance(kind, Reduction):
        kind = replace(kind, axes=tuple(own[each] for each in kind.axes))
    stage = replace(stage, axes=tuple(own[each] for each in stage.axes), kind=kind)
    return stage.map_expressions(lambda exprs: substitute(exprs, own))


def combiner_of(monoid: Monoid, component: int) -> str:
    """The operator that combines one component on its own, if there is one."""
    node, sides = monoid.combined[component], {monoid.left[component], monoid.right[component]}
    return node.name if isinstance(node, Op) and {*node.args} == sides else ""


def zero(dtype: DType) -> Const:
    return Const(0, dtype)


def or_zero(condition: Expr, value: Expr) -> Expr:
    return make.select(condition, value, zero(value.dtype))


def widened(value: Expr) -> Expr:
    """In the type in which such values are added up."""
    return make.cast(value, FLOAT32) if value.dtype.is_float and value.dtype.bits < 32 else value


def mapped(name: str, axes: Sequence[Var], element: Expr) -> Array:
    """A stage with this element, or the array that it would be a plain copy of."""
    if isinstance(element, Read) and isinstance(element.buffer, Array):
        is_whole = element.buffer.shape == tuple(axis.extent for axis in axes)
        if is_whole and all(
            x is axis or axis.extent == 1 for x, axis in zip(element.indices, axes, strict=True)
        ):
            return element.buffer
    own = copies_of(axes)
    return finished(Definition(name, tuple(own.values()), substitute([element], own)))[0]


def filled(name: str, like: Buffer, value: float = 0) -> Array:
    return mapped(name, axes_for(like.shape), Const(value, like.dtype))


def reduced(
    name: str, axes: Sequence[Var], over: Sequence[Var], term: Expr, combine: str = "add"
) -> Array:
    if not over:
        return mapped(name, axes, term)
    own, total = copies_of([*axes, *over]), Var("total", dtype=term.dtype)
    monoid, terms = monoid_of(combine, term.dtype), substitute([term], own)
    kind = Reduction(monoid, tuple(own[x] for x in over), terms, (total,))
    return finished(Definition(name, tuple(own[x] for x in axes), (total,), kind=kind))[0]


def updated(
    name: str,
    base: Buffer,
    axes: Sequence[Var],
    target: Sequence[Expr],
    value: Expr,
    monoid: Monoid | None = None,
    mask: Expr = TRUE,
) -> Array:
    own = copies_of(axes)
    value, mask, *place = substitute([value, mask, *target], own)
    kind = Update(base, mask, tuple(place), monoid)
    return finished(Definition(name, tuple(own.values()), (value,), kind=kind))[0]
