import numpy as np
import pytest

import tensorsched as ts
from autotune.measure.inputs import example_inputs
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.tensor import computation_of


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (50, 3)])
def test_inputs_fit_their_declaration_and_follow_the_seed(dtype, shape):
    a = ts.placeholder(shape, dtype)
    computation = computation_of([a], a)
    (first,), (second,) = example_inputs(computation, 1), example_inputs(computation, 1)
    assert (first.shape, first.dtype.name) == (shape, dtype)
    assert np.array_equal(first, second)
    assert first.size < 2 or (first.ctypes.data % 64 == 0 and first.min() < first.max())


def test_indices_cover_the_table_and_stay_inside_it():
    table, rows = ts.placeholder(40), ts.placeholder(2000, "int32")
    gathered = ts.compute(2000, lambda i: table[rows[i]])
    _, indices = example_inputs(computation_of([table, rows], gathered), 0)
    assert set(indices) == set(range(40))
