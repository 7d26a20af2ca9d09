"""Gives contractions operands that a block can copy straight from memory, along their rows."""

from collections.abc import Sequence
from functools import partial

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import array_of, declared, operands_of, redirected
from tensorsched.ir.expr import Expr, Read, Var
from tensorsched.ir.walk import reads_in, replace_nodes
from tensorsched.language.definition import Array, Definition
from tensorsched.language.overlaps import is_in_step
from tensorsched.sketch.gpu.operands import viewed_by
from tensorsched.sketch.groups import is_contraction

PACKED = ".packed"  # ends the name of a transpose that is meant to be stored


def compute_before_views(graph: Graph) -> Graph:
    """Moves a function of one array ahead of that array's reshapes and transposes.

    It can then be the epilogue of whatever made the array, as when queries are split into heads
    and then scaled: `heads(x @ w) * 0.125` becomes `heads((x @ w) * 0.125)`.
    """
    editor = Editor(graph)
    for old in graph.definitions:
        stage = editor.current(old)
        if _is_function_of_one(stage) and graph.uses[old.inputs[0]] == 1:
            (source,), views = stage.inputs, list[Definition]()
            while (view := source.producer) and (read := viewed_by(view)):
                if read.buffer.size != source.size:
                    break
                source, views = array_of(read), [view, *views]
            if views and source.producer:
                result = _applied(stage, source)
                for view in views:
                    (result,) = redirected(view, {view.inputs[0]: result}).outputs
                editor.replace(old, [result])
    return editor.finish()


def _is_function_of_one(stage: Definition) -> bool:
    reads = reads_in(stage.results)
    if not stage.is_map or len(stage.results) != 1 or len(reads) != 1 or viewed_by(stage):
        return False
    if reads[0].buffer.shape != stage.shape:
        return False
    return is_in_step(reads[0], stage) and not _applied_to(
        stage, Var("x", 1, reads[0].dtype)
    ).vars & {*stage.axes}


def _applied_to(stage: Definition, element: Expr) -> Expr:
    return replace_nodes(stage.results, dict.fromkeys(reads_in(stage.results), element))[0]


def _applied(stage: Definition, source: Array) -> Array:
    return declared(stage.name, source.shape, lambda i: _applied_to(stage, Read(source, i)))


def lay_out_filters(graph: Graph) -> Graph:
    """Gives the filters of a convolution whose channels are last the order of its loops.

    Threads run along the results' channels, and `[out, in, h, w]` would put those far apart. The
    filters become `[h, w, in, out]`, when the graph is loaded if they are constant.
    """
    made: dict[tuple[Array, tuple[int, ...]], Array] = {}

    def rule(stage: Definition) -> Sequence[Array] | None:
        operands = operands_of(stage) if stage.axes else None
        for read in operands or ():
            is_filter = stage.reduce_axes[1:] or _is_pointwise_filter(stage, read)
            if is_filter and (order := _better_order(stage, read)):
                if (key := (array_of(read), order)) not in made:
                    made[key] = _transposed(*key)
                new = Read(made[key], tuple(read.indices[n] for n in order))
                swapped = partial(replace_nodes, values={read: new})
                return stage.map_expressions(swapped).with_new_outputs().outputs
        return None

    return graph.rewritten(rule)


def _is_pointwise_filter(stage: Definition, read: Read) -> bool:
    """Whether it has only the two axes of channels, and others that are one element long."""
    is_pointwise = read.buffer.shape[2:] and set(read.buffer.shape[2:]) == {1}
    return bool(is_pointwise) and is_contraction(stage)


def _better_order(stage: Definition, read: Read) -> tuple[int, ...] | None:
    loops = [*stage.axes[:-1], *stage.reduce_axes, stage.axes[-1]]
    moving = {n: x for n, x in enumerate(read.indices) if x.lo != x.hi}
    is_filter = stage.axes[-1] in moving.values() and all(len(x.vars) == 1 for x in moving.values())
    if not is_filter or any(x.reads for x in read.indices):
        return None
    ranks = {n: max(map(loops.index, x.vars)) for n, x in moving.items()}
    if ranks[max(moving)] == len(loops) - 1:
        return None
    return tuple(sorted(range(len(read.indices)), key=lambda n: ranks.get(n, -1)))


def _transposed(array: Array, order: Sequence[int]) -> Array:
    return declared(
        f"{array.name}{PACKED}",
        [array.shape[n] for n in order],
        lambda i: Read(array, tuple(i[order.index(n)] for n in range(len(order)))),
    )
