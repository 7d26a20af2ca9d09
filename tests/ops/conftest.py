import numpy as np
import pytest

import tensorsched as ts
from tensorsched.language.tensor import computation_of

TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="float32": rng.standard_normal(shape).astype(dtype)


@pytest.fixture(params=["evaluate", "build"])
def check(request):
    """`check(expected, operator, *args, **options)`, where each array becomes an input."""

    def compare(expected, operator, *args, dtype="float32", **options):
        inputs, arrays = [], []

        def declared(value):
            if not isinstance(value, np.ndarray):
                return value
            inputs.append(ts.placeholder(value.shape, value.dtype))
            arrays.append(value)
            return inputs[-1]

        output = operator(*map(declared, args), **{k: declared(v) for k, v in options.items()})
        result = getattr(ts, request.param)(inputs, output)(*arrays)
        assert (result.shape, result.dtype.name) == (np.shape(expected), dtype)
        if dtype in TOLERANCES:
            wide = [np.asarray(each).astype(np.float64) for each in (result, expected)]
            np.testing.assert_allclose(*wide, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
        else:
            np.testing.assert_array_equal(result, expected)

    return compare


@pytest.fixture
def stages():
    """The definitions behind `operator` on inputs of these shapes, by name."""

    def declare(operator, *shapes, **options):
        inputs = [ts.placeholder(shape) for shape in shapes]
        computation = computation_of(inputs, operator(*inputs, **options))
        return {each.name: each for each in computation.definitions}

    return declare
