"""The target "cuda-sim": a GPU's kernels on the CPU, with every access checked."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.codegen.module import Launch, Module, Parameter
from tensorsched.runtime.entry import HostArray, new_array, raise_fault
from tensorsched.runtime.fallback import Fallback
from tensorsched.runtime.kernel import Kernel
from tensorsched.runtime.simulator.launch import Simulator
from tensorsched.runtime.simulator.traffic import Counter, Traffic


class SimulatedKernel(Kernel):
    __slots__ = ("_runner",)

    def __init__(
        self,
        module: Module,
        constants: Sequence[HostArray],
        single: bool,
        source: Callable[[str], str],
        signature: str,
    ) -> None:
        self._runner = _Runner(module, constants, single)
        super().__init__(self._runner.caller(None), source, signature)

    def traffic(self, *inputs: object) -> list[Traffic]:
        """Run on `inputs`, and count the use of memory by each of the GPU's kernels."""
        found: list[Traffic] = []
        self._runner.caller(found)(*inputs)
        return found


class _Runner:
    """Arguments are copied in and out, as they are for a real GPU."""

    def __init__(self, module: Module, constants: Sequence[HostArray], single: bool) -> None:
        assert module.launches is not None
        self._module, self._plan, self._single = module, module.launches, single
        self._simulator = Simulator(module)
        self._held = [*map(_copy, module.constants, constants), *map(new_array, module.derived)]
        self._run(self._plan.setup, [0] * (len(module.inputs) + len(module.outputs)), None)

    def caller(self, traffic: list[Traffic] | None) -> Callable[..., Any]:
        module = self._module

        def call(*arrays: HostArray, out: Any = None) -> Any:
            inputs = [*map(_copy, module.inputs, arrays)]
            results = [*map(new_array, module.outputs)]
            self._run(self._plan.run, [each.ctypes.data for each in inputs + results], traffic)
            for n, donor in enumerate(module.donors):
                results[n] = results[n] if donor < 0 else inputs[donor]
            if out is not None:
                for target, result in zip([out] if self._single else out, results, strict=True):
                    np.copyto(target, result)
            return results[0] if self._single else tuple(results)

        return Fallback(call, module.inputs, module.outputs, self._single)

    def _run(
        self, launches: Sequence[Launch], passed: Sequence[int], traffic: list[Traffic] | None
    ) -> None:
        arena = new_array(Parameter("arena", (self._module.arena_bytes,), "uint8"))
        fault = np.zeros(1, np.uint64)
        addresses = [*passed, *(each.ctypes.data for each in self._held)]
        addresses += [arena.ctypes.data + offset for offset in self._plan.offsets]
        for launch in launches:
            counter = None if traffic is None else Counter(launch)
            arguments = [*(addresses[slot] for slot in launch.slots), fault.ctypes.data]
            self._simulator.launch(launch, arguments, counter)
            if traffic is not None and counter:
                traffic.append(counter.traffic())
        if fault[0]:
            raise_fault(self._module.faults, int(fault[0]))


def _copy(parameter: Parameter, array: HostArray) -> HostArray:
    copy = new_array(parameter)
    np.copyto(copy, array)
    return copy
