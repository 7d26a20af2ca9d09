"""A module's PTX, loaded on a GPU, with its constants."""

import ctypes
import hashlib
import re
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsched.codegen.module import Launch, Module, Parameter
from tensorsched.driver import library
from tensorsched.errors import DeviceError
from tensorsched.runtime.cuda.arrays import upload
from tensorsched.runtime.cuda.context import GpuContext, Memory
from tensorsched.runtime.cuda.launcher import ARENA, ORIGIN, Launcher, Loaded, Place
from tensorsched.runtime.cuda.queues import Block, Queue, loading_queue
from tensorsched.runtime.entry import HostArray
from tensorsched.runtime.fallback import buffers_of

_SHARED_BYTES_UNASKED = 48 << 10
_LOG_BYTES = 4096
# Such a target has instructions that later chips lack, so the driver takes it for that chip alone.
_ONE_CHIP = re.compile(rb"^\s*\.target\s+sm_(\d+)a\b", re.MULTILINE)
_LEAST_SHARED_BYTES = 1 << 16
_derived: weakref.WeakValueDictionary[tuple[int, bytes], Memory] = weakref.WeakValueDictionary()


class Route(NamedTuple):
    """What the native entry needs to run a module on one stream."""

    address: int  # the launcher's
    queue: Queue
    spares: tuple[list[Block], ...]  # for each output
    launcher: Launcher


class DeviceModule:
    def __init__(self, gpu: GpuContext, module: Module, constants: Sequence[HostArray]) -> None:
        assert module.launches is not None
        self.gpu, self.module, self.launches = gpu, module, module.launches.run
        self.inputs, self.outputs = buffers_of(module.inputs), buffers_of(module.outputs)
        self.routes: dict[int, Route] = {}  # by stream
        gpu.tidy()
        queue, count = loading_queue(gpu), len(module.inputs) + len(module.outputs)
        pairs = zip(module.constants, constants, strict=True)
        held = [x if isinstance(x, Memory) else uploaded(gpu, each, x) for each, x in pairs]
        held += [Memory(gpu, each.bytes) for each in module.derived]
        places = [Place(n, 0) for n in range(count)]
        places += [Place(ORIGIN, each.address) for each in held]
        places += [Place(ARENA, offset) for offset in module.launches.offsets]
        setup = module.launches.setup if self.launches else ()
        functions = self._load([*setup, *self.launches]) if self.launches else {}
        self.loaded = Loaded(functions, places, count, module.arena_bytes, module.faults)
        if setup:  # With `checks` this waits, and so any stream may use what it has computed.
            Launcher(queue, self.loaded, setup, as_graph=False, checks=True).submit([0] * count)
            for n in range(len(module.constants), len(held)):
                held[n] = _shared_copy(queue, held[n])
                places[count + n] = Place(ORIGIN, held[n].address)
            self.loaded = Loaded(functions, places, count, module.arena_bytes, module.faults)
        read = {slot for launch in self.launches for slot in launch.slots}
        self._held = [memory for slot, memory in enumerate(held, count) if slot in read]

    def _load(self, launches: Sequence[Launch]) -> dict[str, int]:
        if any(launch.maps for launch in launches):
            library.function("cuTensorMapEncodeTiled")  # which an old driver lacks
        code = _compiled(self.module.code)
        self.gpu.discard_with(self, library.call, "cuModuleUnload", code)
        functions = {}
        for name, launch in {each.function: each for each in launches}.items():
            functions[name] = library.create("cuModuleGetFunction", code, name.encode())
            if launch.shared_bytes > _SHARED_BYTES_UNASKED:
                limit = library.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                library.call("cuFuncSetAttribute", functions[name], limit, launch.shared_bytes)
        return functions

    def launcher_for(self, queue: Queue) -> Launcher:
        checks = bool(self.module.faults)
        if queue.is_capture:  # A graph cannot be launched into a capture, but its kernels can.
            if checks:
                queue.refuse_capture("the kernel checks indices, and waits to hear of a bad one")
            queue.keep_for_replays(self)
            return Launcher(queue, self.loaded, self.launches, as_graph=False, checks=False)
        if queue.stream not in self.routes:
            several = len(self.launches) > 1
            made = Launcher(queue, self.loaded, self.launches, as_graph=several, checks=checks)
            spares = tuple(queue.spares(each.bytes) for each in self.module.outputs)
            self.routes.setdefault(queue.stream, Route(made.address, queue, spares, made))
        return self.routes[queue.stream].launcher


def uploaded(gpu: GpuContext, parameter: Parameter, array: HostArray) -> Memory:
    """A constant, which any stream may read and several modules may share."""
    memory = Memory(gpu, parameter.bytes)
    upload(loading_queue(gpu), memory.address, parameter, array)
    return memory


def _shared_copy(queue: Queue, memory: Memory) -> Memory:
    """An equal result of another module's setup, as for a model's other shapes, or this one."""
    if memory.size < _LEAST_SHARED_BYTES:
        return memory
    data = np.empty(memory.size, np.uint8)
    library.call("cuMemcpyDtoHAsync_v2", data.ctypes.data, memory.address, data.size, queue.stream)
    queue.wait()
    return _derived.setdefault((queue.gpu.number, hashlib.sha256(data.data).digest()), memory)


def only_chip_for(ptx: bytes) -> int | None:
    """The one compute capability on which this code loads, if there is only one."""
    found = _ONE_CHIP.search(ptx)
    return int(found[1]) if found else None


def _compiled(ptx: bytes) -> int:
    log = ctypes.create_string_buffer(_LOG_BYTES)
    keys = library.CU_JIT_ERROR_LOG_BUFFER, library.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES
    values = (ctypes.c_void_p * 2)(ctypes.addressof(log), _LOG_BYTES - 1)
    try:
        return library.create("cuModuleLoadDataEx", ptx, 2, (ctypes.c_int * 2)(*keys), values)
    except DeviceError as error:
        raise DeviceError(f"{error}\n{log.value.decode(errors='replace')}".strip()) from None
