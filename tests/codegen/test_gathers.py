"""Permutes and wider gathers give what a gather would, and stay inside their arrays."""

import pytest

import tensorsched as ts
from benchmarks.pipelines.catalog import clamp
from tests.fuzz.cases import RUNNING
from tests.fuzz.check import check

pytestmark = [
    pytest.mark.parametrize("target", RUNNING),
    pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "int64"]),
]


def test_tables_resized_rows_and_neighbours(target, dtype):
    image, small = ts.placeholder((3, 90), dtype), ts.placeholder(11, dtype)
    at = ts.placeholder(70, "int32")

    def element(y, x):
        resized = (x.astype("float32") * 1.27).astype("int32")
        near = clamp(at[x], 0, 86)
        anywhere = [image[clamp(at[69 - x], 0, 2), near + d] for d in range(4)]
        # The positions in `at` are in no order, so the guess of a window fails for them.
        return small[at[x] % 11], image[y, resized], image[y, at[x]], *anywhere

    check(
        [(image, 100), (small, 100), (at, 89)],
        [*ts.compute((3, 70), element)],
        None,
        target=target,
        seed=1,
    )
