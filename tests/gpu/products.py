"""Products and attentions for tensor cores, and their derived schedules at chosen knobs."""

import dataclasses

import numpy as np

import tensorsched as ts
from tensorsched.sketch import derive
from tensorsched.target import resolve_target


def matmul(m, n, k, left="float16", right=None, result=None):
    """With "tf32", of float32 operands that are rounded."""
    types = [each.replace("tf32", "float32") for each in (left, right or left)]
    a, b = ts.placeholder((m, k), types[0], name="a"), ts.placeholder((k, n), types[1], name="b")
    wide, r = "int32" if "int" in left else "float32", ts.reduce_axis(k)
    factor = ts.tf32 if left == "tf32" else lambda x: x.astype(wide)

    def element(i, j):
        return ts.sum(factor(a[i, r]) * factor(b[r, j]), r).astype(result or wide)

    return [a, b], ts.compute((m, n), element, name="c")


def attention(tokens, width, dtype="float16", heads=1, **options):
    given = [ts.placeholder((heads, tokens, width), dtype, name=name) for name in "qkv"]
    return given, ts.ops.attention(*given, **options)


def derived(output, target, multiprocessors=1, **knobs):
    """Few multiprocessors give a small case the tiles of a large one."""
    chip = resolve_target(target)
    gpu = dataclasses.replace(chip.gpu, multiprocessors=multiprocessors)

    def choose(knob):
        return knobs.get(knob.name.partition(".")[2], knob.default)

    return derive(output, dataclasses.replace(chip, gpu=gpu), choose)[0]


def arrays_for(inputs):
    rng = np.random.default_rng(0)
    draw = {True: lambda shape: rng.integers(0, 256, shape), False: rng.standard_normal}
    return [draw["int" in x.dtype](x.shape).astype(x.dtype) for x in inputs]


def assert_close(kernel, inputs, output, arrays=None):
    """Within two roundings to the result's type, beside the largest result."""
    arrays = arrays or arrays_for(inputs)
    got, wanted = (np.asarray(f(*arrays), float) for f in (kernel, ts.evaluate(inputs, output)))
    error = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5}.get(output.dtype, 0)
    largest = np.abs(wanted[np.isfinite(wanted)]).max()
    np.testing.assert_allclose(got, wanted, rtol=0, atol=error * largest)
