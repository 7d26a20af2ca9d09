"""ONNX's own tests: each passes, or is refused for the reason that refusals.txt gives."""

import fnmatch
import warnings
from pathlib import Path

import numpy as np
import onnx.backend.base
import onnx.backend.test
import pytest

import tensorsched as ts
from tensorsched.frontends.onnx.values import Unsupported

# The expected values hold rounding errors that the suite's own tolerance does not allow for.
# ONNX Runtime misses them too.
TOLERANCES = {
    "test_dft_inverse": {"atol": 1e-6},  # 1.9e-7 where the exact result is 0
    "test_dft_inverse_opset19": {"atol": 1e-6},
    "test_attention_4d_causal_fp16_expanded": {"rtol": 2e-3},  # two units of float16
}


def refusals():
    """For each pattern of names, what the error must say."""
    found, reason = {}, ""
    for line in Path(__file__).with_name("refusals.txt").read_text().splitlines():
        if line.startswith("  "):
            found[f"test_{line.strip()}"] = reason
        elif not line.startswith("#"):
            reason = line
    return found


class Prepared(onnx.backend.base.BackendRep):
    def __init__(self, model):
        self.model = ts.from_onnx(model, log=False)

    def run(self, inputs):
        results = self.model(*inputs)
        return results if isinstance(results, tuple) else (results,)


class Backend(onnx.backend.base.Backend):
    @classmethod
    def prepare(cls, model, device="CPU", **_):
        return Prepared(model)

    @classmethod
    def supports_device(cls, device):
        return device == "CPU"


class Runner(onnx.backend.test.BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, *args, **options):
        """The original takes each array of a sequence for a sequence, and fails on scalars."""
        if isinstance(outputs, np.ndarray):
            ref_outputs, outputs = [ref_outputs], [outputs]
        for expected, found in zip(ref_outputs, outputs, strict=True):
            assert not isinstance(found, list) or len(found) == len(expected)
        super().assert_similar_outputs(ref_outputs, outputs, *args, **options)


with warnings.catch_warnings(action="ignore"):
    _suite = Runner(Backend, __name__, TOLERANCES).tests
_suite.__test__ = False  # Its tests run through the function below.
NAMES = [
    x.removesuffix("_cpu") for x in dir(_suite) if x.startswith("test_") and x.endswith("_cpu")
]
NAMES = [x for x in NAMES if "bernoulli" not in x]  # These expect the draws of NumPy's generator.
REFUSALS = refusals()
SLOWEST = "test_densenet121", "test_inception_v1", "test_inception_v2"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.long] * (x in SLOWEST)) for x in NAMES]
)
def test_suite(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path))
    run = getattr(_suite(f"{name}_cpu"), f"{name}_cpu")
    reasons = [why for pattern, why in REFUSALS.items() if fnmatch.fnmatchcase(name, pattern)]
    if reasons:
        with pytest.raises(Unsupported, match=reasons[0]):
            run()
    else:
        run()


def test_each_expected_refusal_is_of_some_test():
    assert [pattern for pattern in REFUSALS if not fnmatch.filter(NAMES, pattern)] == []
