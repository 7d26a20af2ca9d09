"""Keeps a child process usable when it is forked while other threads are inside this package.

Only the thread that forks lives on in the child, so whatever another thread had locked or half
imported would stay so for ever. A fork waits for short sections of work, and the child starts long
ones afresh. It never waits for a compilation: see `codegen.native`.
"""

# Fork handlers run in the reverse order of their registration. `logging` takes its own lock in
# one, and a module that is being imported may need that lock, so ours must be registered later.
import logging  # noqa: F401
import os
import threading

from llvmlite.binding import ffi

# A fork waits while this is held. It guards imports that are put off until first use, and the
# start of a subprocess, which waits on a pipe that a forked child would hold open.
NO_FORK = threading.RLock()

for _lock in ffi.lib._lock._lock, NO_FORK:  # llvmlite holds the first during each of its calls
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class ProcessLock:
    """A lock for long work. A forked child has one of its own, which starts out free."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def held(self) -> "threading.RLock":
        """For a `with` statement."""
        return self._locks.setdefault(os.getpid(), threading.RLock())
