"""One GPU: its primary context, our stream on it, and a pool of its memory."""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tensorsched import driver
from tensorsched.errors import DeviceError

_DISABLE_TIMING = 2  # a flag of cuEventCreate
_OPENING = threading.Lock()


class Memory:
    """A block of the pool, to which it goes back with the last reference."""

    __slots__ = ("_block", "_spares", "address")

    def __init__(self, block: Any, spares: list[Any]) -> None:
        self._block, self._spares, self.address = block, spares, int(block)

    def __del__(self) -> None:
        self._spares.append(self._block)


class GpuContext:
    """All our work goes in order on one stream, so a block can be reused as soon as it is dropped.

    That stream also keeps its order with the default one, on which PyTorch and CuPy work.
    pycuda can release nothing from a thread where the context is not current, so whatever is no
    longer needed waits here until it is.
    """

    def __init__(self, number: int) -> None:
        self.number, self.cuda, self._process = number, driver.cuda(), os.getpid()
        self._kept: dict[object, Any] = {}
        self._released: list[object] = []
        self._spares: defaultdict[int, list[Any]] = defaultdict(list)
        self._context = driver.device(number).retain_primary_context()
        with self.current():
            self.stream = self.cuda.Stream()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context this thread's for a while, and turns the driver's errors into ours."""
        if os.getpid() != self._process:
            raise DeviceError(
                "a GPU cannot be used in a process that was forked after its first use. "
                'Start processes with multiprocessing\'s "spawn".'
            )
        try:
            self._context.push()
            try:
                with contextlib.suppress(IndexError):
                    while self._released:
                        del self._kept[self._released.pop()]
                yield
            finally:
                self._context.pop()
        except self.cuda.Error as error:
            raise DeviceError(f"GPU {self.number} reports: {error}") from None

    def keep(self, thing: Any, owner: object) -> None:
        """Hold one of pycuda's objects for as long as `owner` lives, and then release it safely."""
        key = object()
        self._kept[key] = thing
        weakref.finalize(owner, self._released.append, key).atexit = False

    def allocate(self, size: int) -> Memory:
        """Sizes are rounded up by at most an eighth, so that like ones share their spares."""
        size += -size % max(1 << max(size.bit_length() - 4, 0), 512) if size else 512
        spares = self._spares[size]
        with contextlib.suppress(IndexError):
            return Memory(spares.pop(), spares)
        try:
            return Memory(self.cuda.mem_alloc(size), spares)
        except self.cuda.MemoryError:
            self.stream.synchronize()
            for each in list(self._spares.values()):
                each.clear()
            return Memory(self.cuda.mem_alloc(size), spares)

    def order(self, first: int, then: int) -> None:
        """Make one stream wait for another's work so far. pycuda knows only streams of its own."""
        event, streams = ctypes.c_void_p(), (ctypes.c_void_p(first), ctypes.c_void_p(then))
        _call("cuEventCreate", ctypes.byref(event), _DISABLE_TIMING)
        try:
            _call("cuEventRecord", event, streams[0])
            _call("cuStreamWaitEvent", streams[1], event, 0)
        finally:
            _call("cuEventDestroy_v2", event)

    def holds(self, address: int) -> bool:
        """Whether an address lies in this GPU's memory."""
        number, ordinal = ctypes.c_int(-1), 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        where = ctypes.byref(number), ordinal, ctypes.c_uint64(address)
        return not driver.library().cuPointerGetAttribute(*where) and number.value == self.number


def _call(name: str, *arguments: object) -> None:
    if code := getattr(driver.library(), name)(*arguments):
        raise DeviceError(f"{name} failed with the driver's error {code}")


def context_of(number: int) -> GpuContext:
    with _OPENING:
        return _opened(number)


@functools.cache
def _opened(number: int) -> GpuContext:
    opened = GpuContext(number)
    # The driver cleans up when the process ends. pycuda would try to, and from the wrong thread.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(opened))
    return opened
