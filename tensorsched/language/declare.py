"""`compute`, `scan` and `update`: from a user's Python function to the definitions of stages."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, Buffer, Expr, Read, Reduce, Var
from tensorsched.ir.printer import quote
from tensorsched.ir.types import INDEX, INT64
from tensorsched.ir.walk import postorder, replace_nodes, rewrite, substitute
from tensorsched.language.definition import Definition
from tensorsched.language.kinds import Reduction, Scan, Update
from tensorsched.language.reductions import conform, monoid_of
from tensorsched.language.safety import refuse_unguarded_reads, with_safe_reads
from tensorsched.language.sizes import as_operand
from tensorsched.language.tensor import (
    Shape,
    Tensor,
    arrays_of,
    checked_name,
    checked_shape,
    index_operand,
    traced_as,
)
from tensorsched.language.value import Operand, Value, as_value, stored


@overload
def compute(shape: Shape, body: Callable[..., Operand], *, name: str = ...) -> Tensor: ...
@overload
def compute(
    shape: Shape, body: Callable[..., Sequence[Operand]], *, name: str = ...
) -> tuple[Tensor, ...]: ...
def compute(shape: Shape, body: Callable[..., Any], *, name: str = "compute") -> Any:
    """The tensor whose element at `i, j, ...` is `body(i, j, ...)`; several if that is a tuple."""
    axes = _axes(checked_shape(shape, checked_name(name)), body, name, skipped=0)
    result = _on_elements(body, *map(Value, axes))
    results = _checked(name, axes, _stored(result, name), ())
    return _handles(_with_reductions(name, axes, results), result)


def scan(
    shape: Shape, step: Callable[..., Any], *, axis: int = 0, init: Any = 0, name: str = "scan"
) -> Any:
    """A recurrence: the element at `i, j, ...` is `step(previous, i, j, ...)`.

    `previous` is the element one step back along `axis`, and at the start `init`: a number, or a
    function of the indices along the other axes. With a tuple there, the state and the result
    are tuples. A plain Python number takes on the type that `step` gives.
    """
    axes = _axes(checked_shape(shape, checked_name(name)), step, name, skipped=1)
    if not isinstance(axis, int) or not -len(axes) <= axis < len(axes):
        raise ComputeError(f"{quote(name)} has {len(axes)} dimensions, so no axis {axis!r}.")
    axis %= len(axes)
    indices = [Value(each) for each in axes]
    across = *indices[:axis], *indices[axis + 1 :]
    start = _on_elements(init, *across) if callable(init) else init
    several = isinstance(start, tuple | list)
    first = [as_value(each) for each in (start if several else [start])]

    def advance(state: Sequence[Value]) -> Any:
        return _on_elements(step, tuple(state) if several else state[0], *indices)

    # A step can pass a type from one component to another, so try one step for each component.
    probe = first
    for _ in first:
        stepped = advance(probe)
        probe = [as_value(e) for e in (stepped if isinstance(stepped, tuple | list) else [stepped])]
        if len(probe) != len(first):
            raise ComputeError(
                f"the step of {quote(name)} gives {len(probe)} values, and init has {len(first)}. "
                "Give init one for each."
            )
    dtypes = [stored(value).dtype for value in probe]
    state = tuple(Var("previous", dtype=dtype) for dtype in dtypes)
    initial = conform(first, dtypes, f"the init of {quote(name)}")
    results = conform(advance([Value(var) for var in state]), dtypes, f"the step of {quote(name)}")
    definition = Definition(name, axes, results, kind=Scan(axis, initial, state))
    definition = definition.map_expressions(lambda exprs: _checked(name, axes, exprs, state))
    return _handles(definition.map_expressions(lambda exprs: _hoisted(name, exprs)), start)


def update(
    base: Tensor,
    shape: Shape,
    body: Callable[..., Any],
    *,
    combine: str | Callable[..., Any] | None = None,
    name: str = "update",
) -> Tensor:
    """`base`, with one write for each point of `shape`. `body(i, j, ...)` gives `(index, value)`.

    The index is an integer, or a tuple with one for each axis of `base`. The points take effect in
    order, so the last write to an element wins. With `combine`, which is "add", "mul", "max", "min"
    or a reducer, each value is combined with the element instead. `base` itself does not change.
    """
    (array,) = arrays_of([base], "an update's base")
    return update_of(array, shape, body, combine, name)


def update_of(
    base: Buffer, shape: Shape, body: Callable[..., Any], combine: object, name: str
) -> Tensor:
    """As `update`, but `base` may be a plain buffer, whose contents do not matter."""
    axes = _axes(checked_shape(shape, checked_name(name)), body, name, skipped=0)
    monoid = None if combine is None else monoid_of(combine, base.dtype)
    given = _on_elements(body, *map(Value, axes))
    if not isinstance(given, tuple | list) or len(given) != 2 or given[1] is None:
        raise ComputeError(f"the function of {quote(name)} must return a pair: (index, value).")
    indices = given[0] if isinstance(given[0], tuple | list) else [given[0]]
    if len(indices) != len(base.shape):
        raise ComputeError(
            f"{quote(name)} gives {len(indices)} indices for {quote(base.name)}, which has shape "
            f"{base.shape}. Give one for each dimension, as in ((row, column), value)."
        )
    (value,) = conform([given[1]], [base.dtype], f"the value that {quote(name)} writes")
    operands = [index_operand(each, axis, base.name) for axis, each in enumerate(indices)]
    value, *operands = _hoisted(name, _checked(name, axes, [value, *operands], ()))
    kind = Update(base, *_mask_and_target(name, axes, base, operands), monoid)
    return Tensor(Definition(name, axes, (value,), kind=kind).with_new_outputs().outputs[0])


def _mask_and_target(
    name: str, axes: Sequence[Var], base: Buffer, operands: Sequence[Expr]
) -> tuple[Expr, tuple[Expr, ...]]:
    """Only an index that comes from data, or that some sizes take out of range, needs a check."""
    pairs = [(each, index.as_index(n)) for each, n in zip(operands, base.shape, strict=True)]
    target = tuple(x if x.dtype is INDEX else make.op("clamp", x, size) for x, size in pairs)
    # An index from data is left to its check, even where its axis is empty.
    extents = (n if x.dtype is INDEX else n or 1 for x, n in zip(operands, base.shape, strict=True))
    place = Read(Buffer(base.name, tuple(extents), base.dtype), target)
    doubtful = set(refuse_unguarded_reads(name, axes, [place], "writes").get(place, ()))
    mask: Expr = TRUE
    checks = []
    for axis, (position, size) in enumerate(pairs):
        end = make.cast(size, INT64)
        if position.dtype is not INDEX:
            is_above = make.op("le", make.cast(index.mul(size, -1), INT64), position)
            data, inside = position, make.op("and", is_above, make.op("lt", position, end))
        else:
            data, inside = make.cast(position, INT64), make.within([position], [base.shape[axis]])
            if doubtful.isdisjoint(make.conjuncts(inside)):
                continue
            # A check lets an index count from the end, so a negative one is moved beyond that.
            data = make.select(index.nonneg(position), data, make.op("sub", data, end))
        mask = make.op("and", mask, inside)
        checks.append((data, size, index.as_index(axis)))
    for check in checks:
        mask = make.op("checked", mask, *check)
    return mask, target


def _on_elements(function: Callable[..., Any], *args: object) -> Any:
    """Calls a user's function with tracing off, so that indexing any tensor gives one element."""
    tracing, converting = traced_as.set(None), as_operand.set(None)
    try:
        return function(*args)
    except TypeError as error:
        if "does not support ufuncs" not in str(
            error
        ):  # NumPy says this when it is given a `Value`.
            raise
        raise ComputeError(
            "NumPy's functions do not take an element of a tensor. Use Python's operators and the "
            "functions of ts, as ts.exp for np.exp and ts.maximum for np.maximum."
        ) from error
    finally:
        traced_as.reset(tracing)
        as_operand.reset(converting)


def _axes(shape: Sequence[int], body: object, name: str, skipped: int) -> tuple[Var, ...]:
    """The axes, named after the function's parameters."""
    if not callable(body):
        raise ComputeError(
            f"{quote(name)} needs a function of its indices, such as lambda i: A[i]."
        )
    signature = inspect.signature(body)
    try:
        bound = signature.bind(*range(-skipped, len(shape))).arguments
    except TypeError:
        raise ComputeError(
            f"{quote(name)} has {len(shape)} dimensions, but its function takes {signature}. "
            f"Give it {'the previous value and ' * skipped}one parameter for each, or *i."
        ) from None
    names: dict[int, str] = {}
    for parameter, given in bound.items():
        if isinstance(given, tuple):
            names.update({position: f"{parameter}{position}" for position in given})
        else:
            names[given] = parameter
    return tuple(Var(names[position], extent) for position, extent in enumerate(shape))


def _stored(result: Any, name: str) -> tuple[Expr, ...]:
    given = result if isinstance(result, tuple | list) else [result]
    if not given or any(each is None for each in given):
        raise ComputeError(f"the function of {quote(name)} returns nothing. Return the element.")
    return tuple(stored(as_value(each)) for each in given)


def _handles(definition: Definition, like: object) -> Tensor | tuple[Tensor, ...]:
    tensors = tuple(map(Tensor, definition.with_new_outputs().outputs))
    return tensors if isinstance(like, tuple | list) else tensors[0]


def _checked(
    name: str, axes: Sequence[Var], exprs: Sequence[Expr], state: Sequence[Var]
) -> Sequence[Expr]:
    known = {*axes, *state}
    for var in sorted({var for expr in exprs for var in expr.vars} - known, key=_age):
        raise ComputeError(
            f"{quote(name)} uses {quote(var.name)}, which is not one of its indices and which no "
            "reduction around it runs over. Add it to that reduction's axis=."
        )
    return with_safe_reads(name, axes, exprs)


def _age(var: Var) -> int:
    return var.serial


def _with_reductions(name: str, axes: tuple[Var, ...], results: Sequence[Expr]) -> Definition:
    """The definition for `results`, which may contain reductions anywhere.

    A single reduction stays in this stage, unless that would compute it again for each value of
    an axis that it does not use. All other reductions become stages of their own.
    """
    above = postorder(results, lambda node: node.reads and not isinstance(node, Reduce))
    parts = (*results, *(arg for node in above for arg in node.args))
    outermost = dict.fromkeys(part for part in parts if isinstance(part, Reduce))
    kept = next(iter(outermost), None)
    if kept is None or len({(each.monoid, each.axes, each.args) for each in outermost}) > 1:
        return Definition(name, axes, _hoisted(name, results))
    alone = all(result.vars <= kept.vars for result in results) and not any(
        isinstance(node, Read) for node in above
    )
    if not alone and any(axis.hi and axis not in kept.vars for axis in axes):
        return Definition(name, axes, _hoisted(name, results))
    reduction = _reduction(kept, _hoisted(name, kept.args), {})
    totals: dict[Expr, Expr] = {each: reduction.state[each.component] for each in outermost}
    return Definition(name, axes, replace_nodes(results, totals), kind=reduction)


def _reduction(node: Reduce, terms: Sequence[Expr], renamed: dict[Var, Expr]) -> Reduction:
    """The reduction gets its own copies of the axes, since one axis may serve many stages."""
    axes = tuple(Var(axis.name, axis.extent, origin=axis) for axis in node.axes)
    state = tuple(Var("total", dtype=var.dtype) for var in node.monoid.left)
    terms = substitute(terms, {**renamed, **dict(zip(node.axes, axes, strict=True))})
    return Reduction(node.monoid, axes, terms, state)


def _hoisted(name: str, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    """`exprs` with each reduction replaced by a read of a new stage that computes it."""
    stages: dict[object, Definition] = {}

    def hoist(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        free = tuple(sorted(node.vars, key=_age))
        if any(var.dtype is not INDEX for var in free):
            raise ComputeError(
                f"the step of {quote(name)} reduces over its previous value, which is one "
                "element. Move the previous value out of the reduction."
            )
        key = (node.monoid, node.axes, node.args)
        if key not in stages:
            label = f"{name}.reduce{len(stages) or ''}"
            checked_shape([var.extent for var in free], label)
            axes = tuple(Var(var.name, var.extent) for var in free)
            reduction = _reduction(node, node.args, dict(zip(free, axes, strict=True)))
            stage = Definition(label, axes, reduction.state, kind=reduction)
            stages[key] = stage.with_new_outputs()
        return Read(stages[key].outputs[node.component], free)

    return rewrite(exprs, hoist, lambda node: node.reads)
