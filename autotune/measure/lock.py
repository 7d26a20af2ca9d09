"""Keeps the tuners on one machine from working while any of them times a kernel."""

import contextlib
import fcntl
import os
import tempfile
import time

_POLL_SECONDS = 0.002


class MachineLock:
    """Shared for work, exclusive for timing. Linux drops it when its holder dies.

    A holder may also be suspended, so nobody waits for ever: times are then only noisier. The same
    goes where the lock's files cannot be opened.
    """

    def __init__(self) -> None:
        self._files: list[int] = []
        with contextlib.suppress(OSError):
            for name in ("queue", "machine"):
                self._files.append(_open(f"{tempfile.gettempdir()}/tensorsched-{name}.lock"))

    def acquire(self, *, exclusive: bool, patience: float) -> bool:
        """Give up what is held, and wait in line for at most `patience` seconds."""
        if len(self._files) < 2:
            return False
        queue, machine = self._files
        end = time.monotonic() + patience
        fcntl.flock(machine, fcntl.LOCK_UN)
        # A waiting tuner holds a second lock, so that a busy one cannot overtake it repeatedly.
        try:
            mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            return _lock(queue, fcntl.LOCK_EX, end) and _lock(machine, mode, end)
        finally:
            fcntl.flock(queue, fcntl.LOCK_UN)

    def release(self) -> None:
        for file in self._files:
            fcntl.flock(file, fcntl.LOCK_UN)

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())


def _open(path: str) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:  # Linux refuses O_CREAT on another user's file in a shared folder.
        return os.open(path, flags)
    except FileNotFoundError:
        return os.open(path, flags | os.O_CREAT, 0o644)


def _lock(file: int, mode: int, end: float) -> bool:
    while True:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= end:
                return False
            time.sleep(_POLL_SECONDS)
        else:
            return True
