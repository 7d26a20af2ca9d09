"""Clamped and mirrored indices get tight regions, and an interior with plain loads."""

import itertools
import random
import re

import numpy as np
import pytest

import tensorsched as ts

BORDERS = {
    "clamp": lambda m, i, n: m.minimum(m.maximum(i, 0), n - 1),
    "mirror": lambda m, i, n: n - 1 - abs(n - 1 - abs(i)),
    "reflect": lambda m, i, n: m.where(i < 0, -i, m.where(i >= n, 2 * n - 2 - i, i)),
    "symmetric": lambda m, i, n: m.minimum(m.maximum(i, -1 - i), 2 * n - 1 - i),
    "corner": lambda m, i, n: m.where((i >= 0) & (i < n), i, 0),
}
NEAR = [name for name in BORDERS if name != "corner"]


def blurred(source, border, axis, name, taps=(-2, 0, 1), scale=lambda i: i, length=None):
    shape = list(source.shape)
    size, shape[axis] = shape[axis], length or shape[axis]

    def element(y, x):
        places = (BORDERS[border](ts, scale((y, x)[axis]) + tap, size) for tap in taps)
        return sum(source[y, at] if axis else source[at, x] for at in places)

    return ts.compute(tuple(shape), element, name=name)


def expected(source, border, axis, taps=(-2, 0, 1), scale=lambda i: i, length=None):
    size = source.shape[axis]
    places = (BORDERS[border](np, scale(np.arange(length or size)) + tap, size) for tap in taps)
    return sum(source.take(at, axis) for at in places)


def test_a_clamp_beside_a_plain_read_needs_two_elements():
    a = ts.placeholder(1000, name="a")
    p = ts.compute(1000, lambda i: a[i] * 2, name="p")
    o = ts.compute(1000, lambda i: p[ts.maximum(i - 1, 0)] + p[i], name="o")
    s = ts.Schedule(o)
    s[p].compute_at(s[o], *s[o].axes)
    assert "p: float32[2]  # [i - 1 : i + 1]\n  for p.i in range(2):" in str(s)
    found = ts.build([a], o, schedule=s, checked=True)(np.arange(1000, dtype="f4"))
    assert found.tolist() == [0, *range(2, 3996, 4)]


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("border", NEAR)
def test_a_window_slides_through_a_border(border, rows):
    a = ts.placeholder((101, 20), "int32")
    last = blurred(first := blurred(a, border, 1, "first"), border, 0, "last")
    s = ts.Schedule(last)
    strips, inside = s[last].split(s[last].axes[0], 32)
    steps, _ = s[last].split(inside, rows)
    s[first].compute_at(s[last], steps)
    s[first].store_at(s[last], strips)
    held = int(re.search(rf"first: int32\[(\d+), 20\].* slides by {rows}\n", str(s))[1])
    assert held <= rows + 4
    x = np.random.default_rng(0).integers(100, size=a.shape, dtype="i4")
    wanted = expected(expected(x, border, 1), border, 0)
    np.testing.assert_array_equal(ts.build([a], last, schedule=s, checked=True)(x), wanted)


@pytest.mark.parametrize(("border", "width"), [*((x, 200) for x in BORDERS), ("clamp", "n")])
def test_the_interior_has_no_clamp(border, width, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path))
    a = ts.placeholder((3, ts.size(width) if width == "n" else width), name="a")
    s = ts.Schedule(out := blurred(a, border, 1, "out"))
    s[out].vectorize(s[out].split(s[out].axes[1], 8)[1])
    ts.build([a], out, schedule=s)
    (dump,) = tmp_path.glob("*/*-partition.txt")
    stores = re.findall(r"out\[.* = .*", dump.read_text())
    assert any(not re.search(r"min|max|where|if|_\d", line) for line in stores)


@pytest.mark.parametrize(("dtype", "rows"), [("int32", 5), ("int8", 128)])
def test_a_bounded_displacement_needs_a_few_rows_unless_it_can_wrap(dtype, rows):
    a, flow = ts.placeholder((200, 9), "int32"), ts.placeholder((200, 9), dtype)
    p = ts.compute(a.shape, lambda y, x: a[y, x] * 2, name="p")

    def moved(m, y, by):
        at = (y.astype(dtype) + m.minimum(m.maximum(by, -2), 2)).astype("int32")
        return m.minimum(m.maximum(at, 0), 199)

    s = ts.Schedule(o := ts.compute(a.shape, lambda y, x: p[moved(ts, y, flow[y, x]), x]))
    s[p].compute_at(s[o], s[o].axes[0])
    assert f"p: int32[{rows}, 9]" in str(s)
    x, by = np.random.default_rng(0).integers(-9, 9, (2, 200, 9), "int32")
    wanted = np.take_along_axis(2 * x, moved(np, np.arange(200)[:, None], by.astype(dtype)), 0)
    found = ts.build([a, flow], o, schedule=s, checked=True)(x, by.astype(dtype))
    np.testing.assert_array_equal(found, wanted)


def test_the_printed_nest_says_what_is_computed_again():
    a, at = ts.placeholder(50), ts.placeholder(50, "int32")
    p = ts.compute(50, lambda i: a[i] * 2, name="p")
    s = ts.Schedule(o := ts.compute(50, lambda i: p[at[i]], name="o"))
    s[p].compute_at(s[o], *s[o].axes)
    assert "p: float32[50]  # all of it, again in each iteration" in str(s)


def random_chain(seed):
    """Stencils that may halve or double a side, attached in the tiles of the last one."""
    rng = random.Random(seed)
    x = np.random.default_rng(seed).integers(9, size=rng.choices(range(16, 70), k=2), dtype="i4")
    is_sized = seed % 4 == 0
    a = ts.placeholder((ts.size("h"), ts.size("w")) if is_sized else x.shape, "int32")
    stages, wanted = [a], x
    for _ in range(rng.randint(2, 3)):
        border, axis = "clamp" if is_sized else rng.choice([*BORDERS]), rng.randrange(2)
        scale, length = rng.choice(
            [(lambda i: i, lambda n: n)] * 3
            + [(lambda i: 2 * i, lambda n: n // 2), (lambda i: i // 2, lambda n: 2 * n)]
        )
        taps = rng.sample(range(-3, 4), rng.randint(1, 3))
        size = length(stages[-1].shape[axis])
        stages.append(blurred(stages[-1], border, axis, "stage", taps, scale, size))
        wanted = expected(wanted, border, axis, taps, scale, length(wanted.shape[axis]))
    s = ts.Schedule(last := stages[-1])
    loops = s[last].tile(*s[last].axes, rng.choice([1, 3, 8, 16]), rng.choice([4, 8, 13, 32]))
    depth = rng.randrange(3)
    for stage in stages[-2:0:-1]:
        depth = rng.randint(0, depth)
        s[stage].compute_at(s[last], loops[depth])
        s[stage].store_at(s[last], loops[rng.randint(0, depth)])
        if rng.random() < 0.6:
            s[stage].vectorize(s[stage].split(s[stage].axes[1], 8)[1])
    s[last].vectorize(loops[3])
    return ts.build([a], last, schedule=s, checked=seed % 3 == 0)(x), wanted, str(s)


@pytest.mark.parametrize("seed", range(16))
def test_random_chains(seed):
    found, wanted, printed = random_chain(seed)
    np.testing.assert_array_equal(found, wanted)
    names = re.findall(r"for (\S+) in", printed)
    assert all(a != b for a, b in itertools.combinations(names, 2))
