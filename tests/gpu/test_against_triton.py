"""An independent check of the simulator's layouts, and so of the compiler that it checks.

Triton's PTX for one product runs here on the numbers of its operands' elements. Each `wgmma` must
then find the right elements where our reading of its descriptors says that they are.
"""

import itertools
import operator
import re

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.runtime.simulator.layouts import Descriptor, matrix_addresses
from tests.gpu.products import derived, matmul

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from benchmarks import gpu_triton  # noqa: E402
from benchmarks.gpu_triton import FIXED, compiled  # noqa: E402

THREADS, B_STARTS = 128, 1 << 20
ARITHMETIC = {
    **{"add": operator.add, "mul": operator.mul, "mad": lambda a, b, c: a * b + c},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"shl": operator.lshift, "shr": operator.rshift, "mov": operator.pos, "cvt": operator.pos},
    "bfe": lambda x, start, count: x >> start & (1 << count) - 1,
}


@triton.jit
def one_product(a, b, c, m: FIXED, n: FIXED, k: FIXED, a_by_terms: FIXED, b_by_terms: FIXED):
    i, j, r = tl.arange(0, m), tl.arange(0, n), tl.arange(0, k)
    left = tl.load(a + (i[:, None] + r[None, :] * m if a_by_terms else i[:, None] * k + r[None, :]))
    right = tl.load(
        b + (r[:, None] * n + j[None, :] if b_by_terms else r[:, None] + j[None, :] * k)
    )
    tl.store(c + i[:, None] * n + j[None, :], tl.dot(left, right))


def operands_of_products(ptx):
    """For each `wgmma`, the addresses in global memory that its two matrices have come from."""
    values = {"%tid.x": np.arange(THREADS, dtype=object), "global_smem": 0}
    values |= {f"one_product_param_{n}": n * B_STARTS for n in range(5)}
    shared = np.full(1 << 17, -1)

    def value(text):
        return values[text] if text in values else int(text, 0)

    body = re.sub(r"//.*|\.loc.*", "", ptx[ptx.index("ld.param") : ptx.rindex("wgmma.commit")])
    for opcode, rest in re.findall(r"\b([a-z]+\.[\w.:]+)\s+([^;]*);", body):
        name, words = opcode.partition(".")[0], re.findall(r"[-%\w.]+", rest)
        if opcode.startswith("wgmma.mma_async"):
            columns = int(re.findall(r"n(\d+)k", opcode)[0])
            a, b, *_, flip_a, flip_b = words[columns // 2 :]
            yield [
                shared[matrix_addresses(Descriptor.decoded(bits), 0, count, flip == "1") // 2]
                for x, count, flip in ((a, 64, flip_a), (b, columns, flip_b))
                for bits in [int(np.ravel(value(x))[0]) % 2**64]
            ]
        elif opcode.startswith("ld.global"):
            *words, offset = words if words[-1].isdigit() else [*words, "0"]
            start = value(words.pop()) + int(offset)
            values |= {register: start + 4 * n for n, register in enumerate(words)}
        elif opcode.startswith("st.shared"):
            start = value(words.pop(0)) + (int(words.pop(0)) if words[0].isdigit() else 0)
            for n, half in np.ndindex(len(words), 2):
                shared[(start // 2 + 2 * n + half).astype(int)] = value(words[n]) + 2 * half
        elif opcode == "bfe.s32":
            field = ARITHMETIC[name](*map(value, words[1:]))
            values[words[0]] = field - (field >> int(words[3]) - 1 << int(words[3]))
        elif name in ARITHMETIC or opcode.startswith("ld.param"):
            values[words[0]] = ARITHMETIC.get(name, operator.pos)(*map(value, words[1:]))


@pytest.mark.parametrize(
    ("n", "k", "a_by_terms", "b_by_terms"),
    [
        (128, 128, False, True),
        (32, 32, True, True),
        (64, 32, False, False),
        (16, 64, False, True),
        (64, 16, False, False),
    ],
)
def test_descriptors_and_swizzles_mean_what_they_do_to_triton(n, k, a_by_terms, b_by_terms):
    shape = {"m": 64, "n": n, "k": k, "a_by_terms": a_by_terms, "b_by_terms": b_by_terms}
    ptx = compiled(one_product, 90, THREADS // 32, 1, **shape).asm["ptx"]
    a, b = (
        2
        * (
            np.arange(k * lines).reshape(k, lines).T
            if by_terms
            else np.arange(k * lines).reshape(lines, k)
        )
        for lines, by_terms in ((64, a_by_terms), (n, b_by_terms))
    )
    found = list(operands_of_products(ptx))
    np.testing.assert_equal(np.hstack([left for left, _ in found]), a)
    np.testing.assert_equal(np.hstack([right for _, right in found]), b + B_STARTS)


def ordering_in(ptx):
    """The instructions that order a kernel's work, with each run of equal ones given once."""
    pattern = r"wgmma\.wait_group.*\d|wgmma\.[a-z_]+|bar\.sync|fence\.proxy|mbarrier\.[a-z_]+"
    pattern += r"|cp\.async\.(?:wait_group|commit_group|bulk|cg)"
    found = (" ".join(x.split()) for x in re.findall(pattern, ptx))
    return [name for name, _ in itertools.groupby(found)]


@pytest.mark.parametrize("hopper", [1, 2])
def test_our_main_loop_has_tritons_fences_and_waits(hopper):
    tile = {"rows": 128, "columns": 128, "depth": 64}
    kernel, types = gpu_triton.matmul, {}
    if hopper == 2:
        kernel = gpu_triton.bulk_matmul
        types = {"a": "tensordesc<fp16[128,64]>", "b": "tensordesc<fp16[64,128]>"}
    theirs = compiled(kernel, 90, 8, 3, types, n=512, **tile).asm["ptx"]
    inputs, output = matmul(512, 512, 512)
    schedule = derived(output, "cuda:sm_90", hopper=hopper, buffers=3, **tile)
    ours = ts.build(inputs, output, schedule=schedule, target="cuda:sm_90").source("ptx")
    assert set(ordering_in(ours)) >= set(ordering_in(theirs)) - {"mbarrier.inval"}
    arrives = "mbarrier.try_wait" if hopper == 2 else "fence.proxy"
    products = "wgmma.fence wgmma.mma_async wgmma.commit_group wgmma.wait_group.sync.aligned 1"
    for ptx in ours, theirs:
        assert re.search(rf"{arrives}( bar.sync)? {products} bar.sync", " ".join(ordering_in(ptx)))
