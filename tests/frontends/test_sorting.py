"""NumPy's sorts, quantiles and functions that put values, traced, agree with NumPy's own."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.frontends.numpy import quantiles
from tensorsched.language.guards import Guards
from tests.frontends.test_functions import arguments, assert_agree, by_numpy, evaluator, function_of

# The arguments are as in test_functions.py.
CASES = """
np.sort(a), np.sort(a, None), a.argsort(0, kind="stable"), np.signbit(np.sort(a, stable=True))
np.partition(v, [1, -1])[1], np.take(v, v.argpartition(2)[2]), np.lexsort((b, a)), np.lexsort(a)
np.median(a, 0), np.median(a, keepdims=True), np.nanmedian(a, 1), np.median(s), np.argsort(s)
np.quantile(w, 0.3), np.percentile(a, [[10, 80]], 0, keepdims=True), np.quantile(w, s / 8)
np.nanquantile(a, 0.4, 1), np.nanpercentile(w, [50, 100]), np.quantile(w, 1)
""".strip().splitlines()
# Each changes `a`.
WRITES = """
a.sort(0); a[1:, ::2].sort(); a[0].partition(range(a.shape[1]))
np.put(a, [0, -1, 5, 0], w); a.T.put(v > 0, 9); np.put(a, [99, -99], s, "wrap")
np.put(a[1:], [99, -99], [1, 2], "clip"); np.put(a, [], w); np.put(a[2, 2, ...], 0, 7)
np.put_along_axis(a, np.argmax(b, 1, keepdims=True), s, 1); np.put_along_axis(a, I, v, 0)
np.putmask(a, b > 0, w); np.putmask(a[0], v, 4)
np.copyto(a[1:], v); np.copyto(a, 3, where=b > 0); np.copyto(a[0], b[:1] / 2, "unsafe", True)
""".strip().splitlines()


def changer_of(statements):
    def change(a, b, v, w, s):
        a = a.copy()
        exec(statements, {"np": np, "I": np.array([[2]])}, locals())
        return a

    return change


@pytest.mark.parametrize("case", CASES)
def test_values_shapes_and_types(case):
    function = function_of(case)
    for args in arguments("float32", (3, 4), special=0.3), arguments("int8", (2, 3)):
        assert_agree(evaluator(function, args)(*args), by_numpy(function, args))


@pytest.mark.parametrize("statements", WRITES)
def test_writes(statements):
    function, args = changer_of(statements), arguments("int16", (3, 4))
    assert_agree(evaluator(function, args)(*args), by_numpy(function, args))


def test_every_method_of_quantile():
    methods = [*quantiles._POSITIONS, *quantiles._WHOLE_POSITIONS]
    function = function_of(f"[np.quantile(v, np.arange(17) / 16, method=m) for m in {methods}]")
    args = arguments("float64", (1, 4))
    assert_agree(evaluator(function, args)(*args), by_numpy(function, args))


def test_one_trace_serves_other_sizes():
    function = function_of("np.argsort(a, stable=True), np.median(v), np.nanquantile(v, 0.3)")
    n, m = ts.size("n"), ts.size("m")
    guards = Guards({n._expr: 4, m._expr: 5}, lambda: "")
    examples = [ts.placeholder(shape, "int8") for shape in ((n, m), (n, m), m, 3)]
    evaluate = evaluator(function, [*examples, np.int8(2)], guards)
    for shape in (1, 1), (2, 300):
        other = Guards({n._expr: shape[0], m._expr: shape[1]}, lambda: "")
        assert all(map(other.holds, guards.conditions))
        args = arguments("int8", shape)
        assert_agree(evaluate(*args), by_numpy(function, args))


def test_a_compiled_function_sorts_and_writes_its_argument():
    @ts.jit
    def change(x, at):
        x.sort()
        np.put(x, at, -1)

    change(x := np.float32([[3, 1], [np.nan, 2]]), np.array([-1]))
    assert x.tolist() == [[1, 3], [2, -1]]
    with pytest.raises(IndexError):
        change(x, np.array([4]))


@pytest.mark.parametrize(
    "statements, error",
    [
        ("np.sort(a, kind='bubble')", ValueError),
        ("np.sort(s)", np.exceptions.AxisError),
        ("np.partition(v, 4)", ValueError),
        ("np.quantile(a, 1.5)", ValueError),
        ("a[0, 0] = np.quantile(v, s)", IndexError),
        ("np.copyto(a, 0.5)", TypeError),
        ("np.putmask(a, v > 0, 1)", ValueError),
        ("np.put(a, -13, 1)", IndexError),
        ("np.copyto(np.zeros(4), v)", ts.ComputeError),
    ],
)
def test_refusals(statements, error):
    args = arguments("int8", (3, 4))
    with pytest.raises(error):
        evaluator(changer_of(statements), args)(*args)
