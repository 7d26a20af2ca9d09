"""A stand-in for NVIDIA's driver, under the real pycuda. It hands launches to the simulator.

`build_library` makes a libcuda.so.1 whose every function calls `Driver`'s method of that name.
It is as strict as the real one about contexts, addresses, arguments and shared memory.
"""

import ctypes
import hashlib
import importlib.util
import itertools
import os
import re
import subprocess
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

from tensorsched.codegen import emit
from tensorsched.errors import DeviceError
from tensorsched.runtime.cache import decode_module, encode_module
from tensorsched.runtime.simulator.launch import Simulator
from tensorsched.target import resolve_target

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT = 1, 2, 100, 201
INVALID_HANDLE, ILLEGAL_ADDRESS, NOT_SUPPORTED = 400, 700, 801
MEMORY_BYTES = 256 << 20
_ATTRIBUTES = {16: 4, 97: 163 << 10}  # multiprocessors, and a block's most shared memory
_MOST_ARGUMENTS = 11

_SHIM = """
int PyGILState_Ensure(void); void PyGILState_Release(int); void PyErr_Print(void);
void *PyImport_ImportModule(const char *), *PyObject_CallMethod(void *, const char *, const char *);
int (*handler)(const char *, unsigned long *);
static int call(const char *name, unsigned long *arguments) {
    if (!handler) {
        int state = PyGILState_Ensure();
        void *module = PyImport_ImportModule("tests.gpu.stand_in");
        if (!module || !PyObject_CallMethod(module, "serve", 0)) PyErr_Print();
        PyGILState_Release(state);
    }
    return handler(name, arguments);
}
"""


def build_library(folder, compiler):
    """With every function that pycuda imports."""
    (package,) = importlib.util.find_spec("pycuda").submodule_search_locations
    (extension,) = Path(package).glob("_driver*.so")
    names = {each.decode() for each in re.findall(rb"\0(cu[A-Z]\w+)", extension.read_bytes())}
    values = [f"a{n}" for n in range(_MOST_ARGUMENTS)]
    parameters = ", ".join(f"unsigned long {each}" for each in values)
    array = f"(unsigned long[]){{{', '.join(values)}}}"
    functions = (
        f'int {name}({parameters}) {{ return call("{name}", {array}); }}'
        for name in sorted(names | {"cuPointerGetAttribute"})
    )
    command = [compiler, "-shared", "-fPIC", "-xc", "-", "-o", Path(folder, "libcuda.so.1")]
    subprocess.run(command, input="\n".join([_SHIM, *functions]), text=True, check=True)


class Refusal(Exception):
    pass


def _require(condition, code=INVALID_VALUE):
    if not condition:
        raise Refusal(code)


def _put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def _int(word):
    """The upper half of a register that holds 32 bits is arbitrary."""
    return word & 0xFFFFFFFF


def _twin_of(ptx):
    return Path(os.environ["STAND_IN_FOLDER"], hashlib.sha256(ptx).hexdigest())


class Driver:
    """A context is its device's number plus 1. Work is done at once; `events` has its order."""

    def __init__(self):
        self.calls, self.events = Counter(), []
        self.allocations, self.objects = {}, {}
        self._devices = int(os.environ.get("STAND_IN_DEVICES", "2"))
        self._handles, self._threads, self._is_broken = itertools.count(0x1000), {}, False

    def handle(self, name, arguments):
        name = name.decode().removesuffix("_v2")
        self.calls[name] += 1
        method = getattr(self, name, None)
        try:
            _require(method, NOT_SUPPORTED)
            method(*arguments[: method.__code__.co_argcount - 1])
        except Refusal as refusal:
            return refusal.args[0]
        except Exception:
            traceback.print_exc()
            os._exit(70)
        return 0

    @property
    def stack(self):
        return self._threads.setdefault(threading.get_ident(), [])

    def _context(self):
        _require(self.stack, INVALID_CONTEXT)
        _require(not self._is_broken, ILLEGAL_ADDRESS)
        return self.stack[-1]

    def _new(self, out, thing):
        handle = next(self._handles)
        self.objects[handle] = self._context(), thing
        _put(out, handle)

    def _get(self, handle):
        _require(
            handle in self.objects and self.objects[handle][0] == self._context(), INVALID_HANDLE
        )
        return self.objects[handle][1]

    def _drop(self, handle):
        self._get(handle)
        del self.objects[handle]

    def _owner(self, address, size):
        for start, (context, memory) in list(self.allocations.items()):
            if start <= address and address + size <= start + len(memory):
                return context
        raise Refusal(INVALID_VALUE)

    def _on_device(self, address, size):
        _require(self._owner(address, size) == self._context())
        return address

    def cuInit(self):
        _require(self._devices, NO_DEVICE)

    def cuGetErrorString(self, code, out):
        self._text = ctypes.create_string_buffer(b"error %d of the stand-in" % _int(code))
        _put(out, ctypes.addressof(self._text))

    def cuDeviceGetCount(self, out):
        _put(out, self._devices, ctypes.c_int)

    def cuDeviceGet(self, out, number):
        _put(out, _int(number), ctypes.c_int)

    def cuDeviceGetName(self, out):
        ctypes.memmove(out, b"Stand-in\0", 9)

    def cuDeviceComputeCapability(self, major, minor):
        _put(major, 8, ctypes.c_int)
        _put(minor, 0, ctypes.c_int)

    def cuDeviceGetAttribute(self, out, attribute):
        _put(out, _ATTRIBUTES[_int(attribute)], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        _put(out, _int(device) + 1)

    def cuDevicePrimaryCtxRelease(self):
        pass

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent(self, out):
        _require(self.stack, INVALID_CONTEXT)
        _put(out, self.stack.pop())

    def cuMemAlloc(self, out, size):
        used = sum(len(memory) for _, memory in list(self.allocations.values()))
        _require(used + size <= MEMORY_BYTES, OUT_OF_MEMORY)
        _require(size)
        room = np.empty(size + 256, np.uint8)
        memory = room[-room.ctypes.data % 256 :][:size]
        memory[:4096] = 0xFF
        self.allocations[memory.ctypes.data] = self._context(), memory
        _put(out, memory.ctypes.data)

    def cuMemFree(self, address):
        del self.allocations[self._on_device(address, 1)]

    def cuPointerGetAttribute(self, out, attribute, address):
        _require(_int(attribute) == 9)
        _put(out, self._owner(address, 1) - 1, ctypes.c_int)

    def cuMemcpyHtoDAsync(self, to, start, size):
        ctypes.memmove(self._on_device(to, size), start, size)

    def cuMemcpyDtoHAsync(self, to, start, size):
        ctypes.memmove(to, self._on_device(start, size), size)

    def cuMemcpyDtoDAsync(self, to, start, size):
        ctypes.memmove(self._on_device(to, size), self._on_device(start, size), size)

    cuMemcpyHtoD, cuMemcpyDtoH = cuMemcpyHtoDAsync, cuMemcpyDtoHAsync

    def cuMemsetD32Async(self, to, value, count):
        (ctypes.c_uint32 * count).from_address(self._on_device(to, 4 * count))[:] = [
            _int(value)
        ] * count

    def cuStreamCreate(self, out):
        self._new(out, None)

    def cuStreamSynchronize(self, stream):
        self._get(stream)

    def cuStreamWaitEvent(self, stream, event):
        self.events.append(("wait", stream, self._get(event)["stream"]))

    def cuEventCreate(self, out):
        self._new(out, {})

    def cuEventRecord(self, event, stream):
        self._get(event).update(stream=stream, time=time.perf_counter())

    def cuEventElapsedTime(self, out, start, end):
        _put(out, 1000 * (self._get(end)["time"] - self._get(start)["time"]), ctypes.c_float)

    cuEventSynchronize = cuStreamSynchronize
    cuEventDestroy = cuStreamDestroy = cuModuleUnload = _drop

    def cuModuleLoadDataEx(self, out, image):
        ptx = ctypes.string_at(image)
        twin = decode_module(_twin_of(ptx).read_bytes())
        self._new(out, (ptx.decode(), twin, Simulator(twin)))

    def cuModuleGetFunction(self, out, module, name):
        self._new(
            out, {"module": module, "name": ctypes.string_at(name).decode(), "shared": 48 << 10}
        )

    def cuFuncSetAttribute(self, function, attribute, value):
        _require(_int(attribute) == 8 and _int(value) <= _ATTRIBUTES[97])
        self._get(function)["shared"] = _int(value)

    def cuFuncSetBlockShape(self):
        pass

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, params, extra):
        function = self._get(function)
        ptx, twin, simulator = self._get(function["module"])
        entry = re.search(rf"entry {function['name']}\((.*?)\)\s+\.maxntid (\d+)", ptx, re.DOTALL)
        # `extra` is a list of keys and values: 1 for the packed arguments, 2 for their size.
        options = dict(zip(*[iter((ctypes.c_uint64 * 4).from_address(extra))] * 2, strict=True))
        count = ctypes.c_size_t.from_address(options[2]).value // 8
        _require(count == entry[1].count(".param .u64") and _int(bx) <= int(entry[2]))
        _require(_int(shared) <= function["shared"])
        *addresses, fault = (ctypes.c_uint64 * count).from_address(options[1])
        launches = (*twin.launches.setup, *twin.launches.run)
        launch = next(each for each in launches if each.function == function["name"])
        shape = (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
        _require(tuple(map(_int, (gx, gy, gz, bx, by, bz, shared))) == shape)
        for slot, address in zip(launch.slots, addresses, strict=True):
            if twin.tensors[slot].bytes:
                self._on_device(address, twin.tensors[slot].bytes)
        self.events.append(("launch", stream))
        try:
            self._fail_if_asked()
            simulator.launch(launch, [*addresses, fault])
        except DeviceError:
            self._is_broken = True  # as on a GPU, later calls tell, and go on telling

    def _fail_if_asked(self):
        """A file "fail" makes one process fault, once it has loaded a second module."""
        request = Path(os.environ["STAND_IN_FOLDER"], "fail")
        if self.calls["cuModuleLoadDataEx"] > 1 and request.exists():
            request.unlink()
            raise DeviceError


DRIVER = Driver()
_HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))(
    DRIVER.handle
)


def serve():
    """Called by the library on its first use. From then on, each PTX gets a simulated twin."""
    compiled = emit.Emitted.compiled

    def with_twin(emitted, target):
        module = compiled(emitted, target)
        if target.gpu and not target.gpu.simulated:
            simulated = resolve_target(f"cuda-sim:{target.cpu}")
            twin = compiled(emit.emit(emitted.program, simulated), simulated)
            draft = _twin_of(module.code).with_suffix(f".{os.getpid()}")
            draft.write_bytes(encode_module(twin))
            draft.replace(_twin_of(module.code))
        return module

    emit.Emitted.compiled = with_twin
    pointer = ctypes.cast(_HANDLER, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "handler").value = pointer
