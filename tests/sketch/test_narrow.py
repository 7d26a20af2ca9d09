"""Narrow weights stay narrow, and integer products get the fastest instruction that is exact."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.builder import compile_module
from tensorsched.language.tensor import computation_of
from tensorsched.sketch import derive
from tensorsched.target import resolve_target

N, K, BLOCK = 96, 256, 32
RNG = np.random.default_rng(0)
BYTES = RNG.integers(0, 256, (N, K)).astype("uint8")
SCALES = RNG.integers(-2, 3, (N, K // BLOCK)).astype("float16")


def nibble(j, k):
    pairs = ts.constant(BYTES[:, : K // 2])
    return (pairs[j, k // 2] >> (k % 2 * 4).astype("uint8")) & 15


def scale(j, k):
    return ts.constant(SCALES)[j, k // BLOCK].astype("float32")


def signed(j, k, most=None):
    value = ts.constant(BYTES.view("int8"))[j, k]
    return value if most is None else ts.minimum(ts.maximum(value, -most), most)


def product(rows, dtype, weight):
    x, k = ts.placeholder((rows, K), dtype), ts.reduce_axis(K)
    wide = "int32" if "int" in dtype else dtype
    return [x], ts.compute(
        (rows, N), lambda i, j: ts.sum(x[i, k].astype(wide) * weight(j, k).astype(wide), axis=k)
    )


def in_blocks(rows, weight):
    x = ts.placeholder((rows, K), "int8")
    k, b = ts.reduce_axis(BLOCK), ts.reduce_axis(K // BLOCK)

    def block(i, j, b):
        return ts.sum(x[i, b * BLOCK + k].astype("int32") * weight(j, b * BLOCK + k), axis=k)

    sums = ts.compute((rows, N, K // BLOCK), block)
    return [x], ts.compute(
        (rows, N), lambda i, j: ts.sum(sums[i, j, b].astype("float32") * scale(j, b * BLOCK), b)
    )


def assert_right(inputs, output):
    ends = [RNG.choice([-128, 127, 0, 1], x.shape) for x in inputs]
    arrays = [
        (a if "int" in x.dtype else a % 3).astype(x.dtype)
        for a, x in zip(ends, inputs, strict=True)
    ]
    found = ts.build(inputs, output, log=False)(*arrays)
    np.testing.assert_array_equal(found, ts.evaluate(inputs, output)(*arrays), strict=True)


def module_of(inputs, output, chip="haswell"):
    target = resolve_target(f"cpu:{chip}")
    return compile_module(computation_of(inputs, output), derive(output, target)[0], target)


def bits_per_weight(module):
    read = [x for n, x in enumerate(module.constants) if n not in module.setup_only]
    return sum(each.bytes for each in (*read, *module.derived)) * 8 / (N * K)


FORMATS = {
    "float16": (16, lambda j, k: ts.constant(BYTES.astype("float16"))[j, k]),
    "int8 in blocks": (8.5, lambda j, k: signed(j, k).astype("float32") * scale(j, k)),
    "nibbles": (4.5, lambda j, k: (nibble(j, k).astype("float32") - 8) * scale(j, k)),
}


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_held_in_their_own_width(name, rows):
    bits, weight = FORMATS[name]
    inputs, output = product(rows, "float32", weight)
    assert bits <= bits_per_weight(module_of(inputs, output)) < 1.2 * bits  # A panel is padded.
    assert_right(inputs, output)


def test_all_versions_of_a_schedule_share_the_packed_weights():
    inputs, output = product(ts.size("rows"), "float32", FORMATS["nibbles"][1])
    assert "if rows < " in ts.lower(inputs, output, target="cpu:haswell", log=False)
    assert bits_per_weight(module_of(inputs, output)) == 4.5


def instructions(output, chip):
    trace = derive(output, resolve_target(f"cpu:{chip}"))[0].trace
    return [step[2].rpartition(".")[0] for step in trace if step[0] == "tensorize"]


@pytest.mark.parametrize(
    ("chip", "dtype", "most", "instruction"),
    [
        ("haswell", "uint8", 64, "pmaddubsw.uint8.int8"),
        ("haswell", "int8", 64, "pmaddubsw.uint8.int8"),
        ("haswell", "uint8", 65, "pmaddwd.int16.int16"),
        ("haswell", "uint8", 8, "pmaddubsw_x8.uint8.int8"),
        ("cascadelake", "int8", None, "vpdpbusd.uint8.int8"),
        ("alderlake", "uint8", None, "vpdpbusd.uint8.int8"),
        ("neoverse-n1", "uint8", None, "sdot.int8.int8"),
        ("neoverse-v1", "uint8", None, "usdot.uint8.int8"),
    ],
)
def test_the_ranges_choose_the_instruction(chip, dtype, most, instruction):
    inputs, output = product(30, dtype, lambda j, k: signed(j, k, most))
    assert instructions(output, chip) == [instruction]
    if chip == "haswell":
        assert_right(inputs, output)


@pytest.mark.parametrize("rows", [1, 30])
def test_the_sums_of_blocks_stay_in_registers(rows):
    inputs, output = in_blocks(rows, lambda j, k: nibble(j, k).astype("int32") - 8)
    module = module_of(inputs, output)
    assert instructions(output, "haswell") == ["pmaddubsw_x8.uint8.int8"]
    assert bits_per_weight(module) == 4.5 and module.arena_bytes < rows * N * 4
    assert_right(inputs, output)


@pytest.mark.parametrize(
    ("values", "bits"),
    [
        (BYTES.view("int8") >> 4, 4),
        (BYTES.astype("int32"), 8),
        (np.tile(BYTES, (3, 1)).astype("float32"), 16),
        (np.tile(BYTES, (3, 1)) + np.float32(0.1), 32),
    ],
)
def test_a_graph_narrows_weights_by_their_values(values, bits):
    x = RNG.integers(0, 3, (3, K)).astype("uint8" if values.dtype.kind == "i" else "float32")
    total = "int32" if values.dtype.kind == "i" else "float32"
    layer = ts.jit(lambda x: np.einsum("ik,jk->ij", x, values, dtype=total), log=False)
    np.testing.assert_allclose(layer(x), x.astype(total) @ values.T, rtol=1e-5)
    held = bits_per_weight(layer.graph(x)._parts[0].module) * N / len(values)
    assert bits <= held < bits + 0.5


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_compiled_loop_packs_the_weights_of_all_its_layers_beforehand(dtype):
    stack = RNG.integers(-1, 2, (5, 64, 64)).astype(dtype)

    def layers(x, count):
        for n in range(count):
            x = (x @ stack[n].T) % 7
        return x

    x, jitted = RNG.integers(0, 7, (3, 64)).astype("float32"), ts.jit(layers, log=False)
    np.testing.assert_array_equal(jitted(x, 5), layers(x, 5))
    module = jitted.graph(x, 5)._parts[0].module
    assert stack.size // 2 <= sum(each.bytes for each in module.derived) <= 1.2 * stack.nbytes


def test_one_tensor_may_be_both_operands():
    a = ts.placeholder((70, 90), "int8")
    gram = ts.ops.einsum("ik,jk->ij", a, a, out_dtype="int32")
    assert instructions(gram, "cascadelake") == ["vpdpbusd.uint8.int8"]
    assert_right([a], gram)


@pytest.mark.parametrize("mask", [1, 3, 5])
def test_weights_of_under_four_bits_keep_an_exact_instruction(mask):
    inputs, output = product(3, "uint8", lambda j, k: nibble(j, k) & mask)
    assert instructions(output, "haswell") == ["pmaddubsw_x8.uint8.int8"]
    assert_right(inputs, output)


def test_a_signed_convolution_with_its_channels_first():
    x, w = ts.placeholder((16, 34), "int8"), ts.constant(BYTES[:4, :48].reshape(4, 16, 3))
    c, r = ts.reduce_axis(16), ts.reduce_axis(3)

    def element(o, i):
        weight = (w[o, c, r] & 127).astype("int32") - 64
        return ts.sum(x[c, i + r].astype("int32") * weight, axis=[c, r])

    output = ts.compute((4, 32), element)
    assert instructions(output, "haswell") != ["pmaddubsw.uint8.int8"]
    assert_right([x], output)


def test_an_offset_must_be_the_one_that_the_type_of_its_operand_gives():
    w = ts.placeholder((N, K), "uint8")
    inputs, output = product(8, "int8", lambda j, k: (w[j, k] & 63) + 100)
    assert instructions(output, "haswell") == ["pmaddwd.int16.int16"]
    assert_right([*inputs, w], output)


@pytest.mark.long
def test_weights_whose_range_depends_on_a_size():
    rows = ts.size("rows", typical=8)
    inputs, output = product(rows, "uint8", lambda j, k: (nibble(j, k) & 3) + rows.astype("int32"))
    kernel, reference = ts.build(inputs, output, log=False), ts.evaluate(inputs, output)
    for x in BYTES[:1], BYTES:
        np.testing.assert_array_equal(kernel(x), reference(x))


@pytest.mark.long
def test_a_range_survives_when_its_stage_merges_with_a_reduction():
    rows = ts.size("rows")
    x, r = ts.placeholder((rows, K), "uint8"), ts.reduce_axis(rows)
    gram = ts.ops.einsum("ik,jk->ij", x, x, out_dtype="int32")
    small = ts.compute(gram.shape, lambda *i: (gram[i] & 7).astype("uint8"))
    output = ts.compute(
        x.shape, lambda i, j: ts.sum(small[i, r].astype("int32") * x[r, j].astype("int32"), r)
    )
    kernel, reference = ts.build([x], output, log=False), ts.evaluate([x], output)
    np.testing.assert_array_equal(kernel(BYTES[:9]), reference(BYTES[:9]))
