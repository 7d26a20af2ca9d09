"""Triton's kernels for a named GPU, which it compiles with none present."""

import warnings

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

FIXED = tl.constexpr


@triton.jit
def matmul(a, b, c, n: FIXED, rows: FIXED, columns: FIXED, depth: FIXED):
    tile, across = tl.program_id(0), n // columns
    i = tile // across * rows + tl.arange(0, rows)[:, None]
    j = tile % across * columns + tl.arange(0, columns)[None, :]
    left = a + i * n + tl.arange(0, depth)[None, :]
    right = b + tl.arange(0, depth)[:, None] * n + j
    totals = tl.zeros((rows, columns), tl.float32)
    for _ in range(n // depth):
        totals = tl.dot(tl.load(left), tl.load(right), totals)
        left += depth
        right += depth * n
    tl.store(c + i * n + j, totals.to(tl.float16))


@triton.jit
def bulk_matmul(a, b, c, n: FIXED, rows: FIXED, columns: FIXED, depth: FIXED):
    tile, across = tl.program_id(0), n // columns
    top, left = tile // across * rows, tile % across * columns
    totals = tl.zeros((rows, columns), tl.float32)
    for k in range(0, n, depth):
        totals = tl.dot(a.load([top, k]), b.load([k, left]), totals)
    at = (top + tl.arange(0, rows))[:, None] * n + (left + tl.arange(0, columns))[None, :]
    tl.store(c + at, totals.to(tl.float16))


@triton.jit
def attention(q, k, v, out, n: FIXED, width: FIXED, queries: FIXED, keys: FIXED):
    tile, scale = tl.program_id(0), width**-0.5 * 1.4426950408889634
    head, along = tile // (n // queries) * n * width, tl.arange(0, width)
    own = (tile * queries + tl.arange(0, queries))[:, None] * width + along[None, :]
    asked = tl.load(q + own)
    key = k + head + tl.arange(0, keys)[None, :] * width + along[:, None]
    value = v + head + tl.arange(0, keys)[:, None] * width + along[None, :]
    peak, total = tl.full((queries,), -float("inf"), tl.float32), tl.zeros((queries,), tl.float32)
    mixed = tl.zeros((queries, width), tl.float32)
    for _ in range(n // keys):
        scores = tl.dot(asked, tl.load(key))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        total, peak = total * shrink + tl.sum(weights, 1), higher
        mixed = tl.dot(weights.to(tl.float16), tl.load(value), mixed * shrink[:, None])
        key += keys * width
        value += keys * width
    tl.store(out + own, (mixed / total[:, None]).to(tl.float16))


def compiled(kernel, capability, warps, stages, types=None, **constants):
    """Arguments are aligned pointers to float16, but for those that `types` names."""
    signature = dict.fromkeys(kernel.arg_names, "*fp16") | (types or {})
    signature |= dict.fromkeys(constants, "constexpr")
    pointers = [n for n, kind in enumerate(signature.values()) if kind.startswith("*")]
    source = ASTSource(
        kernel, signature, constants, {(n,): [["tt.divisibility", 16]] for n in pointers}
    )
    with warnings.catch_warnings(action="ignore"):
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
