"""Streams, as the driver's handles: which one a call runs on, and how two are put in order."""

import ctypes
import sys
from ctypes import byref
from typing import Any

from tensorsched.driver import library
from tensorsched.runtime.cuda.dlpack import exchange_of
from tensorsched.runtime.cuda.native import native

# The legacy default stream is 0 to us and to PyTorch, and must be 1 in both protocols for arrays.
DEFAULT, _DEFAULT_IN_PROTOCOLS = 0, 1


def from_protocol(stream: int | None) -> int:
    return DEFAULT if stream is None or stream == _DEFAULT_IN_PROTOCOLS else stream


def for_protocol(stream: int) -> int:
    return stream or _DEFAULT_IN_PROTOCOLS


def pytorch() -> Any:
    """PyTorch, if the program has imported it and has used a GPU through it; and else None."""
    torch: Any = sys.modules.get("torch")
    try:
        return torch if torch.cuda.is_initialized() else None
    except AttributeError:  # It is absent, or another thread is still importing it.
        return None


def current_stream(device: int) -> int:
    """PyTorch's current stream, or else the default one.

    We put work on no other library's stream, since that may be destroyed while our results still
    belong to it. PyTorch keeps its streams for good.
    """
    if (torch := pytorch()) is None:
        return DEFAULT
    if (exchange := exchange_of(torch.Tensor)) is None:
        return from_protocol(torch.cuda.current_stream(device).cuda_stream)
    native().pytorch_exchange.value = ctypes.addressof(exchange)
    return from_protocol(exchange.stream(device))


def capture_on(stream: int) -> int | None:
    """The number of the CUDA graph capture that the stream is in, if it is in one."""
    if stream == DEFAULT:
        return None
    status, number = ctypes.c_int(0), ctypes.c_uint64(0)
    library.call("cuStreamGetCaptureInfo_v2", stream, byref(status), byref(number), 0, 0, 0)
    return number.value if status.value else None


def order(first: int, then: int) -> None:
    """Make one stream's later work wait for another's work so far."""
    if first == then:
        return
    captured = [capture_on(stream) is not None for stream in (first, then)]
    if captured == [False, True]:  # A capture may not depend on work outside it.
        library.call("cuStreamSynchronize", first)
    elif captured != [True, False]:  # Captured work runs at a replay, which its owner orders.
        event = library.create("cuEventCreate", library.CU_EVENT_DISABLE_TIMING)
        try:
            library.call("cuEventRecord", event, first)
            library.call("cuStreamWaitEvent", then, event, 0)
        finally:
            library.function("cuEventDestroy_v2")(event)
