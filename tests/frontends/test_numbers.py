"""Python numbers under `ts.jit`, and differences of equal products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts

BYTES = np.uint8([100, 200])


def assigned(x, key, n):
    y = x.copy()
    y[key] = n
    return y


def outcome(function, *arguments):
    try:
        with np.errstate(all="ignore"):
            return repr(function(*arguments))
    except (ArithmeticError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: np.minimum(x, n),
        lambda x, n: x + n,
        lambda x, n: n - x,
        lambda x, n: x & (n * 2 + 1),
        lambda x, n: x.astype("int16") * (n * n),
        lambda x, n: x.astype("uint64") + n,
        lambda x, n: x[0] + n,
        lambda x, n: x / n,
        lambda x, n: x < n,
        lambda x, n: np.clip(x, n, None),
        lambda x, n: np.clip(x, None, n),
        lambda x, n: np.add(x, n, dtype="int16"),
        lambda x, n: assigned(x, 0, n),
        lambda x, n: assigned(x, x > 150, n),
        lambda x, n: assigned(x, [1], n * 1.0),
        lambda x, n: np.full_like(x, n),
        lambda x, n: x * (1 / n),
        lambda x, n: (300 // n, 300 % n),
        lambda x, n: x * 1.0 + (1 << n) % 4,
        lambda x, n: x * 0.5 * ((n > 0) + (n > 5) - (n == 0) + True),
        lambda x, n: (n * 6364136223846793005 + 1) % 2**32,
    ],
)
def test_an_int_argument_acts_as_in_plain_python(function):
    jitted = ts.jit(function)
    for n in 3, 300, -1, 0, 127, 255, 256, 40_000:
        assert outcome(jitted, BYTES, n) == outcome(function, BYTES, n), n


def test_an_int_never_wraps_unseen():
    for function in (lambda n: n * n), (lambda n: n * n // n), (lambda n: BYTES * 1.0 * (n << 40)):
        jitted = ts.jit(function)
        assert_array_equal(jitted(1000), function(1000))
        with pytest.raises(OverflowError, match="does not fit in 64 bits"):
            jitted(2**40)


def test_a_literal_that_does_not_fit_is_refused():
    for function in (lambda x: x + 300), (lambda x: assigned(x, 0, -1)):
        with pytest.raises(OverflowError, match="does not fit in uint8") as caught:
            ts.jit(function)(BYTES)
        assert isinstance(caught.value, ts.ComputeError)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_difference_of_equal_products_is_zero(dtype, target):
    def f(a, b):
        z = a * 0.3
        peak, trough = z.max(1, keepdims=True), (-z).min(1, keepdims=True)
        zeros = [a * a - b * b, a * b - b * a, -(a * a) + b * b, a * 0.3 + b * -0.3, a * -b + b * a]
        zeros += [(a * a - b * b).sum(1), (peak - z).min(1), (trough + z).max(1)]
        zeros += [np.cumsum(np.stack([a, -b], 2) * 0.3, 2)[..., 1], (a + 1) * a + (b + 1) * -b]
        return zeros, np.sqrt(peak - z)

    a = np.random.default_rng(0).standard_normal((300, 3)).astype(dtype)
    zeros, roots = ts.jit(f, target=target)(a, a.copy())
    assert [np.count_nonzero(each) for each in zeros] == [0] * len(zeros)
    assert_allclose(roots, f(a, a)[1], rtol=1e-6)


def test_sums_of_products_and_polynomials_are_still_fused():
    x, k = ts.placeholder(64), ts.reduce_axis(64)
    total = ts.compute((), lambda: ts.sum(x[k] * x[k], k))
    polynomial = ts.compute(64, lambda i: (x[i] * 2.5 + 3) * x[i] + 4)
    for each in total, polynomial:
        assert "vfmadd" in ts.build([x], each, target="cpu:haswell").source("asm")
