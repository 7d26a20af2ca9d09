"""Compiled math functions keep their bound. `benchmarks.accuracy` tries every float32."""

import numpy as np
import pytest

from benchmarks.accuracy import BOUND, FUNCTIONS, errors, worst_errors
from tests.fuzz.cases import RUNNING


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_over_the_range_and_on_special_values(name, dtype):
    found = worst_errors(name, dtype, RUNNING, count=20_000, stride=30_011)
    for target, (error, arguments) in zip(RUNNING, found, strict=True):
        assert 0 < error <= BOUND, f"{name}{arguments} on {target}"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_measure_of_error():
    step, least, largest = 2.0**-23, 2.0**-149, float(np.finfo("float32").max)
    got, exact, wanted = np.transpose(
        [
            (1 + 3 * step, 1, 3),
            (1, 1 + step / 4, 0.25),
            (2 * least, 0, 2),
            (np.inf, largest, 1),
            (np.inf, 1e60, 0),
            (np.nan, np.nan, 0),
            (largest, np.inf, np.inf),
            (-0.0, 0, np.inf),
            (np.nan, 1, np.inf),
            (1, np.nan, np.inf),
        ]
    )
    np.testing.assert_array_equal(errors(got.astype("float32"), exact), wanted)
