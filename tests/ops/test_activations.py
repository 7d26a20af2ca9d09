import math

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import ops


def logistic(x):
    return (1 + np.tanh(x / 2)) / 2


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("operator", "options", "formula"),
    [
        (ops.relu, {}, lambda x: np.maximum(x, 0)),
        (ops.leaky_relu, {"negative_slope": 3}, lambda x: np.where(x < 0, 3 * x, x)),
        (ops.sigmoid, {}, logistic),
        (ops.silu, {}, lambda x: x * logistic(x)),
        (ops.gelu, {}, lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2),
        (
            ops.gelu,
            {"approximate": "tanh"},
            lambda x: x * logistic((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
        ),
    ],
)
def test_activation(check, operator, options, formula, dtype):
    x = np.array([*np.linspace(-6, 6, 25), -200, 200, np.nan], dtype)
    with np.errstate(invalid="ignore"):
        check(formula(x.astype(np.float64)), operator, x, dtype=dtype, **options)


def test_relu_keeps_an_integer_type(check):
    check([0, 0, 7], ops.relu, np.int8([-128, 0, 7]), dtype="int8")


def test_the_estimate_of_gelu_keeps_its_digits_in_the_negative_tail():
    x, values = ts.placeholder(3), np.array([-4.0, -6.0, -8.0])
    found = ts.build([x], ops.gelu(x, approximate="tanh"))(values.astype("float32"))
    wanted = values / (1 + np.exp(-((8 / np.pi) ** 0.5 * (values + 0.044715 * values**3))))
    np.testing.assert_allclose(found, wanted, rtol=2e-5)


def test_bad_arguments():
    with pytest.raises(ts.ComputeError, match="'none', 'tanh'"):
        ops.gelu(ts.placeholder(3), approximate=True)
    with pytest.raises(ts.ComputeError, match="sigmoid's input must hold floats"):
        ops.sigmoid(ts.placeholder(3, "int8"))
