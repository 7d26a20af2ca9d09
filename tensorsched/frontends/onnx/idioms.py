"""Finds formulas that exporters write out as several nodes, and computes them accurately.

A node that ends such a formula gets a new function and new inputs. The nodes before it stay, for
any other reader, and are dropped later if they have none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorsched.frontends.onnx.operators import normalization, reductions
from tensorsched.frontends.onnx.precision import Handling
from tensorsched.frontends.onnx.program import Node
from tensorsched.frontends.onnx.values import Data


def with_idioms(nodes: Sequence[Node], constants: Mapping[str, Data]) -> list[Node]:
    finder = _Finder(nodes, constants)
    changed: dict[str, Node] = {}
    for node in nodes:
        for new in (*finder.log_sum_exp(node), *finder.variance(node), *finder.softmax(node)):
            changed[new.outputs[0]] = new
    return [changed.get(node.outputs[0], node) if node.outputs else node for node in nodes]


class _Finder:
    """Each search starts from a formula's last node, and gives the nodes that it replaces."""

    def __init__(self, nodes: Sequence[Node], constants: Mapping[str, Data]) -> None:
        self._constants = constants
        self._makers = {name: node for node in nodes for name in node.outputs if name}
        self._differences: dict[Sequence[str], list[Node]] = {}
        for node in nodes:
            if _is(node, "Sub"):
                self._differences.setdefault(node.inputs, []).append(node)

    def log_sum_exp(self, node: Node) -> list[Node]:
        """`Log(ReduceSum(Exp(x)))`, which then neither overflows nor loses small terms."""
        total = self._source(node, 0, "ReduceSum") if _is(node, "Log") else None
        if not total or not (powers := self._source(total, 0, "Exp")):
            return []
        inputs, function = (*powers.inputs, *total.inputs[1:]), reductions.reduce_log_sum_exp
        return [replace(node, inputs=inputs, function=function, attributes=total.attributes)]

    def variance(self, node: Node) -> list[Node]:
        """`ReduceMean(Pow(Sub(x, ReduceMean(x)), 2))`, as in a layer norm.

        The variance and the difference then come from the same two passes over `x`. Old
        exporters write the difference twice.
        """
        difference = self._squared_difference(node) if _is(node, "ReduceMean") else None
        mean = difference and self._source(difference, 1, "ReduceMean")
        if not difference or not mean or mean.inputs[0] != difference.inputs[0]:
            return []
        if not mean.attributes.get("keepdims", 1) or not self._have_same_axes(mean, node):
            return []
        centred = [
            replace(
                x, inputs=mean.inputs, function=normalization.centred, attributes=mean.attributes
            )
            for x in self._differences[difference.inputs]
        ]
        return [*centred, replace(node, inputs=mean.inputs, function=normalization.variance)]

    def softmax(self, node: Node) -> list[Node]:
        """`Reshape(Softmax(Flatten(x)), Shape(x))`, as ONNX's version converter writes it.

        Without the reshapes, it can fuse with the products of an attention.
        """
        rows = self._source(node, 0, "Softmax") if _is(node, "Reshape") else None
        flat = rows and self._source(rows, 0, "Flatten")
        shape = flat and self._source(node, 1, "Shape")
        if not rows or not flat or not shape or shape.attributes or shape.inputs != flat.inputs:
            return []
        if rows.attributes.get("axis", -1) not in (-1, 1):
            return []
        function, attributes = normalization.flattened_softmax, flat.attributes
        return [
            replace(
                rows,
                inputs=flat.inputs,
                outputs=node.outputs,
                function=function,
                attributes=attributes,
            )
        ]

    def _squared_difference(self, reader: Node) -> Node | None:
        if product := self._source(reader, 0, "Mul"):
            return self._source(product, 0, "Sub") if len({*product.inputs}) == 1 else None
        power = self._source(reader, 0, "Pow")
        exponent = power and self._constants.get(power.inputs[1])
        is_square = isinstance(exponent, np.ndarray) and exponent.tolist() in (2, [2])
        return self._source(power, 0, "Sub") if power and is_square else None

    def _have_same_axes(self, first: Node, second: Node) -> bool:
        def axes(node: Node) -> object:
            given = [self._constants.get(name, name) for name in node.inputs[1:]]
            inputs = [x.tolist() if isinstance(x, np.ndarray) else str(x) for x in given]
            return inputs, {**node.attributes, "keepdims": 1}

        return axes(first) == axes(second)

    def _source(self, reader: Node, position: int, operator: str) -> Node | None:
        """The node that makes an input of `reader`, if it is such an operator."""
        maker = self._makers.get(reader.inputs[position])
        return maker if maker and _is(maker, operator) else None


def _is(node: Node, operator: str) -> bool:
    """A model's own function may have the name of a standard operator."""
    return (
        node.operator == operator and node.handling is not Handling.CALL and any(node.outputs[:1])
    )
