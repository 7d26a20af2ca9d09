"""NumPy's functions, traced, agree with NumPy's own.

Most are checked through the evaluator, since compiling each would take too long.
"""

import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tensorsched.frontends.numpy import table
from tensorsched.frontends.numpy.tracing import trace, tracing
from tensorsched.frontends.trees import Examples, forms_of
from tensorsched.language.guards import Guards

# a and b are matrices, v is as long as their rows, w has three elements and s is a scalar.
CASES = """
np.arctan2(a, b), np.hypot(a, 2), np.cbrt(a), np.deg2rad(a), np.degrees(a), np.signbit(a)
np.heaviside(a, b), np.logaddexp2(a, b), np.float_power(a, b), np.conj(a), np.fix(a)
np.divmod(a, b), divmod(7, a), np.modf(a), np.sinc(a / 4), np.isposinf(a), np.isneginf(a)
np.nan_to_num(a), np.nan_to_num(a, nan=3, posinf=5, neginf=-1), a.real, a.imag, np.isreal(a)
np.select([a > 1, a < 0], [a, b]), np.select([a > 1, b < 0], [1, 2.5], -1)
np.polyval(w, a), np.polyval([s, 1], a), np.polyval(w, 2.0)
np.isclose(a, b, atol=1), np.isclose(a, a, equal_nan=True), np.isclose(3, a), np.allclose(a, a)
np.array_equal(a, a), np.array_equal(a, a, equal_nan=True), a * np.array_equal(a, v)
np.isin(a, v), np.isin(a, [3, 6], invert=True), np.isin(a, [])
np.nansum(a, 0), np.nanprod(a, 1, keepdims=True), np.nansum(a, initial=2, where=b > 0)
np.nanmean(a), np.nanmean(a, 0, where=b > 0), np.nanvar(a, 0, ddof=2), np.nanstd(a, 1)
np.nanmax(a, 0), np.nanmin(a), np.nanargmax(a), np.nanargmin(a, 1, keepdims=True), np.ptp(a, 0)
np.nanmax(a, 0, initial=1, where=b > 0), np.nancumsum(a, 1), np.nancumprod(a)
a.prod(0, where=v > 0, initial=s), a.max(1, initial=1), a.any(0, where=b > 0), a.all(where=a > 0)
a.mean(0, where=b > 0), a.std(1, ddof=1, where=v > 0), np.var(a, correction=1)
np.var(a, 0, mean=b[:1] * 1.0), np.sum(np.ones(3), where=w > 0)
np.cumulative_sum(v), np.cumulative_prod(a, axis=1, include_initial=True)
np.maximum.accumulate(a), np.fmin.accumulate(a, 1), np.logical_xor.accumulate(a)
np.logaddexp.reduce(a * 1.0, 1), np.bitwise_and.reduce(a > 0), np.add.reduce(a, None, initial=1)
np.divide(a, b, out=np.ones_like(a, "float64"), where=b != 0), np.divmod(a, b, out=(a * 1.0, None))
np.average(a, 1, abs(v * 1.0) + 1, True), np.average(a, (1, 0), np.ones_like(a).T, keepdims=True)
np.average(a, 0, returned=True), np.cov(a), np.cov(v, bias=True), np.cov(a, b, rowvar=False)
np.cov(a[:, :3], fweights=[1, 2, 3], aweights=[0.5, 1, 4], ddof=2), np.corrcoef(v, a)
np.vdot(a, b), np.vecdot(a, v), np.linalg.vecdot(a, b, axis=0), np.kron(a, b), np.kron(w, a)
np.cross(a[:, :3], w), np.linalg.cross(a.T[:3], b.T[:3], axis=0), np.cross(w, [1, 2, 3])
[np.linalg.matrix_power(a @ b.T, n) for n in (0, 1, 5)], np.linalg.multi_dot([v, a.T, b, v])
np.linalg.matmul(a, v), np.linalg.outer(v, w), np.linalg.trace(a, offset=1)
[np.linalg.vector_norm(a, ord=order, axis=1) for order in (0, 1, 2, 3, np.inf, -np.inf)]
[np.linalg.matrix_norm(a, ord=order) for order in ("fro", 1, -1, np.inf, -np.inf)]
np.diag(a, 1), np.diag(a, -9), np.diag(v, 2), np.diagflat(a, -1), np.linalg.diagonal(a[None])
np.eye(*a.shape, 1, a.dtype, like=a), np.identity(v.size, like=a), np.tri(*a.shape, -1, like=a)
np.vander(v), np.vander(v, 3, increasing=True)
np.linspace(s, 9, v.size), np.linspace(a, v, 3, False, axis=-1), np.linspace(s, 9, 1)
np.linspace(s, -9, 5, retstep=True, dtype=int), np.logspace(s, 3, 4, base=2)
np.meshgrid(v, w), np.meshgrid(v, w, a, indexing="ij"), np.meshgrid(v, [1, 2], sparse=True)
np.diff(a, prepend=0), np.diff(a, 2, 0, append=b), np.ediff1d(v, s, w), np.unwrap(a * 2.5)
np.gradient(a), np.gradient(a, 2, s, edge_order=2), np.gradient(v, np.arange(v.size, like=v))
np.gradient(a, np.arange(v.size, like=v) ** 2, axis=1, edge_order=2), np.unwrap(v, period=5)
np.trapezoid(a, dx=0.5, axis=0), np.trapezoid(a, v), np.trapezoid(a, b)
[np.convolve(x, v, mode) for x in (w, [1, 2]) for mode in ("full", "same", "valid")]
[np.correlate(*pair, "same") for pair in ((w, v), (v, w), (w[:2], v))], np.correlate(v, w)
np.append(a, 1), np.append(a, b, 0), np.column_stack([a.T, v]), np.dstack([a, b])
np.block([[a, b], [v, v]]), np.block([v, 1, s]), np.unstack(w), np.broadcast_arrays(a, v, s)
""".strip().splitlines()
if hasattr(np, "matvec"):
    CASES.append("np.matvec(a, v), np.vecmat(v, a.T), np.matvec(a, b)")
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan]


def function_of(case):
    return eval(f"lambda a, b, v, w, s: ({case})")


def arguments(dtype, shape, special=0.0):
    """`special` is the share of the elements that are zeros, infinities and NaNs."""
    rng = np.random.default_rng(shape)

    def values(*shape):
        plain = rng.integers(-6, 7, shape) * (0.75 if "float" in dtype else 1)
        odd = rng.choice(SPECIAL, shape)
        return np.where(rng.random(shape) < special, odd, plain).astype(dtype)

    return values(*shape), values(*shape), values(shape[1]), values(3), np.dtype(dtype).type(2)


def flat(results):
    is_several = isinstance(results, list | tuple)
    return [x for each in results for x in flat(each)] if is_several else [results]


def by_numpy(function, args):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return flat(function(*args))


def evaluator(function, args, guards=None):
    forms = forms_of(args, Examples())
    with tracing():
        graph = trace(lambda *x: flat(function(*x)), forms, "abvws", guards).graph
    return ts.evaluate([*map(ts.Tensor, graph.inputs)], [*map(ts.Tensor, graph.outputs)])


def assert_agree(found, wanted, tolerance=1e-5):
    for n, pair in enumerate(zip(found, wanted, strict=True)):
        assert_allclose(*pair, tolerance, tolerance, err_msg=f"result {n}", strict=True)


@pytest.mark.parametrize("case", CASES)
def test_values_shapes_and_types(case):
    function = function_of(case)
    for args in arguments("float32", (4, 7), special=0.3), arguments("int8", (3, 4)):
        assert_agree(evaluator(function, args)(*args), by_numpy(function, args))


@pytest.mark.parametrize("case", CASES)
def test_one_trace_serves_other_sizes(case):
    function, n, m = function_of(case), ts.size("n"), ts.size("m")
    guards = Guards({n._expr: 4, m._expr: 5}, lambda: "")
    examples = [ts.placeholder(shape, "float64") for shape in ((n, m), (n, m), m, 3)]
    evaluate = evaluator(function, [*examples, np.float64(2)], guards)
    other = Guards({n._expr: 6, m._expr: 9}, lambda: "")
    assert not guards.pinned and all(map(other.holds, guards.conditions))
    args = arguments("float64", (6, 9))
    assert_agree(evaluate(*args), by_numpy(function, args), 1e-10)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(shape):
    function = function_of(
        "np.nansum(a, 0), np.nanmean(a, 1), np.nanvar(a), np.nanmax(a, 0, initial=1), np.diag(v),"
        "a.min(1, initial=s), np.cumulative_sum(a, axis=1, include_initial=True), np.kron(a, w),"
        "np.allclose(a, b), np.trapezoid(a), np.vander(v), np.meshgrid(v, w), np.ediff1d(a),"
        "np.linspace(s, 1, 0), np.isin(w, a), np.maximum.accumulate(a), np.linalg.norm(a)"
    )
    args = arguments("float32", shape)
    assert_agree(evaluator(function, args)(*args), by_numpy(function, args))


def test_compiled_code_for_any_size():
    function = function_of(
        "np.nanmax(a, 1), np.nanvar(v), np.convolve(v, w), np.gradient(v), np.fmin.accumulate(v)"
    )
    jitted = ts.jit(function, dynamic=True)
    for shape in (4, 7), (5, 40):
        args = arguments("float32", shape, special=0.2)
        assert_agree(jitted(*args), by_numpy(function, args))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ufuncs_over_the_whole_range(dtype):
    info, ufuncs = np.finfo(dtype), (np.arctan2, np.hypot, np.cbrt, np.heaviside, np.signbit)
    edges = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    x = np.concatenate([edges, np.geomspace(info.tiny, info.max / 2, 40), np.linspace(0.1, 3, 40)])
    x = np.concatenate([x, -x]).astype(dtype)

    def function(x):
        return [ufunc(*(x[:, None], x)[: ufunc.nin]) for ufunc in ufuncs], np.modf(x)

    for found, wanted in zip(flat(ts.jit(function)(x)), by_numpy(function, [x]), strict=True):
        assert_allclose(found, wanted, 4 * info.eps, info.smallest_subnormal, strict=True)
        assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


def test_whole_results_are_exact():
    n = np.arange(-128, 128)
    found = ts.jit(lambda n: (np.cbrt(n**3), np.hypot(5 * n, 12 * n), np.bitwise_count(n << 50)))(n)
    assert_array_equal(found, [n, 13 * abs(n), np.bitwise_count(n)])


def test_a_running_sum_keeps_a_negative_zero():
    assert np.signbit(ts.jit(np.nancumsum)(np.array([-0.0, -0.0, 0]))).tolist() == [1, 1, 0]


def test_the_position_among_only_nans_is_an_error():
    with pytest.raises(IndexError, match="nanargmax of an all-NaN slice"):
        ts.jit(lambda x: np.nanargmax(x, 1))(np.array([[1, np.nan], [np.nan, np.nan]]))


def test_views_follow_writes_and_copies_do_not():
    def function(a, b, v, w, s):
        a, v = a.copy(), v.copy()
        views = np.diag(a), a.real, np.unstack(a), np.broadcast_arrays(a, v)
        copies = np.meshgrid(v), np.nan_to_num(a), np.block(a), np.append(v, [])
        np.nan_to_num(a, copy=False, nan=7)
        v += 1
        return views, copies

    args = arguments("float32", (3, 4), special=0.7)
    assert_agree(evaluator(function, args)(*args), by_numpy(function, args))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("a.max(where=b > 0)", "Give initial= too"),
        ("a.sum(where=b)", "where= must hold bools"),
        ("np.subtract.reduce(a)", "subtract.reduce cannot be traced"),
        ("np.add(a, b, casting='no')", "unexpected keyword argument 'casting'"),
        ("np.nanvar(a, 0, None, None)", "nanvar cannot be traced with these arguments"),
        ("np.nanmax(a[:0], 0)", "no element"),
        ("np.cumulative_sum(a)", "needs axis="),
        ("np.average(a, weights=v)", "the axes that axis= names"),
        ("np.cov(a, fweights=w)", "one weight for each of its 4 observations"),
        ("np.linalg.matrix_norm(a, ord=2)", "norm of order 2 over 2 axes"),
        ("np.linalg.matrix_power(a @ a.T, -1)", "needs an inverse"),
        ("np.cross(v, v)", "2 or 3 components, got 4"),
        ("np.vecdot(a, v[:1])", "differ along the axis"),
        ("np.gradient(v, w)", "needs 4 coordinates"),
        ("np.gradient(v[:2], edge_order=2)", "more than 2 points"),
        ("np.convolve(v, v[:0])", "not empty"),
        ("np.select([a], [b])", "must hold bools"),
        ("np.block([[a], b])", "nested equally deep"),
        ("np.diag(a).fill(0)", "read-only"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(ts.ComputeError, match=message):
        ts.jit(function_of(case))(*arguments("float32", (3, 4)))


def test_the_table_of_functions_is_current():
    page = (Path(__file__).parents[2] / "docs" / "jit.md").read_text(encoding="utf-8")
    assert f"\n\n{table.text()}\n" in page, f"run: python -m {table.__name__}"


def test_a_view_as_another_type_has_the_same_bits():
    halves = np.uint16([0x3F80, 0xC000, 0x7F80])
    widened = ts.jit(lambda x: (x.astype(np.uint32) << 16).view(np.float32))
    assert widened(halves).tolist() == [1, -2, np.inf]
    with pytest.raises(ts.ComputeError, match="a number of the same width"):
        ts.jit(lambda x: x.view(np.uint8))(halves)

    def written(x):
        bits = x.view(np.int16)
        bits[0] = 1
        return x + 1

    with pytest.raises(ts.ComputeError, match="share"):
        ts.jit(written)(halves)
