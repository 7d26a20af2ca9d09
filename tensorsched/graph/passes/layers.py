"""Finds a graph's layers: the float products of an activation and constant weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import array_of, can_fault, is_depthwise, operands_of
from tensorsched.ir.expr import Const, Expr, Read, Var
from tensorsched.ir.types import DType
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array, Definition, definitions_of

# Fewer weights than this stay in the first cache as floats, so little is gained for the error.
_MIN_WEIGHTS = 4096


@dataclass(frozen=True)
class Layer:
    """Each index of the weights is one of the stage's variables, or a number."""

    stage: Definition
    activation: Read
    weights: Read

    @property
    def dtype(self) -> DType:
        return self.stage.expressions[0].dtype

    @property
    def rows(self) -> list[Var]:
        return [axis for axis in self.stage.axes if axis in self.activation.vars]

    @property
    def column(self) -> Var | None:
        """If the layer is a matmul with one matrix of weights, the axis of its columns."""
        columns = [axis for axis in self.stage.axes if axis in self.weights.vars]
        is_plain = len(self.stage.reduce_axes) == len(columns) == 1 and _is_plain(self.activation)
        return columns[0] if is_plain and columns[0] not in self.rows else None

    def with_total(self, value: Expr) -> Sequence[Array]:
        """The layer's results, with `value` in the place of its sum."""
        stage = self.stage
        results = substitute(stage.results, dict.fromkeys(stage.kind.state, value))
        return Definition(stage.name, stage.axes, results).with_new_outputs().outputs


def with_layers_changed(graph: Graph, change: Callable[[Layer], Sequence[Array] | None]) -> Graph:
    editor = Editor(graph)
    for old in graph.definitions:
        stage, before = editor.current(old), operands_of(old)
        if not before or not (now := operands_of(stage)) or can_fault(stage):
            continue
        known = [n for n, read in enumerate(before) if read.buffer in graph.known]
        if len(known) == 1 and _is_layer(layer := Layer(stage, now[1 - known[0]], now[known[0]])):
            arrays = change(layer)
            if arrays is not None:
                editor.replace(old, arrays)
    return editor.finish()


def _is_plain(read: Read) -> bool:
    variables = [x for x in read.indices if not isinstance(x, Const)]
    return all(isinstance(x, Var) for x in variables) and len(set(variables)) == len(variables)


def _is_layer(layer: Layer) -> bool:
    stage, weights = layer.stage, array_of(layer.weights)
    is_float = layer.dtype.is_float and layer.activation.dtype.is_float and weights.dtype.is_float
    if not is_float or not _is_plain(layer.weights):
        return False
    if is_depthwise(stage, layer.weights, layer.activation):
        return False
    over = set(stage.reduce_axes)
    if layer.weights.sizes or not over <= layer.weights.vars & layer.activation.vars:
        return False
    # Weights that come from integers are quantised already.
    sources = [x for each in definitions_of([weights]) for x in each.inputs if x.data is not None]
    largest = max(sources, key=lambda array: array.size, default=weights)
    return weights.size >= _MIN_WEIGHTS and largest.dtype.is_float
