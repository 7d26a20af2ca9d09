import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tensorsched import ops


def drawn(operator, key, shape, **options):
    return ts.evaluate([], operator(key, shape, **options))()


def test_known_answers():
    """These are what jax.random.uniform gives for key(42), and for that with 7 folded in."""
    assert_array_equal(
        drawn(ops.uniform, 42, 3), np.float32([0.48870957, 0.6797972, 0.6162715]), strict=True
    )
    wanted = [0.23976131450076799, 0.9112121939163027]
    assert drawn(ops.uniform, (42, 7), 2, dtype="float64").tolist() == wanted


def test_a_traced_key_draws_what_a_constant_one_does_at_any_size():
    @ts.jit(dynamic=True)
    def draw(x, seed, step):
        return ops.uniform((seed, step), x.shape), ops.normal(seed, x.shape, dtype="float64")

    for shape, seed, step in ((3, 50), -1, 0), ((2, 7), 2**40, 5), ((0, 4), 0, 0):
        uniform, normal = draw(np.zeros(shape), seed, np.int16(step))
        assert_array_equal(uniform, drawn(ops.uniform, (seed, step), shape), strict=True)
        assert_allclose(normal, drawn(ops.normal, seed, shape, dtype="float64"), atol=1e-14)


def test_a_vector_is_a_sequence():
    key = ts.placeholder(3, "uint64")
    found = ts.evaluate([key], ops.uniform(key, 9))(np.uint64([2**64 - 1, 2, 3]))
    assert_array_equal(found, drawn(ops.uniform, (-1, 2, 3), 9))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_numbers_have_their_distribution(dtype):
    x = np.sort(drawn(ops.normal, 1, 50_000, dtype=dtype))
    shares = [(1 + math.erf(each / math.sqrt(2))) / 2 for each in x]
    # Kolmogorov's distance is above this bound for one sample in a thousand.
    assert abs(shares - np.linspace(0, 1, x.size)).max() < 1.95 / math.sqrt(x.size)
    assert x.dtype == dtype and x[0] < -3.5 and x[-1] > 3.5


def test_neighbouring_keys_are_not_correlated():
    keys = 0, 1, 2**32, (0, 0), (0, 1), (1, 0), (0, 2**32), (0, 0, 0)
    rows = [drawn(ops.normal, key, 10_000) for key in keys]
    assert abs(np.corrcoef(rows) - np.eye(len(keys))).max() < 0.04


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_numbers_are_not_rounded_up_to_one(dtype):
    x = drawn(ops.uniform, 3, 20_000, dtype=dtype)
    assert x.dtype.name == dtype and x.min() == 0 and 0.99 < x.max() < 1


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        (0.5, {}, "key must be an integer"),
        (ts.placeholder(2), {}, "key must be an integer"),
        (ts.placeholder((2, 2), "int32"), {}, r"got int32 of shape \(2, 2\)"),
        ((), {}, "key is empty"),
        (2**64, {}, "does not fit in 64 bits"),
        (1, {"dtype": "int32"}, "draws floats"),
    ],
)
def test_refusals(key, options, message):
    with pytest.raises(ts.ComputeError, match=message):
        ops.uniform(key, 4, **options)
