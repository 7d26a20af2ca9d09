"""What the rules derive. That every point of theirs is right is the random tests' job."""

import dataclasses
import random
import re

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import ops
from tensorsched.language.tensor import computation_of
from tensorsched.lowering import loop_nests
from tensorsched.sketch import derive, inlining
from tensorsched.target import resolve_target


def chip(name="x86-64-v3", threads=4):
    return dataclasses.replace(resolve_target(f"cpu:{name}"), threads=threads)


def derived(output, target=None):
    schedule, knobs = derive(output, target or chip())
    return schedule, {knob.name.partition(".")[2]: knob.value for knob in knobs}


def program(inputs, output):
    return loop_nests(computation_of(inputs, output), derived(output)[0], chip())


def steps(schedule):
    return [step[0] for step in schedule.trace]


def operands(*shapes, dtype="float32"):
    return [ts.placeholder(shape, dtype) for shape in shapes]


@pytest.mark.parametrize("name", ["x86-64", "x86-64-v3", "x86-64-v4", "neoverse-n1"])
def test_a_products_tile_fills_most_of_the_registers(name):
    target = chip(name)
    _, knobs = derived(ops.matmul(*operands((600, 700), (700, 960))), target)
    totals = knobs["rows"] * knobs["vectors"]
    assert target.vector_registers * 5 // 8 <= totals < target.vector_registers - knobs["vectors"]


def test_a_stage_with_many_producers_is_not_searched_for_each(monkeypatch):
    parts = [*map(ops.relu, operands(*[16] * 200))]
    monkeypatch.setattr(inlining, "_reads_of", lambda *_: pytest.fail("the time is quadratic"))
    schedule, _ = derived(ts.compute(16, lambda i: sum(each[i] for each in parts)))
    assert len(schedule.stages) == 201


def test_a_users_contraction_is_tiled_as_a_product_is():
    (a, b), k = operands((300, 400), (400, 500)), ts.reduce_axis(400)
    nearest = ts.compute((300, 500), lambda i, j: ts.sum(abs(a[i, k] - b[k, j]), axis=k))
    assert {"cache_read", "compute_at", "parallel", "unroll"} <= set(steps(derived(nearest)[0]))


@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ik,jk->ij", "ki,kj->ij"])
def test_one_array_as_both_operands_is_packed_as_two_are(subscripts):
    a, b = operands((300, 300), (300, 300))
    one, two = (derived(ops.einsum(subscripts, a, other)) for other in (a, b))
    assert (steps(one[0]), one[1]) == (steps(two[0]), two[1])


def test_a_scalar_operand_that_is_stored_by_columns_is_packed():
    a, array = ts.placeholder((37, 515)), np.arange(37 * 515, dtype="float32").reshape(37, -1) % 7
    gram = ops.einsum("ki,kj->ij", a, a)
    assert derived(gram)[1]["pack_rows"]
    np.testing.assert_array_equal(ts.build([a], gram, log=False)(array), array.T @ array)


def test_a_transpose_that_is_stored_anyway_is_stored_tile_by_tile():
    a, b = operands((3, 20, 50), (60, 40))
    product = ops.matmul(ops.transpose(ops.reshape(a, (60, 50))), b)
    assert derived(product)[1]["pack_rows"]
    x, y = (np.arange(np.prod(z.shape), dtype="float32").reshape(z.shape) % 7 for z in (a, b))
    found = ts.build([a, b], product, log=False)(x, y)
    np.testing.assert_array_equal(found, x.reshape(60, 50).T @ y)


def test_a_large_residual_is_prefetched():
    a, b, c = operands((1024, 384), (384, 1536), (1024, 1536))
    product = ops.matmul(a, b)
    assert derived(ts.compute(c.shape, lambda i, j: product[i, j] + c[i, j]))[1]["fetch_epilogue"]


def test_a_dense_layer_is_one_nest_with_its_weights_packed_at_build_time():
    x, weights = ts.placeholder((64, 200)), ts.constant(np.ones((200, 300), "float32"))
    made = program([x], ops.gelu(ops.matmul(x, weights)))
    assert (len(made.setup), len(made.nests), made.temporaries) == (1, 1, ())


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("groups", [1, 4, 64])
def test_a_convolution_keeps_no_padded_image(layout, groups):
    last = layout == "NHWC"
    x = ts.placeholder((1, 56, 56, 64) if last else (1, 64, 56, 56))
    shape = (3, 3, 64 // groups, 64) if last else (64, 64 // groups, 3, 3)
    y = ops.conv(x, ts.constant(np.ones(shape, "float32")), padding=1, groups=groups, layout=layout)
    made = program([x], ops.relu(y))
    assert (len(made.nests), made.temporaries) == (1, ())


@pytest.mark.parametrize(
    "operator",
    [ops.softmax, lambda x: ops.softmax(x, dim=0), lambda x: ops.layer_norm(x, 768)],
)
def test_row_statistics_run_inside_their_consumer(operator):
    x = ts.placeholder((512, 768))
    made = program([x], operator(x))
    assert (len(made.nests), made.temporaries) == (1, ())


def test_attention_holds_the_scores_of_a_few_queries():
    q, k, v = operands(*[(2, 8192, 64)] * 3)
    schedule, _ = derived(ops.attention(q, k, v))
    assert len(program([q, k, v], ops.attention(q, k, v)).nests) == 1
    assert schedule["attention.scores"].axes[1].extent <= 64


def test_large_weights_are_not_read_again_for_each_few_rows():
    x, up, down = operands((128, 768), (768, 3072), (3072, 768))
    assert len(program([x, up, down], ops.matmul(ops.relu(ops.matmul(x, up)), down)).nests) == 2


def test_one_long_sum_is_shared_among_threads():
    x, k = ts.placeholder(10**6), ts.reduce_axis(10**6)
    total = ts.compute((), lambda: ts.sum(x[k], axis=k))
    assert {"rfactor", "parallel"} <= set(steps(derived(total)[0]))
    assert "parallel" not in steps(derived(total, chip(threads=1))[0])


def test_small_work_stays_on_one_thread():
    assert "parallel" not in steps(derived(ops.matmul(*operands((16, 16), (16, 16))))[0])


@pytest.mark.parametrize("along_rows", [True, False])
def test_long_sums_stay_accurate(along_rows):
    count = 300_000
    x, k = ts.placeholder((8, count) if along_rows else (count, 8)), ts.reduce_axis(count)
    sums = ts.compute(8, lambda i: ts.sum(x[(i, k) if along_rows else (k, i)], axis=k))
    # One running total would be off by 3e-3.
    found = ts.build([x], sums, log=False)(np.full(x.shape, 0.1, "float32"))
    np.testing.assert_allclose(found, 0.1 * count, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype", "total", "instruction"),
    [
        ("sapphirerapids", "int8", "int32", "vpdpbusd"),
        ("znver4", "bfloat16", "float32", "vdpbf16ps"),
        ("x86-64-v3", "int8", "int32", "pmaddwd"),
        ("neoverse-n1", "int8", "int32", "sdot"),
        ("x86-64-v3", "bfloat16", "float32", None),
    ],
)
def test_narrow_products_use_the_targets_instruction(name, dtype, total, instruction):
    product = ops.matmul(*operands((100, 200), (200, 300), dtype=dtype), out_dtype=total)
    assert "cache_operand" in steps(derived(product, chip(name))[0])
    used = [step[2] for step in derived(product, chip(name))[0].trace if step[0] == "tensorize"]
    assert [each.partition(".")[0] for each in used] == ([instruction] if instruction else [])


@pytest.mark.parametrize(
    ("left", "right"),
    [(1, 1), (np.inf, np.inf), (np.inf, -np.inf), (np.nan, 1), (1, np.nan), (np.inf, 0)],
)
@pytest.mark.parametrize("combine", [np.add, np.multiply])
def test_contractions_by_minimum_pass_on_nan(combine, left, right):
    (a, b), k = operands((70, 40), (40, 70)), ts.reduce_axis(40)
    term = (lambda x, y: x + y) if combine is np.add else (lambda x, y: x * y)
    least = ts.compute((70, 70), lambda i, j: ts.min(term(a[i, k], b[k, j]), axis=k))
    assert re.search(r"\bleast\(", ts.lower([a, b], least, target="cpu:x86-64-v3", log=False))
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 70, 40)).astype("float32")
    x[3, 5], y[9, 5] = left, right
    with np.errstate(invalid="ignore"):
        expected = combine(x[:, None], y).min(axis=2)
    np.testing.assert_array_equal(ts.build([a, b], least, log=False)(x, y.T), expected)


def test_other_shapes_have_the_same_knobs():
    names = [
        {knob.name for knob in derive(ops.matmul(*operands((n, n), (n, n))), chip())[1]}
        for n in (700, 900)
    ]
    assert len(names[0] & names[1]) >= 6


def test_a_point_is_a_function_of_its_knobs():
    product, rng = ops.matmul(*operands((90, 300), (300, 200))), random.Random(0)
    schedule, knobs = derive(product, chip(), lambda knob: rng.choice(knob.options))
    values = {knob.name: knob.value for knob in knobs}
    assert derive(product, chip(), lambda knob: values[knob.name])[0].trace == schedule.trace
    assert schedule.trace != derived(product)[0].trace


def test_an_operand_that_is_worked_out_as_it_is_packed_is_not_prefetched():
    a, b = ts.placeholder((64, 1024)), ts.placeholder((1024, 4096))
    roots = ts.compute(b.shape, lambda i, j: ts.sqrt(b[i, j]))
    target = dataclasses.replace(resolve_target("cpu:x86-64-v3"), threads=2)

    def eager(knob):
        return True if knob.name.endswith("fetch_panels") else knob.default

    _, knobs = derive([ts.ops.matmul(a, roots)], target, eager)
    assert not any(knob.name.endswith("fetch_panels") for knob in knobs)


def test_a_gathered_table_is_never_prefetched():
    table, rows = ts.placeholder((30_000, 384)), ts.placeholder(128, "int64")
    looked_up = ts.compute((128, 384), lambda i, j: ts.tanh(table[rows[i], j]))
    assert "prefetch" not in ts.lower([table, rows], ops.softmax(looked_up), log=False)
    s = ts.Schedule(looked_up)
    s[looked_up].prefetch(table, s[looked_up].axes[0], 1)
    assert "prefetch" not in ts.lower([table, rows], looked_up, schedule=s)
