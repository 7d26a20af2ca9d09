"""Files of weights, read in place."""

import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from tensorsched.errors import Error


class MappedFile(mmap.mmap):
    """A whole file that is not empty, read-only. Constants may be views of it.

    Deleting the file, or renaming another over it, does no harm. Writing into it would, so
    whoever is about to read it calls `check`.
    """

    _path: str
    _descriptor: int
    _stamp: tuple[int, int]

    def __new__(cls, path: str | os.PathLike[str]) -> Self:
        with open(path, "rb") as file:
            self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
            self._path, self._descriptor = os.fspath(path), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._stamp_now()
        return self

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        if self._stamp_now() != self._stamp:
            raise Error(
                f"{self._path!r} has been written to since it was opened, and weights are read "
                "from it in place. Load it again."
            )


def mapping_of(array: np.ndarray[Any, Any]) -> mmap.mmap | None:
    """The read-only mapping that `array` is a view of, if it is."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None


def files_of(arrays: Iterable[Any]) -> list[MappedFile]:
    found = {id(each): each for each in map(mapping_of, arrays) if isinstance(each, MappedFile)}
    return [*found.values()]


def check_files(arrays: Iterable[Any]) -> None:
    """Call it before `arrays` are read. A read of a file that was cut short ends the process."""
    for file in files_of(arrays):
        file.check()


def hand_back(array: np.ndarray[Any, Any]) -> None:
    """Drops a mapped file's pages from this process. A later read brings them back."""
    if (mapping := mapping_of(array)) is not None:
        mapping.madvise(mmap.MADV_DONTNEED)
