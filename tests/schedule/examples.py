"""Small computations with awkward sizes, and checks on their schedules."""

import json
import textwrap
from types import SimpleNamespace

import numpy as np

import tensorsched as ts
from tensorsched.schedule.script import as_python


def scheduled(inputs, output, **others):
    """The tensors by name, with a plain schedule `s`."""
    tensors = {each.name: each for each in (*inputs, output)} | others
    return SimpleNamespace(
        s=ts.Schedule(output), inputs=inputs, output=output, tensors=tensors, **tensors
    )


def matmul(m=7, n=19, depth=10):
    A, B = ts.placeholder((m, depth), name="A"), ts.placeholder((depth, n), name="B")
    x = scheduled([A, B], ts.ops.matmul(A, B, name="C"))
    x.i, x.j, x.k = x.s[x.C].loops
    return x


def stencil():
    """C reads three rows of P."""
    A = ts.placeholder((12, 5), name="A")
    P = ts.compute((12, 5), lambda y, x: A[y, x] * 2, name="P")
    C = ts.compute((10, 5), lambda i, j: P[i, j] + P[i + 2, j], name="C")
    x = scheduled([A], C, P=P)
    x.i, x.j = x.s[C].axes
    return x


def centred():
    """P is read by the reduction S and by C."""
    A, k = ts.placeholder((6, 9), name="A"), ts.reduce_axis(9)
    P = ts.compute((6, 9), lambda y, x: A[y, x] * 2, name="P")
    S = ts.compute(6, lambda r: ts.sum(P[r, k], k), name="S")
    x = scheduled([A], ts.compute((6, 9), lambda i, j: P[i, j] - S[i], name="C"), P=P, S=S)
    x.i, x.j = x.s[x.C].axes
    return x


def running_sum():
    A = ts.placeholder((9, 5), name="A")
    R = ts.scan((9, 5), lambda before, t, x: before + A[t, x], name="R")
    x = scheduled([A], ts.compute((9, 5), lambda i, j: R[i, j] + 1, name="C"), R=R)
    x.t, x.x = x.s[R].axes
    x.i, x.j = x.s[x.C].axes
    return x


def whole_numbers(inputs):
    """Sums of their products are exact in any order. Integers cover their type."""
    rng, arrays = np.random.default_rng(0), []
    for each in inputs:
        limits = np.iinfo(each.dtype) if "int" in each.dtype else SimpleNamespace(min=-4, max=4)
        values = rng.integers(limits.min, limits.max, each.shape, endpoint=True)
        arrays.append(values.astype(each._array.dtype.numpy))
    return arrays


def assert_right(x, **options):
    arrays = whole_numbers(x.inputs)
    kernel = ts.build(x.inputs, x.output, schedule=x.s, **options)
    expected = ts.evaluate(x.inputs, x.output)(*arrays)
    np.testing.assert_array_equal(kernel(*arrays), expected, strict=True)


def assert_nest(x, nest):
    """The schedule prints so, comes back from its trace and from its script, and is right."""
    assert str(x.s) == textwrap.dedent(nest).strip()
    replayed = ts.Schedule(x.output, trace=json.loads(json.dumps(x.s.trace)))
    scripted = ts.Schedule(x.output)
    script = as_python(x.s, {tensor._array: name for name, tensor in x.tensors.items()})
    exec(script, {"s": scripted, **x.tensors})
    for other in (replayed, scripted):
        assert (str(other), other.trace) == (str(x.s), x.s.trace)
    assert_right(x)
