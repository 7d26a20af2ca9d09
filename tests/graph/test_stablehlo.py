"""The StableHLO text, compiled and run by jaxlib."""

import functools

import numpy as np
import pytest

import tensorsched as ts
from benchmarks import functions
from tests.frontends import programs

jax = pytest.importorskip("jax", reason="running StableHLO takes jaxlib: pip install jax")


def run(function, *args):
    graph, arrays = ts.jit(function)._prepared(args, {})
    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(graph.source("stablehlo"), [device])
    with jax.enable_x64():
        return [*map(np.asarray, executable.execute([jax.device_put(x, device) for x in arrays]))]


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_programs(first):
    for seed in range(first, first + 40):
        case = programs.program(seed)
        try:
            programs.assert_agree(run(case.function, *case.arguments), case)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{case.source}")
            raise


def test_a_transformer_block_is_products_and_no_gathers():
    function = functools.partial(functions.transformer_block, np)
    arguments = functions.arguments("transformer_block")
    np.testing.assert_allclose(run(function, *arguments)[0], function(*arguments), atol=1e-3)
    text = ts.jit(function).graph(*arguments).source("stablehlo")
    assert text.count("dot_general") == 8 and "gather" not in text


def test_own_reducers_scans_and_erf(normal):
    def f(x):
        k = ts.reduce_axis(5)
        product = ts.reducer(lambda a, b: (a[0] * b[0], ts.maximum(a[1], b[1])), (1, -np.inf))
        pair = ts.compute(3, lambda i: product((x[i, k], x[i, k]), axis=k))
        decayed = ts.scan(x.shape, lambda previous, i, j: previous / 2 + x[i, j], axis=1)
        return *pair, decayed, ts.ops.gelu(x)

    x = normal(3, 5)
    for found, wanted in zip(run(f, x), ts.jit(f)(x), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)
