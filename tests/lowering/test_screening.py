"""A contraction by minimum drops its tests for NaN only where no term can be one."""

import itertools

import numpy as np
import pytest

import tensorsched as ts
from tests.fuzz.check import check, random_array

SPECIAL = [1, 0, np.inf, -np.inf, np.nan]


def contraction(reduce, term):
    a, b, k = ts.placeholder((37, 9)), ts.placeholder((9, 35)), ts.reduce_axis(9)
    return a, b, ts.compute((37, 35), lambda i, j: reduce(term(a[i, k], b[k, j]), axis=k))


@pytest.mark.parametrize(
    ("reduce", "term"),
    [(ts.min, lambda x, y: x + y), (ts.max, lambda x, y: x * y), (ts.max, lambda x, y: abs(x - y))],
    ids=["min-plus", "max-times", "distance"],
)
def test_every_pair_of_special_values(reduce, term):
    a, b, c = contraction(reduce, term)
    kernel, reference = ts.build([a, b], c), ts.evaluate([a, b], c)
    assert ".range" in ts.lower([a, b], c, target="cpu:x86-64")
    left, right = (abs(random_array(x.shape, "float32", 7, 0)) + 1 for x in (a, b))
    for left[-1, 4], right[4, -1] in itertools.product(SPECIAL, repeat=2):
        np.testing.assert_array_equal(kernel(left, right), reference(left, right))


def test_a_users_instruction_for_min_plus():
    x, y, r = ts.placeholder((4, 1)), ts.placeholder((4, 1)), ts.reduce_axis(1)
    llvm = """%s = fadd <4 x float> %x0, %x1
        %r = call <4 x float> @llvm.minimum.v4f32(<4 x float> %total, <4 x float> %s)
        ret <4 x float> %r"""
    meaning = ts.compute(4, lambda n: ts.min(x[n, r] + y[n, r], axis=r))
    a, b, c = contraction(ts.min, lambda x, y: x + y)
    s = ts.Schedule(c)
    _, _, lanes, _ = s[c].tile(*s[c].loops[1:], 4, 1)
    s[c].tensorize(lanes, ts.instruction([x, y], meaning, name="min-plus", llvm=llvm))
    assert "instruction" in check([(a, 7), (b, 7)], [c], s)
