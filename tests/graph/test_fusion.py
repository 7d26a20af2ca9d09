"""Which operators share a kernel, and what memory is left between kernels."""

import functools
import random

import numpy as np
import pytest

import tensorsched as ts
from benchmarks import functions, graphs
from tensorsched.codegen import arena
from tensorsched.graph import jobs
from tensorsched.ir.expr import Buffer
from tensorsched.ir.types import UINT8


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def layer_norm(x, scale, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift


def attention(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / 8) @ v


@pytest.mark.parametrize(
    ("function", "shapes", "intermediate"),
    [
        (lambda a, b: np.maximum(a @ b + 1, 0), [(2048, 64), (64, 512)], 2048 * 512),
        (softmax, [(1024, 512)], 1024 * 512),
        (layer_norm, [(1024, 512), (512,), (512,)], 1024 * 512),
        (attention, [(8, 512, 64)] * 3, 8 * 512 * 512),
    ],
)
def test_one_kernel_and_no_full_intermediate(
    compiled, normal, monkeypatch, function, shapes, intermediate
):
    monkeypatch.setenv("TENSORSCHED_NUM_THREADS", "2")  # Each has scratch of its own.
    graph = compiled(function, *(normal(*shape) for shape in shapes))
    assert len(graph.kernels) == 1
    assert graph.arena_bytes < 4 * intermediate / 4
    (part,) = graph._parts
    assert part.emitted(part.target).program.temporaries == ()


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_attention_stays_one_kernel_between_its_projections(names, monkeypatch, target):
    monkeypatch.setenv("TENSORSCHED_NUM_THREADS", "2")
    jitted = ts.jit(functools.partial(functions.transformer_block, np), target=target)
    kernels = names(jitted.graph(*functions.arguments("transformer_block")))
    (own,) = [kernel for kernel in kernels if "exp" in kernel]
    assert own.count("matmul") == 2


def test_a_repeated_matmul_is_computed_once(compiled, names, normal):
    def f(a, b):
        return np.tanh(a @ b).sum(0) + (a @ b).max(0)

    def count(**passes):
        graph = compiled(f, normal(32, 32), normal(32, 32), passes=passes)
        return sum(kernel.count("matmul") for kernel in names(graph))

    assert (count(), count(common_subexpressions=False)) == (1, 2)


def test_sibling_outputs_are_one_loop(compiled, normal):
    arguments = *normal(3, 5000), abs(normal(5000)), 3
    graph = compiled(functools.partial(functions.adam, np), *arguments)
    assert len(graph.kernels) == 1 and graph.arena_bytes < 1024


def test_sibling_reductions_are_one_sweep(compiled, names, normal):
    x = normal(64, 64)
    assert names(compiled(lambda x: (x.sum(1), (x * x).max(1)), x)) == [["multiply", "sum_max"]]
    assert len(compiled(lambda x: (x.sum(0), x.sum(1)), x).kernels) == 2


def test_siblings_do_not_merge_around_what_lies_between_them(compiled, normal):
    def f(x):
        first = np.exp(x)
        return first, first * np.cumsum(first, 0)

    assert len(compiled(f, normal(16, 16)).kernels) == 3


def test_views_cost_no_copy(compiled, names, normal):
    graph = compiled(lambda x: (x.T[1:, ::2].reshape(-1) + 1).sum(), normal(40, 30))
    assert len(graph.kernels) == 1 and graph.arena_bytes == 0
    graph = compiled(
        lambda x, w: (x.reshape(-1, 32) @ w).reshape(4, 50, 8, 8), normal(4, 50, 32), normal(32, 64)
    )
    assert names(graph) == [["matmul"]]


def test_fusion_can_be_switched_off(compiled, normal):
    assert len(compiled(softmax, normal(8, 8), passes={"fusion": False}).kernels) == 5


def test_equal_layers_are_lowered_once_and_shared_weights_packed_once(
    compiled, normal, monkeypatch
):
    lowered, weights = [], normal(192, 192) / 14  # wider than any chip's register tile
    lower = jobs.emitted_for
    monkeypatch.setattr(jobs, "emitted_for", lambda *a, **k: lowered.append(a) or lower(*a, **k))

    def recurrence(x):
        for _ in range(12):
            x = np.tanh(x @ weights)
        return x

    graph = compiled(recurrence, normal(8, 192))
    assert (len(graph.kernels), len(lowered)) == (12, 1)
    assert len(graph._parts[0].module.derived) == 1


def test_element_wise_kernels_work_in_place(compiled, normal):
    x, unfused = normal(64, 256), {"fusion": False}
    assert compiled(lambda x: np.tanh(x + 1) * 3 - 2, x, passes=unfused).arena_bytes == x.nbytes
    # Not where an element is needed after its place is written, nor while another kernel waits.
    for f in (lambda x: (x + 1)[::-1] * 2), (lambda x: (y := x + 1) * 3 - y):
        assert compiled(f, x, passes=unfused).arena_bytes == 2 * x.nbytes


@pytest.mark.parametrize("fusion", [True, False])
def test_a_models_arena_is_near_its_live_bytes(fusion):
    planned, live, _ = graphs.memory_of_blocks(fusion)
    assert planned <= 1.1 * live


def test_live_buffers_never_overlap():
    dice = random.Random(0)
    for _ in range(50):
        buffers = [Buffer("b", (64 * dice.randint(1, 40),), UINT8) for _ in range(30)]
        steps = [
            [*dice.sample(buffers[max(n - 6, 0) : n], min(n, 2)), buffers[n]] for n in range(30)
        ]
        offsets, total = arena.place(steps, {})
        for n in range(len(steps)):
            live = set().union(*steps[: n + 1]) & set().union(*steps[n:])
            edges = [
                x for b in sorted(live, key=offsets.get) for x in (offsets[b], offsets[b] + b.bytes)
            ]
            assert edges == sorted(edges) and edges[-1] <= total
