"""Calling a jitted function: arguments, signatures, caches, threads and errors."""

import collections
import copy
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tensorsched.frontends import entries
from tensorsched.graph.compiled import Part

X = np.arange(6, dtype="float32").reshape(2, 3)


def counted(function, **options):
    traces = []

    def traced(*args, **kwargs):
        traces.append(args)
        return function(*args, **kwargs)

    traced.__signature__ = inspect.signature(function)
    return ts.jit(traced, **options), traces


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "w b")

    @ts.jit
    def f(params, *, extra):
        y = params["layers"][0].w + params["layers"][0].b
        return {"y": [y, Pair(y.sum(), None)], "same": extra, "text": "ok", "table": X}

    result = f({"layers": [Pair(X, X[0])]}, extra=X)
    assert_array_equal(result["y"][0], X + X[0])
    assert result["y"][1] == Pair(21, None) and type(result["y"][1].w) is np.float32
    assert result["text"] == "ok"
    for name in "same", "table":
        assert_array_equal(result[name], X)
        assert not np.shares_memory(result[name], X)


def test_one_trace_for_each_signature():
    f, traces = counted(lambda x, scale: x * scale)
    for x, scale in (X, 2.0), (X + 1, 3.0), (X[:, ::-1], 0.5), (np.asfortranarray(X), 1.0):
        assert f(x, scale).dtype == np.float32  # a Python number is weak
        assert_array_equal(f(x, scale), x * scale)
    assert len(traces) == 1
    assert f(X, np.float64(2)).dtype == np.float64
    f(X.T, 2.0), f(X, 2), f(X.astype("int8"), 2)
    assert len(traces) == 5


def test_python_arithmetic_stays_weak():
    y, number = ts.jit(lambda x, t: (x / (1 - 0.5**t), t + 1))(X, 2)
    assert y.dtype == np.float32 and number == 3 and type(number) is int
    assert_allclose(y, X / 0.75)


def test_static_arguments():
    f, traces = counted(lambda x, n, flag=False: -x[:n] if flag else x[:n], static="n")
    assert f(X, 1).shape == (1, 3) and f(X, n=2).shape == (2, 3)
    assert_array_equal(f(X, 1, True), -X[:1])
    f(X, 1)
    assert len(traces) == 3
    g = ts.jit(lambda x, c: x * c[0], static=["c"])
    assert [g(X.astype("int8"), (c,)).dtype for c in (1, 1.0)] == [np.int8, np.float64]
    with pytest.raises(TypeError, match="must be hashable, got list"):
        g(X, [1])
    with pytest.raises(ts.Error, match="static names 'm', which is not among: x, n"):
        ts.jit(lambda x, n: x, static="m")


def test_methods_and_nested_calls():
    class Model:
        scale = 3

        @ts.jit(static="self")
        def __call__(self, x):
            return inner(x) * self.scale

    inner = ts.jit(lambda x: x + 1)
    assert_array_equal(Model()(X), (X + 1) * 3)
    assert len(Model.__call__.graph(Model(), X).kernels) == 1


def test_the_cache_is_bounded_and_backed_by_the_disk(monkeypatch):
    monkeypatch.setattr(entries, "_MOST_LOADED", 2)
    f, traces = counted(lambda x: x + 17, dynamic=False)
    for size in 1, 2, 1, 3, 1:
        f(np.zeros(size))
    assert len(traces) == 3
    monkeypatch.setattr(Part, "emitted", None)
    assert_array_equal(f(np.zeros(2)), [17, 17])
    assert len(traces) == 4


def test_cached_code_takes_other_constants():
    for weights in X, X + 1:
        assert_array_equal(ts.jit(lambda x, w=weights: x @ w)(X.T), X.T @ weights)


def test_threads_share_a_function():
    f = ts.jit(lambda a, b: np.tanh(a @ b).T @ a + np.cumsum(a, 0))
    arrays = np.random.default_rng(0).standard_normal((4, 96, 96), "float32")
    with ThreadPoolExecutor(4) as pool:  # The first calls, which compile, race too.
        found = list(pool.map(lambda a: [f(a, a) for _ in range(50)], arrays))
    assert f.graph(arrays[0], arrays[0]).arena_bytes
    for results, a in zip(found, arrays, strict=True):
        assert_allclose(results[0], f.__wrapped__(a, a), atol=1e-3)
        assert all(np.array_equal(each, results[0]) for each in results)


def test_operators_and_own_computations_fuse_with_numpy():
    @ts.jit
    def f(a, b):
        k, shifted = ts.reduce_axis(3), a + 1
        least = ts.compute((2, 2), lambda i, j: ts.min(shifted[i, k] + b[k, j] + b[0, 0], axis=k))
        return ts.ops.relu(least - 4) * 2

    wanted = np.maximum((X[:, :, None] + 1 + X.T + X[0, 0]).min(1) - 4, 0) * 2
    assert_array_equal(f(X, X.T), wanted)
    assert len(f.graph(X, X.T).kernels) == 1


def test_arguments_change_in_place():
    @ts.jit
    def step(weights, gradient):
        weights -= 0.5 * gradient
        weights[0, ::2] = 9

    weights = np.ones((2, 6), "float32")
    assert step(weights[:, :3], X) is None
    assert_array_equal(weights[:, :4], [[9, 0.5, 9, 1], [-0.5, -1, -1.5, 1]])
    with pytest.raises(ValueError, match="shares memory"):
        step(weights[:, :3], weights[:, 1:4])
    with pytest.raises(ValueError, match="read-only"):
        step(np.broadcast_to(X, X.shape), X + 1)


def test_writes_at_picked_places():
    def f(x, labels):
        y = x * 2
        y[np.arange(2), labels] -= 1
        y[[0, 1, 0], [1, 2, 1]] = x[1]  # the last write to a place counts
        y[:, np.array([True, False, False])] += 10
        y[[]] = 5
        return y

    assert_array_equal(ts.jit(f)(X, np.array([-1, 1])), f(X, np.array([-1, 1])))
    with pytest.raises(IndexError, match="index 3"):
        ts.jit(f)(X, np.array([3, 0]))


def test_a_reshape_may_be_changed_once_its_source_is_done_with():
    def f(x):
        y = (x + 1).reshape(3, 2)
        y *= 2
        return y

    assert_array_equal(ts.jit(f)(X), f(X))


def test_an_array_with_no_axes_is_no_scalar():
    def f(x):
        array, scalar = np.where(x[0, 1] > 0, x[0, 1], 1), x[0, 1]
        array += np.int64(1)
        scalar += np.int64(1)
        return array, scalar

    assert [*map(repr, ts.jit(f)(X))] == [*map(repr, f(X))]


def test_writes_reach_through_views_and_not_through_copies():
    def f(x):
        y = x * 2
        copy.deepcopy({"y": y})["y"].fill(9)
        np.sum(x, out=y[1, 1, ...])
        np.einsum("ij->ji", y)[2] = 7
        np.einsum("ij->i", y).fill(9)
        np.atleast_2d(x, y[0])[1][0, 0] = 5
        return y

    assert_array_equal(ts.jit(f)(X), f(X))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint64"])
def test_clip_takes_bounds_beyond_the_type(dtype):
    x = np.array([0, 50, 127], dtype)
    for result in ts.jit(lambda x, a, b: (x.clip(a, b), x.clip(-300, 2**70)))(x, -200, 300):
        assert_array_equal(result, x, strict=True)


def test_a_python_int_to_a_negative_power_is_a_float():
    assert [*map(repr, ts.jit(lambda n: (n**-1, n**2, 2.0**-n))(4))] == ["0.25", "16", "0.0625"]
    with pytest.raises(ts.ComputeError, match="Make the base a float"):
        ts.jit(lambda x: 10 ** -int(x.sum()))(np.ones(3))
    assert ts.jit(lambda n: 10**-n)(3) == 0.001


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("log", "base"), [(np.log2, 2), (np.log10, 10)])
def test_logarithms_of_powers_are_whole(log, base, dtype):
    most = int(log(np.finfo(dtype).max)) - 2
    exponents = np.arange(-most, most)
    powers = np.array([float(base) ** int(n) for n in exponents], dtype)
    assert_array_equal(ts.jit(lambda x: log(x))(powers), exponents)


def test_types_answer_as_numpy_s():
    def f(x):
        assert x.dtype == np.float32 and x.dtype != np.float64 and x.dtype.kind == "f"
        return x * x.dtype.type(2) + np.ones(3, x.dtype) + np.full(3, 2, x.dtype, like=x)

    assert_array_equal(ts.jit(f)(X), f(X))


@pytest.mark.parametrize(
    "name",
    [
        "sinh",
        "cosh",
        "tan",
        "exp2",
        "log2",
        "log10",
        "sign",
        "reciprocal",
        "isinf",
        "isfinite",
        "round",
    ],
)
def test_functions_at_special_values(name):
    x = np.array([0, -0.0, 1e-20, -0.3, 1, 2.5, 50, -89, 200, np.inf, -np.inf, np.nan], "float32")
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x)
    assert_allclose(ts.jit(lambda x: getattr(np, name)(x))(x), wanted, rtol=1e-6)


def test_bad_indices_name_their_own_gather():
    f = ts.jit(lambda a, b, i, j: (a[i] + 1, b[j].sum()))
    a, b, good, bad = np.zeros(3), np.zeros(5), np.array([1, -1]), np.array([0, 7])
    with pytest.raises(IndexError, match=r"index 7 .* of a, which has size 3"):
        f(a, b, bad, good)
    with pytest.raises(IndexError, match=r"index 7 .* of b, which has size 5"):
        f(a, b, good, bad)


def into_numpy(x):
    return np.add(x, 1, out=X)


def stale_reshape(x):
    return (y := x.T + 1).reshape(-1).__iadd__(1) + y.sum()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: sorted([x.sum(), x.max()]), "cannot branch on it here. Use ts.cond"),
        (lambda x: x if x.sum() > 0 else x[0], r"may be float.*\[2, 3\] or float.*\[3\]"),
        (lambda x: np.fft.fft(x), "numpy.fft.fft cannot be traced"),
        (lambda x: np.spacing(x), "the ufunc spacing cannot be traced"),
        (lambda x: np.stack([x], casting="no"), "unexpected keyword argument 'casting'"),
        (lambda x: [*map(np.asarray, [x])], "Leave out np.asarray"),
        (lambda x: complex(x[0, 0]), "no Python number"),
        (lambda x: x.tolist(), "tolist cannot be traced"),
        (lambda x: x + x.T, r"shapes \(2, 3\), \(3, 2\) do not broadcast"),
        (into_numpy, "from outside the function"),
        (stale_reshape, "may share memory"),
    ],
)
def test_errors_are_at_the_users_line(function, message):
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    with pytest.raises(ts.ComputeError, match=f"^test_jit.py:{line}: .*{message}"):
        ts.jit(function)(X)
    assert type(ts.placeholder(1)) is ts.Tensor  # Tracing has ended.


@pytest.mark.parametrize("value", [object(), np.ma.masked_array(X), ts.placeholder(1)])
def test_other_objects_are_refused(value):
    with pytest.raises(TypeError, match=f"got {type(value).__name__}.*static="):
        ts.jit(lambda x: x)(value)


def test_importing_the_package_loads_no_graph_code():
    code = "import sys, tensorsched; sys.exit('tensorsched.graph' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_inverse_functions_are_within_a_few_units(dtype):
    ufuncs = np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh
    info, near = np.finfo(dtype), np.geomspace(1e-15, 1, 500)
    edges = [0, np.inf, np.nan, info.max, info.smallest_subnormal]
    sizes = [edges, np.linspace(0, 3, 3000), np.geomspace(1e-30, 1e30, 999), 1 - near, 1 + near]
    x = np.concatenate(sizes).astype(dtype)
    x = np.concatenate([x, -x])
    for ufunc, found in zip(ufuncs, ts.jit(lambda x: [f(x) for f in ufuncs])(x), strict=True):
        with np.errstate(all="ignore"):
            wanted = ufunc(x.astype("float64")).astype(dtype)
        np.testing.assert_allclose(found, wanted, 4 * info.eps, info.smallest_subnormal)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
def test_fmod_takes_the_sign_of_the_dividend(dtype):
    a = np.array([-128, -7, -6, 0, 7, 127]).astype(dtype)
    with np.errstate(all="ignore"):
        wanted = np.fmod(a[:, None], a)
    np.testing.assert_array_equal(ts.jit(lambda a: np.fmod(a[:, None], a))(a), wanted, strict=True)


def test_a_long_list_is_told_apart_by_any_one_item():
    last = ts.jit(lambda items: items[-1] + items[0], dynamic=False)
    others = [np.ones((), "int8")] * 20
    items = np.ones((1, 2), "int8"), np.ones((2, 1), "int8"), np.ones((2, 1), "uint8"), 2.0
    for item in items * 2:
        np.testing.assert_array_equal(last([*others, item]), item + others[0], strict=True)
    with pytest.raises(TypeError, match="MaskedArray"):
        last([*others, np.ma.ones((1, 2), "int8")])
