"""A model's file and its external data. Weights are views of private snapshots of those."""

import math
import os
import stat
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, EncodeError

from tensorsched.errors import Error
from tensorsched.frontends.onnx.messages import pb
from tensorsched.frontends.onnx.sub_byte import SubByte, sub_byte_type, unpacked
from tensorsched.frontends.onnx.values import SMALL, Known, Unsupported, numpy_type, type_name
from tensorsched.frontends.onnx.wire import without_weights
from tensorsched.runtime.mapped import Snapshot, snapshot

# A mapping holds a descriptor, and some exporters write a file for each tensor.
_MOST_MAPPINGS = 200
# No file has this name, so it cannot hide one of external data.
_OWN = "."


def _listed(tensor: pb.TensorProto, dtype: np.dtype[Any]) -> bytes:
    """Elements that are stored as numbers. For a 16-bit float, the number is its bits."""
    if dtype in (np.float32, np.float64):
        return np.array(tensor.float_data or tensor.double_data, dtype).tobytes()
    numbers = tensor.int32_data or tensor.int64_data or tensor.uint64_data
    wide = np.array(numbers, np.uint64 if tensor.uint64_data else np.int64)
    return wide.astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}").tobytes()


class Files:
    """Where a model's tensors come from: the file at `path`, or else `contents`.

    `contents` has the bytes of each file by its location, and the model's own under ".".
    """

    def __init__(self, path: Path | None, contents: Mapping[str, bytes] | None = None) -> None:
        self._path, self._opened = path, dict[str, Snapshot | bytes](contents or {})
        self._lent: set[str] = set()

    @staticmethod
    def of(model: pb.ModelProto) -> "Files":
        """A copy of a model in memory. It has no contents if the model is past protobuf's 2 GB."""
        try:
            return Files(None, {_OWN: model.SerializeToString()})
        except (ValueError, EncodeError):
            return Files(None)

    @property
    def has_model(self) -> bool:
        return self._path is not None or _OWN in self._opened

    def contents(self) -> dict[str, bytes]:
        """All that it takes to open the model again, with no file."""
        if not self.has_model:
            raise Error("a ModelProto of over 2 GB cannot be pickled. Open the model by its path.")
        return {location: data[:] for location, data in self._opened.items()}

    def _open(self, location: str, path: Path) -> Snapshot | bytes:
        if not stat.S_ISREG(path.stat().st_mode):
            raise OSError(0, "it is not a regular file")
        data = snapshot(path)
        return self._opened.setdefault(
            location, data if len(self._opened) < _MOST_MAPPINGS else data[:]
        )

    def model(self) -> pb.ModelProto:
        """Without its large tensors' bytes."""
        path = self._path or "the ModelProto"
        try:
            data = self._open(_OWN, self._path) if self._path else self._opened[_OWN]
        except OSError as error:
            raise Error(f"cannot read the model {path}: {error.strerror}.") from None
        if data[:24] == b"version https://git-lfs.":
            raise Error(f"{path} is a Git LFS pointer, not the model. Fetch it with: git lfs pull")
        try:
            return pb.ModelProto.FromString(without_weights(memoryview(data), _OWN))
        except (ValueError, DecodeError) as error:
            raise Error(
                f"{path} is truncated, or is not an ONNX model: {error}. Download or export it "
                "again. For a text format, pass what onnx.load gives."
            ) from None

    def array(self, tensor: Any) -> Known | SubByte:
        """Of a TensorProto."""
        if hasattr(tensor, "indices"):
            raise Unsupported("sparse tensors are not supported")
        kind, shape = sub_byte_type(tensor.data_type), tuple(tensor.dims)
        dtype = np.dtype(np.uint8) if kind else numpy_type(tensor.data_type)
        count = -(-math.prod(shape) * kind.bits // 8) if kind else math.prod(shape)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a size is negative")
            if tensor.data_location == tensor.EXTERNAL:
                flat = self._external(tensor, dtype, count)
            else:
                flat = np.frombuffer(tensor.raw_data or _listed(tensor, dtype), dtype)
            if kind:
                return unpacked(flat.reshape(count), shape, kind, tensor.name or "constant")
            return flat.reshape(shape)
        except ValueError as error:
            raise Error(
                f"the data of the tensor {tensor.name!r} is not {type_name(tensor.data_type)} of "
                f"shape {shape}: {error}. Export the model again."
            ) from None

    def _external(self, tensor: pb.TensorProto, dtype: np.dtype[np.generic], count: int) -> Known:
        place = {entry.key: entry.value for entry in tensor.external_data}
        data = self._contents(location := place.get("location", ""), tensor.name)
        start, needed = int(place.get("offset") or 0), count * dtype.itemsize
        if (length := int(place.get("length") or 0) or needed) != needed or start < 0:
            raise ValueError(f"it has {length:,} bytes at offset {start:,}")
        if start + needed > len(data):
            raise Error(
                f"the external data {location!r} is truncated: it has {len(data):,} bytes, and "
                f"the tensor {tensor.name!r} ends at {start + needed:,}. Download it again."
            )
        if count <= SMALL:
            return np.frombuffer(data[start : start + needed], dtype)
        self._lent.add(location)
        return np.frombuffer(data, dtype, count, start)

    def _contents(self, location: str, name: str) -> Snapshot | bytes:
        if location in self._opened:
            return self._opened[location]
        what = f"the tensor {name!r} has its external data in {location!r}"
        if self._path is None:
            raise Error(f"{what}, and a ModelProto has no folder. Pass the model's path.")
        # A download cache links both the model and its data to files in one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        written = PureWindowsPath(location)  # which takes either kind of slash
        path = Path(os.path.realpath(folders[0].joinpath(*written.parts)))
        if written.anchor or not any(map(path.is_relative_to, folders)):
            raise Error(f"{what}, which is outside the model's folder. Save it beside the model.")
        try:
            return self._open(location, path)
        except OSError as error:
            raise Error(
                f"{what}, but {path} cannot be read: {error.strerror}. Put it beside the model."
            ) from None

    def close_unused(self) -> None:
        """A file that lends no weights is small. Held as bytes, it needs no descriptor."""
        for location in self._opened.keys() - self._lent:
            self._opened[location] = self._opened[location][:]
