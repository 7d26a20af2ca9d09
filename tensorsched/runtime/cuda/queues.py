"""A stream, with the memory that is safe to reuse because all work on it is in that stream's order.

A result's block can serve the stream's next call as soon as it is dropped, even though the GPU may
not have reached it yet. A call goes on the stream in one piece, so all modules share one arena.
"""

import contextlib
import ctypes
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_uint64
from typing import NamedTuple

from tensorsched import driver
from tensorsched.driver import library
from tensorsched.errors import DeviceError
from tensorsched.runtime.cuda import streams
from tensorsched.runtime.cuda.context import GpuContext, Memory, drained

# Blocks that other streams may have used are reused only after a wait for the whole GPU. So many
# of them, or so many bytes, share one wait.
_MOST_STRAYS, _MOST_STRAY_BYTES = 64, 256 << 20
_LEAST_BLOCK_BYTES = 512
_libc = ctypes.CDLL(None)


class Block(NamedTuple):
    address: int
    queue: "Queue"
    size: int


class _NativeQueue(ctypes.Structure):
    _fields_ = (
        ("mutex", ctypes.c_char * 64),  # Zeros are a pthread_mutex_t that is unlocked.
        ("stream", c_uint64),
        ("arena", c_uint64),
        ("fault", c_uint64),
        ("is_capture", c_uint64),
    )


class Queue:
    """Each capture on a stream has a queue of its own, whose memory is never released, since we
    cannot know when the captured graph is last replayed."""

    def __init__(self, gpu: GpuContext, stream: int, *, is_capture: bool = False) -> None:
        self.gpu, self.stream, self.is_capture = gpu, stream, is_capture
        self.strays: list[Block] = []
        self._spares: defaultdict[int, list[Block]] = defaultdict(list)
        self._kept: list[object] = []
        self._fault = Memory(gpu, 8)
        self._arena: Memory | None = None
        self._arena_needs: dict[object, int] = {}
        self._resizing = threading.RLock()
        self.native = _NativeQueue(b"", stream, 0, self._fault.address, is_capture)
        if not is_capture:
            gpu.caches.append(self._discard_spares)

    def keep_for_replays(self, thing: object) -> None:
        if self.is_capture:
            self._kept.append(thing)

    def refuse_capture(self, reason: str) -> None:
        if self.is_capture:
            raise DeviceError(f"this cannot be captured in a CUDA graph, since {reason}.")

    def wait(self) -> None:
        library.call("cuStreamSynchronize", self.stream)

    def spares(self, size: int) -> list[Block]:
        """The free blocks for so many bytes. This list is never replaced, since callers keep it."""
        return self._spares[_rounded(size)]

    def take(self, size: int) -> Block:
        spares, strays = self.spares(size), self.strays.copy()
        is_due = len(strays) >= _MOST_STRAYS or sum(x.size for x in strays) >= _MOST_STRAY_BYTES
        if is_due and not spares and not self.is_capture:
            for block in drained(self.strays):
                self.gpu.discard(self._spares[block.size].append, block)
            self.gpu.tidy()
        with contextlib.suppress(IndexError):
            return spares.pop()
        return Block(self.gpu.allocate(_rounded(size)), self, _rounded(size))

    def _discard_spares(self) -> None:
        for blocks in self.strays, *self._spares.copy().values():
            for block in drained(blocks):
                self.gpu.discard(driver.binding().free, block.address)

    def reserve_arena(self, user: object, size: int) -> None:
        """The arena has at least `size` bytes for as long as `user` lives."""
        if not size:
            return
        with self._resizing:
            self._arena_needs[key := object()] = size
            try:
                if self._arena is None or self._arena.size < size:
                    self._replace_arena(Memory(self.gpu, _rounded(size)))
            except DeviceError:
                del self._arena_needs[key]
                raise
        if not self.is_capture:
            self.gpu.discard_with(user, self._release_arena, key)

    def _release_arena(self, key: object) -> None:
        self._arena_needs.pop(key)
        # Two threads that each resize a queue and run short of memory must not wait for each other.
        if self._resizing.acquire(blocking=False):
            try:
                need = max(self._arena_needs.copy().values(), default=0)
                if self._arena and need <= self._arena.size // 2:
                    with contextlib.suppress(DeviceError):  # With no room, the large one stays.
                        self._replace_arena(Memory(self.gpu, _rounded(need)) if need else None)
            finally:
                self._resizing.release()

    def _replace_arena(self, new: Memory | None) -> None:
        """Each launcher finds the new address at its next call, as it does an argument's."""
        with self._between_calls():
            self.native.arena = new.address if new else 0
        self.keep_for_replays(new)
        self._arena = new

    def fill_arena(self, byte: int) -> None:
        with self._resizing:
            if arena := self._arena:
                library.call("cuMemsetD8Async", arena.address, byte, arena.size, self.stream)

    @contextlib.contextmanager
    def _between_calls(self) -> Iterator[None]:
        _libc.pthread_mutex_lock(ctypes.byref(self.native))
        try:
            yield
        finally:
            _libc.pthread_mutex_unlock(ctypes.byref(self.native))


def _rounded(size: int) -> int:
    """Up by at most an eighth, so that like sizes share their spares."""
    step = max(1 << max(size.bit_length() - 4, 0), _LEAST_BLOCK_BYTES)
    return max(size + -size % step, _LEAST_BLOCK_BYTES)


_queues: dict[tuple[GpuContext, int, int | None], Queue] = {}


def current_queue(gpu: GpuContext) -> Queue:
    stream = streams.current_stream(gpu.number)
    key = gpu, stream, (capture := streams.capture_on(stream))
    return _queues.get(key) or _queues.setdefault(
        key, Queue(gpu, stream, is_capture=capture is not None)
    )


@functools.cache
def loading_queue(gpu: GpuContext) -> Queue:
    """For a module's constants, which so neither wait for the user's work nor join a capture."""
    return Queue(gpu, library.create("cuStreamCreate", library.CU_STREAM_NON_BLOCKING))
