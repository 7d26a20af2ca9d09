"""A jitted function that meets several shapes compiles for all of them at once, or says why not."""

import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import tensorsched as ts
from tensorsched.frontends.jit import Jitted

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROWS = 4, 9, 1, 33, 6, 2


def values(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


W = values(8, 20)


@pytest.fixture
def traces(monkeypatch):
    made, new_entry = [], Jitted._new_entry
    monkeypatch.setattr(Jitted, "_new_entry", lambda *given: made.append(0) or new_entry(*given))
    return made


def assert_agrees(function, shapes, **options):
    jitted = ts.jit(function, **options)
    for shape in shapes:
        x = values(*shape)
        assert_allclose(jitted(x), function(x), atol=1e-4, rtol=1e-4, strict=True)


FUNCTIONS = {
    "dense": lambda x: np.tanh(x @ W),
    "variance": lambda x: x.var(0) + x.mean(),
    "reshape": lambda x: x.reshape(-1, 4).sum(0) / x.shape[0],
    "join": lambda x: np.concatenate([x, x[::-1] * 2]),
    "difference": lambda x: x[1:] - x[:-1],
    "last sum": lambda x: np.cumsum(x, 0)[-1],
    "positions": lambda x: x[np.arange(x.shape[0] - 1, -1, -2, like=x)] * np.arange(8, like=x),
    "triangle": lambda x: np.tril(x @ x.T),
    "windows": lambda x: sliding_window_view(np.pad(x, 1), (3, 2), (0, 1)).sum((2, 3)),
    "halves": lambda x: np.concatenate(np.array_split(x, 2)[::-1]),
    "roll": lambda x: np.roll(x, x.shape[0] // 2, 0),
    "type": lambda x: x * (2 if isinstance(x.shape[0], int) else 3) * x.shape[0] ** -1,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_second_shape_compiles_for_all(name, traces):
    assert_agrees(FUNCTIONS[name], [(n, 8) for n in ROWS])
    assert len(traces) == 2


@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (False, 3)])
def test_the_option(dynamic, count, traces):
    assert_agrees(lambda x: x.sum(1) + 1, [(2, 3), (5, 3), (4, 7)], dynamic=dynamic)
    assert len(traces) == count


def test_shape_arithmetic_gives_python_numbers():
    f = ts.jit(lambda x: (x.shape, x.size / 2), dynamic=True)
    assert [f(values(n, 3)) for n in (2, 5)] == [((2, 3), 3.0), ((5, 3), 7.5)]


def test_a_branch_on_a_size_takes_one_trace_for_each_side(traces):
    assert_agrees(lambda x: x + 1 if x.shape[0] > 5 else x - 1, [(n,) for n in (*ROWS, 5, 50)])
    assert len(traces) == 3


def test_broadcasting_sizes_of_one():
    f = ts.jit(np.add)
    for n, m in (3, 3), (5, 5), (1, 4), (6, 1), (0, 1), (7, 7):
        assert_allclose(f(values(n), values(m)), values(n) + values(m))
    with pytest.raises(ts.ComputeError, match=r"\(2,\).*\(3,\)"):
        f(values(2), values(3))


def test_one_warning_names_the_line_that_needs_a_number():
    def total(x):
        return np.stack([x[n] for n in range(x.shape[0])])

    line = total.__code__.co_firstlineno + 1
    with pytest.warns(RuntimeWarning, match=f"test_sizes.py:{line} needs the number") as seen:
        assert_agrees(total, [(n, 2) for n in (2, 3, 4, 5)])
    assert [each.filename for each in seen] == [__file__]


def test_a_graph_has_the_shapes_that_it_is_given():
    f = ts.jit(lambda x: np.exp(x) @ W)
    f(values(2, 8)), f(values(3, 8))
    assert "3x20" in f.graph(values(3, 8)).source("stablehlo")
    with pytest.raises(ts.Error, match="fixed shapes"):
        f.graph(ts.placeholder((ts.size("n"), 8))).source("stablehlo")


def test_when_one_axis_after_another_changes_all_become_sizes(traces):
    f = ts.jit(lambda xs: sum(x.shape[0] for x in xs))
    for step in range(8):
        lengths = [2 + n * (n <= step) for n in range(8)]
        assert f([*map(np.ones, lengths)]) == sum(lengths)
    assert len(traces) == 6


@pytest.mark.parametrize(
    "scale", [lambda n: n**5, lambda n: 2 ** min(n, 70), lambda n: (n > 2) + (n > 3)]
)
def test_arithmetic_on_sizes_is_pythons(scale):
    function = ts.jit(lambda x: x[:1] * scale(x.shape[0]), dynamic=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*needs the number")
        for n in 5, 63, 60_000:
            assert_allclose(function(np.ones(n)), [float(scale(n))])


def test_a_negative_extent_is_refused_as_in_numpy():
    function = ts.jit(lambda x: np.zeros_like(x, shape=x.shape[0] - 2), dynamic=True)
    assert function(np.ones(5)).shape == (3,)
    with pytest.raises(ts.ComputeError, match="at least 0"):
        function(np.ones(1))


def test_a_slice_serves_the_size_that_it_just_fits(traces):
    function = ts.jit(lambda x: x[:512] * 2, dynamic=True)
    assert [function(np.ones(n)).sum() for n in (9, 512)] == [18, 1024]
    assert len(traces) == 1


def test_declared_axes_are_sizes_from_the_first_call():
    traces, n = [], ts.size("n", most=50)

    @ts.jit(dynamic={"x": {0: n}, "pair": {-1: n}})
    def f(x, pair):
        traces.append(x.shape)
        return x.sum(1) + pair[0] * pair[1]

    for rows in 4, 1, 9, 0:
        x, y = np.ones((rows, 3)), np.full(rows, 2.0)
        assert f(x, (y, y)).tolist() == [7] * rows
    assert [str(shape) for shape in traces] == ["(n, 3)"]
    with pytest.raises(ValueError, match="n is 2 in x and 3 in pair"):
        f(np.ones((2, 3)), (np.ones(3), np.ones(3)))
    with pytest.raises(ValueError, match="its most is 50"):
        f(np.ones((51, 3)), (np.ones(51), np.ones(51)))


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({"y": {0: ts.size("n")}}, "dynamic names 'y', which is not among: x"),
        ({"x": {0: 5}}, "Map the numbers of axes to plain sizes"),
        ({"x": [0]}, "Map names to axes"),
        ({"x": {1: ts.size("n")}}, r"axis 1 of x, of shape \(2,\)"),
    ],
)
def test_bad_declarations_of_axes(dynamic, message):
    with pytest.raises((ts.Error, ValueError), match=message):
        ts.jit(lambda x: x + 1, dynamic=dynamic)(np.ones(2))
