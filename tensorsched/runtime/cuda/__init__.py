"""The target "cuda": kernels on an NVIDIA GPU, through pycuda."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.codegen.module import Module
from tensorsched.errors import DeviceError
from tensorsched.runtime.cuda.arrays import DeviceArray
from tensorsched.runtime.cuda.call import DeviceCall
from tensorsched.runtime.cuda.context import context_of
from tensorsched.runtime.cuda.program import DeviceModule
from tensorsched.runtime.entry import HostArray
from tensorsched.runtime.fallback import refuse_names
from tensorsched.runtime.kernel import Kernel
from tensorsched.target import Target, resolve_target


class GpuKernel(Kernel):
    __slots__ = ("_caller",)

    def __init__(
        self,
        module: Module,
        constants: Sequence[HostArray],
        target: Target,
        single: bool,
        source: Callable[[str], str],
        signature: str,
    ) -> None:
        self._caller = _Caller(module, constants, target, single)
        super().__init__(self._caller, source, signature)

    def timer(self, *inputs: object) -> Callable[[int], float]:
        """Copies `inputs` to the GPU. The result makes `n` calls, and gives one call's seconds."""
        return self._caller.timer(inputs)


class _Caller:
    """A kernel for a named chip needs no GPU until its first call."""

    def __init__(
        self, module: Module, constants: Sequence[HostArray], target: Target, single: bool
    ) -> None:
        self._module, self._constants = module, constants
        self._target, self._single = target, single
        self._loaded: DeviceModule | None = None
        self._loading = threading.Lock()
        if target.runs_here:
            self._program()

    def _program(self) -> DeviceModule:
        with self._loading:
            if self._loaded is None:
                built = self._target.gpu
                here = built if self._target.runs_here else resolve_target("cuda").gpu
                assert built and here and here.device is not None
                if here.capability < built.capability:
                    raise DeviceError(
                        f"this kernel is built for {self._target.name}, and the GPU is "
                        f'sm_{here.capability}. Build it with target="cuda".'
                    )
                opened = context_of(here.device)
                with opened.current():
                    self._loaded = DeviceModule(opened, self._module, self._constants)
            return self._loaded

    def __call__(self, /, *given: object, out: Any = None, **others: object) -> Any:
        refuse_names(others)
        program = self._program()
        with program.device.current():
            results = DeviceCall(program, given).run(out)
        return results[0] if self._single else tuple(results)

    def timer(self, given: Sequence[object]) -> Callable[[int], float]:
        program = self._program()
        gpu = program.device
        with gpu.current():
            call = DeviceCall(program, given)
            results = [DeviceArray(gpu, each) for each in self._module.outputs]

        def seconds(calls: int) -> float:
            passed = [*call.addresses, *(each.address for each in results)]
            with gpu.current():
                start = gpu.cuda.Event().record(gpu.stream)
                for _ in range(calls):
                    program.run(passed)
                end = gpu.cuda.Event().record(gpu.stream).synchronize()
                milliseconds: float = end.time_since(start)
                del start, end  # while the context is current
            return milliseconds / 1000 / calls

        return seconds
