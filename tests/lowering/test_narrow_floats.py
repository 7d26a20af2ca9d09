"""Conversions written as bit arithmetic round as NumPy and ml_dtypes do."""

import numpy as np
import pytest

from tensorsched.ir import make
from tensorsched.ir.expr import Op, Var
from tensorsched.ir.types import BFLOAT16, ELEMENT_TYPES, FLOAT16, FLOAT32, FLOAT64
from tensorsched.ir.walk import postorder
from tensorsched.language.interpret import interpret
from tensorsched.lowering.narrow_floats import widen_narrow_floats
from tensorsched.target import resolve_target

pytestmark = [
    pytest.mark.parametrize("narrow", [FLOAT16, BFLOAT16], ids=str),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def every(narrow):
    return np.arange(2**16, dtype="uint16").view(narrow.numpy)


def widened(expr, env):
    (result,) = widen_narrow_floats([expr], resolve_target("cpu:x86-64"))
    for node in postorder([result]):
        if isinstance(node, Op) and node.name not in ("bitcast", "select"):
            assert not {FLOAT16, BFLOAT16} & {node.dtype, node.args[0].dtype}
    return interpret([result], env)[0]


def assert_same(got, wanted):
    assert got.dtype == wanted.dtype
    numbers = wanted == wanted
    np.testing.assert_array_equal(got == got, numbers)
    assert got[numbers].tobytes() == wanted[numbers].tobytes()


def assert_unchanged(expr, env):
    assert_same(widened(expr, env), interpret([expr], env)[0])


def test_every_value_converts_to_every_type(narrow):
    x = Var("x", dtype=narrow)
    for dtype in ELEMENT_TYPES.values():
        assert_unchanged(make.cast(x, dtype), {x: every(narrow)})


@pytest.mark.parametrize("wide", [FLOAT32, FLOAT64], ids=str)
def test_floats_round_once_to_the_nearest_and_ties_to_even(narrow, wide):
    infinity = int(np.array(np.inf, narrow.numpy).view("uint16"))
    codes = np.arange(infinity, dtype="uint16")
    low = codes.view(narrow.numpy).astype("float64")
    ties = (low + np.append(np.diff(low), low[-1] - low[-2]) / 2).astype(wide.numpy)
    x = Var("x", dtype=wide)
    for values, wanted in [
        (low, codes),
        (np.nextafter(ties, 0), codes),
        (ties, codes + codes % 2),
        (np.nextafter(ties, np.inf), codes + 1),
        (np.array([np.inf, np.finfo(wide.numpy).max]), np.uint16([infinity, infinity])),
    ]:
        assert_same(widened(make.cast(x, narrow), {x: values}), wanted.view(narrow.numpy))
        assert_same(widened(make.cast(x, narrow), {x: -values}), -wanted.view(narrow.numpy))
    payloads = np.array([np.inf, -np.inf], wide.numpy).view(f"uint{wide.bits}") + 1
    assert np.isnan(widened(make.cast(x, narrow), {x: payloads.view(wide.numpy)})).all()


def test_integers_round_once(narrow):
    x = Var("x", dtype=ELEMENT_TYPES["int64"])
    for power in range(12, 15 if narrow is FLOAT16 else 63):
        step = 2**power >> (10 if narrow is FLOAT16 else 7)
        values = np.array([-1, 0, 1]) + (2**power + step // 2)
        wanted = np.array([2**power, 2**power, 2**power + step], "float64").astype(narrow.numpy)
        assert_same(widened(make.cast(x, narrow), {x: values}), wanted)
        assert_same(widened(make.cast(x, narrow), {x: -values}), -wanted)


@pytest.mark.parametrize("name", ["add", "mul", "div", "mod", "lt", "ne"])
def test_each_operator_rounds_its_own_result(narrow, name):
    a, b = Var("a", dtype=narrow), Var("b", dtype=narrow)
    env = {a: every(narrow), b: np.random.default_rng(0).permutation(every(narrow))}
    assert_unchanged(make.op(name, make.op("sub", a, b), make.op("sqrt", b)), env)
