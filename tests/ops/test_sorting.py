"""Sorting agrees with NumPy's stable sort. Most cases use the evaluator, which starts faster."""

import json

import ml_dtypes  # noqa: F401  This gives NumPy the name "bfloat16".
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as ts
from tensorsched import ops
from tensorsched.graph.structure import can_fault
from tensorsched.ir.extents import evaluated
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.serial import from_json, key_of, to_json
from tensorsched.language.tensor import computation_of
from tensorsched.lowering import costs

N = ts.size("n")


def values(shape, dtype):
    """Random bits, so NaNs of either sign too, with many ties at zero and at the extremes."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        special = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]
    bits = rng.integers(256, size=np.prod(shape) * dtype.itemsize, dtype="uint8").view(dtype)
    ties = rng.choice(np.array(special, dtype), shape)
    return np.where(rng.random(shape) < 0.3, ties, bits.reshape(shape))


def comparable(x):
    return x.astype("float32") if x.dtype == "bfloat16" else x


def stable_order(x, axis, descending):
    if not descending:
        return np.argsort(comparable(x), axis, kind="stable")
    return np.flip(x.shape[axis] - 1 - stable_order(np.flip(x, axis), axis, False), axis)


def sorts(x, axis=-1, descending=False):
    return [each(x, axis, descending=descending) for each in (ops.sort, ops.argsort)]


def assert_sorted(found, x, axis=-1, descending=False):
    order = stable_order(x, axis, descending)
    assert_array_equal(found[1], order, strict=True)
    assert_array_equal(*map(comparable, (found[0], np.take_along_axis(x, order, axis))))
    bits = [np.sort(each.view(f"u{x.itemsize}"), axis) for each in (found[0], x)]
    assert_array_equal(*bits, strict=True)


def assert_top(found, x, k, axis=-1, largest=True):
    order = stable_order(x, axis, largest).take(range(k), axis)
    assert_array_equal(found[1], order, strict=True)
    assert found[0].tobytes() == np.take_along_axis(x, order, axis).tobytes()


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
@pytest.mark.parametrize("length, declared, descending", [(13, 13, True), (300, N, False)])
def test_every_type(dtype, length, declared, descending):
    x, given = values(length, dtype), ts.placeholder(declared, dtype)
    assert_sorted(ts.evaluate([given], sorts(given, 0, descending))(x), x, 0, descending)


@pytest.mark.parametrize(
    "shape, axis", [((0, 2), 0), ((0, 2), 1), ((2, 1), 1), ((2, 5, 3), -2), ((4097, 2), 0)]
)
def test_axes_and_lengths(shape, axis):
    x, given = values(shape, "float16"), ts.placeholder(shape, "float16")
    assert_sorted(ts.evaluate([given], sorts(given, axis))(x), x, axis)


def test_a_negative_zero_sorts_first_but_ties_in_argsort():
    x = ts.placeholder(3)
    ordered, order = ts.evaluate([x], sorts(x))(np.float32([0.0, -0.0, 0.0]))
    assert np.signbit(ordered).tolist() == [True, False, False] and order.tolist() == [0, 1, 2]


def test_a_compiled_network():
    x, given = values((37, 6), "float32"), ts.placeholder((37, 6))
    assert_sorted(ts.build([given], sorts(given), checked=True)(x), x)


@pytest.mark.long
def test_one_compiled_kernel_sorts_every_length():
    given = ts.placeholder((2, N), "int8")
    order = ops.argsort(given)
    assert not any(map(can_fault, computation_of([given], order).definitions))
    kernel = ts.build([given], order, checked=True)
    for length in 0, 1, 255, 256, 257, 20_000:
        x = values((2, length), "int8")
        assert_array_equal(kernel(x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("length, k", [(0, 0), (9, 0), (9, 1), (9, 9), (201, 3), (6000, 5000)])
@pytest.mark.parametrize("largest", [True, False])
def test_top_k(length, k, largest):
    x, given = values((length, 2), "float16"), ts.placeholder((length, 2), "float16")
    x[:, 1] = -np.inf if largest else np.nan  # as bad as the padding
    found = ts.evaluate([given], ops.top_k(given, k, 0, largest=largest))(x)
    assert_top(found, x, k, 0, largest)


@pytest.mark.parametrize("k", [1, 2])
def test_top_k_of_a_size(k):
    given = ts.placeholder(N, "int8")
    top = ts.evaluate([given], ops.top_k(given, k))
    for length in k, 3000:
        assert_top(top(x := values(length, "int8")), x, k)
    with pytest.raises(IndexError, match="the axis of top_k"):
        top(values(k - 1, "int8"))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("axis", [None, 0, (0, 2)])
def test_median(dtype, axis):
    x, given = values((3, 2, 2), dtype), ts.placeholder((3, 2, 2), dtype)
    found = ts.evaluate([given], ops.median(given, axis, keepdims=True))(x)
    with np.errstate(all="ignore"):
        assert_array_equal(found, np.median(x, axis, keepdims=True), strict=True)


def test_the_median_of_nothing_is_nan():
    for length in 0, N:
        given = ts.placeholder(length, "int8")
        assert np.isnan(ts.evaluate([given], ops.median(given))(np.int8([])))


@pytest.mark.parametrize("operator", [ops.argsort, lambda x: ops.top_k(x, x.shape[0] // 2)])
def test_the_work_is_linear(operator):
    given = ts.placeholder(N)
    stages = computation_of([given], operator(given)).definitions
    small, large = (
        sum(evaluated(costs.points(x), {N._expr: n}) for x in stages) for n in (10**5, 10**6)
    )
    assert large <= 10 * small


def test_a_record_can_hold_a_sort():
    given = ts.placeholder(2)
    computation = computation_of([given], ops.sort(given))
    data = json.loads(json.dumps(to_json(computation)))
    assert key_of(from_json(data)) == key_of(computation)
    damaged = json.dumps(data).replace('"bitcast", "uint32"', '"bitcast", "uint64"')
    with pytest.raises(ts.ComputeError, match="a bitcast keeps"):
        from_json(json.loads(damaged))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: ops.sort(x, 2), "no such axis"),
        (lambda x: ops.argsort([1, 2]), "must be a tensor"),
        (lambda x: ops.top_k(x, 4), "k is 4, and the axis has 3"),
        (lambda x: ops.top_k(x, -1), "at least 0"),
        (lambda x: ops.median(x, (1, -1)), "twice"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ts.ComputeError, match=message):
        call(ts.placeholder((2, 3)))
