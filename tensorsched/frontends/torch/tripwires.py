"""Learns that a tensor may have been written to, without reading it.

PyTorch's version counters miss fused optimisers, `.data` and inference tensors. Its copy-on-write
flag misses nothing that goes through PyTorch: the flag belongs to the storage, and is cleared
whenever any code asks for a pointer through which it could write. We set it by making a lazy clone
and dropping that at once. Clearing it then copies nothing, and leaves the address as it was.
"""

import contextlib
import os
import threading
import weakref
from typing import Any

import torch

is_flagged = torch._C._is_cow_tensor

# PyTorch lets go of the GIL while it sets the flag, and two threads must not do so at once.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_by_storage: "weakref.WeakValueDictionary[int, Tripwire]" = weakref.WeakValueDictionary()


def tripwire_of(tensor: Any) -> "Tripwire":
    storage = tensor.untyped_storage()
    with _lock:
        wire = _by_storage.get(storage._cdata)
        if wire is None:
            wire = _by_storage[storage._cdata] = Tripwire(storage)
        return wire


class Tripwire:
    """One storage's flag, which all programs that hold its contents share.

    Any of them may set the flag again after a write. So the contents are known to be the same only
    if the flag is set and `epoch` is what it was when they were read.
    """

    def __init__(self, storage: Any) -> None:
        self.epoch, self._storage = 0, storage
        self._is_foreign = False
        self._former_memory: Any = None
        weakref.finalize(self, _clear_flag, storage).atexit = False

    def arm(self, tensor: Any, known_users: int) -> int | None:
        """Sets the flag and gives the epoch, or None if a write could get past the flag.

        `known_users` counts the storage's tensors that are known not to stand behind NumPy arrays.
        """
        with _lock:
            if self._is_foreign or tensor.untyped_storage() is not self._storage:
                return None
            if self.epoch and is_flagged(tensor):
                return self.epoch
            if self._may_have_array(known_users):
                return None
            self.epoch += 1  # first, so that no thread sees the new flag with the old epoch
            if not _set_flag(tensor):
                self._is_foreign = not (self._move_out_of_file(tensor) and _set_flag(tensor))
            return None if self._is_foreign else self.epoch

    def _may_have_array(self, known_users: int) -> bool:
        """`.numpy()` forbids resizing for good, and its array holds a tensor of its own."""
        users = torch._C._storage_Use_Count(self._storage._cdata) - 1  # less Python's object
        return not self._storage.resizable() and users > known_users

    def _move_out_of_file(self, tensor: Any) -> bool:
        """Loaders such as safetensors leave weights in a private mapping of their file.

        Nothing else writes there, so PyTorch's own memory, which can have the flag, serves as well.
        """
        if not _is_private_file_mapping(tensor.const_data_ptr()):
            return False
        # After the swap this holds the mapping, which another thread may still be reading.
        self._former_memory = self._storage.clone()
        self._storage._swap_data_ptr_(self._former_memory)
        return True


def _set_flag(tensor: Any) -> bool:
    """Only memory from PyTorch's own allocator can have it."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def _clear_flag(storage: Any) -> None:
    # A collection may call this while its thread holds the lock. PyTorch raises if the storage has
    # been resized.
    with _lock, contextlib.suppress(RuntimeError):
        storage.data_ptr()


def _is_private_file_mapping(address: int) -> bool:
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            span, permissions, _, _, inode, *_ = line.split()
            start, end = span.split(b"-")
            if address < int(end, 16):
                return address >= int(start, 16) and permissions.endswith(b"p") and inode != b"0"
    return False
