"""The simulator's native part, and the structures that Python shares with it."""

import ctypes
import enum
import functools
import os
import string
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tensorsched.codegen.gpu.simulated import IMPORTS
from tensorsched.codegen.module import Module
from tensorsched.codegen.native import compile_object
from tensorsched.runtime.cache import cached_module
from tensorsched.runtime.linker import Library
from tensorsched.runtime.simulator.products import product
from tensorsched.target import resolve_target

THREAD_RECORD_BYTES = 512
CELL_BYTES = 16
# After the fields of any cell, one of shared memory has: the buffer that was last written there; a
# stamp; and how many `wgmma` in flight read it. The stamp is the group of a copy in flight, the
# phase of a bulk copy's mbarrier, and otherwise the number of fences that the writer had made. A
# bulk copy's writer is -2 less the number of its mbarrier.
_CELL_FIELDS = "written", "writer", "read", "reader", "owner", "stamp", "held", "unused"
SHARED_CELL = np.dtype([(name, np.int32) for name in _CELL_FIELDS])
OPERANDS = 160  # The most that a piece of inline PTX has.
KINDS = ("read", "warp read", "write", "copy", "atomic")
Problem = enum.IntEnum(
    "Problem",
    "OUT_OF_BOUNDS MISALIGNED IN_FLIGHT AFTER_WRITE AFTER_READ OTHER_BLOCK UNWRITTEN DIVERGENT "
    "STILL_READ",
)

# The native part has one state, so one launch runs at a time.
LOCK = threading.Lock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

_FIELDS = (
    *("kernel", "arguments", "sites", "threads", "records", "stacks", "stack_bytes"),
    *("block", "thread", "epoch", "block_epoch", "round"),
    *("log", "log_room", "logged"),  # of accesses: the epoch, site, thread and offset of each
    *("interpreter", "text", "phases_seen"),  # for inline PTX
    *("problem", "site", "offset", "other"),
)


class State(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS)


class Site(ctypes.Structure):
    """`cells` is null for a tensor in which nothing can race."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("kind", "bytes", "width", "element_bits", "cells", "is_shared", "tensor")
    )


class Machine:
    def __init__(self) -> None:
        host, source = resolve_target("cpu"), _source()
        module = cached_module(
            f"{host.cpu} {host.feature_flags}\n{source}",
            lambda: Module(compile_object(source, host), (), (), (), (), 0, 0, ()),
        )
        supplied = [*IMPORTS, "shared"]
        own = "ts_state", "ts_start_fibres", "ts_run_block", "ts_operand_rows"
        library = Library(module.code, [*supplied, *own])
        library.keep_for_ever()
        self.imports = {name: library.address(name) for name in supplied}
        self.state = State.from_address(library.address("ts_state"))
        rows = (ctypes.c_uint64 * OPERANDS * 32).from_address(library.address("ts_operand_rows"))
        self.operands = np.ctypeslib.as_array(rows)
        self.start_fibres = ctypes.CFUNCTYPE(None)(library.address("ts_start_fibres"))
        self.run_block = ctypes.CFUNCTYPE(None)(library.address("ts_run_block"))


@functools.cache
def _machine() -> Machine:
    return Machine()


def machine() -> Machine:
    with LOCK:
        return _machine()


def _source() -> str:
    folder = Path(__file__).parent
    text = "".join((folder / name).read_text("utf-8") for name in ("threads.ll", "instructions.ll"))
    fields = {
        name: f"ptr getelementptr (i64, ptr @ts_state, i64 {n})" for n, name in enumerate(_FIELDS)
    }
    numbers = {kind.upper().replace(" ", "_"): n for n, kind in enumerate(KINDS)}
    numbers |= {problem.name: problem.value for problem in Problem} | {"OPERANDS": OPERANDS}
    return string.Template(text).substitute(fields | numbers) + "\n".join(_variants())


def _variants() -> Iterator[str]:
    """The intrinsics that differ only in a size or a type."""
    for name, (result, given) in IMPORTS.items():
        types = given.split(", ")
        parts: list[str] = []
        if "shared.global" in name:
            lines = [f"call void @copy(ptr %x0, ptr %x1, i32 {name.split('.')[-2]}, i32 %x2)"]
        elif "ldmatrix" in name:
            lines, flip = ["%all = call ptr @name_rows(ptr %x0)"], int("trans" in name)
            count = result.count("i32")
            parts = [f"call i32 @fragment(ptr %all, i32 {n}, i1 {flip})" for n in range(count)]
        elif name.startswith("sim.mma"):
            lines, parts = product(name, types)
        else:
            continue
        whole = "poison"
        for n, part in enumerate(parts):
            lines.append(f"%part{n} = {part}")
            lines.append(f"%to{n} = insertvalue {result} {whole}, {part.split()[1]} %part{n}, {n}")
            whole = f"%to{n}"
        lines.append(f"ret {result} {whole}" if parts else "ret void")
        parameters = ", ".join(f"{each} %x{n}" for n, each in enumerate(types))
        yield "\n".join([f"define {result} @{name}({parameters}) {{", *lines, "}"])
