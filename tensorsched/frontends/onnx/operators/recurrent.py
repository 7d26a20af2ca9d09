"""RNN, GRU and LSTM, unrolled over time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorsched.frontends.onnx.operators import elementwise
from tensorsched.frontends.onnx.operators.control import UNROLLED, refuse_too_many_trips
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import broadcast, reverse_sequence
from tensorsched.frontends.onnx.values import Data, dtype_of, tensor
from tensorsched.language import compute
from tensorsched.ops import checks

Activation = Callable[[Data], Data]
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


def _activation(name: str, parameters: Sequence[Iterator[float]]) -> Activation:
    checks.choice(name.lower(), list(_ACTIVATIONS), "an activation")
    function, defaults = _ACTIVATIONS[name.lower()]
    return functools.partial(function, *map(next, parameters, defaults))


class _Direction:
    """The weights and functions for one way through the sequence."""

    def __init__(
        self, number: int, r: Data, bias: Data, functions: Sequence[Activation], clip: float | None
    ) -> None:
        self.number, self.functions, self._clip = number, functions, clip
        self.weights, self.bias = tensor(r[number]).T, bias

    def activated(self, n: int, x: Data) -> Data:
        return self.functions[n](x if self._clip is None else np.clip(x, -self._clip, self._clip))


def _row(x: Data, step: int) -> Data:
    """With the step as data, so that all steps share one kernel. A lone number would be code."""
    place = tensor(np.array([step, step]))
    return tensor(compute(x.shape[1:], lambda *i: x[(place[0], *i)], name="step"))


def _unrolled(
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
    """`cell` gets a direction, one step's input times its weights, and the state."""
    checks.choice(direction, ("forward", "reverse", "bidirectional"), "the direction")
    x = tensor(x.swapaxes(0, 1) if layout else x)
    (steps, batch, _), ways, zero = x.shape, w.shape[0], np.zeros((), dtype_of(x))
    refuse_too_many_trips(steps)
    blank = broadcast(zero, (ways, batch, r.shape[2]))
    initial = [blank if s is None else s.swapaxes(0, 1) if layout else s for s in initial]
    b = broadcast(zero, (ways, 2 * w.shape[1])) if b is None else b
    parameters = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, parameters) for name in activations or usual_activations * ways]
    if isinstance(lengths, np.ndarray) and (lengths == steps).all():
        lengths = None

    def turned(y: Data, is_back: bool) -> Data:
        return y if not is_back else y[::-1] if lengths is None else reverse_sequence(y, lengths)

    results = []
    for n in range(ways):
        is_back, (input_bias, own_bias) = bool(n) or direction == "reverse", np.split(b[n], 2)
        way = _Direction(n, r, own_bias, functions[n * len(usual_activations) :], clip)
        state, outputs = [tensor(each[n]) for each in initial], []
        projected = turned(x, is_back) @ tensor(w[n]).T + input_bias
        for step in range(steps):
            new = cell(way, _row(projected, step), *state)
            if lengths is None:
                state, output = list(new), new[0]
            else:
                is_on = (step < lengths)[:, None]
                state = [np.where(is_on, *pair) for pair in zip(new, state, strict=True)]
                output = np.where(is_on, new[0], 0)
            outputs.append(output)
        results.append([turned(np.stack(outputs), is_back), *state])
    every, *last = zip(*results, strict=True)
    y = np.stack(every, 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(np.stack(each, layout) for each in last)


@operator("RNN", note=UNROLLED)
def rnn(
    x: Data, w: Data, r: Data, b: Data = None, lengths: Data = None, h: Data = None, **options: Any
) -> Data:
    def cell(way: _Direction, projected: Data, h: Data) -> Sequence[Data]:
        return [way.activated(0, h @ way.weights + way.bias + projected)]

    return _unrolled(cell, ["Tanh"], x, w, r, b, lengths, [h], **options)


@operator("GRU", note=UNROLLED)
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

    def cell(way: _Direction, projected: Data, h: Data) -> Sequence[Data]:
        def own(state: Data, part: slice) -> Data:
            return state @ way.weights[:, part] + way.bias[part]

        update, reset = np.split(way.activated(0, own(h, gates) + projected[:, gates]), 2, 1)
        memory = reset * own(h, rest) if linear_before_reset else own(reset * h, rest)
        return [(1 - update) * way.activated(1, memory + projected[:, rest]) + update * h]

    return _unrolled(cell, ["Sigmoid", "Tanh"], x, w, r, b, lengths, [h], **options)


@operator("LSTM", note=UNROLLED)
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
    def cell(way: _Direction, projected: Data, h: Data, c: Data) -> Sequence[Data]:
        sums = np.split(h @ way.weights + way.bias + projected, 4, 1)

        def gate(n: int, seen: Data) -> Data:
            if peepholes is None:
                return way.activated(0, sums[n])
            return way.activated(0, sums[n] + np.split(peepholes[way.number], 3)[n] * seen)

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * way.activated(1, sums[3])
        return gate(1, c) * way.functions[2](c), c

    return _unrolled(cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, b, lengths, [h, c], **options)
