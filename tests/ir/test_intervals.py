"""An interval holds every value that its expression takes, and narrowing changes none."""

import random

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.ir.intervals import interval_of
from tensorsched.lowering.vectors import lanes_for
from tensorsched.target import resolve_target

INTEGERS = ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
STEPS = [
    lambda a, b, n: a + b,
    lambda a, b, n: a - b,
    lambda a, b, n: a * b,
    lambda a, b, n: a * n + 1,
    lambda a, b, n: a // (n + 1),
    lambda a, b, n: a % (n + 1),
    lambda a, b, n: a >> n % 20,
    lambda a, b, n: a << n % 20,
    lambda a, b, n: (a & n) | (b ^ 3),
    lambda a, b, n: abs(a - n),
    lambda a, b, n: ts.minimum(ts.maximum(a, 1), n),
    lambda a, b, n: ts.where(a < b, -a, b),
    lambda a, b, n: (ts.minimum(a.astype("float32"), n) * 0.7 - 1).astype(a.dtype),
]


def random_integer(rng, pixels, depth):
    if not depth:
        return rng.choice(pixels).astype(rng.choice(INTEGERS))
    a, b = (random_integer(rng, pixels, rng.randrange(depth)) for _ in range(2))
    found = rng.choice(STEPS)(a, b.astype(a.dtype), rng.choice([0, 1, 3, 8, 17, 126]))
    return found.astype(rng.choice(INTEGERS)) if rng.random() < 0.3 else found


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_of_all_pairs_of_bytes(seed):
    rng, a, b = random.Random(seed), ts.placeholder(256, "uint8"), ts.placeholder(256, "int8")
    results = ts.compute(
        (256, 256), lambda i, j: tuple(random_integer(rng, [a[j], b[i]], 4) for _ in range(12))
    )
    arrays = np.arange(256).astype("uint8"), np.arange(256).astype("int8")
    expected = ts.evaluate([a, b], list(results))(*arrays)
    found = ts.build([a, b], list(results), log=False)(*arrays)
    exprs = results[0]._array.producer.results
    for expr, ours, right in zip(exprs, found, expected, strict=True):
        lowest, highest = interval_of(expr)
        assert lowest <= int(right.min()) and int(right.max()) <= highest, expr
        assert np.array_equal(ours, right), expr


def test_widened_pixels_get_the_lanes_of_16_bits():
    x = ts.placeholder(100, "uint8")
    mean = ts.compute(99, lambda i: ((x[i].astype("int64") + x[i + 1]) >> 1).astype("uint8"))
    assert lanes_for(mean._array.producer, resolve_target("cpu:x86-64-v3")) == 16


def test_only_an_index_that_may_be_out_of_range_is_checked():
    x = ts.placeholder(64, "uint8")

    def lookup(size):
        table = ts.placeholder(size)
        return ts.build([x, table], ts.compute(64, lambda i: table[x[i]]), log=False)

    assert len(lookup(256).source("llvm")) < len(lookup(255).source("llvm"))
    with pytest.raises(IndexError):
        lookup(255)(np.full(64, 255, "uint8"), np.zeros(255, "float32"))
