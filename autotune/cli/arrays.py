"""NumPy's .npy and .npz files. Nothing in them is ever unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from autotune.measure.inputs import Values
from tensorsched.errors import Error

_MAGIC = b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06"  # an array, an archive, an empty one
# What NumPy's header parser and zipfile raise for a damaged or an encrypted file.
_DAMAGE = (
    *(ValueError, TypeError, EOFError, OverflowError, SyntaxError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read(path: Path) -> Values | dict[str, Values]:
    """One array, or an archive's arrays by name, whatever the file is called."""
    mend = "Save arrays of numbers with numpy.save or numpy.savez."
    with path.open("rb") as file:
        if not file.read(len(_MAGIC[0])).startswith(_MAGIC):
            raise Error(f"{str(path)!r} is neither a .npy nor a .npz file. {mend}")
        try:
            file.seek(0)
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return found
            # Members that are no arrays, such as an archiver's own, come as bytes.
            arrays = {name: x for name, x in found.items() if isinstance(x, np.ndarray)}
        except (*_DAMAGE, OSError) as error:
            pickled = "allow_pickle" in str(error)
            cause = "holds Python objects" if pickled else f"is damaged or cut short ({error})"
            raise Error(f"{str(path)!r} {cause}. {mend}") from None
    if not arrays:
        raise Error(f"{str(path)!r} holds no arrays. {mend}")
    return arrays


def write(path: Path, arrays: Mapping[str, Values]) -> None:
    """As numpy.savez does, which would take an array named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, in_numpy_type(array), allow_pickle=False)


def in_numpy_type(array: Values) -> Values:
    """The format has no bfloat16, and float32 holds each of its values."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
