"""NVIDIA's driver, through pycuda. Nothing here runs until a real GPU is asked for."""

import ctypes
import functools
import importlib.util
from typing import Any

from tensorsched.errors import DeviceError

_WITHOUT = 'With no GPU, target="cuda-sim" runs the same code on the CPU.'


@functools.cache
def library() -> ctypes.CDLL:
    """For the few calls that pycuda does not offer."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(
            f"there is no NVIDIA driver here: libcuda.so.1 cannot be loaded. {_WITHOUT}"
        ) from None


@functools.cache
def cuda() -> Any:
    """`pycuda.driver`, initialised."""
    if importlib.util.find_spec("pycuda") is None:
        raise DeviceError(
            f"running on a GPU needs pycuda. Install tensorsched's `cuda` extra. {_WITHOUT}"
        )
    library()
    try:
        from pycuda import driver
    except ImportError as error:
        raise DeviceError(f"pycuda cannot be imported: {error}. {_WITHOUT}") from None
    try:
        driver.init()
    except driver.Error as error:
        raise DeviceError(f"the NVIDIA driver finds no usable GPU: {error}. {_WITHOUT}") from None
    return driver


def device(number: int) -> Any:
    count = cuda().Device.count()
    if number >= count:
        raise DeviceError(
            f"there is no GPU {number}: the driver sees {count}, numbered from 0. {_WITHOUT}"
        )
    return cuda().Device(number)
