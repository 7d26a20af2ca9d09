"""Lines in a file that several processes read, extend and replace at once.

Every process takes `flock` on the file itself, so a killed one leaves no lock behind.
"""

import codecs
import contextlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Literal

from tensorsched import limits
from tensorsched.errors import Error

_BLOCK_BYTES = 2**18
_PADDING = b" \t\0" + codecs.BOM_UTF8
_OTHER_FORMS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "is in UTF-16. Save it as UTF-8",
    (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it",
}


@contextlib.contextmanager
def opened(path: Path, purpose: Literal["read", "extend", "replace"]) -> Iterator[IO[bytes]]:
    """The file under its lock, which readers share. An OSError comes out as an `Error`."""
    import fcntl

    try:
        if purpose == "extend":
            path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with open(path, {"read": "rb", "extend": "a+b", "replace": "r+b"}[purpose], 0) as file:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_SH if purpose == "read" else fcntl.LOCK_EX)
                try:
                    # While we waited, the holder may have put another file in this one's place.
                    if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                        _refuse_other_forms(path, file)
                        yield file
                        return
                finally:
                    with contextlib.suppress(
                        OSError
                    ):  # A forked child would otherwise keep the lock.
                        fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        verb, kept = ("read", "") if purpose == "read" else ("write", " Its records are intact.")
        raise Error(
            f"cannot {verb} the tuning log {str(path)!r}: {error.strerror or error}.{kept}"
        ) from error


def _refuse_other_forms(path: Path, file: IO[bytes]) -> None:
    start = os.pread(file.fileno(), 8, 0) if file.seekable() else b""
    for marks, complaint in _OTHER_FORMS.items():
        if start.startswith(marks):
            raise Error(f"the tuning log {str(path)!r} {complaint}.")


def lines_of(file: IO[bytes], containing: Sequence[bytes] = ()) -> Iterator[bytes]:
    """The file's lines, blank ones included, without their line ends.

    A line that is too long is truncated, but stays over the limit so that the caller can tell.
    """
    rest = bytearray()  # It grows in place, so that a long line takes linear time.
    while block := file.read(_BLOCK_BYTES):
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
        if not end:
            rest += block if len(rest) <= limits.LOG_LINE_BYTES else b""
            continue
        yield from _split(bytes(rest) + block[:end], containing)
        rest = bytearray(block[end:])
    yield from _split(bytes(rest), containing)


def _split(text: bytes, containing: Sequence[bytes]) -> list[bytes]:
    if not all(needle in text for needle in containing):
        return []
    lines = text.splitlines()
    for needle in containing:
        lines = [line for line in lines if needle in line]
    return lines


def trimmed(line: bytes) -> bytes:
    """Strip byte-order marks, and the zeros that a file system may leave after a power cut."""
    return line.strip(_PADDING)


def extend(file: IO[bytes], lines: Iterable[bytes]) -> None:
    """Add all of the lines or, if the disk fills up, as many whole ones as fit."""
    size = os.fstat(file.fileno()).st_size
    cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
    text = b"".join([b"\n"] * bool(cut) + [line + b"\n" for line in lines])
    written = 0
    try:
        while written < len(text):
            written += file.write(memoryview(text)[written:])
    except OSError:
        with contextlib.suppress(OSError):
            file.truncate(size + text.rfind(b"\n", 0, written) + 1)
        raise


def replace(path: Path, file: IO[bytes], lines: Iterable[bytes]) -> None:
    """Put `lines` in the place of the open `file`, all at once or not at all."""
    path, before = path.resolve(), os.fstat(file.fileno())
    if not stat.S_ISREG(before.st_mode):
        raise OSError("It is not an ordinary file")
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".pruning-")
    try:
        with open(handle, "wb") as new:
            new.writelines(line + b"\n" for line in lines)
            new.flush()
            with contextlib.suppress(PermissionError):
                os.fchown(handle, before.st_uid, before.st_gid)
            os.fchmod(handle, stat.S_IMODE(before.st_mode))
            os.fsync(handle)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
