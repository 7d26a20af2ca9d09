"""Tests of the target "cuda". Name this file to pytest where there is a GPU.

`test_driver` runs it on the stand-in driver, in a process of its own.
"""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import autotune
import tensorsched as ts
from benchmarks.families.base import mismatch
from tensorsched.codegen.module import Parameter
from tensorsched.driver import library
from tensorsched.records.log import load
from tensorsched.runtime.cuda import to_device
from tensorsched.runtime.cuda.arrays import DeviceArray
from tensorsched.runtime.cuda.context import context_of
from tensorsched.runtime.cuda.queues import current_queue
from tests.gpu.devices import (
    Foreign,
    X,
    calls_of,
    chain,
    counts_calls,
    new_stream,
    pinned,
    reversing,
)
from tests.gpu.examples import SMALL
from tests.gpu.stand_in import DRIVER, IS_STAND_IN, MEMORY_BYTES


@pytest.mark.parametrize("name", ["conv", "norm", "attention", "float16"] if IS_STAND_IN else SMALL)
def test_families_are_right(name):
    case = SMALL[name]
    kernel = ts.build(*case.declare(), target="cuda")
    assert mismatch(kernel(*case.arrays()), case.reference(), case.result_dtype) is None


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
    assert twice.__cuda_array_interface__["stream"] == 1  # the default stream


def test_unaligned_and_overlapping_device_arrays_are_right():
    kernel, same, out = reversing(), Foreign(X), Foreign(0 * X, shift=4)
    kernel(same)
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
        ({"data": (0, False)}, ValueError, "has no memory behind it"),
        ({"mask": X}, ValueError, "has a mask"),
    ],
)
def test_a_bad_device_array_is_named(interface, error, message):
    kernel = reversing()
    kernel(Foreign(X))  # Now the native entry has the first look.
    with pytest.raises(error, match=message):
        kernel(Foreign(X, **interface))


def test_a_read_only_out_is_refused():
    out = Foreign(X)
    out.__cuda_array_interface__["data"] = out.address, True
    kernel = reversing()
    kernel(out)
    with pytest.raises(ValueError, match=r"out \(y\) must be writeable"):
        kernel(Foreign(X), out=out)


def test_a_bad_index_raises_and_the_next_call_is_well():
    table, at = ts.placeholder(5, name="table"), ts.placeholder(2, "int64")
    kernel = ts.build([table, at], ts.compute(2, lambda i: table[at[i]]), target="cuda")
    with pytest.raises(IndexError, match="index 7 is out of range for axis 0 of table"):
        kernel(X[:5], np.array([0, 7]))
    assert kernel(X[:5], np.array([-1, 2])).tolist() == [4, 2]
    values, bad, good = map(to_device, (X[:5], np.array([-9, 0]), np.array([3, 1])))
    with pytest.raises(IndexError, match="index -9 is out of range"):
        kernel(values, bad)
    assert kernel(values, good).get().tolist() == [3, 1]


def test_empty_tensors_launch_nothing():
    x, launches = ts.placeholder((0, 10)), DRIVER.calls["cuLaunchKernel"]
    kernel = ts.build([x], ts.ops.relu(x), target="cuda")
    assert kernel(np.empty((0, 10), np.float32)).shape == (0, 10)
    assert DRIVER.calls["cuLaunchKernel"] == launches


def test_threads_share_a_kernel():
    kernel, rows = chain(3), X + np.arange(64, dtype=np.float32)[:, None]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(kernel, rows)), rows[:, ::-1] + 3)
        results = pool.map(lambda row: kernel(kernel(row)).get(), [*map(to_device, rows)])
        np.testing.assert_array_equal(list(results), rows + 6)


def test_a_foreign_stream_is_waited_for_and_then_waits():
    kernel, given, out = (
        reversing(),
        Foreign(X, stream=new_stream()),
        Foreign(X, stream=new_stream()),
    )
    for step in range(3):  # The later calls find the array's type known.
        given.set(X + step)
        fresh = kernel(given)
        kernel(given, out=out)
        given.set(0 * X)
        given.get()
        np.testing.assert_array_equal([out.get(), fresh.get()], [X[::-1] + step + 1] * 2)


def test_a_pinned_input_may_be_overwritten_as_soon_as_the_call_returns():
    a, b, values = ts.placeholder(40), ts.placeholder(40), pinned(X)
    result = ts.build([a, b], ts.compute(40, lambda i: a[i] + b[i]), target="cuda")(
        Foreign(X), values
    )
    values[:] = 0
    np.testing.assert_array_equal(result.get(), 2 * X)


class OnlyDLPack:
    """It tells of no stream, as JAX's arrays do not."""

    def __init__(self, array, is_versioned):
        self.array, self._is_versioned = to_device(array), is_versioned

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream, **newer):
        if newer and not self._is_versioned:
            raise TypeError("an unexpected keyword")
        return self.array.__dlpack__(stream=stream, **newer)


@pytest.mark.parametrize("is_versioned", [False, True])
def test_dlpack_alone_is_enough_and_lends_the_array_only_for_the_call(is_versioned):
    values = X.astype("bfloat16")
    given, out = OnlyDLPack(values, is_versioned), OnlyDLPack(0 * values, is_versioned)
    references = sys.getrefcount(given.array)
    assert reversing(dtype="bfloat16")(given, out=out) is out
    remaining = sys.getrefcount(given.array)
    assert remaining == references
    assert not IS_STAND_IN or all(x.last.is_done for x in DRIVER._streams[1].values() if x.last)
    np.testing.assert_array_equal(out.array.get(), X[::-1] + 1)
    with pytest.raises(TypeError, match=r"argument 1 \(x\) must be float32, got bfloat16"):
        reversing()(given)


def test_a_result_is_copied_when_dlpack_asks_for_that():
    result = reversing()(to_device(X))
    np.testing.assert_array_equal(np.from_dlpack(result, device="cpu"), X[::-1] + 1)
    with pytest.raises(BufferError):
        np.from_dlpack(result, device="cpu", copy=False)
    copied = OnlyDLPack(X, True)
    copied.__dlpack__ = lambda **options: result.__dlpack__(**options | {"copy": True})
    np.testing.assert_array_equal(reversing()(copied).get(), X + 2)
    reversing()(X, out=copied)
    np.testing.assert_array_equal(result.get(), X[::-1] + 1)


def test_calls_in_flight_keep_their_own_addresses():
    kernel, inputs = chain(3), [to_device(X + n) for n in range(4)]
    for _ in range(2):  # The second round has spare blocks, and so is all native.
        results = [*map(kernel, inputs)]
        got = [results.pop().get() for _ in inputs][::-1]
        np.testing.assert_array_equal(got, [X[::-1] + n + 3 for n in range(4)])


def test_the_arena_grows_and_shrinks_under_calls_in_flight():
    small, given, wide = chain(3), to_device(X), np.arange(4000, dtype=np.float32)
    before = small(given)
    large = chain(3, size=4000)
    between, after = large(to_device(wide)), small(given)
    del large
    last = small(X)
    np.testing.assert_array_equal([before.get(), after.get(), last], [X[::-1] + 3] * 3)
    np.testing.assert_array_equal(between.get(), wide[::-1] + 3)


@counts_calls
def test_a_graph_is_one_launch_and_sets_only_the_nodes_whose_addresses_changed():
    kernel, given, other, out = chain(50), to_device(X), Foreign(X), to_device(X)
    kernel(other, out=out)
    context = {"cuCtxGetCurrent": 1, "cuCtxPushCurrent": 1, "cuCtxPopCurrent": 1}
    moved = calls_of(lambda: kernel(given, out=out))
    assert moved == context | {"cuGraphLaunch": 1, "cuGraphExecKernelNodeSetParams": 1}
    assert calls_of(lambda: kernel(given, out=out)) == context | {"cuGraphLaunch": 1}
    np.testing.assert_array_equal(out.get(), X + 50)


@counts_calls
def test_a_call_with_device_arrays_is_native():
    x, at = ts.placeholder((5, 8)), ts.placeholder(2, "int64")
    outputs = [ts.compute(2, lambda i: x[at[i], 0]), ts.ops.relu(x)]
    kernel = ts.build([x, at], outputs, target="cuda")
    given = Foreign(X.reshape(5, 8)), to_device(np.array([1, 4]))
    out = kernel(*given)
    kernel(*given)
    made = calls_of(lambda: (kernel(*given), kernel(*given, out=out)))
    assert made["cuGraphLaunch"] == 2 and "cuThreadExchangeStreamCaptureMode" not in made
    assert out[0].get().tolist() == [8, 32]
    with pytest.raises(ValueError, match=r"argument 1 .* must have shape \(5, 8\), got \(2,\)"):
        kernel(out[0], given[1])


def test_the_timer_runs_graphs_and_tells_of_a_bad_index():
    timer = chain(3).timer(X)
    assert timer(1) > 0 and timer(37) > 0
    assert not IS_STAND_IN or calls_of(lambda: timer(37))["cuGraphLaunch"] == 4  # 32, 32, 4, 1
    table, at = ts.placeholder(5), ts.placeholder(2, "int64")
    kernel = ts.build([table, at], ts.compute(2, lambda i: table[at[i]]), target="cuda")
    with pytest.raises(IndexError, match="index 7"):
        kernel.timer(X[:5], np.array([0, 7]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_leaves_the_parent_alone():
    kernel, given = reversing(), to_device(X)
    out = kernel(given)
    if (child := os.fork()) == 0:
        try:
            kernel(given, out=out)
        except ts.DeviceError as error:
            os._exit(0 if "forked" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(kernel(out).get(), X + 2)


@counts_calls
def test_the_callers_context_is_left_as_it_was():
    library.call("cuCtxPushCurrent_v2", 2)
    kernel = reversing()
    kernel(kernel(to_device(kernel(X))))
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
    kernel = reversing()
    kernel(X)
    assert "cuMemAlloc" not in calls_of(lambda: [kernel(X) for _ in range(10)])
    with (gpu := context_of(0)).current():
        for share in 0.5, 0.6, 0.7:
            DeviceArray(current_queue(gpu), Parameter("", (int(share * MEMORY_BYTES),), "uint8"))
        with pytest.raises(ts.DeviceError, match="GPU 0 has no room for 536,870,912 more bytes"):
            DeviceArray(current_queue(gpu), Parameter("", (2 * MEMORY_BYTES,), "uint8"))


@counts_calls
def test_a_dropped_kernel_is_released_once_its_work_is_done():
    given, other = to_device(X), reversing()
    gc.collect()
    other(X)
    result = chain(3)(given)
    released = calls_of(lambda: other(X))
    names = "cuModuleUnload", "cuGraphExecDestroy", "cuGraphDestroy"
    assert [released[name] for name in names] == [1, 1, 1]
    np.testing.assert_array_equal(result.get(), X[::-1] + 3)


def test_a_short_tuning_run_is_recorded_and_outlives_a_device_fault(tmp_path):
    a, b, log = ts.placeholder((32, 24)), ts.placeholder((24, 32)), tmp_path / "log.jsonl"
    product = ts.ops.matmul(a, b)
    if IS_STAND_IN:
        Path(os.environ["STAND_IN_FOLDER"], "fail").write_text("2")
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
