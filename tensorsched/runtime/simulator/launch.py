"""One launch on the simulator, and what it says of a fault."""

import ctypes
import math
import mmap
from collections.abc import Sequence

import numpy as np

from tensorsched.codegen.module import Launch, Module, Parameter, TensorMap
from tensorsched.errors import DeviceError
from tensorsched.ir.printer import quote
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime.linker import Library
from tensorsched.runtime.simulator import machine
from tensorsched.runtime.simulator.hopper import Hopper
from tensorsched.runtime.simulator.machine import Problem
from tensorsched.runtime.simulator.traffic import Counter

_WHAT = {
    Problem.OUT_OF_BOUNDS: "out of bounds: {access}, outside its shape {shape}",
    Problem.MISALIGNED: "misaligned: {access} as part of {width} bytes that are not aligned",
    Problem.IN_FLIGHT: "a race: {access} while {other} is still copying to it",
    Problem.STILL_READ: "a race: {access} while a wgmma is still reading it",
    Problem.AFTER_WRITE: "a race: {access}, which {other} wrote with no barrier between",
    Problem.AFTER_READ: "a race: {access}, which {other} read with no barrier between",
    Problem.OTHER_BLOCK: "a race: {access}, which another block wrote",
    Problem.UNWRITTEN: "an unwritten read: {access} before any thread has written it",
}
_OTHERS = "another thread", "the copy engine"


class Simulator:
    """Runs a module that was built for "cuda-sim", on memory that the caller provides."""

    def __init__(self, module: Module) -> None:
        assert module.launches is not None
        self._machine, self._tensors = machine.machine(), module.tensors
        names = {
            f"start.{each.function}" for each in (*module.launches.setup, *module.launches.run)
        }
        self._library = Library(module.code, names, self._machine.imports) if names else None
        self._code_bytes = len(module.code)

    def launch(
        self,
        launch: Launch,
        arguments: Sequence[int],
        counter: Counter | None = None,
        maps: Sequence[tuple[int, TensorMap]] | None = None,
    ) -> None:
        """`arguments` are the addresses of the kernel's tensors and of the fault word.

        `maps`, each with its tensor's address, may take the place of the launch's own.
        """
        assert self._library is not None
        tensors = [*(self._tensors[slot] for slot in launch.slots), *launch.own]
        results = {s.tensor for s in launch.sites if (s.kind, s.space) == ("write", "global")}
        cells = {
            n: np.zeros((math.prod(tensors[n].shape), machine.CELL_BYTES // 4), np.int32)
            for n in results
        }
        # A cell of shared memory covers one element of its narrowest buffer.
        sizes = [
            ELEMENT_TYPES[tensors[s.tensor].dtype].bytes
            for s in launch.sites
            if s.space == "shared"
        ]
        grain = min([*sizes, *(each.element_bytes for each in launch.maps), 8])
        shared_cells = np.zeros(launch.shared_bytes // grain, machine.SHARED_CELL)
        sites = (machine.Site * len(launch.sites))()
        for native, site in zip(sites, launch.sites, strict=True):
            if site.kind in machine.KINDS:
                tensor = tensors[site.tensor]
                native.kind, native.bytes = machine.KINDS.index(site.kind), tensor.bytes
                native.width, native.is_shared = site.width, site.space == "shared"
                size = grain if native.is_shared else ELEMENT_TYPES[tensor.dtype].bytes
                native.element_bits, native.tensor = size.bit_length() - 1, site.tensor + 1
                watched = shared_cells if native.is_shared else cells.get(site.tensor)
                native.cells = 0 if watched is None else watched.ctypes.data
                if launch.is_update and site.tensor in results and site.kind == "read":
                    native.cells = 0  # A point reads only where it writes, and writes are watched.
        # A frame holds a thread's buffers, and spills in less room than the code that makes them.
        stack_bytes = sum(each.bytes + 64 for each in launch.own) + 2 * self._code_bytes + (1 << 16)
        stack_bytes += -stack_bytes % mmap.PAGESIZE
        stacks = np.frombuffer(mmap.mmap(-1, launch.threads * stack_bytes, mmap.MAP_PRIVATE), "u1")
        records = np.empty(launch.threads * machine.THREAD_RECORD_BYTES // 8, np.int64)
        maps = [(arguments[each.tensor], each) for each in launch.maps] if maps is None else maps
        passed = *arguments, *range(len(maps))  # A kernel only passes on the address of a map.
        table, state = (ctypes.c_void_p * len(passed))(*passed), self._machine.state
        threads = records.reshape(launch.threads, -1)
        hopper = Hopper(self._machine, launch, tensors, threads, shared_cells, maps)
        with machine.LOCK:
            state.kernel = self._library.address(f"start.{launch.function}")
            state.arguments, state.sites = ctypes.addressof(table), ctypes.addressof(sites)
            state.threads, state.records = launch.threads, records.ctypes.data
            state.stacks, state.stack_bytes = stacks.ctypes.data, stack_bytes
            state.epoch, state.problem = 1, 0
            state.interpreter, state.phases_seen = hopper.entry, hopper.phases_seen.ctypes.data
            self._machine.start_fibres()
            for block in range(launch.blocks):
                log = counter.log if counter and block in counter.blocks else None
                state.log, state.log_room = (0, 0) if log is None else (log.ctypes.data, len(log))
                state.block, state.logged = block, 0
                self._machine.run_block()
                problem = state.problem and _describe(
                    state, launch, tensors, threads[:, 0].tolist()
                )
                if problem := problem or hopper.end_block():
                    raise DeviceError(f"in block {block} of {quote(launch.name)}, {problem}.")
                if counter and log is not None:
                    counter.add(state.logged, hopper.copied_bytes)
                hopper.copied_bytes = 0
        for n in () if launch.is_update else results:
            if (missed := np.flatnonzero(cells[n][:, 0] == 0)).size:
                element = _element(tensors[n], int(missed[0]))
                raise DeviceError(f"no thread of {quote(launch.name)} writes {element}.")


def _describe(
    state: machine.State, launch: Launch, tensors: Sequence[Parameter], stops: Sequence[int]
) -> str:
    def stop(thread: int) -> str:
        if stops[thread] < 0:
            return f"thread {thread} has ended"
        site = launch.sites[stops[thread]]
        why = f" for {quote(tensors[site.tensor].name)}" if site.tensor >= 0 else ""
        return f"thread {thread} waits at a {site.kind}{why}"

    if state.problem == Problem.DIVERGENT:
        return f"threads diverge: {stop(state.thread)}, but {stop(state.other)}"
    site = launch.sites[state.site]
    tensor = tensors[site.tensor]
    element = _element(tensor, state.offset // ELEMENT_TYPES[tensor.dtype].bytes)
    return _WHAT[state.problem].format(
        access=f"thread {state.thread} {'reads' if 'read' in site.kind else 'writes'} {element}",
        other=f"thread {state.other}" if state.other >= 0 else _OTHERS[state.other < -1],
        shape=tensor.shape,
        width=site.width,
    )


def _element(tensor: Parameter, flat: int) -> str:
    """The first index takes what lies outside the tensor."""
    indices: list[int] = []
    for size in tensor.shape[:0:-1]:
        flat, position = divmod(flat, max(size, 1))
        indices.insert(0, position)
    return f"{quote(tensor.name)}[{', '.join(map(str, [flat, *indices]))}]"
