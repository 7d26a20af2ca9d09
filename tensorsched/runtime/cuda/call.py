"""The arguments of one call on a GPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched.codegen.module import Parameter
from tensorsched.ir.expr import Buffer
from tensorsched.ir.printer import quote
from tensorsched.language.arguments import (
    checked_array,
    input_labels,
    listed_outputs,
    output_target,
)
from tensorsched.lowering.gpu.kernel import ALIGNMENT
from tensorsched.runtime.cuda.arrays import Borrowed, DeviceArray, borrow, upload
from tensorsched.runtime.cuda.program import DeviceModule
from tensorsched.runtime.dlpack import as_bfloat16
from tensorsched.runtime.entry import HostArray
from tensorsched.runtime.fallback import check_apart


class DeviceCall:
    """An argument that the kernels cannot use in place is copied to where they can."""

    def __init__(self, program: DeviceModule, given: Sequence[object]) -> None:
        self._program, self._device = program, program.device
        self._borrowed: list[Borrowed] = []
        self._kept: list[object] = [given]  # what `addresses` point into
        self.addresses: list[int] = []
        labels = input_labels(program.inputs, given)
        arguments = zip(program.module.inputs, program.inputs, given, labels, strict=True)
        for parameter, buffer, value, label in arguments:
            theirs = self._borrow(parameter, value, label, writing=False)
            if theirs and theirs.address % ALIGNMENT == 0:
                self.addresses.append(theirs.address)
                continue
            if theirs:
                ours = DeviceArray(self._device, parameter)
                self._copy(ours.address, theirs.address, parameter)
            else:
                array = checked_array(buffer, as_bfloat16(value), label)
                ours = upload(self._device, parameter, array)
            self._kept.append(ours)
            self.addresses.append(ours.address)

    def _borrow(
        self, parameter: Parameter, value: object, label: str, writing: bool
    ) -> Borrowed | None:
        theirs = borrow(self._device, parameter, value, label, writing)
        if theirs:
            self._borrowed.append(theirs)
            if theirs.stream not in (None, self._device.stream.handle):
                self._device.order(theirs.stream, self._device.stream.handle)
        return theirs

    def _copy(self, to: int, start: int, parameter: Parameter) -> None:
        if parameter.bytes:
            self._device.cuda.memcpy_dtod_async(to, start, parameter.bytes, self._device.stream)

    def run(self, out: object) -> list[Any]:
        """A fresh result stays on the GPU if any input was there."""
        gpu, parameters, read = self._device, self._program.module.outputs, list(self._borrowed)
        outputs = self._program.outputs
        targets = [None] * len(outputs) if out is None else listed_outputs(outputs, out)
        places: list[Borrowed | HostArray | None] = []
        for parameter, buffer, target in zip(parameters, outputs, targets, strict=True):
            theirs = self._borrow(parameter, target, f"out ({quote(buffer.name)})", writing=True)
            is_placed = theirs or target is None
            places.append(theirs if is_placed else output_target(buffer, as_bfloat16(target)))
        _check_apart(outputs, places)
        written = [
            place
            if isinstance(place, Borrowed) and _is_direct(place, read)
            else DeviceArray(gpu, parameter)
            for parameter, place in zip(parameters, places, strict=True)
        ]
        self._program.run([*self.addresses, *(each.address for each in written)])
        results: list[Any] = list(targets)
        for n, (own, place) in enumerate(zip(written, places, strict=True)):
            if isinstance(own, Borrowed):
                continue
            if isinstance(place, Borrowed):
                self._copy(place.address, own.address, parameters[n])
            elif place is not None:
                np.copyto(place, own.get())
            else:
                results[n] = own if read else own.get()
        for stream in {each.stream for each in self._borrowed} - {gpu.stream.handle}:
            if stream is not None:
                gpu.order(gpu.stream.handle, stream)
        return results


def _is_direct(place: Borrowed, read: Sequence[Borrowed]) -> bool:
    return place.address % ALIGNMENT == 0 and not any(each.overlaps(place) for each in read)


def _check_apart(outputs: Sequence[Buffer], places: Sequence[Borrowed | HostArray | None]) -> None:
    named = list(zip(outputs, places, strict=True))
    here = [(output, place) for output, place in named if isinstance(place, np.ndarray)]
    check_apart([output for output, _ in here], [place for _, place in here])
    there = [(output, place) for output, place in named if isinstance(place, Borrowed)]
    for (first, a), (second, b) in itertools.combinations(there, 2):
        if a.overlaps(b):
            raise ValueError(
                f"out ({quote(first.name)}) and out ({quote(second.name)}) must not overlap, "
                "but they do"
            )
