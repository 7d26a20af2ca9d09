import numpy as np
import pytest

import tensorsched as ts
from tensorsched import ops


@pytest.mark.parametrize("axes", [None, (1, 2, 0), (0, -1, 1)])
def test_transpose(check, normal, axes):
    x = normal(2, 3, 5)
    check(x.transpose(axes), ops.transpose, x, axes)


@pytest.mark.parametrize(
    ("old", "new"),
    [((4, 6), (3, 8)), ((2, 3, 4), -1), ((12,), (2, -1, 3)), ((1, 1), ()), ((3, 0), (-1, 5))],
)
def test_reshape(check, normal, old, new):
    x = normal(*old)
    check(x.reshape(new), ops.reshape, x, new)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("width", [2, (0, 9), [(1, 2), (3, 0), (0, 0)]])
def test_pad(check, normal, mode, width):
    x = normal(4, 1, 3)
    check(np.pad(x, width, mode), ops.pad, x, width, mode=mode)


@pytest.mark.parametrize(("dtype", "fill"), [("bool", 1), ("uint8", 255), ("float16", -np.inf)])
def test_pad_fills_in_the_tensors_type(check, dtype, fill):
    check([fill, 0, fill], ops.pad, np.zeros(1, dtype), 1, constant_values=fill, dtype=dtype)


def test_pad_of_an_empty_tensor(check):
    check([7, 7], ops.pad, np.zeros(0, np.float32), 1, constant_values=7)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda x: ops.transpose(x, (0, 0)), "each of 2 once"),
        (lambda x: ops.transpose(x, (0, 2)), "no such axis"),
        (lambda x: ops.reshape(x, (4, -1)), "cannot put"),
        (lambda x: ops.reshape(x, (-1, -1)), "cannot put"),
        (lambda x: ops.pad(x, -1), "at least 0"),
        (lambda x: ops.pad(x, (1, 2, 3)), "one value or 2"),
        (lambda x: ops.pad(x, 1, mode="mean"), "'constant', 'edge'"),
        (lambda x: ops.pad(x, 1, constant_values=0.5), "one int8 number"),
        (lambda x: ops.pad(x, 1, constant_values=300), "does not fit in int8"),
        (lambda x: ops.pad(ts.placeholder(0), 1, mode="edge"), "empty axis"),
    ],
)
def test_bad_arguments(declare, message):
    with pytest.raises(ts.ComputeError, match=message):
        declare(ts.placeholder((2, 3), "int8"))
