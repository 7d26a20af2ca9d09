"""What the GPU tests need from outside. They skip without it, but in CI they fail."""

import importlib.util
import os
import shutil

import pytest

from tests.gpu.stand_in import build_library


@pytest.fixture(scope="session")
def need():
    def need(found, reason):
        if not found:
            (pytest.fail if os.environ.get("TENSORSCHED_REQUIRE_TOOLS") else pytest.skip)(reason)

    return need


@pytest.fixture(scope="session")
def stand_in(need, tmp_path_factory):
    """The environment of a process that is to find the stand-in driver."""
    found = any(map(importlib.util.find_spec, ["cuda", "pycuda"]))
    need(found, 'there is no binding to the driver. Run: pip install ".[cuda]"')
    need(compiler := shutil.which("cc"), "there is no C compiler to link the stand-in driver")
    return build_library(tmp_path_factory.mktemp("driver"), compiler)


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def each_binding(request, need, stand_in):
    """The same, with the setting that chooses one binding."""
    module = request.param.partition("-")[0]
    need(importlib.util.find_spec(module), f"{request.param} is not installed")
    return stand_in | {"TENSORSCHED_CUDA_BINDING": request.param}
