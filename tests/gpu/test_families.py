"""The derived schedules: right on the simulator, and fit for a real GPU by all that can be told."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.cases import GPU_SUITE, Matmul, NarrowMatmul, Softmax, Transpose
from benchmarks.families.base import mismatch
from benchmarks.ptxas import PTXAS, assemble
from tensorsched.sketch import derive
from tensorsched.target import resolve_target
from tests.gpu.examples import SMALL

HALVES = ("float16", "float16")


def schedule_for(output, multiprocessors, choose=None):
    """Few multiprocessors give a small case the tiles of a large one."""
    target = resolve_target("cuda-sim")
    gpu = dataclasses.replace(target.gpu, multiprocessors=multiprocessors)
    return derive(output, dataclasses.replace(target, gpu=gpu), choose)[0]


@pytest.mark.parametrize("point", ["default", "random on few multiprocessors"])
@pytest.mark.parametrize("name", SMALL)
def test_families_are_right(name, point):
    case, rng = SMALL[name], random.Random(f"{name} {point}")
    inputs, output = case.declare()
    schedule = None
    if point != "default":
        schedule = schedule_for(output, 2, lambda knob: rng.choice(knob.options))
    kernel = ts.build(inputs, output, schedule=schedule, target="cuda-sim")
    assert mismatch(kernel(*case.arrays()), case.reference(), case.result_dtype) is None


@pytest.mark.parametrize(("name", "arch"), [*zip(GPU_SUITE, itertools.cycle(["sm_90", "sm_80"]))])
def test_the_suite_assembles_with_no_spills(name, arch, need):
    need(PTXAS, "ptxas is not on PATH; docs/gpu.md says how to get it")
    kernel = ts.build(*GPU_SUITE[name].declare(), target=f"cuda:{arch}")
    assembled = assemble(kernel.source("ptx"), arch)
    assert (assembled.spilled_bytes, assembled.stack_bytes) == (0, 0) and assembled.registers


@pytest.mark.parametrize("name", ["float16", "attention"])
def test_the_oldest_chip_does_without_what_it_lacks(name, need):
    case = SMALL[name]
    kernel = ts.build(*case.declare(), target="cuda-sim:sm_75")
    assert mismatch(kernel(*case.arrays()), case.reference()) is None
    need(PTXAS, "ptxas is not on PATH; docs/gpu.md says how to get it")
    assert assemble(kernel.source("ptx"), "sm_75").registers


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_matmul_uses_tensor_cores_and_asynchronous_copies(dtype):
    a, b = (ts.placeholder((1024, 1024), dtype) for _ in "ab")
    ptx = ts.build([a, b], ts.ops.matmul(a, b), target="cuda:sm_80").source("ptx")
    assert all(word in ptx for word in ("mma.sync", "ldmatrix", "cp.async.cg"))


@pytest.mark.parametrize(
    "case",
    [
        Matmul(128, 256, 64),
        NarrowMatmul(128, 128, 128, HALVES),
        Transpose(128, 256),
        Softmax(8, 1024),
    ],
    ids=["matmul", "float16", "transpose", "softmax"],
)
@pytest.mark.parametrize("multiprocessors", [1, 4])
def test_memory_is_used_well(case, multiprocessors):
    inputs, output = case.declare()
    schedule = schedule_for(output, multiprocessors)
    (traffic,) = ts.build(inputs, output, schedule=schedule, target="cuda-sim").traffic(
        *case.arrays()
    )
    assert traffic.shared_bytes and traffic.sector_use >= 0.9 and traffic.bank_conflicts == 0


@pytest.mark.parametrize("name", ["conv_56", "dense_gelu", "softmax", "add_layernorm", "attention"])
def test_fused_cases_are_one_kernel_with_no_intermediate(name):
    loops = ts.lower(*GPU_SUITE[name].declare(), target="cuda:sm_80")
    assert loops.count(" in blocks(") == 1 and "temporary" not in loops


@pytest.mark.parametrize("masked", [False, True])
def test_online_softmax_keeps_the_meaning_of_infinities(masked):
    q, k, v = (ts.placeholder((40, 8)) for _ in "qkv")
    mask = ts.placeholder((40, 40))
    output = ts.ops.attention(q, k, v, attn_mask=mask if masked else None, is_causal=True)
    rng = np.random.default_rng(0)
    arrays = [*rng.standard_normal((3, 40, 8), np.float32), np.zeros((40, 40), np.float32)]
    arrays[0][7], arrays[3][5], arrays[3][30, :20] = np.nan, -np.inf, -np.inf
    arrays[0][9] *= 1e4
    schedule = schedule_for(output, 1, lambda knob: 16 if "keys" in knob.name else knob.default)
    assert "online_softmax" in [step[0] for step in schedule.trace]
    got = ts.build([q, k, v, mask], output, schedule=schedule, target="cuda-sim")(*arrays)
    np.testing.assert_allclose(got, ts.evaluate([q, k, v, mask], output)(*arrays), atol=1e-5)
