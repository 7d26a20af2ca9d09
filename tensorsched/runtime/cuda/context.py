"""One GPU: its primary context, its memory, and the release of what its work may still use."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from tensorsched import driver
from tensorsched.driver import library
from tensorsched.errors import DeviceError
from tensorsched.runtime.cuda import streams

_Item = TypeVar("_Item")


class GpuContext:
    """Its methods, and all else in this package that calls the driver, need it to be `current`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._discarded: list[Callable[[], object]] = []
        # Each of these discards memory that is only kept for reuse.
        self.caches: list[Callable[[], None]] = []
        with self.current():
            self.handle = library.create("cuCtxGetCurrent")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context this thread's for a while.

        Meanwhile the thread may allocate and load code even during a capture, as PyTorch's own
        allocator does. That is safe because what a capture uses is never released.
        """
        binding, mode = driver.binding(), ctypes.c_int(library.CU_STREAM_CAPTURE_MODE_RELAXED)
        binding.push(self.number)
        try:
            library.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            try:
                yield
            finally:
                library.function("cuThreadExchangeStreamCaptureMode")(ctypes.byref(mode))
        finally:
            binding.pop()

    def discard(self, release: Callable[..., object], *arguments: object) -> None:
        """Call `release` in a later `tidy`, when the GPU has finished all its work so far."""
        self._discarded.append(functools.partial(release, *arguments))

    def discard_with(
        self, owner: object, release: Callable[..., object], *arguments: object
    ) -> None:
        """The same once `owner` is gone, which may happen in any thread and during a capture."""
        weakref.finalize(owner, self.discard, release, *arguments).atexit = False

    def tidy(self) -> None:
        """Waits for the GPU if anything has been discarded. That would spoil a capture."""
        if self._discarded and streams.capture_on(streams.current_stream(self.number)) is None:
            while releases := drained(self._discarded):
                library.call("cuCtxSynchronize")
                for release in releases:
                    release()

    def allocate(self, size: int) -> int:
        if (address := driver.binding().allocate(size)) is None:
            for empty in list(self.caches):
                empty()
            self.tidy()
            if (torch := streams.pytorch()) and not torch.cuda.is_current_stream_capturing():
                torch.cuda.empty_cache()
            address = driver.binding().allocate(size)
        if address is None:
            raise DeviceError(
                f"GPU {self.number} has no room for {size:,} more bytes. "
                "Drop other arrays or kernels, or use smaller shapes."
            )
        return address

    def holds(self, address: int) -> bool:
        """Whether an address lies in this GPU's memory."""
        number, which = ctypes.c_int(-1), library.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status = library.function("cuPointerGetAttribute")(ctypes.byref(number), which, address)
        return not status and number.value == self.number


class Memory:
    """An allocation that goes back to the driver after the last reference to it."""

    def __init__(self, gpu: GpuContext, size: int) -> None:
        self.size, self.address = size, gpu.allocate(max(size, 1))
        gpu.discard_with(self, driver.binding().free, self.address)


def drained(items: list[_Item]) -> list[_Item]:
    """Takes the items, last first, from a list that other threads use too."""
    taken: list[_Item] = []
    with contextlib.suppress(IndexError):
        while True:
            taken.append(items.pop())
    return taken


_opened: dict[int, GpuContext] = {}


def context_of(number: int) -> GpuContext:
    return _opened.get(number) or _opened.setdefault(number, GpuContext(number))
