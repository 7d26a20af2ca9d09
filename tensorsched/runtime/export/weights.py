"""The weights file: a header, the constants that calls read, and those that only setup reads."""

import hashlib
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorsched.codegen.module import Module, Parameter
from tensorsched.errors import Error
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime.entry import HostArray
from tensorsched.runtime.mapped import hand_back

# A mark, the version, and of all that follows: its CRC-32, its length and its SHA-256.
_HEADER = struct.Struct("<8sIIQ32s8x")
HEADER_BYTES = _HEADER.size
_ALIGNMENT = 64

WRONG = "the weights file is not the one that was exported with this code. Use that one"
DAMAGED = "the weights file is cut short or damaged. Copy it again"


class Layout(NamedTuple):
    """In memory, derived buffers follow the `kept` constants. What only setup reads is apart."""

    places: list[tuple[bool, int]]  # for each such buffer: is it only for setup, and its offset
    kept_bytes: int
    setup_only_bytes: int
    held_bytes: int  # the kept constants and the derived buffers

    def file_offset(self, constant: int) -> int:
        is_setup_only, offset = self.places[constant]
        return HEADER_BYTES + offset + is_setup_only * self.kept_bytes


def layout_of(module: Module) -> Layout:
    places, ends = [], {False: 0, True: 0}

    def add(parameter: Parameter, is_setup_only: bool) -> None:
        places.append((is_setup_only, ends[is_setup_only]))
        ends[is_setup_only] += parameter.bytes + -parameter.bytes % _ALIGNMENT

    setup_only = set(module.setup_only)
    for n, constant in enumerate(module.constants):
        add(constant, n in setup_only)
    kept_bytes = ends[False]
    for buffer in module.derived:
        add(buffer, False)
    return Layout(places, kept_bytes, ends[True], ends[False])


def write(path: Path, layout: Layout, constants: Sequence[HostArray]) -> bytes:
    """Gives the header."""
    crc, digest = 0, hashlib.sha256()
    with open(path, "wb") as file:
        file.seek(HEADER_BYTES)
        for n in sorted(range(len(constants)), key=layout.file_offset):
            data = np.ascontiguousarray(constants[n]).reshape(-1).view(np.uint8).data
            for piece in (data, bytes(-len(data) % _ALIGNMENT)):
                file.write(piece)
                digest.update(piece)
                crc = zlib.crc32(piece, crc)
            hand_back(constants[n])
        header = _HEADER.pack(b"TSWEIGHT", 1, crc, file.tell() - HEADER_BYTES, digest.digest())
        file.seek(0)
        file.write(header)
    return header


def crc_in(header: bytes) -> int:
    return int(_HEADER.unpack(header)[2])


def read(path: Path, header: bytes, placed: Iterable[tuple[Parameter, int]]) -> list[HostArray]:
    """Each parameter from its offset, in the file that starts with `header`."""
    *_, length, digest = _HEADER.unpack(header)
    with open(path, "rb") as file:
        if not header.startswith(file.read(HEADER_BYTES)):
            raise Error(WRONG)
        is_whole = os.fstat(file.fileno()).st_size == HEADER_BYTES + length
        if not is_whole or hashlib.sha256(body := file.read()).digest() != digest:
            raise Error(DAMAGED)
    return [
        np.ndarray(each.shape, ELEMENT_TYPES[each.dtype].numpy, body, offset - HEADER_BYTES)
        for each, offset in placed
    ]
