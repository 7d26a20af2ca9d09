"""The expansions of division, power and shifts mean what the operators mean."""

import numpy as np
import pytest

from tensorsched.ir import make
from tensorsched.ir.expr import Const, Var, is_op
from tensorsched.ir.types import ELEMENT_TYPES, FLOAT32, FLOAT64
from tensorsched.ir.walk import postorder
from tensorsched.language.interpret import interpret
from tensorsched.lowering.arithmetic import expand_arithmetic
from tensorsched.target import resolve_target

INTEGERS = [dtype for dtype in ELEMENT_TYPES.values() if dtype.is_integer]
FLOATS = [0.0, -0.0, 0.1, -0.1, 1.0, -1.0, 2.5, -7.0, 1e-42, 3e19, -1e30, np.inf, -np.inf, np.nan]


def awkward_integers(dtype):
    ends = [dtype.lowest, dtype.lowest + 1, dtype.highest - 1, dtype.highest, dtype.bits]
    return sorted({dtype.convert(n) for n in [*range(-9, 10), 15, 16, 17, dtype.bits - 1, *ends]})


def before_and_after(name, dtype, values, right):
    a, b = Var("a", dtype=dtype), Var("b", dtype=dtype)
    expr = make.op(name, a, b if right is None else Const(right, dtype))
    (expanded,) = expand_arithmetic([expr], resolve_target("cpu"))
    values = np.array(values, dtype.numpy)
    results = interpret([expr, expanded], {a: values[:, None], b: values})
    return expanded, *np.broadcast_arrays(*results)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("name", ["floordiv", "mod", "pow", "shl", "shr"])
def test_integer_operators(name, dtype):
    values = awkward_integers(dtype)
    for right in [None, *values[::3], 0, 1, 2, 7, dtype.convert(-1)]:
        expanded, wanted, got = before_and_after(name, dtype, values, right)
        assert not any(is_op(node, "floordiv", "mod", "pow") for node in postorder([expanded]))
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", ["floordiv", "mod"])
def test_float_division_keeps_special_values_and_the_sign_of_zero(name, dtype):
    _, wanted, got = before_and_after(name, dtype, FLOATS, None)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4])
def test_small_powers_need_no_pow_and_keep_its_special_values(exponent):
    expanded, _, got = before_and_after("pow", FLOAT32, FLOATS, exponent)
    assert not any(is_op(node, "pow") for node in postorder([expanded]))
    with np.errstate(all="ignore"):
        bases = np.float32(FLOATS).astype("float64")
        wanted = np.power(bases, np.full(len(FLOATS), exponent)).astype("float32")
    got = np.broadcast_to(got, (len(FLOATS), 1)).ravel()
    np.testing.assert_allclose(got, wanted, rtol=3e-7, atol=3e-45)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))
