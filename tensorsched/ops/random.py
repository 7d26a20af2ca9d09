"""Random numbers that are a pure function of a key and an element's position.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It keeps no
state, so any schedule, thread count or device draws the same bits. It only adds, rotates and xors
32-bit words, which every chip does in vectors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.language import Tensor, Value, compute, cos, log, sqrt
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import is_number
from tensorsched.language.value import as_value
from tensorsched.ops import checks

Words = tuple[Value, Value]  # the high and the low half of 64 bits
Key = int | Tensor | Sequence[int | Tensor]

# Threefry's own constants: each group of four rounds' rotations, and what extends the key.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_GROUPS = 5
_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def uniform(
    key: Key, /, shape: int | Sequence[int], *, dtype: object = "float32", name: str = "uniform"
) -> Tensor:
    """Numbers from 0 up to, but not including, 1. `key` is an integer or a sequence of them."""

    def draw(secret: Words, counter: Words, dtype: str) -> Value:
        high, low = _threefry(secret, counter)
        bits = _joined((high, low)) if dtype == "float64" else high ^ low
        # No more bits are taken than the type holds, so that no number is rounded up to 1.
        return _fraction(bits, _FRACTION_BITS[dtype], 0)

    return _drawn("uniform", draw, key, shape, dtype, name)


def normal(
    key: Key, /, shape: int | Sequence[int], *, dtype: object = "float32", name: str = "normal"
) -> Tensor:
    """Normal numbers with mean 0 and variance 1. `key` is an integer or a sequence of them."""

    def draw(secret: Words, counter: Words, dtype: str) -> Value:
        """Box and Muller's transform of two uniform numbers."""
        pair, width = _threefry(secret, counter), 32
        if dtype == "float64":  # No position has its top bit set, so that gives other counters.
            other = _threefry(secret, (counter[0] | 1 << 31, counter[1]))
            pair, width = (_joined(pair), _joined(other)), 64
        # Half a step keeps the logarithm finite.
        radial, angular = (_fraction(bits, width - 1, 0.5) for bits in pair)
        return sqrt(-2 * log(radial)) * cos(2 * math.pi * angular)

    return _drawn("normal", draw, key, shape, dtype, name)


def _drawn(
    function: str,
    draw: Callable[[Words, Words, str], Value],
    key: Key,
    shape: int | Sequence[int],
    dtype: object,
    name: str,
) -> Tensor:
    sizes = [checks.extent(each, f"a size in {function}", 0) for each in checks.listed(shape)]
    if not (kind := element_type(dtype)).is_float:
        raise ComputeError(
            f"{function} draws floats, got the dtype {kind.name}. Scale and convert its result."
        )
    high, low = compute((), lambda: _folded(function, key), name=f"{name}.key")

    def element(*indices: Value) -> Value:
        position = as_value(0)
        for index, size in zip(indices, sizes, strict=True):
            position = position * size + index
        return draw((high[()], low[()]), _words(position), kind.name).astype(kind.name)

    return compute(sizes, element, name=name)


def _folded(function: str, key: Key) -> Words:
    """Each later number of a key is hashed under those before it."""
    if isinstance(key, Tensor) and key.ndim == 1 and is_number(*key.shape):
        parts: list[Any] = [key[n] for n in range(key.shape[0])]
    else:
        parts = checks.listed(key)
    if not parts:
        raise ComputeError(f"{function}'s key is empty. Give an integer, or a sequence of them.")
    secret, *others = (_words(_integer(function, each)) for each in parts)
    for counter in others:
        secret = _threefry(secret, counter)
    return secret


def _integer(function: str, part: Any) -> Value:
    value = part[()] if isinstance(part, Tensor | np.ndarray) and not part.ndim else part
    if isinstance(value, int | np.integer | Value) and "int" in as_value(value).dtype:
        return as_value(value)
    got = f"{part.dtype} of shape {part.shape}" if isinstance(part, Tensor) else repr(part)
    raise ComputeError(
        f"{function}'s key must be an integer or a sequence of them, such as (seed, step), "
        f"got {got}."
    )


def _words(number: Value) -> Words:
    # An index knows its range, so in most arrays the high word of a position is plain 0.
    wide = number if number.dtype == "int64" else number.astype("uint64")
    return (wide >> 32).astype("uint32"), wide.astype("uint32")


def _joined(words: Words) -> Value:
    return words[0].astype("uint64") << 32 | words[1].astype("uint64")


def _threefry(secret: Words, counter: Words) -> Words:
    keys = (*secret, secret[0] ^ secret[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, _GROUPS + 1):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << distance | b >> 32 - distance) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


def _fraction(bits: Value, count: int, offset: float) -> Value:
    """The first `count` bits, plus `offset`, as a share of their range."""
    width = element_type(bits.dtype).bits
    # Chips convert signed integers to floats faster than unsigned ones.
    whole = (bits >> width - count).astype(f"int{width}").astype(f"float{width}")
    return (whole + offset if offset else whole) * 2.0**-count
