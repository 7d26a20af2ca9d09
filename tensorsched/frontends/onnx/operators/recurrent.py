"""RNN, GRU and LSTM. The inputs of all steps are multiplied at once, and a loop does the rest."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorsched.frontends.onnx.operators import elementwise
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import broadcast, reverse_sequence
from tensorsched.frontends.onnx.stepping import stepped
from tensorsched.frontends.onnx.values import Data, dtype_of, tensor
from tensorsched.language.sizes import is_number
from tensorsched.ops import checks

Activation = functools.partial[Data]
# Each with the defaults of the parameters that it has, of alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Data], tuple[float, ...]]] = {
    "relu": (elementwise.relu, ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (elementwise.sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda alpha, x: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda alpha, x: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


def activation_named(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    checks.choice(name.lower(), list(_ACTIVATIONS), "an activation")
    function, defaults = _ACTIVATIONS[name.lower()]
    return functools.partial(function, *map(next, parameters, defaults))


class _Cell:
    """What a step needs. Its arrays have the directions along their first axis.

    Both directions take their steps together, so that threads share the work half as often.
    """

    def __init__(
        self, r: Data, bias: Data, functions: Sequence[Sequence[Activation]], clip: float | None
    ) -> None:
        self.weights, self.bias = tensor(r).mT, bias[:, None]
        self._functions, self._clip = functions, clip

    def function(self, n: int, x: Data) -> Data:
        own = [each[n] for each in self._functions]
        if all((f.func, f.args) == (own[0].func, own[0].args) for f in own):
            return own[0](x)
        return np.stack([f(x[way]) for way, f in enumerate(own)])

    def activated(self, n: int, x: Data) -> Data:
        return self.function(n, x if self._clip is None else np.clip(x, -self._clip, self._clip))


def _layer(
    cell: Callable[..., Sequence[Data]],
    usual_activations: list[str],
    x: Data,
    w: Data,
    r: Data,
    b: Data,
    lengths: Data,
    initial: Sequence[Data],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> Data:
    """`cell` gets a `_Cell`, one step's input times its weights, and the state."""
    checks.choice(direction, ("forward", "reverse", "bidirectional"), "the direction")
    x = tensor(x.swapaxes(0, 1) if layout else x)
    (steps, batch, _), ways, zero = x.shape, w.shape[0], np.zeros((), dtype_of(x))
    blank = broadcast(zero, (ways, batch, r.shape[2]))
    initial = [blank if s is None else s.swapaxes(0, 1) if layout else s for s in initial]
    b = broadcast(zero, (ways, 2 * w.shape[1])) if b is None else b
    parameters = iter(activation_alpha), iter(activation_beta)
    functions = [
        activation_named(name, parameters) for name in activations or usual_activations * ways
    ]
    if isinstance(lengths, np.ndarray) and is_number(steps) and (lengths == steps).all():
        lengths = None

    def turned(y: Data, is_back: bool) -> Data:
        return y if not is_back else y[::-1] if lengths is None else reverse_sequence(y, lengths)

    count, (input_bias, own_bias) = len(usual_activations), np.split(b, 2, 1)
    own = _Cell(r, own_bias, [functions[n * count :] for n in range(ways)], clip)
    are_back = [bool(n) or direction == "reverse" for n in range(ways)]
    projected = [
        turned(x, back) @ tensor(w[n]).T + input_bias[n] for n, back in enumerate(are_back)
    ]

    def step(trip: Data, *values: Data) -> Any:
        state = values[ways:]
        new = cell(own, np.stack(values[:ways]), *state)
        if lengths is None:
            return True, new, [*new[0]]
        is_on = (trip < lengths)[:, None]
        kept = [np.where(is_on, *pair) for pair in zip(new, state, strict=True)]
        return True, kept, [*np.where(is_on, new[0], 0)]

    last, outputs = stepped(step, initial, steps, rows=projected)
    y = np.stack([*map(turned, outputs, are_back)], 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(each.swapaxes(0, layout) for each in last)


@operator("RNN")
def rnn(
    x: Data, w: Data, r: Data, b: Data = None, lengths: Data = None, h: Data = None, **options: Any
) -> Data:
    def cell(own: _Cell, projected: Data, h: Data) -> Sequence[Data]:
        return [own.activated(0, h @ own.weights + own.bias + projected)]

    return _layer(cell, ["Tanh"], x, w, r, b, lengths, [h], **options)


@operator("GRU")
def gru(
    x: Data,
    w: Data,
    r: Data,
    b: Data = None,
    lengths: Data = None,
    h: Data = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> Data:
    gates, rest = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

    def cell(own: _Cell, projected: Data, h: Data) -> Sequence[Data]:
        def product(state: Data, part: slice) -> Data:
            return state @ own.weights[..., part] + own.bias[..., part]

        update, reset = np.split(own.activated(0, product(h, gates) + projected[..., gates]), 2, 2)
        memory = reset * product(h, rest) if linear_before_reset else product(reset * h, rest)
        return [(1 - update) * own.activated(1, memory + projected[..., rest]) + update * h]

    return _layer(cell, ["Sigmoid", "Tanh"], x, w, r, b, lengths, [h], **options)


@operator("LSTM")
def lstm(
    x: Data,
    w: Data,
    r: Data,
    b: Data = None,
    lengths: Data = None,
    h: Data = None,
    c: Data = None,
    peepholes: Data = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> Data:
    def cell(own: _Cell, projected: Data, h: Data, c: Data) -> Sequence[Data]:
        sums = np.split(h @ own.weights + own.bias + projected, 4, 2)

        def gate(n: int, seen: Data) -> Data:
            if peepholes is None:
                return own.activated(0, sums[n])
            return own.activated(0, sums[n] + np.split(peepholes[:, None], 3, 2)[n] * seen)

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * own.activated(1, sums[3])
        return gate(1, c) * own.function(2, c), c

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, b, lengths, [h, c], **options)
