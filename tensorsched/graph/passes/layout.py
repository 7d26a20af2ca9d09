"""Layout: stores convolutions' results with the channels last, so that vectors run along them.

The element-wise operators before a convolution take that layout too, and so do the operators after
it, for as long as they have one axis that follows the channels. Each changed operator leaves a
transposed view in its old shape. Later operators read through the view, so it is computed only if
it is an output. For two convolutions in NCHW:

    a[1, 16, 30, 30] = conv(x, w1)         a[1, 30, 30, 16] = conv(x, w1)
    b[1, 16, 30, 30] = relu(a)             b[1, 30, 30, 16] = relu(a)
    y[1, 16, 28, 28] = conv(b, w2)         t[1, 28, 28, 16] = conv(b, w2)
                                           y[n, c, h, w] = t[n, h, w, c]

The graph's inputs and outputs keep their layouts. A scan or an update is never changed, nor is an
operator in which several axes index the channels. There is no blocked layout. The tuner may find
that some convolutions are better left as they were written.
"""

from collections.abc import Collection, Sequence, Set
from dataclasses import replace
from typing import TypeVar

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import changed, declared, is_elementwise, operands_of
from tensorsched.ir.expr import Buffer, Expr, Read, Var
from tensorsched.ir.extents import typical
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Array, Definition
from tensorsched.sketch.groups import is_contraction

_T = TypeVar("_T")
# An image with fewer channels, such as a photograph's three, gains nothing from having them last.
_MIN_CHANNELS = 8


def _moved_last(items: Sequence[_T], position: int) -> tuple[_T, ...]:
    return (*items[:position], *items[position + 1 :], items[position])


def convolutions_in(graph: Graph) -> list[Definition]:
    return [stage for stage in graph.definitions if _is_convolution(stage)]


def choose_layouts(graph: Graph, kept: Collection[int] = ()) -> Graph:
    """The convolutions at the positions `kept` stay as they were written."""
    fixed = {stage for n, stage in enumerate(convolutions_in(graph) if kept else ()) if n in kept}
    # For each view: the array that is stored, and the axis of the view that is last there.
    stored: dict[Buffer, tuple[Array, int]] = {}

    def bypass_view(node: Expr) -> Expr:
        if isinstance(node, Read) and node.buffer in stored:
            array, channel = stored[node.buffer]
            return Read(array, _moved_last(node.indices, channel))
        return node

    def rule(stage: Definition, wanted: int | None, is_fixed: bool) -> Sequence[Array] | None:
        reads = [read for read in reads_in(stage.expressions) if read.buffer in stored]
        channels = {var for read in reads for var in read.indices[stored[read.buffer][1]].vars}
        own = [axis for axis in stage.axes if axis in channels]
        if reads or _is_convolution(stage):
            own = own or _filter_axes(stage)
        if wanted is not None and is_elementwise(stage):
            own = [stage.axes[wanted]]
        stage = changed(stage, bypass_view) if reads else stage
        if len(own) == 2 and is_contraction(stage) and own != [*stage.axes[-2:]] and not is_fixed:
            return _with_channels_inside(stage, own[::-1])
        if len(own) != 1 or own[0] is stage.axes[-1] or stage.scan_var or stage.update or is_fixed:
            return stage.outputs if reads else None
        channel = stage.axes.index(own[0])
        kind = stage.kind
        if stage.reduction:
            channels_last = tuple(sorted(stage.reduce_axes, key=channels.__contains__))
            kind = replace(stage.reduction, axes=channels_last)
        moved = replace(stage, axes=_moved_last(stage.axes, channel), kind=kind)
        return [view(array, stage, channel) for array in moved.with_new_outputs().outputs]

    def view(array: Array, stage: Definition, channel: int) -> Array:
        result = declared(
            f"{stage.name}.view", stage.shape, lambda i: Read(array, _moved_last(i, channel))
        )
        stored[result] = array, channel
        return result

    editor, wanted = Editor(graph), _wanted_last(graph, fixed)
    for old in graph.definitions:
        arrays = rule(editor.current(old), wanted.get(old.outputs[0]), old in fixed)
        if arrays is not None:
            editor.replace(old, arrays)
    return editor.finish()


def _with_channels_inside(stage: Definition, channels: Sequence[Var]) -> list[Array]:
    """A product of two images, as a gradient of weights is, has tiles of both their channels."""
    axes = (*(axis for axis in stage.axes if axis not in channels), *channels)
    order = [*map(stage.axes.index, axes)]

    def view(array: Array) -> Array:
        name = f"{stage.name}.view"
        return declared(name, stage.shape, lambda i: Read(array, tuple(i[n] for n in order)))

    return [*map(view, replace(stage, axes=axes).with_new_outputs().outputs)]


def _wanted_last(graph: Graph, fixed: Set[Definition]) -> dict[Buffer, int]:
    """The channel axis of each convolution's input, and of its element-wise producers."""
    wanted: dict[Buffer, int] = {}
    for stage in reversed(graph.definitions):
        factors = () if stage in fixed else operands_of(stage) or ()
        for image, weights in zip(factors, factors[::-1], strict=True):
            found = [n for n, x in enumerate(image.indices) if x.vars and x.vars <= weights.vars]
            is_image = _has_window(image, stage) and len(found) == 1
            if is_image and typical(image.buffer.shape[found[0]]) >= _MIN_CHANNELS:
                wanted.setdefault(image.buffer, found[0])
        if is_elementwise(stage) and stage.outputs[0] in wanted:
            channel = stage.axes[wanted[stage.outputs[0]]]
            for read in reads_in(stage.results):
                if channel in read.indices and len(read.indices) == len(stage.axes):
                    wanted.setdefault(read.buffer, read.indices.index(channel))
    return {array: n for array, n in wanted.items() if array not in graph.known}


def _has_window(read: Read, stage: Definition) -> bool:
    """Whether an index mixes a spatial axis with a reduction axis, as `h + kh` does."""
    taps = set(stage.reduce_axes)
    windows = [x.vars for x in read.indices if x.vars & taps and x.vars - taps]
    # The gradient of a convolution's weights has that form too, but there the sum runs along the
    # image, and the other operand is computed.
    is_along_image = all(_longest(each & taps) > _longest(each - taps) for each in windows)
    others = (x for x in stage.inputs if x is not read.buffer)
    return bool(windows) and not (is_along_image and any(x.producer for x in others))


def _longest(axes: Set[Var]) -> int:
    return max(typical(axis.extent) for axis in axes)


def _is_convolution(stage: Definition) -> bool:
    return any(_has_window(read, stage) for read in operands_of(stage) or ()) and is_contraction(
        stage
    )


def _filter_axes(stage: Definition) -> list[Var]:
    """The output channel: the only spatial axis that indexes the weights. It may be missing."""
    for read in operands_of(stage) or ():
        moving = [axis for axis in stage.axes if axis in read.vars]
        if len(moving) == 1 and not _has_window(read, stage):
            return moving
    return []
