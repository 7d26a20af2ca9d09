"""Code for AVX-512 targets gives right answers on this machine, once LLVM has split its vectors."""

import random
import re
from collections import Counter

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.families.base import mismatch
from benchmarks.families.contractions import (
    Attention,
    DenseGelu,
    Matmul,
    MinPlus,
    NarrowMatmul,
    Scores,
)
from benchmarks.families.convolutions import ConvBiasRelu, Depthwise
from benchmarks.families.memory_bound import AddLayerNorm, Blur, FrobeniusNorm, Softmax, Transpose
from tensorsched import ops
from tensorsched.schedule.instruction_set import built_in
from tests.frontends import programs
from tests.fuzz.avx512 import AVX512_TARGETS, split_vectors
from tests.fuzz.campaign import counts_of, run_case, summary, worker
from tests.schedule.examples import assert_right
from tests.schedule.test_instructions import product

CASES = 14
# Each has a full tile and an edge tile, and most have a row that is no multiple of 16.
FAMILIES = [
    Matmul(13, 83, 21),
    Matmul(1, 131, 67),
    Matmul(37, 17, 50),
    DenseGelu(9, 70, 17),
    MinPlus(33, 49, 35),
    Scores(tokens=19, heads=2, width=24),
    Attention(heads=2, tokens=37, width=20),
    ConvBiasRelu(size=9, channels=3, filters=40, kernel=3, stride=2),
    Depthwise(size=7, channels=24, kernel=3),
    Softmax(50, 21),
    AddLayerNorm(5, 101),
    FrobeniusNorm(33, 47),
    Transpose(35, 53),
    Blur(11, 67),
]


@pytest.fixture(autouse=True, scope="module")
def vectors_are_split():
    with split_vectors():
        yield


def checked_llvm(case, target):
    kernel = ts.build(*case.declare(), target=target, log=False)
    assert mismatch(kernel(*case.arrays()), case.reference(), case.result_dtype) is None
    return kernel.source("llvm")


@pytest.mark.parametrize("case", FAMILIES, ids=repr)
def test_the_suites_families_at_awkward_shapes(case):
    assert re.search("<(16|32|48|64) x float>", checked_llvm(case, "cpu:x86-64-v4"))


@pytest.mark.parametrize(
    ("types", "target", "instruction"),
    [
        (("int8", "int8"), "cpu:x86-64-v4", "pmaddw.d.512"),
        (("int8", "int8"), "cpu:znver4", "vpdpbusd.512"),
        (("bfloat16", "bfloat16"), "cpu:znver4", "dpbf16ps.512"),
    ],
)
def test_products_that_the_rules_give_a_dot_product(types, target, instruction):
    assert instruction in checked_llvm(NarrowMatmul(9, 50, 67, types), target)


@pytest.mark.parametrize("name", [name for name, each in built_in().items() if each.lanes == 16])
def test_each_instruction_of_16_lanes(name):
    assert_right(product(built_in()[name]), target="cpu:znver4")


def test_random_programs_under_random_schedules():
    tally = Counter()
    try:
        for number in range(CASES):
            counts, failure = run_case("quick", ["avx512"], 25, True, number)
            if failure:
                pytest.fail(failure, pytrace=False)
            tally.update(counts)
    finally:
        worker().close()
    print(summary(tally))
    assert tally["run"] == CASES
    assert set(counts_of(tally, "on")) == set(AVX512_TARGETS)
    assert tally["with masked load"] and tally["with masked store"]


@pytest.mark.parametrize("seed", range(4))
def test_random_jitted_functions(seed):
    programs.check(seed, target=random.Random(seed).choice([*AVX512_TARGETS]))


def test_a_jitted_network_with_packed_weights():
    rng = np.random.default_rng(0)
    image, filters, mixer = (
        rng.standard_normal(shape, "float32") for shape in ((1, 3, 9, 7), (24, 3, 3, 3), (24, 35))
    )

    def network(x):
        features = np.maximum(ops.conv(x, ts.constant(filters), padding=1), 0)
        tokens = features.reshape(24, -1).T @ mixer / 32
        return ops.softmax(tokens @ tokens.T / 8) @ tokens

    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image[0].astype(float), ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2)
    )
    features = np.maximum(np.einsum("cyxij,fcij->yxf", windows, filters), 0)
    tokens = features.reshape(-1, 24) @ mixer / 32
    powers = np.exp(tokens @ tokens.T / 8)
    wanted = powers / powers.sum(axis=1, keepdims=True) @ tokens
    assert mismatch(ts.jit(network, target="cpu:x86-64-v4", log=False)(image), wanted) is None
