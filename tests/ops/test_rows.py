import numpy as np
import pytest

import tensorsched as ts
from tensorsched import ops
from tensorsched.ops.normalization import moments


def numpy_softmax(x, axis=-1):
    powers = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@pytest.mark.parametrize(("shape", "dim"), [((9,), 0), ((3, 21), -1), ((2, 5, 3), 1), ((4, 1), 1)])
def test_softmax_and_its_logarithm(check, normal, shape, dim):
    x = normal(*shape) * 5 + 1000
    check(numpy_softmax(x, dim), ops.softmax, x, dim=dim)
    check(np.log(numpy_softmax(x, dim)), ops.log_softmax, x, dim=dim)


def test_softmax_at_the_extremes(check):
    x = np.repeat(np.float32([-np.inf, 0]), 32)
    check(np.repeat([0, 1 / 32], 32), ops.softmax, x)
    check([-500, 0], ops.log_softmax, np.float32([0, 500]))
    check(np.zeros((3, 0)), ops.softmax, np.zeros((3, 0), np.float32))


def test_softmax_of_float16(check, normal):
    x = normal(3, 50, dtype="float16")
    check(numpy_softmax(x), ops.softmax, x, dtype="float16")


@pytest.mark.parametrize("shape", [(11,), (3, 11)])
def test_layer_norm(check, normal, shape):
    x, weight, bias = normal(2, 3, 11), normal(*shape), normal(*shape)
    axes = tuple(range(-len(shape), 0))
    y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1)
    check(y, ops.layer_norm, x, shape, eps=0.1)
    check(y * weight + bias, ops.layer_norm, x, shape, weight, bias, eps=0.1)


def test_layer_norm_survives_a_large_mean(check):
    check([-1, 1] * 4, ops.layer_norm, np.float32([9999, 10001] * 4), 8, eps=0)


def hard_rows(length, dtype):
    """A large mean with little spread, an outlier at either end, and a single step."""
    noise = np.random.default_rng(0).standard_normal((5, length))
    noise[0] += 1000 if dtype == "float16" else 1e6
    noise[1, 0] = noise[2, -1] = 6e4
    noise[3] = 10000 + np.arange(length) % 2 * (8 if dtype == "float16" else 1)
    noise[4] *= 300
    return noise.astype(dtype)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize(("length", "dtype"), [(2, "float32"), (384, "float32"), (77, "float16")])
def test_layer_norm_of_hard_rows(length, dtype, target):
    x = ts.placeholder((5, length), dtype)
    kernel = ts.build([x], ops.layer_norm(x, length, eps=1e-12), target=target)
    values = [3.3, -200.7, 1e-3, 0, 6e4 if dtype == "float16" else 1.1e30]
    assert not kernel(np.repeat(np.array(values, dtype)[:, None], length, 1)).any()
    rows = hard_rows(length, dtype)
    wide = rows.astype("float64")
    right = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    tolerance = 8 * np.finfo(dtype).eps if dtype == "float32" else np.finfo(dtype).eps
    np.testing.assert_allclose(kernel(rows), right, rtol=tolerance, atol=tolerance)


def test_moments_over_axes_that_lie_apart(normal):
    a = normal(30, 4, 50) + np.float32(1e5)
    a[0, 1, 0], a[:, 2], a[0, 3, 0] = np.inf, 3.3, 1e30
    x = ts.placeholder(a.shape)
    found = moments(x, (0, 2), name="x")
    mean, variance = ts.build([x], [found.mean(), found.variance(correction=1)])(a)
    np.testing.assert_allclose(mean, a.mean((0, 2), "float64"), rtol=1e-5)
    right = [a[:, 0].var(dtype="float64", ddof=1), np.nan, 0, np.inf]
    np.testing.assert_allclose(variance, right, rtol=1e-6)


def test_attention(check, normal):
    q, k, v = normal(2, 3, 5, 4), normal(3, 7, 4), normal(2, 1, 7, 6)
    check(numpy_softmax(q @ k.mT / 2) @ v, ops.attention, q, k, v)
    causal = np.where(np.tri(5, 7), q @ k.mT * 0.3, -np.inf)
    check(numpy_softmax(causal) @ v, ops.attention, q, k, v, scale=0.3, is_causal=True)
    bias = normal(3, 1, 7)
    check(numpy_softmax(q @ k.mT / 2 + bias) @ v, ops.attention, q, k, v, attn_mask=bias)


def test_a_query_that_sees_no_key_gives_zeros(check, normal):
    q, k, v = normal(3, 4), normal(2, 4), normal(2, 5)
    mask = np.array([[False, False], [False, True], [True, False]])
    check([np.zeros(5), v[1], v[0]], ops.attention, q, k, v, attn_mask=mask)
    check(np.zeros((3, 5)), ops.attention, q, k[:0], v[:0])


def test_each_stage_takes_one_step(stages):
    def steps(*args, **options):
        return [name.removeprefix("y.") for name in stages(*args, name="y", **options)]

    assert steps(ops.softmax, (4, 8)) == ["max", "exp", "sum", "reciprocal", "y"]
    assert steps(ops.layer_norm, (4, 8), normalized_shape=8) == [
        "estimate",
        "deviations",
        "factors",
        "y",
    ]
    attention = "products scores max exp weighted sum reciprocal y"
    assert steps(ops.attention, *[(4, 8)] * 3) == attention.split()


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda x: ops.softmax(x, dim=2), "dim is 2"),
        (lambda x: ops.softmax(ts.placeholder(3, "int32")), "must hold floats, got int32"),
        (lambda x: ops.layer_norm(x, 2), "must be the end of"),
        (lambda x: ops.layer_norm(x, 3, x), r"weight must have shape \(3,\)"),
        (lambda x: ops.layer_norm(x, 3, eps="small"), "eps must be a number"),
        (lambda x: ops.attention(x, ts.placeholder((2, 4)), x), r"a key \(..., S, E\)"),
        (lambda x: ops.attention(x, x, x, attn_mask=x), r"broadcast to \(2, 2\)"),
    ],
)
def test_bad_arguments(declare, message):
    with pytest.raises(ts.ComputeError, match=message):
        declare(ts.placeholder((2, 3)))


def test_numpys_variance_and_deviation_stand_on_the_moments():
    both = ts.jit(lambda x: (np.var(x, 1), np.std(x, 1, keepdims=True)))
    x = np.float32([[3.3] * 384, [1e7, 1e7 + 1] * 192])
    assert [each.tolist() for each in both(x)] == [[0, 0.25], [[0], [0.5]]]
    variance, deviation = both(np.float16([[300, -300]]))
    assert (variance.tolist(), deviation.tolist(), deviation.dtype) == (
        [np.inf],
        [[300]],
        "float16",
    )
