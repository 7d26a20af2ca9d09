import collections
import functools
import itertools
import pickle
import re

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.gradients import STEPS
from benchmarks.gradients.worker import leaves, our_library
from tensorsched.frontends.transforms.values import with_leaves
from tensorsched.graph.structure import factors_of
from tensorsched.ir.operators import OPERATORS
from tensorsched.language.definition import definitions_of
from tests.transforms import control_programs, pieces, programs

RNG = np.random.default_rng(0)
X = np.float32([-2, -0.5, 0, 1, 3])


def evaluated(function, *arguments):
    """Traces as `ts.jit` does, but runs the graph under the evaluator, which is quicker here."""
    return programs.runner(function, has_sizes=False, is_compiled=False)(*arguments)


def slopes(function, *arguments):
    """The gradient of the sum of a function's elements."""
    return evaluated(ts.grad(lambda *x: function(*x).sum()), *arguments)[0]


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


def test_random_programs():
    seeds = (x for x in range(200, 300) if not re.search(programs.LOOPING, programs.program(x)[0]))
    for seed in itertools.islice(seeds, 12):
        programs.check(seed, is_compiled=False)


@pytest.mark.long
@pytest.mark.parametrize("name", ["simulation", "embedding", "deblurring"])
def test_the_benchmark_s_steps_go_downhill(name):
    """A short step lowers the loss by the square of the gradient's norm, times the step."""
    step = STEPS[name]
    given = step.arguments(np.random.default_rng(0), step.small)
    parameters, *data = with_leaves(given, lambda x: x.astype("d") if x.dtype.kind == "f" else x)
    both = ts.value_and_grad(functools.partial(step.function, our_library()))
    before, gradients = both(parameters, *data)
    rate = 1e-7 * before / sum((each**2).sum() for each in leaves(gradients))
    for each, gradient in zip(leaves(parameters), leaves(gradients), strict=True):
        each -= rate * gradient
    assert 1 - both(parameters, *data)[0] / before == pytest.approx(1e-7, rel=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_more_random_programs(seed):
    programs.check(seed)


@pytest.mark.long
def test_a_random_nest_of_loops():
    assert control_programs.check(0) == "agreed"


def test_every_operator_that_gives_floats_has_a_derivative():
    declarable = (row for row in OPERATORS.values() if not row.is_internal)
    missing = [x.name for x in declarable if "float" in x.signature.kinds and not x.derivative]
    assert missing == ["eq", "ne", "lt", "le"]


def test_containers_positions_and_aux():
    Pair = collections.namedtuple("Pair", "scale shift")

    def loss(p, x, y, power=2):
        fit = x * p["line"].scale + p["line"].shift
        return ((fit - y) ** power).sum(), {"fit": fit}

    p = {"line": Pair(np.float32(2), 1.0), "unused": [np.ones(2), None]}
    (value, aux), (dp, dy) = ts.value_and_grad(loss, (0, -1), has_aux=True)(p, X, X)
    close(value, ((X + 1) ** 2).sum())
    close(aux["fit"], 2 * X + 1)
    close(dp["line"], [(2 * (X + 1) * X).sum(), (2 * (X + 1)).sum()])
    close(dy, -2 * (X + 1))
    assert [type(each) for each in dp["line"]] == [np.float32, float]
    assert dp["unused"][0].tolist() == [0, 0] and dp["unused"][1] is None


def test_an_argument_is_told_apart_from_the_same_array_elsewhere():
    close(evaluated(lambda x: ts.grad(lambda a: (a * x).sum())(x), X)[0], X)
    close(evaluated(lambda x: ts.grad(lambda a, b: (a * b * b).sum())(x, x), X)[0], X * X)
    inner = ts.grad(lambda x: x * ts.grad(lambda y: x + y)(x))
    assert evaluated(inner, np.float32(3))[0] == 1


def test_a_function_may_change_its_argument():
    def loss(x):
        x *= x
        return x.sum()

    found, same = evaluated(lambda x: (ts.grad(loss)(x), x + 0), X)
    close(found, 2 * X)
    close(same, X)


def test_stop_gradient():
    close(slopes(lambda x: x * ts.stop_gradient({"a": x * x})["a"], X), X * X)
    assert ts.stop_gradient(X) is X

    def through_a_new_array(x):
        held = {"copy": np.zeros(5, "float32")}
        held["copy"][:] = x
        return x * ts.stop_gradient(held)["copy"]

    close(slopes(through_a_new_array, X), X)


def test_ties_share():
    x = np.float32([1, 3, 3, 0, 3])
    close(slopes(np.max, x), [0, 1 / 3, 1 / 3, 0, 1 / 3])
    close(slopes(lambda x: np.maximum(x, 1), x), [0.5, 1, 1, 0, 1])
    close(slopes(lambda x: np.minimum(x, 1), x), [0.5, 0, 0, 1, 0])
    close(slopes(ts.ops.relu, x), [1, 1, 1, 0, 1])

    def scattered(x):
        best = x[:2].copy()
        np.maximum.at(best, [1, 1, 0], x[2:])
        return best

    close(slopes(scattered, x), [0, 0.5, 0.5, 0, 1])


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), 0), [0, 0, 0, 0.5, 12**-0.5]),
        (lambda x: np.where(x > 0, x * np.log2(x), x), [1, 1, 1, np.log2(np.e), np.log2(3 * np.e)]),
        (lambda x: np.where(x == 0, 1, np.sin(x) / x).T[2:3], [0, 0, 0, 0, 0]),
        (
            lambda x: np.where(x[:, None] > 0, np.log(x)[:, None] * np.ones(2), 0),
            [0, 0, 0, 2, 2 / 3],
        ),
        (lambda x: np.where(x > 0, np.log(np.stack([x, x])).sum(0), 0), [0, 0, 0, 2, 2 / 3]),
        (lambda x: np.concatenate([x[:3], np.log(x[3:])]), [1, 1, 1, 1, 1 / 3]),
    ],
)
def test_no_nan_comes_from_the_side_not_taken(function, wanted):
    close(slopes(function, X), wanted)


def test_no_nan_comes_from_the_side_not_taken_through_overlapping_windows():
    def f(x):
        windows = np.lib.stride_tricks.sliding_window_view(x, 2)
        return np.where(windows < 0, windows, np.sqrt(windows) * windows)[1:, :-1].sum()

    second = ts.grad(lambda x: ts.grad(f)(x).sum())
    close(evaluated(second, np.float32([-1, 1, 4, -1]))[0], [0, 0.75, 0.375, 0])


def test_products_with_zeros():
    close(slopes(np.prod, X), [0, 0, 3, 0, 0])
    close(slopes(np.cumprod, X), [0.5, -2, 5, 0, 0])
    hessian = evaluated(
        lambda x: ts.grad(lambda x: ts.grad(np.prod)(x)[0])(x), np.float32([0, 0, 5])
    )
    close(hessian[0], [0, 5, 0])


@pytest.mark.parametrize(
    ("function", "at", "wanted"),
    [
        *((each, 0, 1) for each in (np.arctan, np.arcsin, np.arcsinh, np.arctanh, np.sinh, np.abs)),
        *((each, 0, 0) for each in (np.cosh, np.sinc, np.sign, lambda x: x**0, lambda x: x**2.0)),
        *((each, -200, 0) for each in (ts.ops.sigmoid, ts.ops.silu)),
        (lambda x: ts.ops.gelu(x, approximate="tanh"), -200, 0),
        (np.log2, 4, 0.25 / np.log(2)),
        (lambda x: np.logaddexp(0, x), 0, 0.5),
        (lambda x: 0.0**x, 2, 0),
    ],
)
def test_special_points(function, at, wanted):
    close(slopes(function, np.float32([at])), wanted)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: np.interp([0.25, 0.5], [0, 1, 2], x), [1.25, 0.75, 0]),
        (lambda x: np.interp(x + np.arange(3), range(4), [0, 1, 3, 6]), [1, 2, 3]),
        (lambda x: np.gradient([0.0, 1, 4], x + np.arange(3))[1], [0, 2, -2]),
        (np.logaddexp.reduce, [1 / 3] * 3),
        (np.logaddexp2.accumulate, [11 / 6, 5 / 6, 1 / 3]),
    ],
)
def test_a_case_that_is_computed_apart_keeps_its_gradient(function, wanted):
    close(slopes(function, np.zeros(3)), wanted)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sums_of_narrow_floats_are_rounded_once(dtype):
    w = np.ones((1, 1), ts.placeholder((), dtype)._array.dtype.numpy)
    found = slopes(lambda w, x: (x @ w).astype("float32") + w, w, np.repeat(w, 4096, 0))
    assert found.dtype == w.dtype and float(found[0, 0]) == 8192


def test_a_bad_index_raises_even_if_the_value_is_not_needed():
    gradient = ts.grad(lambda table, at: table[at].sum())
    close(gradient(X, np.int32([1, -1, 1])), [0, 2, 0, 0, 1])
    with pytest.raises(IndexError):
        gradient(X, np.int32([1, 5, 1]))


def test_outer_values_are_read_again_unless_the_function_is_jitted():
    def loss(x):
        return x * outer["w"][0]

    outer = {"w": np.ones(1)}
    gradient, frozen, (_, pullback) = ts.grad(loss), ts.grad(ts.jit(loss)), ts.vjp(loss, 1.0)
    assert gradient(1.0) == frozen(1.0) == 1
    outer["w"] += 1
    with pytest.warns(RuntimeWarning, match=r"outer\['w'\] changes"):
        assert gradient(1.0) == 2
    outer = {"w": np.ones(1)}
    assert gradient(1.0) == 1
    outer["w"] += 1
    assert frozen(1.0) == 1 and pullback(1.0) == (1,)
    assert "has changed since ts.vjp" in refused(ts.vmap(pullback), X)


def test_vjp_of_arrays():
    x = X.copy()
    (y, count), pullback, aux = ts.vjp(lambda x: ((x * x, (x > 0).sum()), x + 1), x, has_aux=True)
    x[:] = 0
    close(y, X * X)
    close(aux, X + 1)
    assert count == 2
    close(pullback((np.full(5, 3.0), None))[0], 6 * X)


@pytest.mark.parametrize("is_declared", [False, True])
def test_vjp_of_tensors_can_be_scheduled(is_declared):
    A, B, G = ts.placeholder((6, 4)), ts.placeholder((4, 8)), ts.placeholder((6, 8))
    C, pullback = ts.vjp(ts.ops.matmul(A, B) if is_declared else ts.ops.matmul, A, B)
    _, dB = pullback(G)
    s = ts.Schedule([C, dB])
    s[dB].reorder(*s[dB].reduce_axes, *s[dB].axes)
    s[dB].vectorize(s[dB].axes[1])
    assert len(s._state.plans) == 2
    a, b, g = (RNG.random(x.shape, "float32") for x in (A, B, G))
    close(ts.build([A, B, G], [C, dB], schedule=s)(a, b, g)[1], a.T @ g)


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_convolution_s_gradients_are_sums_of_products(stride):
    x, w = ts.placeholder((2, 4, 9, 9)), ts.placeholder((8, 4, 3, 3))
    y, pullback = ts.vjp(ts.ops.conv(x, w, stride=stride, padding=1), x, w)
    stages = definitions_of([each._array for each in pullback(ts.placeholder(y.shape))])
    assert not any(each.update for each in stages)
    assert {bool(factors_of(each)) for each in stages if each.reduction} == {True}


@pytest.mark.long
def test_one_code_serves_every_size():
    gradient = ts.jit(ts.grad(lambda x: (np.diff(x) ** 2).mean()), dynamic=True)
    for n in 3, 8, 21:
        x = RNG.random(n)
        close(gradient(x), -2 * np.diff(np.pad(np.diff(x), 1)) / (n - 1))
    assert len([*gradient._entries.loaded()]) == 1


def test_a_loop_with_a_traced_number_of_trips():
    power = ts.value_and_grad(lambda x, n: ts.fori_loop(0, n, lambda _, y: y * x, x * 0 + 1))
    for n in 0, 1, 5:
        close(power(np.float32(2), n), (2**n, n * 2.0 ** (n - 1)))


def test_a_loop_over_rows_keeps_only_rows():
    def loss(a):
        a = a.copy()
        for t in range(1, len(a)):
            a[t] += np.tanh(a[t - 1])
        return a[-1].sum()

    text = ts.grad(loss).graph(np.zeros((100, 16), "float32")).source("graph")
    assert "float32[99, 16]" in text and ", 100, 16]" not in text


def test_branches_and_a_loop_that_data_ends():
    def halved(x):
        while x > 1:
            x = x / 2 if x > 4 else x * x / 5
        return x

    gradient = ts.grad(halved)
    close([gradient(np.float32(x)) for x in (0.5, 2, 8.5)], [1, 0.8, 2.125 * 0.4 / 4])


def test_an_inner_loop_reads_what_the_outer_one_keeps():
    def trip(_, state):
        y = 2 * state[0]
        return y, ts.fori_loop(0, 2, lambda _, total: total + y, state[1])

    close(slopes(lambda x: ts.fori_loop(0, 2, trip, (x, x))[1], X), [13] * 5)


def test_a_loop_that_carries_nothing_may_stand_before_another():
    def loss(x):
        for i in range(int(x[0]) + 2):
            assert x[i] < 9
        return ts.fori_loop(0, 2, lambda _, y: y * y, x).sum()

    close(ts.grad(loss)(X), 4 * X**3)


@pytest.mark.long
def test_a_sparse_matrix():
    starts, columns = np.int32([0, 2, 2, 5]), np.int32([0, 3, 1, 3, 2])

    def loss(values, x):
        def element(i, j):
            k = ts.reduce_axis(ends[i + 1] - ends[i], ends[i])
            return ts.sum(values[k] * x[places[k], j], k)

        ends, places = ts.constant(starts), ts.constant(columns)
        return (ts.compute((3, 2), element) ** 2).sum() / 2

    x, dense, rows = RNG.random((4, 2), "float32"), np.zeros((3, 4)), [0, 0, 2, 2, 2]
    dense[rows, columns] = X
    by_values, by_x = ts.grad(loss, (0, 1))(X, x)
    close(by_values, (dense @ x @ x.T)[rows, columns])
    close(by_x, dense.T @ dense @ x)


def test_a_sum_with_an_epilogue_is_computed_once():
    def loss(x):
        k = ts.reduce_axis(5)
        return ts.compute((), lambda: ts.sin(ts.sum(x[k] * x[k], k)))

    both = ts.value_and_grad(loss)
    assert sum(bool(each.reduction) for each in both.graph(X)._graph.definitions) == 1
    value, gradient = evaluated(both, X)
    close(value, np.sin(X @ X))
    close(gradient, np.cos(X @ X) * 2 * X)


def test_a_gradient_can_be_pickled():
    copy = pickle.loads(pickle.dumps(ts.vmap(ts.grad(np.dot, 1), (None, 0))))
    close(evaluated(copy, X, np.ones((2, 5), "float32"))[0], [X, X])


def refused(function, *arguments):
    with pytest.raises(ts.ComputeError) as caught:
        function(*arguments)
    return str(caught.value)


def test_refusals():
    assert "one float scalar" in refused(ts.grad(np.sin), X)
    assert "holds no floats" in refused(ts.grad(np.sum), np.arange(3))
    assert "(result, aux)" in refused(ts.grad(np.sum, has_aux=True), X)
    assert "same shape" in refused(lambda: ts.jit(lambda x: ts.vjp(np.sin, x)[1](x[1:]))(X))
    assert "form of the result" in refused(ts.jit(lambda x: ts.vjp(np.modf, x)[1](x)), X)
    with pytest.raises(TypeError, match="has 1 positional"):
        ts.grad(np.sum, 1)(X)
    with pytest.raises(TypeError, match="takes a function"):
        ts.grad(X)


def test_what_has_no_derivative_is_refused_at_its_line():
    widest = ts.reducer(lambda a, b: ts.sqrt(a * a + b * b), 0)

    def loss(x):
        return ts.update(x, 4, lambda i: (i // 2, x[i]), combine=widest, name="norms").sum()

    line = loss.__code__.co_firstlineno + 1
    assert f"norms (test_gradients.py:{line})" in refused(ts.grad(loss), X)


def test_a_softmax_s_maximum_gets_no_gradient():
    def log_softmax(x):
        shifted = x - x.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

    def has_ties(function):
        gradient = ts.grad(lambda x: np.sin(function(x)).sum())
        return "ties" in gradient.graph(np.zeros((4, 4))).source("graph")

    assert not has_ties(log_softmax) and not has_ties(lambda x: pieces.softmax(x, 0))
    assert not has_ties(lambda x: pieces.log_sum_exp(x, 1))
    assert has_ties(lambda x: np.exp(x - x.max(1)) / np.exp(x - x.max(1)).sum(1, keepdims=True))
    assert has_ties(lambda x: x - x.max(1, keepdims=True))


@pytest.mark.long
def test_mixed_precision_serves_the_backward_products():
    x, w = RNG.standard_normal((2, 16, 16), "float32")
    options = {"passes": {"mixed_precision": True}, "log": False}
    gradient = ts.jit(ts.grad(lambda w, x: np.sin(x @ w / 4).sum(), (0, 1)), **options)
    products = [x for x in gradient.graph(w, x)._graph.definitions if x.reduction]
    assert [{x.dtype.name for x in each.inputs} for each in products] == [{"bfloat16"}] * 3
    found = gradient(w, x)[0]
    assert found.dtype == "float32"
    np.testing.assert_allclose(found, x.T @ np.cos(x @ w / 4) / 4, atol=0.05)
