"""Tests of the target "cuda". Name this file to pytest where there is a GPU.

`test_driver` runs it on the stand-in driver, in a process of its own.
"""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import autotune
import tensorsched as ts
from benchmarks.families.base import mismatch
from tensorsched import driver
from tensorsched.records.log import load
from tensorsched.runtime.cuda.context import context_of
from tests.gpu.examples import SMALL
from tests.gpu.stand_in import DRIVER, MEMORY_BYTES

IS_STAND_IN = "STAND_IN_FOLDER" in os.environ
counts_calls = pytest.mark.skipif(not IS_STAND_IN, reason="looks inside the stand-in driver")
X = np.arange(40, dtype=np.float32)


def reversing(target="cuda"):
    x = ts.placeholder(40, name="x")
    return ts.build([x], ts.compute(40, lambda i: x[39 - i] + 1, name="y"), target=target)


class Foreign:
    """Another library's array, made with pycuda alone."""

    def __init__(self, array, *, gpu=0, shift=0, **interface):
        self._gpu, self._like = context_of(gpu), array
        with self._gpu.current():
            memory = driver.cuda().mem_alloc(array.nbytes + shift)
            self._gpu.keep(memory, self)
            self.address = int(memory) + shift
            driver.cuda().memcpy_htod(self.address, array)
        described = {"version": 3, "shape": array.shape, "typestr": array.dtype.str}
        self.__cuda_array_interface__ = described | {"data": (self.address, False)} | interface

    def get(self):
        result = np.empty_like(self._like)
        with self._gpu.current():
            driver.cuda().memcpy_dtoh(result, self.address)
        return result


@pytest.mark.parametrize("name", ["conv", "norm", "attention", "float16"] if IS_STAND_IN else SMALL)
def test_families_are_right(name):
    case = SMALL[name]
    kernel = ts.build(*case.declare(), target="cuda")
    assert mismatch(kernel(*case.arrays()), case.reference()) is None


def test_host_arrays_of_any_layout_and_type_go_in_and_out():
    x, scale = ts.placeholder((5, 3), "bfloat16"), ts.placeholder(())
    table = ts.constant(np.arange(3, dtype=np.float32))
    squares = ts.compute(3, lambda j: table[j] * table[j])  # worked out once, at the build
    y = ts.compute((5, 3), lambda i, j: x[i, j] * scale[()] + squares[j])
    outputs = [y, ts.compute((5, 3), lambda i, j: y[i, j] > 9)]
    kernel, a = ts.build([x, scale], outputs, target="cuda"), X[:15].astype("bfloat16")
    out = np.zeros((3, 5), np.float32).T, np.zeros((5, 3), bool)
    assert kernel(a.reshape(3, 5).T[::-1], 2.0, out=out)[0] is out[0]
    for got, wanted in zip(
        out, ts.evaluate([x, scale], outputs)(a.reshape(3, 5).T[::-1], 2.0), strict=True
    ):
        np.testing.assert_array_equal(got, wanted)


def test_device_arrays_are_used_in_place_and_results_stay_there():
    kernel, given, out = reversing(), Foreign(X), Foreign(0 * X)
    copies = {name: n for name, n in DRIVER.calls.items() if "Memcpy" in name}
    assert kernel(given, out=out) is out
    twice = kernel(kernel(given))
    assert copies == {name: n for name, n in DRIVER.calls.items() if "Memcpy" in name}
    np.testing.assert_array_equal(out.get(), X[::-1] + 1)
    np.testing.assert_array_equal(twice.get(), X + 2)
    assert twice.__cuda_array_interface__["stream"] == context_of(0).stream.handle


def test_unaligned_and_overlapping_device_arrays_are_right():
    kernel, same, out = reversing(), Foreign(X), Foreign(0 * X, shift=4)
    kernel(Foreign(X, shift=4), out=out)
    kernel(same, out=same)
    np.testing.assert_array_equal([out.get(), same.get()], [X[::-1] + 1] * 2)


@pytest.mark.parametrize(
    ("interface", "error", "message"),
    [
        ({"typestr": "<i4"}, TypeError, r"argument 1 \(x\) must be float32, got int32"),
        ({"shape": (20,)}, ValueError, r"must have shape \(40,\), got \(20,\)"),
        ({"strides": (8,)}, ValueError, "not contiguous"),
        ({"data": (X.ctypes.data, False)}, ValueError, "is not on GPU 0"),
    ],
)
def test_a_bad_device_array_is_named(interface, error, message):
    with pytest.raises(error, match=message):
        reversing()(Foreign(X, **interface))


def test_a_read_only_out_is_refused():
    out = Foreign(X)
    out.__cuda_array_interface__["data"] = out.address, True
    with pytest.raises(ValueError, match=r"out \(y\) must be writeable"):
        reversing()(X, out=out)


def test_a_bad_index_raises_and_the_next_call_is_well():
    table, at = ts.placeholder(5, name="table"), ts.placeholder(2, "int64")
    kernel = ts.build([table, at], ts.compute(2, lambda i: table[at[i]]), target="cuda")
    with pytest.raises(IndexError, match="index 7 is out of range for axis 0 of table"):
        kernel(X[:5], np.array([0, 7]))
    assert kernel(X[:5], np.array([-1, 2])).tolist() == [4, 2]


def test_empty_tensors_launch_nothing():
    x, launches = ts.placeholder((0, 10)), DRIVER.calls["cuLaunchKernel"]
    kernel = ts.build([x], ts.ops.relu(x), target="cuda")
    assert kernel(np.empty((0, 10), np.float32)).shape == (0, 10)
    assert DRIVER.calls["cuLaunchKernel"] == launches


def test_threads_share_a_kernel():
    kernel, rows = reversing(), X + np.arange(64, dtype=np.float32)[:, None]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(kernel, rows)), rows[:, ::-1] + 1)


@counts_calls
def test_a_foreign_stream_is_waited_for_and_then_waits():
    kernel, ours, theirs = reversing(), context_of(0).stream.handle, 2  # a thread's default stream
    DRIVER.events.clear()
    kernel(Foreign(X, stream=theirs))
    assert DRIVER.events == [("wait", ours, theirs), ("launch", ours), ("wait", theirs, ours)]


@counts_calls
def test_the_callers_context_is_left_as_it_was():
    driver.library().cuCtxPushCurrent_v2(2)
    reversing()(X)
    assert DRIVER.stack.pop() == 2 and not DRIVER.stack
    assert not DRIVER.calls["cuCtxCreate"]


@counts_calls
def test_each_gpu_runs_its_own_kernels():
    second = reversing("cuda:1")
    np.testing.assert_array_equal(second(Foreign(X, gpu=1)).get(), reversing()(X))
    with pytest.raises(ValueError, match="is not on GPU 1"):
        second(Foreign(X))


@counts_calls
def test_memory_is_pooled_and_given_back_when_short():
    kernel, gpu = reversing(), context_of(0)
    kernel(X)
    allocations = DRIVER.calls["cuMemAlloc"]
    for _ in range(10):
        kernel(X)
    assert DRIVER.calls["cuMemAlloc"] == allocations
    for share in (0.5, 0.6, 0.7):
        with gpu.current():
            gpu.allocate(int(share * MEMORY_BYTES))
    with pytest.raises(ts.DeviceError, match="cuMemAlloc failed"), gpu.current():
        gpu.allocate(2 * MEMORY_BYTES)


@counts_calls
def test_a_dropped_kernel_is_unloaded():
    kernel = reversing()
    gc.collect()
    kernel(X)
    unloaded = DRIVER.calls["cuModuleUnload"]
    reversing()
    gc.collect()
    kernel(X)
    assert DRIVER.calls["cuModuleUnload"] == unloaded + 1


def test_a_short_tuning_run_is_recorded_and_outlives_a_device_fault(tmp_path):
    a, b, log = ts.placeholder((32, 24)), ts.placeholder((24, 32)), tmp_path / "log.jsonl"
    product = ts.ops.matmul(a, b)
    if IS_STAND_IN:
        Path(os.environ["STAND_IN_FOLDER"], "fail").touch()
    result = autotune.tune([a, b], product, target="cuda", trials=5, log=log)
    found = load(log).records
    assert [each.status for each in found if not each.final].count("crashed") == IS_STAND_IN
    assert sum(each.status == "ok" and not each.final for each in found) == 5 - IS_STAND_IN
    assert {each.isa.split()[0] for each in found} == {"nvptx64"} and result.seconds > 0
    rebuilt = ts.build([a, b], product, target="cuda", log=log)
    assert rebuilt.source("loops") == result.kernel.source("loops")
    assert "blocks" not in ts.lower([a, b], product, log=log)
    x, y = np.ones((32, 24), np.float32), np.ones((24, 32), np.float32)
    np.testing.assert_array_equal(rebuilt(x, y), x @ y)


def test_an_export_is_loaded_and_run(tmp_path):
    weights = np.arange(40 * 8, dtype=np.float32).reshape(40, 8)
    x, at = ts.placeholder((1, 40)), ts.placeholder(2, "int64")
    product = ts.ops.matmul(x, ts.constant(weights))
    picked = ts.compute(2, lambda i: product[0, at[i]])
    ts.build([x, at], picked, target="cuda").export(tmp_path)
    kernel = ts.load(tmp_path)
    np.testing.assert_array_equal(kernel(X[None], np.array([3, -1])), (X @ weights)[[3, -1]])
    with pytest.raises(IndexError, match="index 8"):
        kernel(X[None], np.array([8, 0]))
