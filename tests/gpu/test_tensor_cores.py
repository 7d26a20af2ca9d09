"""The derived schedules for tensor cores, and the primitives that they are made of."""

import re

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.ptxas import PTXAS, assemble
from tensorsched.schedule.script import as_python
from tensorsched.sketch import derive
from tensorsched.target import resolve_target
from tests.gpu.products import arrays_for, assert_close, attention, derived, matmul

SM_80, SM_90 = "cuda-sim", "cuda-sim:sm_90"
# Each case, the instruction that it must use, and its knobs.
CASES = {
    "float16": (matmul(128, 64, 192, result="float16"), "mma.float16", {}),
    "tf32": (matmul(64, 64, 96, "tf32"), "mma.tf32", {}),
    "uint8 by int8": (matmul(64, 64, 288, "uint8", "int8"), "mma.uint8_int8", {"wide_stores": 1}),
    "int8 by uint8": (matmul(32, 32, 64, "int8", "uint8"), "mma.uint8_int8", {}),
    "attention": (attention(192, 32, is_causal=True), "mma.float16", {"queries": 64}),
    "wgmma": (matmul(128, 64, 320, "bfloat16"), "wgmma.bfloat16", {"hopper": 1}),
    "bulk copies": (matmul(200, 128, 328, result="float16"), "wgmma.float16", {"hopper": 2}),
    "Hopper's attention": (attention(200, 64, is_causal=True), "wgmma.float16", {"hopper": 2}),
}


def steps_of(schedule):
    return {step[2] if step[0] == "tensorize" else step[0] for step in schedule.trace}


@pytest.mark.parametrize("name", CASES)
def test_a_derived_kernel_is_right_and_has_no_bank_conflict(name, need):
    (inputs, output), instruction, knobs = CASES[name]
    target = SM_90 if "hopper" in knobs else SM_80
    schedule = derived(output, target, **knobs)
    assert instruction in steps_of(schedule)
    kernel = ts.build(inputs, output, schedule=schedule, target=target)
    assert_close(kernel, inputs, output)
    traffic = kernel.traffic(*arrays_for(inputs))[-1]
    assert traffic.sector_use > 0.9 and (traffic.bank_conflicts == 0 or name == "int8 by uint8")
    need(PTXAS, "ptxas is not on PATH; docs/gpu.md says how to get it")
    assembled = assemble(kernel.source("ptx"), "sm_90" if "hopper" in knobs else "sm_80")
    assert assembled.spilled_bytes == 0 and not assembled.warnings


@pytest.mark.parametrize("case", [matmul(4096, 4096, 4096), attention(2048, 64, heads=16)])
def test_hoppers_instructions_are_for_the_tuner_alone(case):
    schedule, knobs = derive(case[1], resolve_target("cuda:sm_90"))
    assert steps_of(schedule) >= {"mma.float16", "swizzle", "pipeline"}
    assert not steps_of(schedule) & {"wgmma.float16", "bulk_copy"}
    assert [knob.options for knob in knobs if "hopper" in knob.name] == [(0, 1, 2)]
    assert not any("hopper" in knob.name for knob in derive(case[1], resolve_target(SM_80))[1])


def test_a_schedule_for_hopper_prints_as_python_and_is_right_on_an_older_chip():
    inputs, output = matmul(64, 64, 128)
    schedule, scripted = derived(output, SM_90, hopper=2), ts.Schedule(output)
    names = {tensor.name: tensor for tensor in (*inputs, output)}
    exec(
        as_python(schedule, {x._array: name for name, x in names.items()}), {"s": scripted, **names}
    )
    assert scripted.trace == schedule.trace
    assert_close(ts.build(inputs, output, schedule=scripted, target=SM_80), inputs, output)


def test_the_results_take_over_the_room_of_the_operands():
    inputs, output = matmul(64, 64, 256, result="float16")
    used = {}
    for wide in 0, 1:
        schedule = derived(output, SM_80, wide_stores=wide)
        kernel = ts.build(inputs, output, schedule=schedule, target=SM_80)
        (used[wide],) = kernel.traffic(*arrays_for(inputs))
    assert used[0].shared_bytes == used[1].shared_bytes
    assert used[0].sector_use < used[1].sector_use == 1


def test_a_deep_product_with_few_results_is_split_and_keeps_its_tensor_cores():
    inputs, output = matmul(32, 32, 4120)
    schedule = derived(output, SM_80, multiprocessors=8)
    assert steps_of(schedule) >= {"rfactor", "mma.float16"}
    assert_close(ts.build(inputs, output, schedule=schedule, target=SM_80), inputs, output)


def test_causal_attention_skips_the_keys_above_the_diagonal():
    sectors = []
    for is_causal in False, True:
        inputs, output = attention(512, 16, is_causal=is_causal)
        schedule = derived(output, SM_80, queries=64)
        kernel = ts.build(inputs, output, schedule=schedule, target=SM_80)
        sectors.append(kernel.traffic(*arrays_for(inputs))[0].sectors)
    # Each token is one sector. Eight blocks read their queries, and all keys or the earlier ones.
    assert sectors == [2 * 512 + 2 * 8 * 512, 2 * 512 + 2 * 36 * 64]


def test_attention_in_registers_keeps_the_meaning_of_extreme_scores():
    q, k, v = (ts.placeholder((80, 16), "float16") for _ in "qkv")
    mask = ts.placeholder((80, 80))
    inputs, output = [q, k, v, mask], ts.ops.attention(q, k, v, attn_mask=mask)
    schedule = derived(output, SM_80, keys=32)
    assert "online_softmax_by_term" in steps_of(schedule)
    *arrays, added = arrays_for(inputs)
    arrays[0][7], arrays[0][9] = np.nan, 6e4
    added[5], added[30, :40], added[31, 40:] = -np.inf, -np.inf, -np.inf
    added[40], added[41, 50] = np.finfo("float32").min, np.inf
    kernel = ts.build(inputs, output, schedule=schedule, target=SM_80)
    assert_close(kernel, inputs, output, [*arrays, added])


def test_online_softmax_with_no_size_serves_a_cpu_too():
    inputs, output = attention(20, 8, "float32", is_causal=True)
    s = ts.Schedule(output)
    for name in "products", "reciprocal", "weighted":
        s[f"attention.{name}"].inline()
    (products,) = s["attention.exp"].online_softmax()
    assert [stage.outputs[0].name for stage in s.stages] == [products.name, "attention"]
    assert_close(ts.build(inputs, output, schedule=s), inputs, output)


@pytest.mark.parametrize("target", ["cpu", SM_80])
def test_tf32_rounds_halves_away_from_zero(target):
    x = ts.placeholder(7)
    y, ulp = ts.compute(7, lambda i: ts.tf32(x[i])), 2.0**-10
    given = np.float32([1 + ulp / 2, -1 - ulp / 2, 1 + ulp / 2.01, 3.4028e38, np.inf, 0, 0])
    given.view(np.uint32)[-1] = 0x7FFFFFFF  # Rounding its bits would carry into the sign.
    for function in ts.build([x], y, target=target), ts.evaluate([x], y):
        np.testing.assert_equal(function(given), [1 + ulp, -1 - ulp, 1, np.inf, np.inf, 0, np.nan])


def test_tf32_is_used_only_on_request():
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    exact, rounded = (
        ts.jit(lambda a, b: a @ b, target=SM_80, passes=passes)(a, b) - a.astype(float) @ b
        for passes in ({}, {"tf32": True})
    )
    assert np.abs(exact).max() < 1e-5 < 1e-3 < np.abs(rounded).max() < 2e-2


def test_attention_with_a_float32_result_keeps_its_weights_whole():
    inputs = [ts.placeholder((40, 16), "bfloat16") for _ in "qkv"]
    wide = [ts.compute(x.shape, lambda i, j, x=x: x[i, j].astype("float32")) for x in inputs]
    output = ts.ops.attention(*wide)
    assert_close(ts.build(inputs, output, target=SM_80), inputs, output)


def test_a_mask_does_not_draw_an_mma_into_its_branch():
    inputs, output = matmul(5, 8, 8, "tf32")
    s = ts.Schedule(output)
    s[output].tensorize(s[output].axes[0], "mma.tf32")
    ptx = ts.build(inputs, output, schedule=s, target="cuda:sm_80").source("ptx")
    before = ptx[: ptx.index("mma.sync")]
    assert all(f"{label}:" in before for label in re.findall(r"bra\s+(\S+);", before))


def test_a_wgmma_that_the_registers_cannot_hold_is_not_derived():
    _, output = matmul(512, 512, 512)
    assert "mma.float16" in steps_of(derived(output, SM_90, hopper=2, rows=256, columns=256))


def staged():
    (a, b), c = matmul(64, 64, 64)
    s = ts.Schedule(c)
    step, k = s[c].split(s[c].reduce_axes[0], 16)
    s[c].reorder(step, *s[c].axes, k)
    copy = s[s.cache_read(b, scope="shared")]
    copy.compute_at(s[c], step)
    return s, s[c], copy, lambda: ts.lower([a, b], c, schedule=s, target=SM_90)


def test_a_precondition_that_fails_is_named():
    s, stage, copy, lower = staged()
    with pytest.raises(ts.ScheduleError, match=r"cannot be a bulk copy until it is .* swizzled"):
        copy.bulk_copy()
    with pytest.raises(ts.ScheduleError, match="depth: a whole number from 1 to 64"):
        copy.pipeline(65)
    with pytest.raises(ts.ScheduleError, match="cannot swizzle c: it has no rows in shared"):
        stage.swizzle()
    with pytest.raises(ts.ScheduleError, match=r"reduces float32\(a.* with a: bfloat16"):
        stage.tensorize(stage.axes[0], "wgmma.bfloat16")
    stage.tensorize(stage.axes[0], "wgmma.float16")
    with pytest.raises(ts.ScheduleError, match="along its columns is no swizzled copy"):
        lower()
    copy.swizzle()
    copy.bulk_copy()
    assert "wgmma.float16(" in lower() and "bulk_copy(" in lower()
    odd = ts.placeholder((8, 9), "float16")
    twice = ts.compute((8, 9), lambda i, j: odd[i, j] * 2)
    s = ts.Schedule(twice)
    copy = s[s.cache_read(odd, scope="shared")]
    copy.compute_at(s[twice], s[twice].axes[0])
    copy.swizzle()
    with pytest.raises(ts.ScheduleError, match="a multiple of 16 bytes apart"):
        copy.bulk_copy()


def test_results_that_another_lane_needs_cannot_stay_in_registers():
    (a, b), c = matmul(16, 16, 16, result="float16")
    k = ts.reduce_axis(16)
    d = ts.compute((16, 8), lambda i, j: ts.sum(c[k, i].astype("f") * b[k, j].astype("f"), k))
    s = ts.Schedule(d)
    once, i = s[d].split(s[d].axes[0], 16)
    s[d].tensorize(i, "mma.float16")
    s[c].store_in("warp")
    s[c].compute_at(s[d], once)
    tiles, j = s[c].split(s[c].axes[1], 8)
    s[c].reorder(tiles, s[c].axes[0], j)
    s[c].tensorize(s[c].axes[0], "mma.float16")
    with pytest.raises(ts.ScheduleError, match="one lane would need what another has"):
        ts.lower([a, b], d, schedule=s, target=SM_80)
