"""Operators that draw random numbers, from a key that each call of their model has."""

import zlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.stepping import trips_around
from tensorsched.frontends.onnx.values import Data, cast, dtype_of, numpy_type, tensor, widened

OPERATORS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_KEYED = "from the call's `random_key`, or from its own seed"
call_key: ContextVar[Data] = ContextVar("call_key")


def _drawn(draw: Callable[..., Any], shape: Sequence[int], seed: float | None, dtype: Any) -> Data:
    """Other nodes, and other trips of a loop, get other numbers."""
    node = zlib.crc32(notes.get().label.encode())
    key = [call_key.get(), node] if seed is None else [int(np.float32(seed).view(np.uint32))]
    return tensor(draw([*key, *trips_around.get()], shape, dtype=dtype))


@operator("RandomNormal", note=_KEYED)
def normal(
    *,
    shape: Sequence[int],
    dtype: Any = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Data:
    return _drawn(ops.normal, shape, seed, _type(dtype)) * scale + mean


@operator("RandomUniform", note=_KEYED)
def uniform(
    *,
    shape: Sequence[int],
    dtype: Any = 1,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Data:
    return _drawn(ops.uniform, shape, seed, _type(dtype)) * (high - low) + low


def _type(given: Any) -> Any:
    return numpy_type(given) if isinstance(given, int) else given


@operator("RandomNormalLike", note=_KEYED)
def normal_like(x: Data, *, dtype: int = 0, **options: Any) -> Data:
    return normal(shape=x.shape, dtype=dtype or dtype_of(x), **options)


@operator("RandomUniformLike", note=_KEYED)
def uniform_like(x: Data, *, dtype: int = 0, **options: Any) -> Data:
    return uniform(shape=x.shape, dtype=dtype or dtype_of(x), **options)


@operator("Bernoulli", note=_KEYED)
def bernoulli(x: Data, *, dtype: int = 0, seed: float | None = None) -> Data:
    return cast(
        _drawn(ops.uniform, x.shape, seed, dtype_of(widened(x))) < x, _type(dtype or dtype_of(x))
    )


@operator("Multinomial", note=_KEYED)
def multinomial(
    x: Data, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Data:
    logits = cast(tensor(x), np.float64)
    through = np.cumsum(np.exp(logits - logits.max(1, keepdims=True)), 1)
    points = _drawn(ops.uniform, (x.shape[0], sample_size), seed, "float64") * through[:, -1:]
    return cast((through[:, None, :-1] <= points[..., None]).sum(2), numpy_type(dtype))
