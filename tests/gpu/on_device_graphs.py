"""Jitted functions with their arrays on a GPU. Name this file to pytest where there is one."""

import numpy as np

import tensorsched as ts
from tensorsched.runtime.cuda import program, to_device
from tests.gpu.devices import Foreign, X, calls_of, counts_calls

W = np.random.default_rng(0).random((3, 40), "float32")


def test_arrays_on_the_gpu_stay_there_and_a_scalar_comes_back():
    y, total = ts.jit(lambda x, n: (x * n, x.sum()), target="cuda")(Foreign(X), 2.0)
    assert (y.get().tolist(), total) == ((2 * X).tolist(), X.sum())


@counts_calls
def test_shapes_share_the_weights_that_were_packed_and_uploaded_once():
    function = ts.jit(lambda x: x @ ts.constant(W).T, target="cuda")
    arrays = [np.ones((rows, 40), "float32") for rows in (1, 2)]
    uploads = [calls_of(lambda x=x: function(x))["cuMemcpyHtoDAsync"] for x in arrays]
    assert uploads == [2, 1]  # Each call also uploads its input.
    np.testing.assert_allclose(function(arrays[1]), arrays[1] @ W.T, rtol=1e-5)


def test_arguments_are_changed_wherever_they_lie():
    @ts.jit(target="cuda")
    def step(cache, count, row):
        cache[3] = row
        count += 1

    zeros = np.zeros((8192, 40), "float32")
    for cache in to_device(zeros), Foreign(zeros, shift=4), zeros.copy():
        step(cache, count := to_device(X), to_device(X))
        found = cache if isinstance(cache, np.ndarray) else cache.get()
        assert (found[3].tolist(), found.sum()) == (X.tolist(), X.sum())
        assert count.get().tolist() == (X + 1).tolist()


@counts_calls
def test_shapes_share_what_a_kernel_packs_for_its_tensor_cores():
    w = np.random.default_rng(1).integers(-128, 128, (256, 256), "int8")
    function = ts.jit(lambda x: ts.ops.matmul(x, ts.constant(w), out_dtype="int32"), target="cuda")
    for rows in 16, 32:
        x = np.ones((rows, 256), "int8")
        np.testing.assert_array_equal(function(x), x.astype("int32") @ w)
    assert len(program._derived) == 1
