"""The target "cuda": kernels on an NVIDIA GPU. docs/gpu-runtime.md has a map of this package."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.codegen.module import Module, Parameter
from tensorsched.errors import DeviceError
from tensorsched.forks import ProcessLock
from tensorsched.runtime.cuda.arrays import DeviceArray, upload
from tensorsched.runtime.cuda.context import Memory, context_of
from tensorsched.runtime.cuda.entry import entry_for
from tensorsched.runtime.cuda.program import DeviceModule, only_chip_for, uploaded
from tensorsched.runtime.cuda.queues import current_queue
from tensorsched.runtime.cuda.timer import Timer
from tensorsched.runtime.entry import HostArray
from tensorsched.runtime.kernel import Kernel
from tensorsched.target import Target, resolve_target


class GpuKernel(Kernel):
    __slots__ = ("_loader",)

    def __init__(
        self,
        module: Module,
        constants: Sequence[HostArray],
        target: Target,
        single: bool,
        source: Callable[[str], str],
        signature: str,
    ) -> None:
        self._loader = _Loader(module, constants, target, single)
        call = self._loader.loaded()[1] if target.runs_here else self._loader.call
        super().__init__(call, source, signature)

    def timer(self, *inputs: object) -> Callable[[int], float]:
        """Copies `inputs` to the GPU. The result makes `n` calls, and gives one call's seconds."""
        return Timer(self._loader.loaded()[0], inputs)


class _Loader:
    """A kernel for a named chip needs no GPU until its first call."""

    def __init__(
        self, module: Module, constants: Sequence[HostArray], target: Target, single: bool
    ) -> None:
        self._module, self._constants = module, constants
        self._target, self._single = target, single
        self._loaded: tuple[DeviceModule, Callable[..., Any]] | None = None
        self._loading = ProcessLock()

    def loaded(self) -> tuple[DeviceModule, Callable[..., Any]]:
        with self._loading.held():
            if self._loaded is None:
                gpu = context_of(self._device())
                with gpu.current():
                    program = DeviceModule(gpu, self._module, self._constants)
                self._loaded, self._constants = (program, entry_for(program, self._single)), ()
            return self._loaded

    def _device(self) -> int:
        built = self._target.gpu
        here = built if self._target.runs_here else resolve_target("cuda").gpu
        assert built and here and here.device is not None
        if here.capability < built.capability:
            raise DeviceError(
                f"this kernel is built for {self._target.name}, and the GPU is "
                f'sm_{here.capability}. Build it with target="cuda".'
            )
        if (only := only_chip_for(self._module.code)) not in (None, here.capability):
            raise DeviceError(
                f"this kernel has instructions that only sm_{only} has, and the GPU is "
                f'sm_{here.capability}. Build it with target="cuda".'
            )
        return here.device

    def call(self, /, *given: object, **options: object) -> Any:
        return (self._loaded or self.loaded())[1](*given, **options)


def to_device(array: HostArray, device: int = 0) -> DeviceArray:
    """A copy of `array` on that GPU."""
    gpu, parameter = context_of(device), Parameter("", array.shape, array.dtype.name)
    with gpu.current():
        queue = current_queue(gpu)
        queue.refuse_capture("it copies an array from this machine's memory")
        made = DeviceArray(queue, parameter)
        upload(queue, made.address, parameter, array)
    return made


def resident_copy(array: HostArray, device: int) -> Memory:
    """It can stand for `array` among the constants of any module on that GPU."""
    with (gpu := context_of(device)).current():
        gpu.tidy()
        return uploaded(gpu, Parameter("", array.shape, array.dtype.name), array)


def run_on_poison(
    kernel: GpuKernel, inputs: Sequence[object], outputs: Sequence[HostArray]
) -> None:
    """Call `kernel` on device memory that starts out as `outputs` are, and copy the results there.

    The arena starts out as NaNs. Reused memory would otherwise hold an earlier kernel's right
    answers, and hide an element that this one fails to write.
    """
    program = kernel._loader.loaded()[0]
    results = tuple(to_device(each, program.gpu.number) for each in outputs)
    with program.gpu.current():
        program.launcher_for(queue := current_queue(program.gpu))  # which makes the arena
        queue.fill_arena(0xFF)
    kernel(*inputs, out=results)
    for output, result in zip(outputs, results, strict=True):
        np.copyto(output, result.get())
