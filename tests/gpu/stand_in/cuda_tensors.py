"""Gives the real PyTorch tensors on "cuda", in the stand-in driver's memory, in any build of it.

So Dynamo and AOTAutograd capture what they would for a GPU, except where they ask for cuDNN. Each
of PyTorch's own operators waits for the default stream, and then runs its kernel for the CPU.
"""

import ctypes
import os
import subprocess
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tensorsched.frontends.torch import on_device, tripwires
from tensorsched.runtime.cuda.context import context_of
from tests.gpu.stand_in.pytorch import driver_call

_CPU, _CUDA = 1, 2  # as DLPack numbers them
_GUARD = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
static struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
    c10::Device getDevice() const override { return {c10::kCUDA, 0}; }
    c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
    c10::Stream getStream(c10::Device) const noexcept override {
        return c10::Stream(c10::Stream::DEFAULT, getDevice());
    }
    c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
    void *getStreamNativeHandle(const c10::Stream) const override { return nullptr; }
    void record(void **, const c10::Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
    void block(void *, const c10::Stream &) const override {}
} guard;
static c10::impl::DeviceGuardImplRegistrar registered(c10::kCUDA, &guard);
struct Hooks : at::CUDAHooksInterface {
    bool isBuilt() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    void init() const override {}
};
static auto hooks = new (const_cast<at::CUDAHooksInterface *>(&at::detail::getCUDAHooks())) Hooks;
"""
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_libraries, _flagged = [], weakref.WeakSet()
transfers = []  # the shape of each tensor that PyTorch has copied from the GPU
copies = []  # and of each that it has copied to the GPU or within it


def _moved(tensor, device_type):
    """The same memory, said to be on another device."""
    capsule = torch.to_dlpack(tensor)
    place = _pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(place)[:] = device_type, 0
    return torch.from_dlpack(capsule)


def _seen_from_the_cpu(x):
    if isinstance(x, torch.Tensor) and x.is_cuda:
        return _moved(x, _CPU)
    return torch.device("cpu") if isinstance(x, torch.device) else x


def _uploaded(tensor):
    size = tensor.untyped_storage().nbytes() + 16
    with context_of(0).current():
        memory = (ctypes.c_char * size).from_address(context_of(0).allocate(size))
    there = torch.frombuffer(memory, dtype=torch.uint8)[: size // 16 * 16].view(tensor.dtype)
    return _moved(there.as_strided(tensor.shape, tensor.stride()).copy_(tensor), _CUDA)


def _on_the_cpu(operator, *args, **kwargs):
    if not operator.is_view:
        driver_call("cuStreamSynchronize", 0)
    here = tree_map(_seen_from_the_cpu, (args, kwargs))
    pairs = zip(tree_leaves(here), tree_leaves((args, kwargs)), strict=True)
    originals = {id(new): old for new, old in pairs}

    def placed(result):
        if (written := originals.get(id(result))) is not None:
            _flagged.discard(written.untyped_storage())
            return written
        return _moved(result, _CUDA) if operator.is_view else _uploaded(result)

    return tree_map_only(torch.Tensor, placed, operator(*here[0], **here[1]))


def _copy(to, source, non_blocking=False):
    if to is not source:
        (transfers if to.is_cpu else copies).append(source.shape)
    return to if to is source else _on_the_cpu(torch.ops.aten.copy_.default, to, source)


def _load_guard():
    """PyTorch switches devices and streams through a guard, and this one only pretends to.

    Autograd also asks PyTorch's hooks whether it was built for CUDA.
    """
    root, made = torch.__path__[0], Path(os.environ["STAND_IN_FOLDER"], "guard.so")
    if not made.exists():
        command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", "-o", made]
        linked = ["-xc++", "-", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, *linked], input=_GUARD, text=True, check=True)
    ctypes.CDLL(str(made))


def install():
    _load_guard()
    torch.autograd.set_multithreading_enabled(False)
    stream = SimpleNamespace(cuda_stream=0)
    torch.cuda._lazy_init, torch.cuda.current_device = lambda: None, lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_stream = lambda device=None: stream
    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    _libraries[0].fallback(_on_the_cpu, "CUDA")
    _libraries[1].impl("copy_", _copy, "CUDA")
    # Only PyTorch's own allocations can be marked copy-on-write.
    tripwires._set_flag = lambda x: _flagged.add(x.untyped_storage()) or True
    tripwires.is_flagged = on_device.is_flagged = lambda x: x.untyped_storage() in _flagged
