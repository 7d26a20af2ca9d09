"""The list of losses, each with a function that makes its parameters and its data."""

from collections.abc import Callable
from typing import NamedTuple


class Step(NamedTuple):
    """`loss(lib, parameters, *data)` is written once, and `lib` has a system's own functions.

    `arguments` takes a generator and a size. Tests use `small`, and the benchmark `large`.
    """

    loss: Callable
    arguments: Callable
    small: int
    large: int


STEPS: dict[str, Step] = {}


def step(arguments, small, large):
    def register(loss):
        STEPS[loss.__name__] = Step(loss, arguments, small, large)
        return loss

    return register


def normal(rng, *shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype("float32")


def dense(rng, inputs, outputs):
    return normal(rng, inputs, outputs, scale=inputs**-0.5), normal(rng, outputs, scale=0.1)


def labels(rng, classes, *shape):
    return rng.integers(0, classes, shape).astype("int32")


def cross_entropy(lib, logits, wanted):
    np = lib.np
    shifted = logits - lib.stop_gradient(logits.max(-1, keepdims=True))
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return -np.take_along_axis(logs, wanted[..., None], -1).mean()
