"""The explicit loops and branches, their errors, and the other uses of a function that has them."""

import importlib.util
import math
import traceback

import numpy as np
import pytest

import autotune
import tensorsched as ts
from tensorsched import limits
from tests.frontends.control.cases import A, K, X, assert_agrees, assert_same


def explicit(x, n):
    def trip(i, state):
        return {
            "x": ts.cond(x[i] > 0, np.sin, lambda y: y * 2, state["x"]),
            "sum": state["sum"] + x[:i].sum(),
        }

    state = ts.fori_loop(1, n, trip, {"x": x, "sum": 0.0})
    return state, ts.while_loop(
        lambda pair: pair[0] < 99, lambda pair: (pair[0] * 2, pair[1] + 1), (abs(x[0]), 0)
    )


def test_the_explicit_forms_mean_the_same_in_python():
    jitted = ts.jit(explicit)
    for n in 30, 1, -5:
        assert_agrees(explicit, (X, n), 2, jitted)
    assert len(jitted._entries.loaded()) == 1


def decay(x):
    y = x.copy()
    for i in range(1, x.shape[0]):
        y[i] += 0.5 * y[i - 1] if x[i] > 0 else 1
    return y


def halve(x):
    while x.max() > 1:
        x = x / 2
    return x


def test_one_trace_serves_every_length():
    jitted = ts.jit(decay, dynamic=True)
    for n in 40, 7, 33:
        assert_agrees(decay, [X[:n]], jitted=jitted)
    assert len(jitted._entries.loaded()) == 1
    for n in 0, 1:
        assert_agrees(decay, [X[:n]], jitted=jitted)


def test_the_graph_does_not_grow_with_the_trips():
    sizes = [len(ts.jit(decay).graph(ts.placeholder(n, "float64")).kernels) for n in (99, 10**9)]
    assert sizes[0] == sizes[1]


@pytest.mark.long
def test_threads_share_only_trips_that_keep_to_their_own_rows():
    def rows(a, out, last):
        for i in range(len(a) - 1, 0, -2):
            ordered = np.sort(a[i])
            out[i, :i] = np.cumsum(ordered)[:i] + out[i - last, 0] + a[i, int(ordered[-1] * 9)]

    a = np.random.default_rng(0).random((201, 300))
    for last, is_shared in (0, True), (-2, False):
        jitted, args = ts.jit(rows, static="last"), [a, np.ones((203, 300)), last]
        assert_agrees(rows, args, jitted=jitted)
        has_threads = jitted.graph(*args)._parts[0].target.threads > 1
        assert ("glue.loop0.task" in jitted.graph(*args).source("llvm")) == (
            is_shared and has_threads
        )
    a[100] = 99
    with pytest.raises(IndexError, match="index 891 "):
        jitted(a, np.ones((203, 300)), 0)


@pytest.mark.long
def test_a_long_loop_on_constants_is_compiled():
    def diffuse(scale):
        u = np.zeros(50)
        u[25] = 1
        for _ in range(100_000):
            u[1:-1] = (u[2:] + u[:-2]) / 2
            u[25] = 1
        return u * scale

    jitted = ts.jit(diffuse)
    np.testing.assert_allclose(jitted(2.0)[:26], np.linspace(0, 2, 26))
    assert " = for " in jitted.graph(2.0).source("traced")


def test_an_export_runs_its_loops(tmp_path):
    for function in decay, halve:
        ts.jit(function).export(folder := tmp_path / function.__name__, X)
        assert_same(ts.load(folder)(X * 9), function(X * 9))
    with pytest.raises(ts.Error, match="data decides the shape"):
        ts.jit(lambda x: x[x > 0]).export(tmp_path / "picked", X)


def test_a_gpu_unrolls_what_it_can_and_refuses_the_rest():
    assert_agrees(decay, [X[:18]], 0, ts.jit(decay, target="cuda-sim"))
    for function in halve, lambda x: x[x > 0]:
        with pytest.raises(ts.ComputeError, match="a GPU cannot have a loop that data ends"):
            ts.jit(function, target="cuda-sim")(X)


def test_the_other_views_of_a_graph():
    graph = ts.jit(decay).graph(X[:18])
    assert "glue.loop" in graph.source("asm") and "<svg" in graph.source("svg")
    assert "func.func" in graph.source("stablehlo") and graph.arena_bytes >= 0
    with pytest.raises(ts.Error, match="StableHLO cannot have a loop that data ends"):
        ts.jit(halve).graph(X).source("stablehlo")


def test_a_nan_is_traced_into_a_loop():
    def roots(x):
        for _ in range(20):
            x = np.sqrt(x) - 0.5
        return x

    with pytest.raises(
        FloatingPointError, match=f"test_regions.py:{roots.__code__.co_firstlineno + 2}"
    ):
        ts.jit(roots, debug=True)(abs(X))


@pytest.mark.long
def test_the_kernels_of_a_loop_can_be_profiled_and_tuned(tmp_path):
    def power(a, x):
        while np.abs(x).max() < 1e9:
            x = a @ x
        return x

    jitted, args = ts.jit(power), (np.tile(A, (4, 4)), np.ones((80, 80)))
    assert "matmul" in str(autotune.profile(jitted, *args))
    autotune.tune_model(jitted, *args, seconds=1, log=tmp_path / "log.jsonl")
    assert_agrees(power, args, jitted=jitted)


def past_the_end(x, k):
    for i in range(40):
        x[i] = x[i + k[i]]


def divides(x, k):
    for i in range(40):
        x[i] = 1 / (i - int(k[0]))


def root(x, k):
    for i in range(40):
        x[i] = math.sqrt(x[i])


def raises(x, k):
    for i in range(40):
        if x[i] < 0:
            raise np.linalg.LinAlgError(f"row {i}")


def asserts(x, k):
    for i in range(40):
        k[i] = x[x > i].argmax()


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (past_the_end, IndexError, "out of range"),
        (divides, ZeroDivisionError, r"test_regions.py:\d+"),
        (root, ValueError, "math domain error"),
        (raises, ValueError, r"LinAlgError: row \{i\} \(test_regions.py:\d+\)"),
        (asserts, ValueError, "no element"),
    ],
)
def test_a_call_raises_what_python_does(function, error, text):
    with pytest.raises(error):
        function(X.copy(), K.copy())
    with pytest.raises(error, match=text):
        ts.jit(function)(X.copy(), K.copy())


def appends(x):
    found = []
    while x.sum() < 99:
        found.append(x := x + 1)


def shrinks(x):
    while x.sum() < 99:
        x = x[1:]
    return x


def shares(x):
    y = x if x[0] > 0 else x + 1
    y += 1
    return x * 2


def untraceable(x):
    for _ in range(99):
        x = np.fft.fft(x)


def caught(x):
    try:
        if x[0] > 0:
            raise KeyError
    except KeyError:
        return x


@pytest.mark.parametrize(
    ("function", "line", "text"),
    [
        (appends, 3, "a list is changed inside a loop"),
        (shrinks, 1, r"x is float64\[40\] before a trip .* and float64\[39\] after it"),
        (shares, 3, "may share memory"),
        (untraceable, 2, "fft cannot be traced"),
        (caught, 3, "no `except` can catch it"),
    ],
)
def test_refusals_name_the_users_line(function, line, text):
    with pytest.raises(
        ts.ComputeError,
        match=f"^test_regions.py:{function.__code__.co_firstlineno + line}: .*{text}",
    ):
        ts.jit(function)(X)


def test_pythons_own_errors_keep_their_line_and_happen_after_the_same_effects(capsys):
    def wrong(x):
        for i in range(20):
            print(i, end="")
            x = x + {0: 1, 1: 2}[i]

    with pytest.raises(KeyError) as caught:
        ts.jit(wrong)(X)
    lines = [x.line for x in traceback.extract_tb(caught.tb) if x.filename == __file__]
    assert lines[-1] == "x = x + {0: 1, 1: 2}[i]" and capsys.readouterr().out.startswith("012")


def test_an_endless_recursion_meets_the_limit():
    def down(x):
        return down(x - 1) if x > 0 else x

    with pytest.raises(ts.ComputeError, match=f"nested more than {limits.REGION_DEPTH} deep"):
        ts.jit(down)(5.0)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_that_was_edited_is_not_believed(tmp_path, newline):
    text = "\ufeffdef f(x):\n\n    for _ in range(20):\n        x = x + 1\n    return x\n"
    (path := tmp_path / "edited.py").write_text(text, "utf-8", newline=newline)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    if newline == "\n":
        path.write_text(text.replace("+ 1", "- 1"), "utf-8")
    assert_agrees(module.f, [X], int(newline != "\n"))


def test_a_function_with_no_source_unrolls():
    exec("def f(x):\n    for i in range(20):\n        x = x + i\n    return x", names := {})
    assert_agrees(names["f"], [X], 0)


@pytest.mark.parametrize(
    "write", ["o[1] = x[1]", "o[:] = x[:8]", "o += x[0]", "np.add.at(o, [1], x[0])"]
)
def test_a_function_with_no_source_can_write_into_a_new_array(write):
    text = (
        f"def new():\n    return np.zeros(8)\ndef f(x):\n    o = new()\n    {write}\n    return o"
    )
    exec(text, names := {"np": np})
    assert_agrees(names["f"], [X])


def test_a_shared_loop_after_one_that_takes_a_length_from_data(monkeypatch):
    def sweeps(a, count):
        for _ in range(count):
            for i in range(1, len(a)):
                a[i, : a[i - 1, 0] % 5] += 1
            for i in range(len(a)):
                a[i] = a[i].cumsum() % 7

    monkeypatch.setattr("tensorsched.graph.parallel_loops._cycles", lambda *_: 15_000)
    ours, theirs = (np.arange(40 * 30).reshape(40, 30) for _ in range(2))
    ts.jit(sweeps, log=False)(ours, 2)
    sweeps(theirs, 2)
    np.testing.assert_array_equal(ours, theirs)
