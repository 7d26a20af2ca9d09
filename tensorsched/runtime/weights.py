"""Runs a module's setup, and keeps no more of its weights in memory than its calls read."""

import contextlib
import mmap
import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from tensorsched.codegen.module import Call, Module, Parameter
from tensorsched.ir.printer import quote
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime.entry import HostArray
from tensorsched.runtime.fallback import bound
from tensorsched.runtime.linker import Library
from tensorsched.runtime.mapped import Snapshot, hand_back, mapping_of
from tensorsched.runtime.sources import HUGE_PAGE

_ALIGNMENT = 64
# Smaller arrays are not worth a mapping of their own, or a search for their like.
_LARGE = 1 << 16
_STAYS_IN_ITS_FILE = 1 << 23
_SAMPLES, _CHUNK_BYTES = 256, 1 << 20

# What loaded modules hold, by a sample of its bytes: a model's shapes share their packed weights.
_held: weakref.WeakValueDictionary[Hashable, HostArray] = weakref.WeakValueDictionary()


def prepared(
    module: Module, constants: Sequence[HostArray], libraries: Sequence[Library], threads: int
) -> list[HostArray | None]:
    """What `ts_run` needs in each slot. `libraries` has the code of its parts, or else its own."""
    tensors, first = module.tensors, len(module.inputs) + len(module.outputs)
    given = dict(enumerate(map(_checked, module.constants, constants), first))
    end = first + len(module.constants) + len(module.derived)
    kept = set(range(first, end)) - {first + n for n in module.setup_only}
    whole = [Call(0, "ts_setup", (*[-1] * first, *range(first, end)))] if module.derived else []
    parts, steps = (module.calls.parts, module.calls.setup) if module.calls else ([module], whole)
    store = _Store(sum(tensors[slot].bytes + _ALIGNMENT for slot in kept))
    last_use = {slot: n for n, step in enumerate(steps) for slot in step.slots}
    arrays: dict[int, HostArray] = {}
    for n, step in enumerate(steps):
        fresh = [slot for slot in dict.fromkeys(step.slots) if slot >= 0 and slot not in arrays]
        for slot in fresh:
            if slot in given:
                arrays[slot] = _aligned(given[slot], tensors[slot])
            else:
                arrays[slot] = store.new(tensors[slot]) if slot in kept else _new(tensors[slot])
        buffers = [arrays[slot].ctypes.data if slot >= 0 else None for slot in step.slots]
        bound(parts[step.part], libraries[step.part].address(step.entry), buffers, threads)()
        for slot in reversed(fresh):
            if slot in kept and slot not in given:
                arrays[slot] = store.shared(arrays[slot])
        for slot in {s for s in step.slots if last_use[s] == n and s >= 0}:
            if slot in given or slot not in kept:
                del arrays[slot]
            if slot in given:
                hand_back(given[slot])
    for slot in kept & given.keys():
        arrays[slot] = store.own(given[slot], tensors[slot])
    return [arrays.get(slot) for slot in range(end)]


def _checked(parameter: Parameter, array: HostArray) -> HostArray:
    if (array.shape, array.dtype) != (parameter.shape, ELEMENT_TYPES[parameter.dtype].numpy):
        wanted = f"{quote(parameter.name)}: {parameter.dtype}{list(parameter.shape)}"
        raise ValueError(f"a constant must be {wanted}, got {array.dtype}{list(array.shape)}")
    return np.asarray(array, order="C")


class _Store:
    """One stretch of huge pages for what a module keeps. Pages never written cost nothing."""

    def __init__(self, size: int) -> None:
        self._memory, self._used = _bytes(size, huge=True), 0

    def new(self, parameter: Parameter) -> HostArray:
        start = self._used + -self._used % _ALIGNMENT
        self._used = start + parameter.bytes
        return viewed(self._memory[start : self._used], parameter)

    def shared(self, array: HostArray) -> HostArray:
        """An equal array that is held already, or else this one."""
        if array.nbytes < _LARGE:
            return array
        twin = _held.setdefault(_sample(array), array)
        if twin is array or not _are_equal(twin, array):
            return array
        if array.ctypes.data + array.nbytes == self._memory.ctypes.data + self._used:
            self._used -= array.nbytes
        return twin

    def own(self, array: HostArray, parameter: Parameter) -> HostArray:
        """A constant that calls read. A big one stays in its mapping, where a table of which calls
        look up a few rows takes no memory. Every chip that we know reads it at any alignment."""
        mapping = mapping_of(array)
        if isinstance(mapping, Snapshot) and array.nbytes >= _STAYS_IN_ITS_FILE:
            return array
        if mapping is None and _is_aligned(array):
            return array
        twin = _held.get(_sample(array)) if array.nbytes >= _LARGE else None
        if twin is not None and _are_equal(twin, array):
            return twin
        copy = _filled(self.new(parameter), array)
        if copy.nbytes >= _LARGE:
            _held[_sample(copy)] = copy
        return copy


def _bytes(size: int, *, huge: bool) -> HostArray:
    """Aligned memory that, if large, goes back to the system as soon as it is dropped."""
    if size < _LARGE:
        memory, alignment = np.empty(size + _ALIGNMENT, np.uint8), _ALIGNMENT
    else:
        alignment = HUGE_PAGE if huge and size >= HUGE_PAGE // 2 else mmap.PAGESIZE
        try:
            pages = mmap.mmap(-1, size + -size % alignment + alignment, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot have {size:,} bytes for a kernel's weights") from None
        if alignment == HUGE_PAGE:
            with contextlib.suppress(OSError):  # The kernel may have no huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


def viewed(memory: HostArray, parameter: Parameter) -> HostArray:
    return np.ndarray(parameter.shape, ELEMENT_TYPES[parameter.dtype].numpy, memory)


def _new(parameter: Parameter) -> HostArray:
    return viewed(_bytes(parameter.bytes, huge=parameter.bytes >= HUGE_PAGE), parameter)


def _is_aligned(array: HostArray) -> bool:
    return array.ctypes.data % _ALIGNMENT == 0


def _aligned(array: HostArray, parameter: Parameter) -> HostArray:
    return array if _is_aligned(array) else _filled(_new(parameter), array)


def _filled(copy: HostArray, array: HostArray) -> HostArray:
    """A piece at a time, so that a mapped array is never all in memory beside its copy."""
    for source, target in zip(_chunks(array), _chunks(copy), strict=True):
        target[:] = source
        hand_back(source)
    return copy


def _flat(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)


def _chunks(array: HostArray) -> list[HostArray]:
    flat = _flat(array)
    return [flat[start : start + _CHUNK_BYTES] for start in range(0, flat.size, _CHUNK_BYTES)]


def _sample(array: HostArray) -> Hashable:
    """From a few places only, since a look at a mapped file brings in the pages around it."""
    flat = _flat(array)
    starts = 0, (flat.size - _SAMPLES) // 2, flat.size - _SAMPLES
    return flat.size, *(flat[start : start + _SAMPLES].tobytes() for start in starts)


def _are_equal(held: HostArray, new: HostArray) -> bool:
    for old, chunk in zip(_chunks(held), _chunks(new), strict=True):
        is_same = np.array_equal(old, chunk)
        hand_back(chunk)
        if not is_same:
            return False
    return True
