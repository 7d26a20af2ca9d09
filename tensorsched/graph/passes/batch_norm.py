"""Folds a constant scale for each channel, as in a batch norm, into the preceding weights.

    (conv(x, w) - mean[c]) * scale[c] + bias[c]       conv(x, w * scale[c]) + shift[c]

The new weights read only constants, so they are computed once, at load time. The pass follows a
chain of additions, subtractions, multiplications and divisions by constants, and stops at any other
operation or at a result with a second reader. It gives up if a scale or a shift is not finite.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import (
    array_of,
    can_fault,
    data_of,
    declared,
    factors_of,
    is_elementwise,
    redirected,
)
from tensorsched.ir import make
from tensorsched.ir.expr import Expr, Op, Read, is_op
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Array, Definition
from tensorsched.language.elementwise import Values
from tensorsched.language.interpret import interpret
from tensorsched.language.overlaps import is_in_step


@dataclass(frozen=True)
class _Affine:
    """The value `product * scale + shift`, with a scale and a shift for each channel.

    The channels are axis `channel` of the product, and axis `column` of its `weights`.
    """

    product: Definition
    weights: Array
    channel: int
    column: int
    scale: Values
    shift: Values

    def after(self, name: str, other: Values, is_first: bool) -> _Affine | None:
        """The form after the operation `name` with a constant, or None if it is not affine.

        `is_first` says whether this value is the operation's first operand.
        """
        if name == "add" or (name == "sub" and is_first):
            return replace(self, shift=self.shift + (other if name == "add" else -other))
        if name == "sub":
            return replace(self, scale=-self.scale, shift=other - self.shift)
        if name == "mul" or (name == "div" and is_first):
            factor = other if name == "mul" else 1 / other
            return replace(self, scale=self.scale * factor, shift=self.shift * factor)
        return None


def fold_batch_norm(graph: Graph) -> Graph:
    editor, forms = Editor(graph), dict[Array, _Affine]()
    for old in graph.definitions:
        stage = editor.current(old)
        with np.errstate(all="ignore"):
            form = _start(graph, old, stage, editor) or _continued(old, forms)
            # If the chain goes on, its next operator is folded too, and this result is unused.
            if form and (folded := _folded(form, old.name)):
                editor.replace(old, [folded])
        if form and graph.uses[old.outputs[0]] == 1:
            forms[old.outputs[0]] = form
    return editor.finish()


def _start(graph: Graph, old: Definition, stage: Definition, editor: Editor) -> _Affine | None:
    """If the operator is a product with constant weights, its form with scale 1 and shift 0.

    Exactly one axis of the result may index the weights. That axis is the channel.
    """
    factors = factors_of(old)
    if not factors or not old.reduction or old.results != old.reduction.state:
        return None
    for read, other in (factors, factors[::-1]):
        moving = [axis for axis in old.axes if axis in read.vars]
        is_plain = len(moving) == 1 and moving[0] in read.indices and read.dtype.is_float
        if is_plain and read.buffer in graph.known and other.buffer not in graph.known:
            channel, column = old.axes.index(moving[0]), read.indices.index(moving[0])
            if read.buffer.shape[column] == moving[0].extent:
                weights = editor.replacements.get(array_of(read), array_of(read))
                return _Affine(stage, weights, channel, column, np.ones(()), np.zeros(()))
    return None


def _continued(stage: Definition, forms: dict[Array, _Affine]) -> _Affine | None:
    """If `stage` is an affine function of an array that has a form, the form of its result."""
    varying = [array for array in stage.inputs if array.data is None]
    if len(varying) != 1 or varying[0] not in forms or varying[0].shape != stage.shape:
        return None
    if not is_elementwise(stage) or len(stage.results) > 1 or can_fault(stage):
        return None
    form = forms[varying[0]]
    channel = stage.axes[form.channel]
    memory = data_of(stage.inputs)
    found: dict[Expr, _Affine | None] = {}
    for node in postorder(stage.results):
        if isinstance(node, Read) and node.buffer is varying[0]:
            found[node] = form if is_in_step(node, stage) else None
        elif any(arg in found for arg in node.args):
            found[node] = None
            if isinstance(node, Op) and is_op(node, "add", "sub", "mul", "div"):
                is_first = node.args[0] in found
                own, other = node.args if is_first else node.args[::-1]
                if (before := found[own]) and other not in found and other.vars <= {channel}:
                    (values,) = interpret([other], {channel: range(channel.extent)}, memory)
                    found[node] = before.after(node.name, values.astype(np.float64), is_first)
    return found[stage.results[0]]


def _folded(form: _Affine, name: str) -> Array | None:
    weights, dtype = form.weights, form.weights.dtype
    channels = form.product.shape[form.channel]
    vectors = [np.broadcast_to(x, channels).astype(dtype.numpy) for x in (form.scale, form.shift)]
    if not form.scale.ndim or not np.isfinite(vectors).all():
        return None
    scale, shift = (Array(name, (channels,), dtype, data=data) for data in vectors)
    scaled = declared(
        f"{weights.name}.scaled",
        weights.shape,
        lambda i: make.op("mul", Read(weights, i), Read(scale, (i[form.column],))),
    )
    (total,) = redirected(form.product, {weights: scaled}).outputs
    return declared(
        name, total.shape, lambda i: make.op("add", Read(total, i), Read(shift, (i[form.channel],)))
    )
