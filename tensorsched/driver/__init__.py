"""NVIDIA's driver. Nothing here runs until a real GPU is asked for.

A binding, which is cuda-bindings or pycuda, starts the driver, describes the devices, and holds
their contexts and memory. pycuda has no graphs, tensor maps or foreign streams, and the native
entry cannot call Python, so work is put on streams through `library`, under either binding.
"""

import functools
import importlib.util
import os
from collections.abc import Callable

from tensorsched import settings
from tensorsched.driver import library
from tensorsched.driver.bindings import Binding, CudaBindings, PyCuda
from tensorsched.errors import DeviceError

_WITHOUT = 'With no GPU, target="cuda-sim" runs the same code on the CPU.'
# By order of preference: each binding's module, its class, and the extra that installs it.
_BINDINGS: dict[str, tuple[str, Callable[[], Binding], str]] = {
    "cuda-bindings": ("cuda.bindings", CudaBindings, "cuda"),
    "pycuda": ("pycuda", PyCuda, "pycuda"),
}


def binding() -> Binding:
    """The binding in use, with the driver started."""
    started, process = _started()
    if os.getpid() != process:
        raise DeviceError(
            "a GPU cannot be used in a process that was forked after its first use. "
            'Start processes with multiprocessing\'s "spawn".'
        )
    return started


def check_device(number: int) -> None:
    if number >= (count := binding().device_count()):
        raise DeviceError(
            f"there is no GPU {number}: the driver sees {count}, numbered from 0. {_WITHOUT}"
        )


@functools.cache
def _started() -> tuple[Binding, int]:
    wanted = settings.cuda_binding(_BINDINGS)
    names = [wanted] if wanted else list(_BINDINGS)
    name = next((each for each in names if _is_installed(_BINDINGS[each][0])), None)
    if name is None:
        raise DeviceError(
            f"running on a GPU needs {' or '.join(names)}. "
            f'Run: pip install "tensorsched[{_BINDINGS[names[0]][2]}]". {_WITHOUT}'
        )
    try:
        library.opened()
    except OSError:
        raise DeviceError(
            f"there is no NVIDIA driver here: libcuda.so.1 cannot be loaded. {_WITHOUT}"
        ) from None
    try:
        return _BINDINGS[name][1](), os.getpid()
    except ImportError as error:
        raise DeviceError(f"{name} cannot be imported: {error}. {_WITHOUT}") from None
    except DeviceError as error:
        raise DeviceError(f"the NVIDIA driver finds no usable GPU: {error}. {_WITHOUT}") from None


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # The package above it is missing.
        return False
