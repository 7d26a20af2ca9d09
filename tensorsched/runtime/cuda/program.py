"""A module's PTX, loaded on a GPU, with its constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched.codegen.module import Launch, Module
from tensorsched.runtime.cuda.arrays import DeviceArray, download, upload
from tensorsched.runtime.cuda.context import GpuContext
from tensorsched.runtime.entry import HostArray, raise_fault
from tensorsched.runtime.fallback import buffers_of

_SHARED_BYTES_UNASKED = 48 << 10


class DeviceModule:
    """Make it and use it while the device is current."""

    def __init__(self, device: GpuContext, module: Module, constants: Sequence[HostArray]) -> None:
        assert module.launches is not None
        self.device, self.module, self._plan = device, module, module.launches
        self.inputs, self.outputs = buffers_of(module.inputs), buffers_of(module.outputs)
        self._functions: dict[str, Any] = {}
        self._held = [upload(device, *x) for x in zip(module.constants, constants, strict=True)]
        self._held += [DeviceArray(device, each) for each in module.derived]
        if self._plan.run:
            self._load()
            self._launch(self._plan.setup, [0] * (len(module.inputs) + len(module.outputs)), 0)

    def _load(self) -> None:
        cuda = self.device.cuda
        code = cuda.module_from_buffer(self.module.code)
        self.device.keep((code, self._functions), self)
        for launch in (*self._plan.setup, *self._plan.run):
            function = code.get_function(launch.function)
            if launch.shared_bytes > _SHARED_BYTES_UNASKED:
                limit = cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                function.set_attribute(limit, launch.shared_bytes)
            self._functions[launch.function] = function.prepare("P" * (len(launch.slots) + 1))

    def run(self, passed: Sequence[int]) -> None:
        """Start on the inputs and outputs at these addresses. It waits only to hear of a fault."""
        if not self.module.faults:
            self._launch(self._plan.run, passed, 0)
            return
        device, word = self.device, np.zeros(1, np.uint64)
        fault = device.allocate(word.nbytes)
        device.cuda.memset_d32_async(fault.address, 0, 2, device.stream)
        self._launch(self._plan.run, passed, fault.address)
        download(device, word, fault.address)
        device.stream.synchronize()
        if word[0]:
            raise_fault(self.module.faults, int(word[0]))

    def _launch(self, launches: Sequence[Launch], passed: Sequence[int], fault: int) -> None:
        arena = self.device.allocate(self.module.arena_bytes)
        addresses = [*passed, *(each.address for each in self._held)]
        addresses += [arena.address + offset for offset in self._plan.offsets]
        for launch in launches:
            self._functions[launch.function].prepared_async_call(
                (launch.blocks, 1),
                (launch.threads, 1, 1),
                self.device.stream,
                *(addresses[slot] for slot in launch.slots),
                fault,
                shared_size=launch.shared_bytes,
            )
