"""A call that the native entry passes on. Its arguments are copied, put in order, or refused."""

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
from tensorsched.lowering.gpu.shared_memory import ALIGNMENT
from tensorsched.runtime.cuda import streams
from tensorsched.runtime.cuda.arrays import DeviceArray, copy_within, upload
from tensorsched.runtime.cuda.borrowing import Borrowed, borrow
from tensorsched.runtime.cuda.program import DeviceModule
from tensorsched.runtime.cuda.queues import current_queue
from tensorsched.runtime.dlpack import as_bfloat16
from tensorsched.runtime.entry import HostArray
from tensorsched.runtime.fallback import check_apart


class DeviceCall:
    """An argument that the kernels cannot use in place is copied to where they can."""

    def __init__(self, program: DeviceModule) -> None:
        self._program, self.queue = program, current_queue(program.gpu)
        self._borrowed: list[Borrowed] = []
        self._copies: list[DeviceArray] = []
        # For a result that is made in the copy of an input: that copy, and the original's place.
        self._written: dict[int, tuple[DeviceArray, Borrowed | None]] = {}

    def place_inputs(self, given: Sequence[object]) -> list[int]:
        """Their addresses, which are good for as long as this object lives."""
        program, addresses = self._program, []
        labels = input_labels(program.inputs, given)
        arguments = zip(program.module.inputs, program.inputs, given, labels, strict=True)
        for parameter, buffer, value, label in arguments:
            theirs = self._borrow(parameter, value, label, writing=False)
            if theirs and theirs.address % ALIGNMENT == 0:
                addresses.append(theirs.address)
                continue
            ours = DeviceArray(self.queue, parameter)
            if theirs:
                copy_within(self.queue, ours.address, theirs.address, parameter.bytes)
            else:
                array = checked_array(buffer, as_bfloat16(value), label)
                self.queue.refuse_capture(f"{label} is in this machine's memory")
                upload(self.queue, ours.address, parameter, array)
            self._copies.append(ours)
            if len(addresses) in program.module.donors:
                self._written[program.module.donors.index(len(addresses))] = ours, theirs
            addresses.append(ours.address)
        return addresses

    def _borrow(
        self, parameter: Parameter, value: object, label: str, writing: bool
    ) -> Borrowed | None:
        theirs = borrow(self.queue, parameter, value, label, writing)
        if theirs:
            if theirs.stream not in (None, *(each.stream for each in self._borrowed)):
                streams.order(theirs.stream or streams.DEFAULT, self.queue.stream)
            self._borrowed.append(theirs)
        return theirs

    def run(self, given: Sequence[object], out: object) -> list[Any]:
        try:
            return self._run(self.place_inputs(given), out)
        finally:
            self._give_back()

    def _run(self, addresses: Sequence[int], out: object) -> list[Any]:
        """A fresh result stays on the GPU if any input was there."""
        queue, parameters, read = self.queue, self._program.module.outputs, list(self._borrowed)
        outputs = self._program.outputs
        targets = [None] * len(outputs) if out is None else listed_outputs(outputs, out)
        places: list[Borrowed | HostArray | None] = []
        for parameter, buffer, target in zip(parameters, outputs, targets, strict=True):
            theirs = self._borrow(parameter, target, f"out ({quote(buffer.name)})", writing=True)
            if not theirs and (target is not None or not read):
                queue.refuse_capture(f"{quote(buffer.name)} would go to this machine's memory")
            is_placed = theirs or target is None
            places.append(theirs if is_placed else output_target(buffer, as_bfloat16(target)))
        _check_apart(outputs, places)
        written = [
            place
            if isinstance(place, Borrowed) and _is_direct(place, read)
            else DeviceArray(queue, parameter)
            for parameter, place in zip(parameters, places, strict=True)
        ]
        self._program.launcher_for(queue).submit([*addresses, *(x.address for x in written)])
        results: list[Any] = list(targets)
        for n, (own, place) in enumerate(zip(written, places, strict=True)):
            if isinstance(own, Borrowed):
                continue
            if isinstance(place, Borrowed):
                copy_within(queue, place.address, own.address, place.bytes)
            elif place is not None:
                np.copyto(place, own.get())
            else:
                results[n] = own if read else own.get()
        for n, (copy, original) in self._written.items():
            if original:
                copy_within(queue, original.address, copy.address, original.bytes)
            else:
                results[n] = copy.get()
        return results

    def _give_back(self) -> None:
        """After the call an owner may read, overwrite or free its array, on its own stream."""
        for stream in {each.stream for each in self._borrowed}:
            if stream is not None:
                streams.order(self.queue.stream, stream)
            elif not self.queue.is_capture:
                self.queue.wait()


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
