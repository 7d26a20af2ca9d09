"""A producer that is stored outside the loop that computes it keeps the rows still needed."""

import pytest

import tensorsched as ts
from tests.fuzz.check import check


def smoothed(source, taps, stride):
    rows, k = (source.shape[0] - taps) // stride + 1, ts.reduce_axis(taps)
    return ts.compute((rows, 11), lambda i, j: ts.sum(source[i * stride + k, j], axis=k) - j)


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize(("taps", "stride", "rows"), [(2, 1, 1), (3, 1, 2), (5, 2, 1), (4, 3, 3)])
def test_a_chain_of_sliding_windows(taps, stride, rows, checked):
    x = ts.placeholder((101, 11), "int32")
    first = ts.compute(x.shape, lambda i, j: x[i, j] * 3)
    second = smoothed(first, 3, 1)
    last = smoothed(second, taps, stride)
    s = ts.Schedule(last)
    strips, inside = s[last].split(s[last].axes[0], 7)
    steps, _ = s[last].split(inside, rows)
    s[last].parallel(strips)
    for stage in (s[second], s[first]):
        stage.compute_at(s[last], steps)
        stage.store_at(s[last], strips)
        stage.vectorize(stage.axes[1])
    assert "%" in ts.lower([x], last, schedule=s), "the rows do not wrap around"
    check([(x, 100)], [last], s, checked=checked)
