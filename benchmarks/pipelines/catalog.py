"""The list of pipelines, and the borders and inputs that they share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tensorsched as ts

FULL_SIZE = 1536, 2560


class Pipeline(NamedTuple):
    """`declare` takes a height and a width, and gives the inputs and the output."""

    declare: Callable
    size: tuple[int, int]


PIPELINES: dict[str, Pipeline] = {}


def pipeline(size=FULL_SIZE):
    def register(declare):
        PIPELINES[declare.__name__] = Pipeline(declare, size)
        return declare

    return register


def clamp(value, lowest, highest):
    return ts.minimum(ts.maximum(value, lowest), highest)


def clamped(tensor):
    """A reader of `tensor` that repeats its edges."""
    return lambda *at: tensor[
        tuple(clamp(i, 0, n - 1) for i, n in zip(at, tensor.shape, strict=True))
    ]


def mirrored(tensor):
    """A reader of `tensor` that reflects it in its first and last elements."""
    return lambda *at: tensor[
        tuple(
            clamp(n - 1 - abs(n - 1 - abs(i)), 0, n - 1)
            for i, n in zip(at, tensor.shape, strict=True)
        )
    ]


def arguments(inputs):
    """Noise: floats between 0.1 and 1, and integers over their type's whole range."""
    rng = np.random.default_rng(0)
    return [
        rng.uniform(0.1, 1, x.shape).astype(x.dtype)
        if np.dtype(x.dtype).kind == "f"
        else rng.integers(0, np.iinfo(x.dtype).max, x.shape, x.dtype, endpoint=True)
        for x in inputs
    ]


def check(found, expected):
    """A few pixels may differ more, since a rounding error can select another entry of a table."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    gap = np.abs(found.astype(float) - expected)
    largest = np.abs(expected).max()
    allowed = max(1e-3 * largest, expected.dtype.kind != "f")
    share = np.mean(~(gap <= allowed))
    assert share < 1e-4, f"{share:.2%} of the pixels differ, by up to {gap.max():.3g}"
