"""The instructions that speed depends on. No code runs, so any machine tests every target."""

import re

import pytest

import tensorsched as ts
from tensorsched import ops

SSE, AVX2, AVX512, NEON = "cpu:x86-64", "cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:neoverse-n1"


def assembly(inputs, output, target, schedule=None):
    return ts.build(inputs, output, target=target, schedule=schedule, log=False).source("asm")


def matmul(rows, depth, columns, dtype="float32", **options):
    a, b = ts.placeholder((rows, depth), dtype), ts.placeholder((depth, columns), dtype)
    return [a, b], ops.matmul(a, b, **options)


@pytest.mark.parametrize(
    ("target", "vector", "scalar"),
    [
        (SSE, r"mulps", r"mulss"),
        (AVX2, r"vfmadd\d+ps.*%ymm", r"v(fmadd\d+|mul)ss"),
        (AVX512, r"vfmadd\d+ps.*%zmm", r"v(fmadd\d+|mul)ss"),
        (NEON, r"fmla\s+v\d+\.4s", r"(fmadd|fmul|fmla)\s+s\d+"),
    ],
)
@pytest.mark.parametrize("shape", [(509, 1021, 259), (5, 64, 19)], ids=["both", "edge only"])
def test_full_and_edge_tiles_multiply_in_vectors(shape, target, vector, scalar):
    inputs, c = matmul(*shape)
    s = ts.Schedule(c)
    _, _, ii, ji = s[c].tile(*s[c].axes, 4, 16)
    s[c].reorder(*s[c].reduce_axes, ii, ji)
    s[c].unroll(ii)
    s[c].vectorize(ji)
    code = assembly(inputs, c, target, s)
    assert re.search(vector, code) and not re.search(scalar, code)


@pytest.mark.parametrize(
    ("target", "dtype", "wide", "instruction"),
    [
        (NEON, "float32", "float32", r"fmla\s+v\d+\.4s"),
        (NEON, "int8", "int32", "sdot"),
        ("cpu:neoverse-v1", "bfloat16", "float32", "bfdot"),
        (AVX2, "int8", "int32", "vpmaddwd"),
        ("cpu:znver4", "int8", "int32", "vpdpbusd"),
        ("cpu:znver4", "bfloat16", "float32", "vdpbf16ps"),
    ],
)
def test_the_rules_use_the_chips_own_products(target, dtype, wide, instruction):
    assert re.search(instruction, assembly(*matmul(48, 64, 64, dtype, out_dtype=wide), target))


@pytest.mark.parametrize("target", [SSE, AVX2, AVX512, NEON])
def test_a_transpose_turns_blocks_in_registers(target):
    x = ts.placeholder((256, 192))
    kernel = ts.build([x], ops.transpose(x), target=target, log=False)
    code = kernel.source("llvm")
    assert "shufflevector" in code
    assert not re.search(r"masked\.(gather|scatter)|(load|store) float", code)


@pytest.mark.parametrize("target", [SSE, AVX2, AVX512, NEON])
def test_math_functions_call_no_library(target):
    x = ts.placeholder(64)
    y = ts.compute(64, lambda i: ts.exp(x[i]) + ts.log(x[i]) + ts.tanh(x[i]) + ts.erf(x[i]))
    assert not re.search(r"\b(exp|log|tanh|erf|floor|rint|fma)f\b", assembly([x], y, target))


def test_streaming_stores_and_prefetches_survive_the_optimiser():
    x = ts.placeholder((64, 64))
    y = ts.compute(x.shape, lambda i, j: x[i, j] + 1)
    s = ts.Schedule(y)
    s[y].vectorize(s[y].axes[1])
    s[y].prefetch(x, s[y].axes[0], 2)
    s[y].stream()
    code = assembly([x], y, AVX2, s)
    assert all(word in code for word in ("vmovntps", "sfence", "prefetcht0"))


def test_a_masked_load_keeps_its_mask_beside_a_masked_multiply_add():
    rows = ts.size("rows")
    a, b = (ts.placeholder((n, ts.minimum(rows, 6))) for n in (rows, 3))
    k = ts.reduce_axis(a.shape[1])
    c = ts.compute((rows, 3), lambda i, j: ts.sum(a[i, k] * b[j, k], axis=k))
    s = ts.Schedule(c)
    s[c].vectorize(k)
    assembly = ts.build([a, b], c, schedule=s, target=AVX512).source("asm")
    loads = re.findall(r"vmovups\s+\S*\(.*\), %ymm.*", assembly)
    assert loads and all("{%k" in load for load in loads)
