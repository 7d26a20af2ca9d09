import numpy as np
import pytest

import tensorsched as ts


@pytest.fixture
def run():
    """`run(declare, *arrays)`: the reference's result for `declare` on placeholders A, B..."""

    def evaluate(declare, *arrays):
        arrays = [np.asarray(each) for each in arrays]
        inputs = [
            ts.placeholder(each.shape, each.dtype, name=name)
            for each, name in zip(arrays, "ABCD", strict=False)
        ]
        return ts.evaluate(inputs, declare(*inputs))(*arrays)

    return evaluate


@pytest.fixture
def mapped(run):
    """`mapped(function, *arrays)`: the function on the elements of arrays of one shape."""

    def evaluate(function, *arrays):
        def declare(*inputs):
            return ts.compute(inputs[0].shape, lambda *i: function(*(x[i] for x in inputs)))

        return run(declare, *arrays)

    return evaluate
