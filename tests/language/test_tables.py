"""Rows that come from a constant table, or from floats, have a tight region."""

import random

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.language import serial
from tensorsched.language.tensor import computation_of
from tests.fuzz.cases import RUNNING
from tests.fuzz.check import check, sketch_point


def resampled(rows, shape=(96, 40)):
    image = ts.placeholder(shape, "int32")
    wide = ts.compute(shape, lambda y, x: image[y, x] * 3 + image[y, shape[1] - 1 - x], name="wide")
    table, k = ts.constant(rows), ts.reduce_axis(rows.shape[1])
    out = ts.compute((len(rows), shape[1]), lambda y, x: ts.sum(wide[table[y, k], x], axis=k))
    return image, wide, out


def taps(count, extent=96, width=3):
    return np.clip(
        np.arange(count)[:, None] * extent // count + np.arange(width) - 1, 0, extent - 1
    )


def attached(wide, out):
    s = ts.Schedule(out)
    s[wide].compute_at(s[out], s[out].split(s[out].axes[0], 8)[0])
    return s


@pytest.mark.parametrize(
    "rows, kept",
    [
        (taps(64), 13),
        (taps(192), 6),
        (taps(64) - 96, 96),
        (taps(64)[::-1], 96),
        (taps(64) * 7 % 96, 96),
    ],
)
def test_a_table_near_a_line_needs_a_few_rows_and_any_other_needs_all(rows, kept):
    image, wide, out = resampled(rows)
    s = attached(wide, out)
    assert f"wide: int32[{kept}, 40]" in str(s)
    a = np.arange(96 * 40, dtype="int32").reshape(96, 40) ** 2
    found = ts.build([image], out, schedule=s, checked=True)(a)
    assert np.array_equal(found, (a * 3 + a[:, ::-1])[rows].sum(axis=1))


def test_a_bad_row_in_a_table_is_still_reported():
    image, _, out = resampled(taps(64) + 1)
    with pytest.raises(IndexError, match="96"):
        ts.build([image], out, log=False)(np.zeros((96, 40), "int32"))


def test_tables_with_other_bounds_share_no_code():
    keys = [resampled(taps(64, extent))[::2] for extent in (96, 70)]
    assert len({serial.key_of(computation_of(*each)) for each in keys}) == 2


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 12))]
)
def test_resampled_rows_under_random_knobs(seed):
    rng = random.Random(seed)
    extent, count = rng.randint(64, 150), rng.randint(20, 200)
    image, wide, out = resampled(taps(count, extent, rng.randint(1, 4)), (extent, 37))
    if seed % 2:
        step = (extent - 2) / count

        def body(y, x):
            top = (y.astype("float32") * step).astype("int32")
            return wide[top, x] - wide[top + 1, x]

        out = ts.compute((count, 37), body)
    target = rng.choice(RUNNING)
    derived = sketch_point([out], target, cache_divisor=64, threads=2, seed=seed, percent=50)
    by_hand = attached(wide, out)
    assert "all of" not in str(by_hand)
    for s in derived, by_hand:
        check([(image, 255)], [out], s, target=target, checked=seed % 3 == 0)
