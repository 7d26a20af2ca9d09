"""A seeded sample of what `python -m tests.frontends.pytorch.opinfo` runs."""

import random
from collections import Counter

import pytest
import torch

from tensorsched.frontends.torch.operators.table import LOWERINGS
from tests.frontends.pytorch import opinfo

OPERATORS_A_TYPE = 70


def verdicts(samples, **options):
    opinfo.run(samples, **options)
    return Counter(each.verdict for each in samples)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", opinfo.TYPES)
def test_samples_agree_with_eager(dtype):
    choice = random.Random(dtype)
    offered = [each for each in opinfo.op_db if opinfo.is_offered(each, dtype)]
    groups = [opinfo.samples_of(each, dtype) for each in choice.sample(offered, OPERATORS_A_TYPE)]
    samples = [choice.choice(group) for group in groups if group]
    assert verdicts(samples)[opinfo.AGREED] > OPERATORS_A_TYPE // 4
    assert {x.name: x.detail for x in samples if x.verdict == opinfo.WRONG} == {}


@pytest.mark.filterwarnings("ignore")
def test_samples_with_symbolic_sizes():
    def last_of(*names):
        infos = [each for each in opinfo.op_db if each.full_name in names]
        return [opinfo.samples_of(each, "float32")[-1] for each in infos]

    assert verdicts(last_of("diag", "roll", "matmul"), symbolic=True) == {opinfo.AGREED: 3}
    # The kernel's extents are symbolic too, and a convolution needs their numbers.
    assert verdicts(last_of("nn.functional.conv1d"), symbolic=True) == {opinfo.FIXED: 1}


def test_a_wrong_lowering_is_caught(monkeypatch):
    (info,) = [each for each in opinfo.op_db if each.name == "exp"]
    exp = LOWERINGS[torch.ops.aten.exp]
    assert verdicts(opinfo.samples_of(info, "float32")[:1]) == {opinfo.AGREED: 1}
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.exp, lambda *args: exp(*args) * 1.0001)
    assert verdicts(opinfo.samples_of(info, "float32")[:1]) == {opinfo.WRONG: 1}
