"""The target "cuda" through the real cuda-bindings and pycuda, over the stand-in driver."""

import ctypes.util
import importlib.util
import re

import pytest

from tensorsched.driver import library
from tests.gpu.processes import python

HAS_DRIVER = ctypes.util.find_library("cuda") is not None
BUILD = """
import tensorsched as ts
x = ts.placeholder(4)
kernel = ts.build([x], ts.compute(4, lambda i: x[i] + 1), target={!r})
kernel(__import__("numpy").zeros(4, "float32"))
"""


def run_tests(*arguments, **settings):
    done = python("-m", "pytest", "-q", *arguments, **settings)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_the_runtime_on_the_stand_in(each_binding):
    files = "tests/gpu/on_device.py", "tests/gpu/on_device_pytorch.py"
    run_tests(*files, "-k", "not families and not tuning", **each_binding)


@pytest.mark.long
def test_whole_kernels_and_the_tuner_on_the_stand_in(stand_in):
    run_tests("tests/gpu/on_device.py", "-k", "families or tuning", **stand_in)


@pytest.mark.parametrize("capability", ["90", pytest.param("100", marks=pytest.mark.long)])
def test_tensor_maps_on_the_stand_in(stand_in, capability):
    chosen = "not refused" if capability == "90" else "refused"
    settings = stand_in | {"STAND_IN_CAPABILITY": capability}
    run_tests("tests/gpu/on_device_hopper.py", "-k", chosen, **settings)


@pytest.mark.long
def test_jitted_functions_on_the_stand_in(stand_in):
    run_tests("tests/gpu/on_device_graphs.py", "-k", "not tensor_cores", **stand_in)


def test_our_constants_and_structures_are_nvidias(need):
    need(importlib.util.find_spec("cuda"), "cuda-bindings is not installed")
    cuda = importlib.import_module("cuda.bindings.driver")
    enums = [each for each in vars(cuda).values() if hasattr(each, "__members__")]
    theirs = {name: int(value) for each in enums for name, value in each.__members__.items()}
    ours = {name: value for name, value in vars(library).items() if re.match("CU(DA)?_", name)}
    assert len(ours) > 10 and ours == {name: theirs[name] for name in ours}
    params = library.KernelNodeParams(1, (2, 3, 4), (5, 6, 7), 8, None, 9, 10, 11)
    seen = cuda.CUDA_KERNEL_NODE_PARAMS_v2(_ptr=ctypes.addressof(params))
    shape = [f"{each}Dim{axis}" for each in ("grid", "block") for axis in "XYZ"]
    fields = ["func", *shape, "sharedMemBytes", "extra", "kern", "ctx"]
    assert [int(getattr(seen, each)) for each in fields] == list(range(1, 12))


def test_a_kernel_from_the_main_thread_runs_in_a_pool_and_the_exit_is_clean(each_binding):
    script = f"""{BUILD.format("cuda")}
from concurrent.futures import ThreadPoolExecutor
import numpy as np
with ThreadPoolExecutor(4) as pool:
    results = list(pool.map(kernel, np.arange(80, dtype="float32").reshape(20, 4)))
    other = pool.submit(ts.build, [x], ts.compute(4, lambda i: -x[i]), target="cuda:1").result()
from tensorsched.runtime.cuda import to_device
alive_at_exit = kernel(to_device(results[0])).__dlpack__()
print(np.sum(results), other(results[0]).sum())
"""
    done = python("-c", script, **each_binding)
    assert (done.returncode, done.stdout, done.stderr) == (0, "3240.0 -10.0\n", "")


def test_importing_and_building_for_a_named_chip_never_start_cuda():
    script = BUILD.format("cuda:sm_90").rsplit("\n", 2)[0] + (
        "\nimport autotune, sys; kernel.source('ptx')\n"
        "assert not {'pycuda', 'cuda.bindings'} & set(sys.modules)\n"
        "assert 'libcuda' not in open('/proc/self/maps').read()"
    )
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("target", "binding", "message"),
    [
        ("cuda", "", 'needs cuda-bindings or pycuda. Run: pip install "tensorsched[cuda]"'),
        ("cuda:sm_90", "pycuda", 'needs pycuda. Run: pip install "tensorsched[pycuda]"'),
        ("cuda", "cupy", "TENSORSCHED_CUDA_BINDING is 'cupy', but must be cuda-bindings or pycuda"),
    ],
)
def test_no_binding_is_a_plain_error(target, binding, message):
    script = "import sys; sys.modules['pycuda'] = sys.modules['cuda'] = None" + BUILD.format(target)
    assert message in python("-c", script, TENSORSCHED_CUDA_BINDING=binding).stderr.splitlines()[-1]


@pytest.mark.skipif(HAS_DRIVER, reason="this machine has a driver")
def test_no_driver_is_a_plain_error(stand_in):
    done = python("-c", BUILD.format("cuda"))
    assert "DeviceError: there is no NVIDIA driver here" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("devices", "target", "message"),
    [
        ("0", "cuda", "the NVIDIA driver finds no usable GPU"),
        ("2", "cuda:2", "there is no GPU 2: the driver sees 2"),
        ("1", "cuda:sm_90", "this kernel is built for cuda:sm_90, and the GPU is sm_80"),
    ],
)
def test_no_fitting_device_is_a_plain_error(each_binding, devices, target, message):
    done = python("-c", BUILD.format(target), STAND_IN_DEVICES=devices, **each_binding)
    assert f"DeviceError: {message}" in done.stderr.splitlines()[-1]
