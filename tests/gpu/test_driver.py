"""The target "cuda" through the real pycuda: on this machine's GPU, or else on the stand-in."""

import ctypes.util
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.stand_in import build_library

ROOT = Path(__file__).resolve().parents[2]
HAS_DRIVER = ctypes.util.find_library("cuda") is not None
BUILD = """
import tensorsched as ts
x = ts.placeholder(4)
kernel = ts.build([x], ts.compute(4, lambda i: x[i] + 1), target={!r})
kernel(__import__("numpy").zeros(4, "float32"))
"""


@pytest.fixture(scope="module")
def stand_in(need, tmp_path_factory):
    """The environment of a process that is to find it."""
    need(importlib.util.find_spec("pycuda"), "pycuda is not installed; docs/gpu.md says how")
    need(compiler := shutil.which("cc"), "there is no C compiler to link the stand-in driver")
    folder = tmp_path_factory.mktemp("driver")
    build_library(folder, compiler)
    places = dict.fromkeys(["LD_LIBRARY_PATH", "STAND_IN_FOLDER", "TMPDIR"], str(folder))
    return places | {"TENSORSCHED_CACHE_DIR": str(folder / "cache")}


def python(*arguments, **settings):
    path = os.pathsep.join([str(ROOT), *sys.path])
    environment = os.environ | {"PYTHONPATH": path} | settings
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_runtime_on_the_stand_in(stand_in):
    done = python("-m", "pytest", "-q", "tests/gpu/on_device.py", **stand_in)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_a_kernel_from_the_main_thread_runs_in_a_pool_and_the_exit_is_clean(stand_in):
    script = f"""{BUILD.format("cuda")}
from concurrent.futures import ThreadPoolExecutor
import numpy as np
with ThreadPoolExecutor(4) as pool:
    results = list(pool.map(kernel, np.arange(80, dtype="float32").reshape(20, 4)))
    other = pool.submit(ts.build, [x], ts.compute(4, lambda i: -x[i]), target="cuda:1").result()
print(np.sum(results), other(results[0]).sum())
"""
    done = python("-c", script, **stand_in)
    assert (done.returncode, done.stdout, done.stderr) == (0, "3240.0 -10.0\n", "")


def test_the_benchmark_for_a_real_gpu_runs_our_side(stand_in):
    options = "--cases", "matmul_128", "--seconds", "0", "--no-tests", "--no-pytorch"
    done = python("-m", "benchmarks.gpu", *options, **stand_in)
    assert done.returncode == 0 and re.search(r"\| matmul_128 \| \d", done.stdout), done.stderr


def test_importing_and_building_for_a_named_chip_never_start_cuda():
    script = BUILD.format("cuda:sm_90").rsplit("\n", 2)[0] + (
        "\nimport autotune, sys; kernel.source('ptx')\n"
        "assert 'pycuda' not in sys.modules and 'libcuda' not in open('/proc/self/maps').read()"
    )
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("target", ["cuda", "cuda:sm_90"])
def test_no_pycuda_is_a_plain_error(target):
    done = python("-c", "import sys; sys.modules['pycuda'] = None" + BUILD.format(target))
    assert "DeviceError: running on a GPU needs pycuda" in done.stderr.splitlines()[-1]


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
def test_no_fitting_device_is_a_plain_error(stand_in, devices, target, message):
    done = python("-c", BUILD.format(target), STAND_IN_DEVICES=devices, **stand_in)
    assert f"DeviceError: {message}" in done.stderr.splitlines()[-1]
