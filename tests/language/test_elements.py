"""Operators and functions on every type, against NumPy."""

import itertools
import math
import operator

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tensorsched.ir import make
from tensorsched.ir.expr import Var
from tensorsched.ir.types import ELEMENT_TYPES, FLOAT32, INT8, UINT32
from tensorsched.language.interpret import interpret

pytestmark = pytest.mark.filterwarnings("error")

TYPES = [name for name in ELEMENT_TYPES if name != "bfloat16"]
OPERATORS = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift eq ne lt le gt ge"
BINARY = {name: (getattr(operator, name),) * 2 for name in OPERATORS.split()}
BINARY |= {name: (getattr(ts, name), getattr(np, name)) for name in ("maximum", "minimum")}
EXACT = {name: (getattr(operator, name),) * 2 for name in ("neg", "invert", "abs")}
EXACT |= {
    name: (getattr(ts, name), getattr(np, name))
    for name in ("sqrt", "floor", "ceil", "trunc", "rint", "isnan")
}


def samples(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "float" in dtype:
        return np.array([0, -0.0, 1e-7, 0.5, 1, -1, 2.5, -7.5, 6e4, np.inf, -np.inf, np.nan], dtype)
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 7, 8, 31, 64, -1, -2, -7]).astype(dtype)
    return np.append(small, np.array([info.min, info.max], dtype))


def agree(mapped, ours, numpys, *arrays):
    """The same type and values, or else both refuse."""
    try:
        with np.errstate(all="ignore"):
            expected = numpys(*arrays)
    except (TypeError, OverflowError):
        with pytest.raises(ts.ComputeError, match="astype"):
            mapped(ours, *arrays)
    else:
        assert_array_equal(mapped(ours, *arrays), expected, strict=True)


@pytest.mark.parametrize("name", BINARY)
def test_binary_operators_on_every_pair_of_types(mapped, name):
    for left, right in itertools.product(TYPES, TYPES):
        agree(mapped, *BINARY[name], *np.meshgrid(samples(left), samples(right)))


@pytest.mark.parametrize("name", BINARY)
def test_python_numbers_are_weak_and_numpy_scalars_are_not(mapped, name):
    numbers = [True, 3, -3, 300, 2**63, 2.5, np.float32(2), np.int16(-3)]
    for dtype, n in itertools.product(TYPES, numbers):
        if dtype == "bool" and n == 2**63:
            continue  # NumPy refuses to compare these, and the exact answer is at hand
        ours, numpys = BINARY[name]
        x = samples(dtype)
        agree(mapped, lambda x, f=ours, n=n: f(x, n), lambda x, f=numpys, n=n: f(x, n), x)
        agree(mapped, lambda x, f=ours, n=n: f(n, x), lambda x, f=numpys, n=n: f(n, x), x)


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions_on_every_type(mapped, name):
    for dtype in TYPES:
        agree(mapped, *EXACT[name], samples(dtype))


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf"])
def test_math_functions_are_float64_rounded(mapped, name):
    function = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
    for dtype in TYPES:
        x = samples(dtype)
        with np.errstate(all="ignore"):
            result_type = np.tanh(x).dtype
            expected = function(x.astype(np.float64)).astype(result_type)
        assert_array_equal(mapped(getattr(ts, name), x), expected, strict=True)


def test_float_powers(mapped):
    a, b = np.meshgrid(samples("float32"), samples("float32"))
    with np.errstate(all="ignore"):
        expected = np.power(a, b)
    assert_allclose(mapped(operator.pow, a, b), expected, rtol=3e-7, strict=True)


def test_integer_powers_wrap_and_truncate(mapped):
    base = np.int8([3, 3, 0, 2, 1, -1, -1, 0, -128])
    exponent = np.int8([2, 5, 0, -1, -5, -3, -128, -1, -1])
    assert_array_equal(mapped(ts.pow, base, exponent), [9, -13, 1, 0, 1, -1, 1, 0, 0])
    assert mapped(ts.pow, np.uint8([3]), np.uint8([255])) == pow(3, 255, 256)


def test_integer_division_never_traps(mapped):
    a, b = np.int64([7, 8, 9, -(2**63)]), np.int64([2, 0, 3, -1])
    assert_array_equal(mapped(operator.floordiv, a, b), [3, 0, 3, -(2**63)])
    assert_array_equal(mapped(operator.mod, a, b), [1, 0, 0, 0])


@pytest.mark.parametrize("source", ELEMENT_TYPES)
def test_casts_wrap_or_saturate(mapped, source):
    x = samples(source)
    if source in ("float32", "float64"):
        x = np.append(x, np.array([2.0**31, 2.0**63, -(2.0**63), 2.0**64, -1e30, 1e19], source))
    for target in TYPES:
        with np.errstate(all="ignore"):
            expected = x.astype(target)
        if "float" in source and "int" in target:
            low, high = np.iinfo(target).min, np.iinfo(target).max
            held = [0 if v != v else int(min(max(v, low), high)) for v in map(float, x)]
            expected = np.array(held, target)
        assert_array_equal(mapped(lambda v, t=target: v.astype(t), x), expected, strict=True)
        if source != "bfloat16":
            folded = mapped(lambda _, t=target: [ts.where(True, v, v).astype(t) for v in x], 0)
            assert_array_equal(folded, expected, strict=True)


def test_a_cast_is_never_elided(mapped):
    assert mapped(lambda v: v.astype("int8").astype("int32"), np.int32([300])) == 44
    assert mapped(lambda v: v.astype("float16").astype("float32"), np.float32([2049])) == 2048


def test_bfloat16_rounds_after_each_operator_and_promotes(mapped):
    x = np.array([256, np.nan], bfloat16)
    assert_array_equal(mapped(lambda v: v + 1 + 1, x).astype(float), [256, np.nan])
    assert_array_equal(mapped(lambda v: v < 300, x), [True, False])
    wider = {"int8": "bfloat16", "float16": "float32", "int16": "float32", "int64": "float64"}
    for other, expected in wider.items():
        assert mapped(operator.mul, x, np.ones(2, other)).dtype == expected


def test_where_promotes_its_sides_and_tests_any_type(mapped):
    c, a, b = np.float32([0, np.nan, -2]), np.int8([1, 2, 3]), np.uint8([4, 5, 200])
    assert_array_equal(mapped(ts.where, c, a, b), np.where(c, a, b), strict=True)


@pytest.mark.parametrize(
    "formula",
    [
        lambda i: (i - 3) // 4,
        lambda i: (i - 3) % 4,
        lambda i: (i - 3) // -4 * 10 + (i - 3) % -4,
        lambda i: 20 // (i - 3) + i // 0 + i % 0,
        lambda i: abs(i - 5) * ~i + -i,
        lambda i: ((i - 3) >> 1) + (i << 3) + ((i - 3) & 3) + (i | 2) + (i ^ 5),
        lambda i: i * 2**55 * 2**7 + i**2,
        lambda i: (i == 3) | (i != 5) & ~(i * i > 9),
        lambda i: i / 4,
    ],
)
def test_indices_are_int64(run, formula):
    with np.errstate(all="ignore"):
        expected = formula(np.arange(8))
    assert_array_equal(run(lambda: ts.compute(8, formula)), expected, strict=True)


def test_indices_are_weak(run):
    x = np.int8([100, 127, 127])
    assert_array_equal(run(lambda A: ts.compute(3, lambda i: A[i] + i), x), [100, -128, -127])
    assert run(lambda A: ts.compute(3, lambda i: A[i] * (i / 2)), np.float32(x)).dtype == "float32"


def test_operators_that_only_lowering_makes():
    a, b, x = Var("a", dtype=INT8), Var("b", dtype=INT8), Var("x", dtype=FLOAT32)
    exprs = [make.op("quot", a, b), make.op("rem", a, b), make.op("muladd", a, b, b)]
    found = interpret(exprs, {a: [7, -7, -128], b: [-2, 2, 3]})
    assert_array_equal(found, [[-3, -3, -42], [1, -1, -2], [-16, -12, -125]])
    exprs = [make.bitcast(x, UINT32), make.op("copysign", x, make.op("neg", x))]
    assert interpret(exprs, {x: 1.0}) == (0x3F800000, -1)
