import numpy as np
import pytest

import tensorsched as ts


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, "float32")


@pytest.fixture
def compiled():
    """A function's graph, once its jitted answer is known to be `reference`'s, or its own."""

    def checked(function, *args, reference=None, tolerance=1e-4, **options):
        jitted = ts.jit(function, log=False, **options)
        found, wanted = jitted(*args), (reference or function)(*args)
        pairs = zip(found, wanted, strict=True) if type(wanted) is tuple else [(found, wanted)]
        for one, other in pairs:
            np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
        return jitted.graph(*args)

    return checked


@pytest.fixture
def names():
    """Of each kernel's operators."""
    return lambda graph: [[label.split()[0] for label in kernel] for kernel in graph.kernels]
