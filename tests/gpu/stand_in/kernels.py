"""What the stand-in runs for a module's PTX: its twin, the same program built for the simulator."""

import ctypes
import hashlib
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from tensorsched.codegen import emit
from tensorsched.codegen.module import TensorMap
from tensorsched.runtime.cache import decode_module, encode_module
from tensorsched.runtime.simulator.launch import Simulator
from tensorsched.target import resolve_target

# For PTX that a test has written: its module, and a function of a launch and its addresses.
HAND_WRITTEN = {}
# The stand-in's own CUtensorMap: address, element bytes, swizzle, rank, shape, strides, box.
_MAP = struct.Struct("<Q3H5Q4Q5H")
MAP_BYTES = 128


class Entry(NamedTuple):
    """A kernel as its PTX declares it."""

    parameter_bytes: list[int]
    most_threads: int


class Code:
    def __init__(self, ptx):
        self.ptx = ptx.decode()
        if ptx in HAND_WRITTEN:
            self.module, self.run = HAND_WRITTEN[ptx]
        else:
            self.module = decode_module(_twin_of(ptx).read_bytes())
            self.run = Simulator(self.module).launch

    def entry(self, name):
        found = re.search(rf"entry {name}\((.*?)\)([^{{]*)", self.ptx, re.DOTALL)
        if not found:
            return None
        sizes = [re.search(r"\[(\d+)\]", each) for each in found[1].split(",")]
        threads = re.search(r"\.(?:max|req)ntid (\d+)", found[2])
        return Entry([int(x[1]) if x else 8 for x in sizes], int(threads[1]) if threads else 1024)

    def launches(self, name):
        plan = self.module.launches
        return [each for each in (*plan.setup, *plan.run) if each.function == name]


def encoded_map(address, described: TensorMap):
    def padded(numbers, count):
        return [*numbers, *[0] * (count - len(numbers))]

    facts = address, described.element_bytes, described.swizzle_bytes, len(described.shape)
    axes = *padded(described.shape, 5), *padded(described.strides, 4), *padded(described.box, 5)
    return _MAP.pack(*facts, *axes).ljust(MAP_BYTES, b"\0")


def read_parameters(entry, table):
    """Their bytes, from an array of pointers to them."""
    places = (ctypes.c_uint64 * len(entry.parameter_bytes)).from_address(table)
    return [*map(ctypes.string_at, places, entry.parameter_bytes)]


def _twin_of(ptx):
    return Path(os.environ["STAND_IN_FOLDER"], hashlib.sha256(ptx).hexdigest())


def compile_twins():
    """From now on each PTX gets one, in a file, since the tuner compiles in other processes."""
    compiled = emit.Emitted.compiled

    def with_twin(emitted, target):
        module = compiled(emitted, target)
        if target.gpu and not target.gpu.simulated:
            simulated = resolve_target(f"cuda-sim:{target.cpu.removesuffix('a')}")
            twin = compiled(emit.emit(emitted.program, simulated), simulated)
            draft = _twin_of(module.code).with_suffix(f".{os.getpid()}")
            draft.write_bytes(encode_module(twin))
            draft.replace(_twin_of(module.code))
        return module

    emit.Emitted.compiled = with_twin
