"""The driver's functions, each under its exact symbol. The rules are those that cuda.h states."""

import ctypes
import functools
import itertools
import os
import re
import threading
import time
import traceback
from collections import Counter, defaultdict
from ctypes import c_int, c_uint32, c_uint64
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tensorsched.codegen.module import TensorMap
from tensorsched.errors import DeviceError
from tests.gpu.stand_in import kernels
from tests.gpu.stand_in.streams import Capture, Stream

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX = 1, 2, 100, 201, 218
INVALID_HANDLE, NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 400, 500, 600, 700, 801
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_ISOLATION = 900, 901, 905
MEMORY_BYTES = 256 << 20
_RELAXED = 2


class Refusal(Exception):
    pass


def _require(condition, code=INVALID_VALUE):
    if not condition:
        raise Refusal(code)


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _int(word):
    """The upper half of a register that holds 32 bits is arbitrary."""
    return word & 0xFFFFFFFF


def _array(address, count, kind=c_uint64):
    return tuple((kind * count).from_address(address)) if count else ()


def _aligned(size):
    room = np.empty(size + 256, np.uint8)
    return room[-room.ctypes.data % 256 :][:size]


class Driver:
    """A context is its device's number plus 1. `calls` counts the calls of each function."""

    def __init__(self):
        self.calls, self.allocations, self.objects, self._pinned = Counter(), {}, {}, {}
        self._devices = int(os.environ.get("STAND_IN_DEVICES", "2"))
        self.capability = int(os.environ.get("STAND_IN_CAPABILITY", "80"))
        self._handles, self._is_broken = itertools.count(0x1000), False
        self._threads = defaultdict(lambda: SimpleNamespace(stack=[], mode=0))
        self._streams = defaultdict(lambda: {0: Stream(is_blocking=True)})  # of each context
        self._lock, self._texts = threading.RLock(), {}

    def handle(self, name, arguments):
        method = getattr(self, name.decode(), None)
        try:
            with self._lock:
                self.calls[name.decode().removesuffix("_v2")] += 1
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
        return self._threads[threading.get_ident()].stack

    def _context(self):
        _require(self.stack, INVALID_CONTEXT)
        _require(not self._is_broken, ILLEGAL_ADDRESS)
        return self.stack[-1]

    def _new(self, out, thing):
        handle = next(self._handles)
        self.objects[handle] = self._context(), thing
        _put(out, handle)

    def _get(self, handle):
        context = self._context()
        _require(handle in self.objects and self.objects[handle][0] == context, INVALID_HANDLE)
        return self.objects[handle][1]

    def _drop(self, handle):
        self._refuse_in_any_capture()
        self._get(handle)
        del self.objects[handle]

    # The driver, its devices and their contexts.

    def cuGetProcAddress_v2(self, name, out, version, flags, status):
        """It is asked for a name with no suffix, and gives the latest version."""
        name, own = ctypes.string_at(name).decode(), ctypes.CDLL("libcuda.so.1")
        symbol = next((x for x in (f"{name}_v2", name) if hasattr(self, x)), None)
        _put(out, ctypes.cast(getattr(own, symbol), ctypes.c_void_p).value if symbol else 0)
        if status:
            _put(status, symbol is None, c_int)

    def cuInit(self):
        _require(self._devices, NO_DEVICE)

    def cuDriverGetVersion(self, out):
        _put(out, 13000, c_int)

    def cuGetErrorString(self, code, out):
        text = ctypes.create_string_buffer(b"error %d of the stand-in" % _int(code))
        _put(out, ctypes.addressof(self._texts.setdefault(_int(code), text)))

    cuGetErrorName = cuGetErrorString

    def cuDeviceGetCount(self, out):
        _put(out, self._devices, c_int)

    def cuDeviceGet(self, out, number):
        _put(out, _int(number), c_int)

    def cuDeviceGetName(self, out):
        ctypes.memmove(out, b"Stand-in\0", 9)

    @property
    def _most_shared_bytes(self):
        return (163 if self.capability < 90 else 227) << 10

    def cuDeviceGetAttribute(self, out, attribute):
        major, minor = divmod(self.capability, 10)
        known = {16: 4, 75: major, 76: minor, 97: self._most_shared_bytes}  # 16: multiprocessors
        _put(out, known[_int(attribute)], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        _put(out, _int(device) + 1)

    def cuDevicePrimaryCtxRelease_v2(self):
        pass

    def cuCtxGetCurrent(self, out):
        _put(out, self.stack[-1] if self.stack else 0)

    def cuCtxPushCurrent_v2(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent_v2(self, out):
        _require(self.stack, INVALID_CONTEXT)
        _put(out, self.stack.pop())

    def cuCtxSynchronize(self):
        self._refuse_in_any_capture()
        for stream in self._streams[self._context()].values():
            stream.finish()
        self._context()

    # Memory. Freeing does not wait, so work that still needs the memory then faults.

    def _owner(self, address, size):
        for start, (context, memory) in self.allocations.items():
            if start <= address and address + size <= start + len(memory):
                return context
        return None

    def _is_pinned(self, address):
        return any(0 <= address - start < len(memory) for start, memory in self._pinned.items())

    def cuMemAlloc_v2(self, out, size):
        self._refuse_unless_relaxed()
        used = sum(len(memory) for _, memory in self.allocations.values())
        _require(used + size <= MEMORY_BYTES, OUT_OF_MEMORY)
        _require(size)
        memory = _aligned(size)
        memory[:4096] = 0xFF
        self.allocations[memory.ctypes.data] = self._context(), memory
        _put(out, memory.ctypes.data)

    def cuMemFree_v2(self, address):
        self._refuse_in_any_capture()
        _require(address in self.allocations and self._owner(address, 1) == self._context())
        del self.allocations[address]

    def cuMemHostAlloc(self, out, size):
        memory = _aligned(size)
        self._pinned[memory.ctypes.data] = memory
        _put(out, memory.ctypes.data)

    def cuPointerGetAttribute(self, out, attribute, address):
        _require(_int(attribute) == 9 and (owner := self._owner(address, 1)))
        _put(out, owner - 1, c_int)

    def _copy(self, stream, action, size, *addresses):
        context = self._context()
        _require(all(self._owner(each, size) == context for each in addresses))

        def checked():
            if any(self._owner(each, size) != context for each in addresses):
                raise DeviceError("a copy uses memory that has been freed")
            action()

        self._add(stream, checked)

    def cuMemcpyHtoDAsync_v2(self, to, start, size, stream):
        """Pageable memory is staged at once, and pinned memory is read when the copy runs."""
        source = start if self._is_pinned(start) else ctypes.string_at(start, size)
        self._copy(stream, lambda: ctypes.memmove(to, source, size), size, to)

    def cuMemcpyDtoHAsync_v2(self, to, start, size, stream):
        self._copy(stream, lambda: ctypes.memmove(to, start, size), size, start)

    def cuMemcpyDtoDAsync_v2(self, to, start, size, stream):
        self._copy(stream, lambda: ctypes.memmove(to, start, size), size, to, start)

    def cuMemsetD8Async(self, to, value, size, stream):
        self._copy(stream, lambda: ctypes.memset(to, value & 0xFF, size), size, to)

    # Streams and events.

    def _stream(self, handle):
        streams = self._streams[self._context()]
        _require((handle := 0 if handle == 1 else handle) in streams, INVALID_HANDLE)
        return streams[handle]

    def _add(self, handle, action, after=()):
        """The default stream and the blocking ones wait for each other."""
        stream, streams = self._stream(handle), self._streams[self._context()]
        if stream.capture:
            stream.capture.actions.append(action)
            return None
        peers = streams.values() if stream is streams[0] else [streams[0]] * stream.is_blocking
        earlier = [each.last for each in peers if each.is_blocking]
        return stream.add(functools.partial(self._perform, action), [*after, *earlier])

    def _perform(self, action):
        """As on a GPU, later calls tell of a fault, and go on telling."""
        try:
            if action and not self._is_broken:
                action()
        except DeviceError:
            traceback.print_exc()
            self._is_broken = True

    def cuStreamCreate(self, out, flags):
        handle = next(self._handles)
        self._streams[self._context()][handle] = Stream(is_blocking=not flags & 1)
        _put(out, handle)

    def cuStreamDestroy_v2(self, handle):
        """Its work goes on, but its handle is no longer good."""
        streams = self._streams[self._context()]
        streams[object()] = streams.pop(handle)

    def cuStreamSynchronize(self, stream):
        self._refuse_unless_relaxed()
        self._refuse_in_capture(self._stream(stream).capture)
        self._add(stream, None).finish()
        self._context()

    def cuEventCreate(self, out, flags):
        self._new(out, SimpleNamespace(work=None, capture=None, is_timed=not flags & 2, time=None))

    def cuEventDestroy_v2(self, event):
        self._get(event)
        del self.objects[event]

    def cuEventRecord(self, handle, stream):
        event = self._get(handle)
        event.capture = self._stream(stream).capture
        event.work = self._add(stream, lambda: setattr(event, "time", time.perf_counter()))

    def cuStreamWaitEvent(self, handle, event):
        stream, event = self._stream(handle), self._get(event)
        if event.capture:
            stream.capture = event.capture  # It joins the capture, and must be joined back.
        else:
            self._refuse_in_capture(stream.capture, CAPTURE_ISOLATION)
            self._add(handle, None, [event.work])

    def cuEventSynchronize(self, event):
        self._get(event).work.finish()
        self._context()

    def cuEventElapsedTime(self, out, start, end):
        start, end = self._get(start), self._get(end)
        _require(start.is_timed and end.is_timed, INVALID_HANDLE)
        _require(start.work.is_done and end.work.is_done, NOT_READY)
        _put(out, 1000 * (end.time - start.time), ctypes.c_float)

    # Captures, which are all in the strictest mode.

    def _captures(self):
        return {each.capture for each in self._streams[self._context()].values()} - {None}

    def _refuse_in_capture(self, capture, code=CAPTURE_UNSUPPORTED):
        if capture:
            capture.is_spoilt = True
            raise Refusal(code)

    def _refuse_in_any_capture(self):
        for capture in self._captures():
            self._refuse_in_capture(capture)

    def _refuse_unless_relaxed(self):
        if self._threads[threading.get_ident()].mode != _RELAXED:
            self._refuse_in_any_capture()

    def cuThreadExchangeStreamCaptureMode(self, place):
        thread, mode = self._threads[threading.get_ident()], c_int.from_address(place)
        thread.mode, mode.value = mode.value, thread.mode

    def cuStreamBeginCapture_v2(self, stream):
        _require(stream > 1, CAPTURE_UNSUPPORTED)
        self._stream(stream).capture = Capture()

    def cuStreamEndCapture(self, stream, out):
        capture = self._stream(stream).capture
        for each in self._streams[self._context()].values():
            each.capture = None if each.capture is capture else each.capture
        _require(not capture.is_spoilt, CAPTURE_INVALIDATED)
        self._new(out, {object(): action for action in capture.actions if action})

    def cuStreamIsCapturing(self, stream, status):
        capture = self._stream(stream).capture
        _put(status, 1 + capture.is_spoilt if capture else 0, c_int)

    def cuStreamGetCaptureInfo_v2(self, stream, status, number, graph, nodes, count):
        _require(not (graph or nodes or count), NOT_SUPPORTED)
        self.cuStreamIsCapturing(stream, status)
        if capture := self._stream(stream).capture:
            _put(number, capture.number)

    # Modules and launches.

    def cuModuleLoadDataEx(self, out, image, count, keys, values):
        self._refuse_unless_relaxed()
        ptx = ctypes.string_at(image)
        needed, is_exact = re.search(rb"\.target sm_(\d+)(a?)", ptx).groups()
        if int(needed) > self.capability or (is_exact and int(needed) != self.capability):
            given = _array(keys, _int(count), c_int), _array(values, _int(count))
            options, text = dict(zip(*given, strict=True)), b"ptxas fatal: wrong target\0"
            ctypes.memmove(options[5], text, min(len(text), options[6]))
            raise Refusal(INVALID_PTX)
        self._new(out, kernels.Code(ptx))

    cuModuleUnload = _drop

    def cuModuleGetFunction(self, out, module, name):
        name = ctypes.string_at(name).decode()
        _require(entry := self._get(module).entry(name), NOT_FOUND)
        self._new(out, SimpleNamespace(module=module, name=name, entry=entry, shared=48 << 10))

    def cuFuncSetAttribute(self, function, attribute, value):
        _require(_int(attribute) == 8 and _int(value) <= self._most_shared_bytes)
        self._get(function).shared = _int(value)

    def cuTensorMapEncodeTiled(
        self, out, kind, rank, address, shape, strides, box, steps, interleave, swizzle, l2, fill
    ):
        _require(self.capability >= 90, NOT_SUPPORTED)
        self._context()
        _require(_int(kind) in (0, 1, 2, 4) and 1 <= (rank := _int(rank)) <= 5)
        width, span = {0: 1, 1: 2, 2: 4, 4: 8}[_int(kind)], (0, 32, 64, 128)[_int(swizzle)]
        shape, strides = _array(shape, rank), _array(strides, rank - 1)
        box = _array(box, rank, c_uint32)
        _require(out % 64 == 0 and address and address % 16 == 0)
        _require(all(0 < x <= 1 << 32 for x in shape) and all(0 < x <= 256 for x in box))
        _require(all(x % 16 == 0 and x < 1 << 40 for x in strides))
        _require(box[0] * width % 16 == 0 and box[0] * width <= (span or 1 << 20))
        # Other values are legal, but are not what our kernels are compiled for.
        _require(set(_array(steps, rank, c_uint32)) == {1})
        _require((_int(interleave), _int(l2), _int(fill)) == (0, 2, 0))
        encoded = kernels.encoded_map(address, TensorMap(0, width, shape, strides, box, span))
        ctypes.memmove(out, encoded, len(encoded))

    def _kernel(self, function, shape, table, extra):
        """An action that runs it, with the parameters as they are now."""
        function, context = self._get(function), self._context()
        code = self._get(function.module)
        launch, entry = code.launches(function.name)[0], function.entry
        _require(table and not extra)
        _require(launch.threads <= entry.most_threads and launch.shared_bytes <= function.shared)
        _require(shape == (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes))
        count, parameters = len(launch.slots) + 1, kernels.read_parameters(entry, table)
        _require(entry.parameter_bytes == [8] * count + [kernels.MAP_BYTES] * len(launch.maps))
        addresses = [int.from_bytes(each, "little") for each in parameters[:count]]

        def has_these_maps(launch):
            maps = [kernels.encoded_map(addresses[each.tensor], each) for each in launch.maps]
            return maps == parameters[count:]

        def run():
            self._misbehave_if_asked()
            if function.module not in self.objects:
                raise DeviceError(f"{launch.name} runs after its module was unloaded")
            if not (same := next(filter(has_these_maps, code.launches(function.name)), None)):
                raise DeviceError(f"{launch.name} is given a wrong or stale tensor map")
            sizes = [*(code.module.tensors[slot].bytes for slot in same.slots), 8]
            for address, size in zip(addresses, sizes, strict=True):
                if size and (address % 16 or self._owner(address, size) != context):
                    raise DeviceError(f"{launch.name} is given memory that is not the GPU's")
            code.run(same, addresses)

        return run

    def _misbehave_if_asked(self):
        """A file "fail" or "hang" has a number. The first process that has loaded so many modules
        removes it, and faults or hangs."""
        for name in "fail", "hang":
            request = Path(os.environ["STAND_IN_FOLDER"], name)
            if request.exists() and self.calls["cuModuleLoadDataEx"] >= int(request.read_text()):
                request.unlink()
                threading.Event().wait(None if name == "hang" else 0)
                raise DeviceError("a fault, as was asked")

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, table, extra):
        shape = tuple(map(_int, (gx, gy, gz, bx, by, bz, shared)))
        self._add(stream, self._kernel(function, shape, table, extra))

    # Graphs, as a dict from each node to its action, in an order that their edges allow.

    def _node(self, params):
        """From a CUDA_KERNEL_NODE_PARAMS_v2."""
        (function,), (table, extra, kernel, _) = _array(params, 1), _array(params + 40, 4)
        _require(not kernel)
        return self._kernel(function, _array(params + 8, 7, c_uint32), table, extra)

    def cuGraphCreate(self, out, flags):
        _require(not _int(flags))
        self._new(out, {})

    def cuGraphAddKernelNode_v2(self, out, graph, earlier, count, params):
        """A node goes as early as its edges allow, so that a missing one shows."""
        nodes, earlier, handle = self._get(graph), _array(earlier, count), next(self._handles)
        _require(set(earlier) <= set(nodes))
        place = max((n + 1 for n, each in enumerate(nodes) if each in earlier), default=0)
        later = {each: nodes.pop(each) for each in list(nodes)[place:]}
        nodes |= {handle: self._node(params)} | later
        _put(out, handle)

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        _require(not flags)
        self._new(out, SimpleNamespace(graph=graph, nodes=dict(self._get(graph)), last=None))

    def cuGraphExecKernelNodeSetParams_v2(self, executable, node, params):
        executable = self._get(executable)
        _require(node in self._get(executable.graph))
        executable.nodes[node] = self._node(params)

    def cuGraphLaunch(self, executable, stream):
        self._refuse_in_capture(self._stream(stream).capture)
        executable = self._get(executable)
        actions = list(executable.nodes.values())
        executable.last = self._add(stream, lambda: [each() for each in actions], [executable.last])

    cuGraphDestroy = cuGraphExecDestroy = _drop
