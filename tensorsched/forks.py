"""Keeps a child process usable when it is forked while other threads are inside this package.

Only the thread that forks lives on in the child. Whatever another thread had locked or half
imported would stay so for ever, so a fork first waits for the short sections that these two locks
guard. It never waits for a compilation: see `codegen.native`.
"""

# Fork handlers run in the reverse order of their registration. `logging` takes its own lock in
# one, and a module that is being imported may need that lock, so ours must be registered later.
import logging  # noqa: F401
import os
import threading

from llvmlite.binding import ffi

# Held around an import that is put off until first use.
IMPORT_LOCK = threading.RLock()
# The lock that llvmlite takes for each of its calls.
LLVM_LOCK = ffi.lib._lock._lock

for _lock in LLVM_LOCK, IMPORT_LOCK:
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
