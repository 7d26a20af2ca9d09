"""Activation functions, element by element."""

import math
from collections.abc import Callable

from tensorsched.language import Tensor, Value, compute, erf, exp, maximum, where
from tensorsched.language.derivatives import with_pullback
from tensorsched.ops import checks
from tensorsched.ops.elements import widened


def _mapped(function: str, x: Tensor, formula: Callable[[Value], Value], name: str) -> Tensor:
    checks.floats(function, input=x)
    return compute(x.shape, lambda *i: formula(widened(x[i])).astype(x.dtype), name=name)


def relu(x: Tensor, /, *, name: str = "relu") -> Tensor:
    """`max(x, 0)`, of any type."""
    checks.tensors("relu", input=x)
    result = compute(x.shape, lambda *i: maximum(x[i], False), name=name)  # zero in every type
    return with_pullback(result, lambda g, y, _: [where(y > 0, g, 0)], [x])


def leaky_relu(x: Tensor, /, *, negative_slope: float = 0.01, name: str = "leaky_relu") -> Tensor:
    """`x` where it is positive, else `x * negative_slope`."""
    slope = checks.real(negative_slope, "leaky_relu's negative_slope")
    return _mapped("leaky_relu", x, lambda v: where(v > 0, v, v * slope), name)


def sigmoid(x: Tensor, /, *, name: str = "sigmoid") -> Tensor:
    """`1 / (1 + exp(-x))`."""
    result = _mapped("sigmoid", x, _sigmoid, name)
    return with_pullback(result, lambda g, y, _: [g * (y * (1 - y))], [x])


def _sigmoid(v: Value) -> Value:
    return 1 / (1 + exp(-v))


def _gate_slope(v: Value, gate: Value, gate_slope: Value | float) -> Value:
    """The derivative of `v * sigmoid(gate)`. That of the formula would divide infinities."""
    share = _sigmoid(gate)
    return share + v * (share * (1 - share)) * gate_slope


def silu(x: Tensor, /, *, name: str = "silu") -> Tensor:
    """`x * sigmoid(x)`."""
    result = _mapped("silu", x, lambda v: v / (1 + exp(-v)), name)
    return with_pullback(result, lambda g, y, v: [g * _gate_slope(v, v, 1)], [x])


def gelu(x: Tensor, /, *, approximate: str = "none", name: str = "gelu") -> Tensor:
    """`x` times the normal distribution function at `x`, or with "tanh" its usual estimate."""
    checks.choice(approximate, ("none", "tanh"), "gelu's approximate")

    def formula(v: Value) -> Value:
        if approximate == "tanh":  # by a sigmoid, since 1 + tanh cancels in the negative tail
            return v / (1 + exp(-math.sqrt(8 / math.pi) * v * (1 + 0.044715 * v * v)))
        return 0.5 * v * (1 + erf(v * math.sqrt(0.5)))

    def pullback(g: Value, y: Value, v: Value) -> list[Value]:
        scale = math.sqrt(8 / math.pi)
        gate, slope = scale * v * (1 + 0.044715 * v * v), scale + 3 * 0.044715 * scale * v * v
        return [g * _gate_slope(v, gate, slope)]

    result = _mapped("gelu", x, formula, name)
    return with_pullback(result, pullback, [x]) if approximate == "tanh" else result
