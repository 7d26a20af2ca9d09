import numpy as np
import pytest

import tensorsched as ts
from autotune.measure.check import Checker
from autotune.measure.inputs import example_inputs
from tensorsched.language.tensor import computation_of


def checker_for(inputs, outputs, arrays=None):
    """A function that judges results, and the arrays that they should come from."""
    computation = computation_of(inputs, outputs)
    arrays = arrays or example_inputs(computation, 0)
    checker = Checker(computation, arrays, 0)

    def judge(result, skip=None):
        (out,) = checker.poisoned_outputs()
        written = np.ones(out.shape, bool)
        if skip:
            written[skip] = False
        np.copyto(out, result, casting="unsafe", where=written)
        return checker.problem()

    return judge, arrays


def matmul(n, dtype="float32"):
    a, b = ts.placeholder((60, n), dtype), ts.placeholder((n, 70), dtype)
    k = ts.reduce_axis(n)
    c = ts.compute((60, 70), lambda i, j: ts.sum(a[i, k] * b[k, j], axis=k), name="C")
    return [a, b], c


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32"])
def test_another_order_of_summing_passes_and_a_missing_term_does_not(dtype):
    judge, arrays = checker_for(*matmul(40, dtype))
    a, b = (x.astype("f8" if dtype == "float64" else "f4") for x in arrays)
    assert judge(a @ b) is None
    assert judge(sum(np.outer(a[:, k], b[k]) for k in range(40))) is None
    assert "the reference gives" in judge(a[:, :-1] @ b[:-1])


def test_one_wrong_element_is_found_outside_the_sample():
    judge, (a, b) = checker_for(*matmul(2000))
    assert judge(a @ b) is None
    wrong = a @ b
    wrong[31, 17] += 0.1
    assert judge(wrong).startswith("C[31, 17]")


def test_an_element_that_is_never_written_is_found_in_the_first_kernel():
    judge, (a, b) = checker_for(*matmul(8))
    assert judge(a @ b, skip=(31, 17)).startswith("C[31, 17] is nan")


def test_a_long_sum_that_cancels_may_be_far_off_in_relative_terms():
    a, k = ts.placeholder(20_000), ts.reduce_axis(20_000)
    half = np.random.default_rng(0).standard_normal(10_000, "f4")
    x = np.concatenate([half, -half[::-1] * np.float32(1 + 1e-7)])
    judge, _ = checker_for([a], ts.compute((), lambda: ts.sum(a[k], axis=k)), [x])
    assert judge(np.cumsum(x)[-1]) is None
    assert judge(np.cumsum(x)[-2]) is not None


def test_a_tie_that_rounding_decides_may_go_either_way():
    a, k, j = ts.placeholder((3, 2)), ts.reduce_axis(2), ts.reduce_axis(3)
    sums = ts.compute(3, lambda i: ts.sum(a[i, k], axis=k))
    x = np.array([[-9, 1], [0.1, 0.7], [0.3, 0.5]], "f4")
    judge, _ = checker_for([a], ts.compute((), lambda: ts.argmax(sums[j], axis=j)), [x])
    assert judge(1) is None and judge(2) is None
    assert judge(-7) is not None


def test_nan_and_infinity_must_stand_where_the_reference_has_them():
    a = ts.placeholder(4)
    x = np.array([-1, 0, 1, 4], "f4")
    judge, _ = checker_for([a], ts.compute(4, lambda i: 1 / ts.sqrt(a[i])), [x])
    assert judge([np.nan, np.inf, 1, 0.5]) is None
    assert judge([0, np.inf, 1, 0.5]) and judge([np.nan, 1e30, 1, 0.5])


def test_a_rounding_error_in_a_place_computed_from_indices_is_excused():
    row = ts.placeholder(4096)

    def sample(i):
        place = i.astype("float32") * 0.93 + 3000.0
        left, weight = place.astype("int32"), place - ts.floor(place)
        return row[left] + (row[left + 1] - row[left]) * weight

    judge, (x,) = checker_for([row], ts.compute(64, sample))
    unrounded = np.interp(np.arange(64) * float(np.float32(0.93)) + 3000, np.arange(4096), x)
    assert judge(unrounded + 0.05) is not None
    assert judge(unrounded) is None
