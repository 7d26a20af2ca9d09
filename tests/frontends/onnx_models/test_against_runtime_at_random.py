"""A seeded sample of the random graphs."""

import numpy as np
import pytest

import tensorsched as ts
from tests.frontends.onnx_models import random_graphs


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph(seed):
    outcome, details = random_graphs.verdict(seed)
    assert outcome != random_graphs.WRONG, details


def test_an_answer_that_is_a_tenth_off_is_found(monkeypatch):
    def from_onnx(model, **_):
        def run(**inputs):
            results = random_graphs.from_runtime(model, inputs)
            return tuple(np.asarray(y * 1.1 + 1).astype(y.dtype) for y in results)

        return run

    monkeypatch.setattr(ts, "from_onnx", from_onnx)
    outcomes = [random_graphs.verdict(seed)[0] for seed in range(20)]
    assert outcomes.count(random_graphs.WRONG) > 15
