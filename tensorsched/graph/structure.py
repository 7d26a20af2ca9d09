"""What an operator's index expressions tell about it, and small ways to change them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from tensorsched.ir.expr import Buffer, Expr, Read, Var, is_op
from tensorsched.ir.walk import postorder, rewrite, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.elementwise import Values


def changed(stage: Definition, rule: Callable[[Expr], Expr]) -> Definition:
    """Apply `rule` to every node of `stage`. Gives `stage` itself if nothing changes."""
    exprs = rewrite(stage.expressions, rule)
    if exprs == stage.expressions:
        return stage
    return stage.map_expressions(lambda _: exprs).with_new_outputs()


def redirected(stage: Definition, arrays: Mapping[Array, Array]) -> Definition:
    """`stage`, reading `arrays[a]` wherever it read `a`."""
    moved: dict[Buffer, Array] = {a: arrays[a] for a in stage.inputs if a in arrays}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and node.buffer in moved:
            return Read(moved[node.buffer], node.indices)
        return node

    if stage.update and stage.update.base in moved:
        stage = stage.with_base(moved[stage.update.base]).with_new_outputs()
    return changed(stage, rule) if moved else stage


def declared(name: str, shape: Sequence[int], element: Callable[[tuple[Var, ...]], Expr]) -> Array:
    """Declare an element-wise operator, and give its output."""
    axes = tuple(Var(f"i{n}", extent) for n, extent in enumerate(shape))
    return Definition(name, axes, (element(axes),)).with_new_outputs().outputs[0]


def array_of(read: Read) -> Array:
    assert isinstance(read.buffer, Array)
    return read.buffer


def data_of(arrays: Iterable[Array]) -> dict[Buffer, Values]:
    """The contents of those that are constants."""
    return {array: array.data for array in arrays if array.data is not None}


def is_elementwise(stage: Definition) -> bool:
    return stage.is_map


def can_fault(stage: Definition) -> bool:
    """Whether an index comes from data, and so may be out of range."""
    return any(is_op(node, "checked") for node in postorder(stage.expressions))


def as_defined(node: Expr) -> Expr:
    """If `node` reads an element-wise operator, that operator's expression there, else `node`."""
    if isinstance(node, Read):
        source = array_of(node).producer
        if source and is_elementwise(source) and not can_fault(source):
            result = source.results[source.outputs.index(node.buffer)]
            return substitute([result], dict(zip(source.axes, node.indices, strict=True)))[0]
    return node


def is_sum(stage: Definition) -> bool:
    """Whether `stage` adds up one term, from zero."""
    if stage.reduction is None or len(stage.reduction.terms) > 1:
        return False
    monoid = stage.reduction.monoid
    (combined,) = monoid.combined
    return is_op(combined, "add") and {*combined.args} == {*monoid.left, *monoid.right}


def factors_of(stage: Definition) -> tuple[Read, Read] | None:
    """The two reads, if `stage` sums their products."""
    if not is_sum(stage) or not is_op(term := stage.expressions[0], "mul"):
        return None
    left, right = term.args
    return (left, right) if isinstance(left, Read) and isinstance(right, Read) else None
