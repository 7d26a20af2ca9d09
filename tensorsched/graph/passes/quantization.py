"""Rounds a float model's weights, and perhaps its activations, to small integers.

Each value goes to the nearest step, with no calibration:

| What            | Integers    | One scale for                                        |
| 8-bit weights   | -127 to 127 | each column of results                               |
| 4-bit weights   | 0 to 15     | each 32 terms of a column, with a zero point         |
| activations     | 0 to 255    | each row or image in each call, with a zero point    |
| beside 4 bits   | -127 to 127 | each 32 terms of a row in each call                  |

The operators that round the weights read only constants, so they run once, at load time.
"""

from collections.abc import Sequence
from functools import cache

from tensorsched.graph.ir import Graph
from tensorsched.graph.passes.integer_products import use_integer_products
from tensorsched.graph.passes.layers import Layer, with_layers_changed
from tensorsched.graph.structure import array_of, reduced, stored
from tensorsched.ir import make
from tensorsched.ir.expr import Expr, Read
from tensorsched.language import Tensor, Value
from tensorsched.language.definition import Array
from tensorsched.ops import quantization
from tensorsched.ops.quantization import BlockWeights, Rounded

# As in llama.cpp's formats, and the usual choice for ONNX Runtime's.
_BLOCK = 32


def round_weights(graph: Graph, bits: int) -> Graph:
    return with_layers_changed(graph, _Rounder(bits, rounds_activations=False).layer)


def round_activations(graph: Graph, weight_bits: int = 8) -> Graph:
    """Both factors must be integers for the products to gain, so this rounds the weights too."""
    rounded = with_layers_changed(graph, _Rounder(weight_bits, rounds_activations=True).layer)
    return graph if rounded is graph else use_integer_products(rounded)


class _Rounder:
    """An array that several layers read is rounded once."""

    def __init__(self, bits: int, rounds_activations: bool) -> None:
        self._bits, self._rounds_activations = bits, rounds_activations
        self._symmetric = cache(lambda x, axes: quantization.symmetric(Tensor(x), axes))
        self._with_zero = cache(lambda x, axes: quantization.with_zero_point(Tensor(x), axes))

    def layer(self, layer: Layer) -> Sequence[Array]:
        stage, dtype = layer.stage, layer.dtype
        if self._bits == 4 and layer.column and stage.reduce_axes[0].extent >= _BLOCK:
            return layer.with_total(make.cast(self._in_blocks(layer), dtype))
        weights: Rounded = self._symmetric(array_of(layer.weights), _summed(layer, layer.weights))
        at = [*map(Value, layer.weights.indices)]
        activation = make.cast(layer.activation, dtype)
        if self._rounds_activations:
            source, axes = array_of(layer.activation), _summed(layer, layer.activation)
            rounded: Rounded = self._with_zero(source, axes)
            activation = rounded.element([*map(Value, layer.activation.indices)], dtype.name)._expr
        term = make.op("mul", activation, make.cast(weights.codes[at]._expr, dtype))
        total = reduced(stage.name, stage.axes, term, stage.reduce_axes)
        scale = make.cast(weights.scale[weights.rows.of(at)]._expr, dtype)
        return layer.with_total(make.op("mul", total, scale))

    def _in_blocks(self, layer: Layer) -> Expr:
        assert layer.column is not None
        (term,), name = layer.stage.reduce_axes, layer.stage.name
        matrix = Tensor(array_of(stored(f"{name}.weights", [layer.column, term], layer.weights)))
        rows = Tensor(array_of(stored(f"{name}.rows", [*layer.rows, term], layer.activation)))
        weights: BlockWeights = quantization.in_four_bits(matrix, _BLOCK)
        product = quantization.block_matmul
        if self._rounds_activations:
            product = quantization.rounded_block_matmul
        return Read(product(rows, weights, name=name)._array, (*layer.rows, layer.column))


def _summed(layer: Layer, read: Read) -> tuple[int, ...]:
    """The axes of an operand that the sum runs along."""
    over = layer.stage.reduce_axes
    return tuple(n for n, index in enumerate(read.indices) if not index.vars.isdisjoint(over))
