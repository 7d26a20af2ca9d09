"""Stores convolutions' results with the channels last, where vectors run along them.

The operators that follow keep that order for as long as they can tell which axis the channels
are, and so do those that lead up to a convolution. Each leaves a transposed view in its old shape,
which fusion folds into whatever reads it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import changed, declared, factors_of, is_elementwise
from tensorsched.ir.expr import Buffer, Expr, Read, Var
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Array, Definition
from tensorsched.sketch.groups import is_contraction

_T = TypeVar("_T")
# With fewer, as in a photograph, putting them last would only cost a copy.
_MANY_CHANNELS = 8


def _last(items: Sequence[_T], position: int) -> tuple[_T, ...]:
    return (*items[:position], *items[position + 1 :], items[position])


def choose_layouts(graph: Graph) -> Graph:
    # For each view: the array behind it, and which of the view's axes that has last.
    stored: dict[Buffer, tuple[Array, int]] = {}

    def directly(node: Expr) -> Expr:
        if isinstance(node, Read) and node.buffer in stored:
            array, channel = stored[node.buffer]
            return Read(array, _last(node.indices, channel))
        return node

    def rule(stage: Definition, wanted: int | None) -> Sequence[Array] | None:
        reads = [read for read in reads_in(stage.expressions) if read.buffer in stored]
        channels = {var for read in reads for var in read.indices[stored[read.buffer][1]].vars}
        own = [axis for axis in stage.axes if axis in channels]
        if reads or _is_convolution(stage):
            own = own or _filter_axes(stage)
        if wanted is not None and is_elementwise(stage):
            own = [stage.axes[wanted]]
        stage = changed(stage, directly) if reads else stage
        if len(own) != 1 or own[0] is stage.axes[-1] or stage.scan:
            return stage.outputs if reads else None
        channel = stage.axes.index(own[0])
        reduction = stage.reduction and replace(
            stage.reduction, axes=tuple(sorted(stage.reduce_axes, key=channels.__contains__))
        )
        moved = replace(stage, axes=_last(stage.axes, channel), reduction=reduction)
        return [view(array, stage, channel) for array in moved.with_new_outputs().outputs]

    def view(array: Array, stage: Definition, channel: int) -> Array:
        result = declared(
            f"{stage.name}.view", stage.shape, lambda i: Read(array, _last(i, channel))
        )
        stored[result] = array, channel
        return result

    editor, wanted = Editor(graph), _wanted_last(graph)
    for old in graph.definitions:
        if (arrays := rule(editor.current(old), wanted.get(old.outputs[0]))) is not None:
            editor.replace(old, arrays)
    return editor.finish()


def _wanted_last(graph: Graph) -> dict[Buffer, int]:
    """The channel axis of each convolution's image, and of what that is made of element-wise."""
    wanted: dict[Buffer, int] = {}
    for stage in reversed(graph.definitions):
        factors = factors_of(stage) or ()
        for image, weights in zip(factors, factors[::-1], strict=True):
            found = [n for n, x in enumerate(image.indices) if x.vars and x.vars <= weights.vars]
            is_image = _slides(image, stage) and len(found) == 1
            if is_image and image.buffer.shape[found[0]] >= _MANY_CHANNELS:
                wanted.setdefault(image.buffer, found[0])
        if is_elementwise(stage) and stage.outputs[0] in wanted:
            channel = stage.axes[wanted[stage.outputs[0]]]
            for read in reads_in(stage.results):
                if channel in read.indices and len(read.indices) == len(stage.axes):
                    wanted.setdefault(read.buffer, read.indices.index(channel))
    return {array: n for array, n in wanted.items() if array not in graph.known}


def _slides(read: Read, stage: Definition) -> bool:
    windows = set(stage.reduce_axes)
    return any(position.vars & windows and position.vars - windows for position in read.indices)


def _is_convolution(stage: Definition) -> bool:
    return any(_slides(read, stage) for read in factors_of(stage) or ()) and is_contraction(stage)


def _filter_axes(stage: Definition) -> list[Var]:
    """The one axis that picks among a product's weights, if there is such."""
    for read in factors_of(stage) or ():
        moving = [axis for axis in stage.axes if axis in read.vars]
        if len(moving) == 1 and not _slides(read, stage):
            return moving
    return []
