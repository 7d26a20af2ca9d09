import numpy as np

import tensorsched as ts
from autotune.measure.roofline import flops_and_bytes
from tensorsched.language.tensor import computation_of


def test_a_multiply_add_is_two_operations_and_indices_are_free():
    a, b, k = ts.placeholder((3, 6)), ts.placeholder((5, 7)), ts.reduce_axis(5)
    c = ts.compute((3, 7), lambda i, j: ts.sum(a[i, k + 1] * b[k, j], axis=k))
    work = flops_and_bytes(computation_of([a, b], c))
    assert work.flops == 2 * 3 * 5 * 7
    assert work.bytes == 4 * (15 + 35 + 21)


def test_stages_of_constants_are_no_work():
    a, w = ts.placeholder(8), ts.constant(np.ones(8, "float32"))
    scaled = ts.compute(8, lambda i: ts.exp(w[i]) * 2)
    c = ts.compute(8, lambda i: ts.where(a[i] > 0, a[i] + scaled[i], 0))
    assert flops_and_bytes(computation_of([a], c)).flops == 8


def test_only_the_rows_that_a_lookup_can_touch_count():
    table, at = ts.placeholder((1000, 8)), ts.placeholder(3, "int64")
    rows = ts.compute((3, 8), lambda i, j: table[at[i], j])
    assert flops_and_bytes(computation_of([table, at], rows)).bytes_read == 3 * 8 * 4 + 3 * 8
