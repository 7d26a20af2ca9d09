"""Calls among PyTorch's tensors, streams and graphs. Name this file to pytest where there is a GPU.

On the stand-in driver, a stand-in takes PyTorch's place too.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.runtime.cuda import to_device
from tests.gpu.devices import X, calls_of, chain, counts_calls, reversing
from tests.gpu.stand_in import IS_STAND_IN

if IS_STAND_IN:
    from tests.gpu.stand_in import pytorch as torch
else:
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch cannot use the GPU", allow_module_level=True)


@pytest.fixture(autouse=True)
def imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch)


def tensor(values, **options):
    return torch.tensor(values, device="cuda", **options)


def hold_up():
    """Keeps the current stream of a real GPU busy for some milliseconds."""
    torch.cuda._sleep(20_000_000)


@pytest.mark.parametrize("launches", [1, 3])
def test_a_call_is_ordered_on_the_current_stream(launches):
    kernel, side, given, out = chain(launches), torch.cuda.Stream(), tensor(0 * X), tensor(0 * X)
    for step in range(3):  # The first takes the way through Python.
        values = tensor(X + step)
        with torch.cuda.stream(side):
            hold_up()
            given.copy_(values)
            kernel(given, out=out)
            twice = torch.from_dlpack(kernel(kernel(given)))
            assert out.tolist() == (X[::-1] + step + launches).tolist()
            assert twice.tolist() == (X + step + 2 * launches).tolist()


def test_bfloat16_goes_in_and_comes_back():
    result = reversing(dtype="bfloat16")(tensor(X, dtype=torch.bfloat16))
    taken = torch.from_dlpack(result)
    assert (taken.dtype, taken.data_ptr()) == (torch.bfloat16, result.address)
    assert taken.tolist() == (X[::-1] + 1).tolist()


def test_a_taken_result_keeps_its_memory_until_it_is_dropped():
    kernel, given = reversing(), tensor(X)
    taken = torch.from_dlpack(kernel(given))
    address, other = taken.data_ptr(), kernel(tensor(0 * X))
    assert other.address != address and taken.tolist() == (X[::-1] + 1).tolist()
    del taken
    assert kernel(given).address == address


def test_another_stream_that_takes_a_result_waits_for_it():
    kernel, side, given = reversing(), torch.cuda.Stream(), tensor(X + 100)
    kernel(tensor(X)).get()
    hold_up()
    result = kernel(given)
    with torch.cuda.stream(side):
        assert torch.from_dlpack(result).tolist() == (X[::-1] + 101).tolist()


def test_a_result_crosses_streams_and_is_not_reused_under_its_reader():
    kernel, side, given, zeros = reversing(), torch.cuda.Stream(), tensor(X), tensor(0 * X)
    for take in (lambda y: torch.from_dlpack(y).clone()), (lambda y: torch.from_dlpack(kernel(y))):
        hold_up()
        result = kernel(given)
        with torch.cuda.stream(side):
            hold_up()
            read = take(result)
        del result
        kernel(zeros).get()
        with torch.cuda.stream(side):
            assert read.tolist() in ((X[::-1] + 1).tolist(), (X + 2).tolist())


@counts_calls
def test_results_that_other_streams_took_are_reused_in_the_end():
    kernel, side, given = reversing(), torch.cuda.Stream(), tensor(X)

    def take_many():
        for _ in range(70):
            result = kernel(given)
            with torch.cuda.stream(side):
                torch.from_dlpack(result)

    take_many()
    assert calls_of(take_many)["cuMemAlloc"] <= 2


def test_threads_on_their_own_streams_share_a_kernel():
    kernel = chain(5)

    def work(step):
        with torch.cuda.stream(torch.cuda.Stream()):
            result = tensor(X + step)
            for _ in range(6):
                result = kernel(result)
            return result.get()

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([*pool.map(work, range(8))], [X + n + 30 for n in range(8)])


@counts_calls
def test_a_call_with_tensors_is_native():
    kernel, given = reversing(), tensor(X)
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel(given)
        made = calls_of(lambda: kernel(given))
    assert set(made) - {"cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent"} == {
        "cuStreamIsCapturing",
        "cuLaunchKernel",
    }


def test_views_are_copied_or_refused():
    kernel, wide = reversing(), tensor(np.arange(80, dtype=np.float32))
    np.testing.assert_array_equal(kernel(wide[4:44]).get(), X[::-1] + 5)
    np.testing.assert_array_equal(kernel(wide[1:41]).get(), X[::-1] + 2)  # It is not aligned.
    for given, error, message in [
        (wide[::2], ValueError, "not contiguous"),
        (wide, ValueError, r"must have shape \(40,\), got \(80,\)"),
        (wide[:40]._neg_view(), ValueError, "its sign is a lazy flag"),
        (tensor(X, dtype=torch.int32), TypeError, "must be float32, got int32"),
    ]:
        with pytest.raises(error, match=message):
            kernel(given)


@pytest.mark.parametrize("is_warm", [False, True])
def test_calls_are_captured_in_the_users_graph(is_warm):
    kernel, graph, given, out = chain(3), torch.cuda.CUDAGraph(), tensor(0 * X), tensor(0 * X)
    ours, doomed = to_device(X), chain(2)
    if is_warm:
        kernel(kernel(given))
    with torch.cuda.graph(graph):
        del doomed  # Unloading it now would spoil the capture.
        kernel(kernel(given), out=out)
        result = kernel(ours)
    del kernel
    for step in range(2):
        others = [chain(3)(tensor(X)) for _ in range(2)]  # None may get the graph's memory.
        given.copy_(tensor(X + step))
        graph.replay()
        assert out.tolist() == (X + step + 6).tolist()
        np.testing.assert_array_equal([x.get() for x in (result, *others)], [X[::-1] + 3] * 3)


def test_what_must_wait_is_refused_in_a_capture_and_does_not_spoil_it():
    table, at, graph = ts.placeholder(40), ts.placeholder(2, "int64"), torch.cuda.CUDAGraph()
    checking = ts.build([table, at], ts.compute(2, lambda i: table[at[i]]), target="cuda")
    kernel, given, indices = reversing(), tensor(X), tensor(np.array([0, 1]))
    with torch.cuda.graph(graph):
        result = kernel(given)
        for call, reason in [
            (lambda: kernel(X), r"argument 1 \(x\) is in this machine's memory"),
            (lambda: kernel(given, out=X.copy()), "y would go to this machine's memory"),
            (lambda: checking(given, indices), "the kernel checks indices"),
            (result.get, "it copies an array"),
        ]:
            with pytest.raises(ts.DeviceError, match=f"cannot be captured .* since {reason}"):
                call()
    graph.replay()
    np.testing.assert_array_equal(result.get(), X[::-1] + 1)
