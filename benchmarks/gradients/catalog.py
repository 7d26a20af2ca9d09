"""The list of losses, each with a function that makes its parameters and its data.

A loss is written once, as `loss(lib, parameters, *data)`, and `lib` has a system's own functions.
"""

from benchmarks.catalogs import Catalog

STEPS = Catalog()
step = STEPS.add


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
