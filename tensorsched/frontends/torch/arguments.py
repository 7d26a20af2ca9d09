"""How a segment's values reach its jitted function, so that one trace serves all their sizes.

An axis becomes a size exactly where Dynamo has made it symbolic. Compiled code reads its sizes from
its arguments' shapes, so an integer that is no tensor's extent travels as an empty array with that
many rows. It can then decide a shape, and a test of it becomes a guard. Floats, and integers too
large for an extent, travel as traced numbers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tensorsched import limits
from tensorsched.frontends.generalization import Place
from tensorsched.frontends.torch.arithmetic import SYMBOLIC
from tensorsched.frontends.torch.nodes import example_of
from tensorsched.frontends.torch.tensors import Order, as_array, hint_of, inverse, permuted


class Arguments:
    """`orders` has the tensors that are passed, by their positions among the `inputs`."""

    def __init__(
        self, inputs: Sequence[Node], values: Sequence[Any], orders: Mapping[int, Order]
    ) -> None:
        self._inputs, self.orders = inputs, orders
        self._extents: dict[Place, Any] = {}  # as Dynamo has them, in the order of memory
        for argument, (n, order) in enumerate(orders.items()):
            shape = example_of(inputs[n]).shape
            for axis, own in enumerate(order or range(len(shape))):
                self._extents[argument, axis] = shape[own]
        self.axis_names = {place: _symbol(x) for place, x in self._extents.items()}
        places = {name: place for place, name in self.axis_names.items()}
        self._fixed: dict[int, Any] = {}
        self._same_as: dict[int, Place] = {}
        self._numbers: list[int] = []
        for n, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                continue
            if (name := _symbol(example_of(inputs[n]))) is None:
                self._fixed[n] = value
            elif name in places:
                self._same_as[n] = places[name]
            else:
                argument = len(orders) + len(self._numbers)
                self.axis_names |= {(argument, 0): name, (argument, 1): None}
                self._numbers.append(n)

    def includes(self, other: "Arguments") -> bool:
        """Whether these shapes seem to be the other's, with more of the axes symbolic."""
        mine, theirs = self._extents, other._extents
        opened = [x for x in mine if self.axis_names[x] and not other.axis_names.get(x)]
        return bool(opened and mine.keys() == theirs.keys()) and all(
            hint_of(theirs[x]) > 1
            if self.axis_names[x]
            else not other.axis_names[x] and hint_of(mine[x]) == hint_of(theirs[x])
            for x in mine
        )

    def of(self, values: Sequence[Any]) -> list[Any]:
        """The arguments of one call."""
        arrays = [as_array(values[n], order) for n, order in self.orders.items()]
        return arrays + self.numbers(values)

    def numbers(self, values: Sequence[Any]) -> list[Any]:
        """Those of a call's arguments that follow its tensors."""
        return [_sent(values[n]) for n in self._numbers]

    def traced(self, arguments: Sequence[Any]) -> dict[Node, Any]:
        """The inverse of `of`, in a trace: the value of each input that is no constant."""
        for (argument, axis), extent in self._extents.items():
            if _symbol(extent):
                _assume_least(arguments[argument].shape[axis], extent)
        pairs = zip(self.orders.items(), arguments, strict=False)
        found = {n: permuted(x, inverse(order)) for (n, order), x in pairs} | self._fixed
        found |= {n: arguments[argument].shape[a] for n, (argument, a) in self._same_as.items()}
        found |= zip(self._numbers, map(_received, arguments[len(self.orders) :]), strict=True)
        return {self._inputs[n]: value for n, value in found.items()}


def _symbol(number: Any) -> str | None:
    """The text of a number that may differ between calls."""
    is_open = isinstance(number, SYMBOLIC) and number.node.expr.free_symbols
    return str(number.node.expr) if is_open else None


def _sent(number: Any) -> Any:
    """A bool is part of a call's signature, so each sign has a trace of its own."""
    if type(number) is int and abs(number) <= limits.TENSOR_ELEMENTS:
        return number < 0, np.empty((abs(number), 0), np.uint8)
    return np.bool_(number) if type(number) is bool else number


def _received(argument: Any) -> Any:
    if not isinstance(argument, tuple):
        return argument
    is_negative, rows = argument
    return -rows.shape[0] if is_negative else rows.shape[0]


def _assume_least(size: Any, extent: Any) -> None:
    """Dynamo captures again for an extent of 0 or 1, so our code needs no version for those.

    Asking makes a guard, which narrows the size's range.
    """
    least = extent.node.shape_env.bound_sympy(extent.node.expr).lower
    if least.is_Integer:
        bool(size >= int(least))
