"""Files of weights, read through a mapping of a private copy.

A mapping of the user's own file would follow whatever is written into it, and a read beyond the end
of a file that was cut short ends the process with a bus error. No check before a read can prevent
that. So the file is copied once into a temporary file that has no name, which nobody else can open
and which goes when its mapping does. Unlike a copy in memory, it takes none for pages never read.
"""

import mmap
import os
import tempfile
from typing import IO, Any

import numpy as np

from tensorsched.errors import Error

_COPY_BYTES, _COMPARE_BYTES = 1 << 30, 1 << 20


class Snapshot(mmap.mmap):
    """A read-only mapping of a private copy of a file. Constants may be views of it."""


def snapshot(path: str | os.PathLike[str]) -> Snapshot | bytes:
    """The file's contents as they are now. They are bytes if no copy can be mapped."""
    with open(path, "rb", buffering=0) as file:
        try:
            with tempfile.TemporaryFile() as copy:
                return _copied(file, copy)
        except OSError:  # The temporary folder may be missing, read-only or full.
            file.seek(0)
            return file.read()


def _copied(file: IO[bytes], copy: IO[bytes]) -> Snapshot | bytes:
    source, target = file.fileno(), copy.fileno()
    stamp, size = _stamp(source), 0
    while count := _append(source, target, size):
        size += count
    # A new stamp may only mean that the file was touched, so the contents decide.
    if _stamp(source) != stamp and not _are_equal(source, target, size):
        raise Error(f"{file.name} was written to while it was being opened. Open it again.")
    return Snapshot(target, 0, access=mmap.ACCESS_READ) if size else b""


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_ctime_ns


def _append(source: int, target: int, offset: int) -> int:
    """Copies the next bytes inside the operating system, and gives their number."""
    try:
        # Where the file system can, as on XFS and Btrfs, the two files then share their blocks.
        count = os.copy_file_range(source, target, _COPY_BYTES, offset)
    except (AttributeError, OSError):  # It needs both on one file system, and a recent libc.
        count = 0
    return count or os.sendfile(target, source, offset, _COPY_BYTES)


def _are_equal(source: int, target: int, size: int) -> bool:
    return all(
        os.pread(source, _COMPARE_BYTES, start) == os.pread(target, _COMPARE_BYTES, start)
        for start in range(0, size + 1, _COMPARE_BYTES)
    )


def mapping_of(array: np.ndarray[Any, Any]) -> mmap.mmap | None:
    """The read-only mapping that `array` is a view of, if it is."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None


def hand_back(array: np.ndarray[Any, Any]) -> None:
    """Drops a mapped file's pages from this process. A later read brings them back."""
    if (mapping := mapping_of(array)) is not None:
        mapping.madvise(mmap.MADV_DONTNEED)
