"""Reductions down columns read whole rows, share them among threads, and fill their lanes."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import ops
from tests.sketch.test_rules import derived, program


def down(reduce, x):
    k = ts.reduce_axis(x.shape[0])
    return ts.compute(x.shape[1:], lambda *j: reduce(x[(k, *j)], axis=k), name="y")


def test_each_task_takes_a_part_of_the_rows():
    schedule, knobs = derived(down(ts.sum, ts.placeholder((20_000, 200))))
    assert schedule["y.partial"].outputs[0].shape == (knobs["parts"], 200)
    assert f"parallel({knobs['parts']})" in str(schedule)


@pytest.mark.parametrize("width", [3, 10, 16])
def test_short_rows_are_joined_into_whole_vectors(width):
    schedule, _ = derived(down(ts.sum, ts.placeholder((100_000, width))))
    lanes = schedule["y.partial"].loops[-1].extent
    assert lanes >= 32
    assert lanes % 8 == lanes % width == 0


def test_a_large_softmax_stores_no_exponentials():
    x = ts.placeholder((4096, 4096))
    assert max(each.size for each in program([x], ops.softmax(x, dim=0)).temporaries) < 100_000


@pytest.mark.parametrize(
    ("reduce", "shape", "rows"),
    [(ts.sum, (2999, 2, 5), 2999), (ts.argmax, (531, 301), 531), (ts.max, (ts.size("n"), 3), 9001)],
)
def test_parts_and_joined_rows_need_not_divide_the_rows(reduce, shape, rows):
    x = ts.placeholder(shape, "int32")
    y, array = down(reduce, x), np.random.default_rng(0).integers(99, size=(rows, *shape[1:]))
    found = ts.build([x], y, log=False)(array.astype("int32"))
    np.testing.assert_array_equal(found, getattr(np, reduce.__name__)(array, axis=0))
