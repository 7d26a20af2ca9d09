"""Interprets a kernel's inline PTX: `wgmma`, bulk copies, mbarriers and the fences between them.

Data moves as soon as an instruction starts. But it counts as in flight until the wait that the PTX
manual asks for, and any access that comes too early is reported.
"""

import ctypes
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorsched.codegen.module import Launch, Parameter, TensorMap
from tensorsched.ir.printer import quote
from tensorsched.runtime.simulator.layouts import Addresses, Descriptor, matrix_addresses, swizzled
from tensorsched.runtime.simulator.machine import Machine
from tensorsched.schedule.threads import WARP

_MBARRIER_BYTES, _BULK_ALIGNMENT = 8, 128
_FENCE_COUNT_WORD = 7  # Which 4 bytes of a `%Thread`, in `threads.ll`, count its fences.
# For each lane's registers in their order, the row and the column within 16 by 8.
_LANES = np.arange(WARP)[:, None]
_ROWS, _COLUMNS = _LANES // 4 + np.array([0, 0, 8, 8]), _LANES % 4 * 2 + np.array([0, 1, 0, 1])


class _Misuse(Exception):
    pass


@dataclass
class _Warp:
    # The cells that each `wgmma` in flight reads, in committed groups and then an open one.
    groups: list[list[Addresses]] = field(default_factory=lambda: [[]])
    is_fenced: bool = False


@dataclass
class _Mbarrier:
    number: int
    epoch: int  # That of its initialisation, and how many fences had been made by then.
    fences: int
    # Phases are counted on from those of the earlier mbarriers at its address.
    first_phase: int
    phases: int
    is_armed: bool = False
    expected_bytes: int = 0


class Hopper:
    """`entry` is the address of the function that the native part calls for each instruction."""

    def __init__(
        self,
        machine: Machine,
        launch: Launch,
        tensors: Sequence[Parameter],
        threads: NDArray[np.int64],
        cells: NDArray[Any],
        maps: Sequence[tuple[int, TensorMap]],
    ) -> None:
        self._machine, self._state, self._launch = machine, machine.state, launch
        self._tensors, self._threads, self._maps = tensors, threads, maps
        self._cells, self._grain = cells, launch.shared_bytes // max(len(cells), 1)
        self._origin = machine.imports["shared"]
        self._memory = _bytes_at(self._origin, launch.shared_bytes)
        self.phases_seen = np.zeros((launch.shared_bytes // _MBARRIER_BYTES + 1, WARP), np.int32)
        # For each warp: its count of fences, the last one's epoch, and the count before that epoch.
        self._fences = np.zeros((3, WARP), np.int64)
        self._warps = defaultdict[int, _Warp](_Warp)
        self._mbarriers: dict[int, _Mbarrier] = {}
        self._error: BaseException | None = None
        self.copied_bytes = 0
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int)(self._interpret)
        self.entry = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._handlers: dict[str, Callable[[str], None]] = {
            "fence.proxy.async": self._fence,
            "wgmma.fence": self._fence_registers,
            "before_wgmma": self._write_registers,
            "wgmma.mma_async": self._multiply,
            "wgmma.commit_group": lambda _: self._warp.groups.append([]),
            "wgmma.wait_group": self._wait_for_products,
            "after_wgmma": self._read_registers,
            "mbarrier.init": self._init,
            "mbarrier.inval": self._invalidate,
            "mbarrier.arrive.expect_tx": self._expect,
            "mbarrier.try_wait.parity": self._wait_for_phase,
            "cp.async.bulk.tensor": self._copy,
        }
        self._opcodes = re.compile("|".join(map(re.escape, self._handlers)))

    def _interpret(self) -> bool:
        try:
            text = ctypes.string_at(self._state.text).decode()
            with np.errstate(all="ignore"):
                self._handlers[self._opcodes.findall(text)[0]](text)
        except BaseException as error:  # It cannot pass through native code, so is raised later.
            self._error = error
        return self._error is None

    def end_block(self) -> str | None:
        """The block's problem, if it has one."""
        if isinstance(self._error, _Misuse):
            return str(self._error)
        if self._error:
            raise self._error
        if any(any(warp.groups) for warp in self._warps.values()):
            return "the threads end while a wgmma is in flight"
        if any(map(self._is_in_use, self._mbarriers.values())):
            return "the threads end while a bulk copy is in flight"
        self._warps.clear()
        self._mbarriers.clear()
        return None

    @property
    def _warp(self) -> _Warp:
        return self._warps[self._state.thread // WARP]

    @property
    def _operands(self) -> list[int]:
        """The running thread's, as signed numbers of 32 bits."""
        row: list[int] = (
            self._machine.operands[self._state.thread % WARP, :8].view("i4")[::2].tolist()
        )
        return row

    @property
    def _thread(self) -> str:
        return f"thread {self._state.thread}"

    @property
    def _own_fences(self) -> int:
        return int(self._fences[0, self._state.thread // WARP])

    def _fence(self, text: str) -> None:
        warp, (count, epoch, before) = self._state.thread // WARP, self._fences
        if epoch[warp] != self._state.epoch:
            epoch[warp], before[warp] = self._state.epoch, count[warp]
        count[warp] += 1
        self._threads.view(np.int32)[warp * WARP : (warp + 1) * WARP, _FENCE_COUNT_WORD] = count[
            warp
        ]

    def _check_written(self, cells: NDArray[Any], access: str) -> None:
        """Checks that `wgmma` and the copy engine can see the last write of each cell."""
        state, (count, epoch, before) = self._state, self._fences
        written, writer, stamp = cells["written"], cells["writer"], cells["stamp"]
        is_here = written >= state.block_epoch
        in_bulk, by_thread = is_here & (writer < -1), is_here & (writer >= 0)
        seen = self.phases_seen[-2 - writer[in_bulk], state.thread // WARP]
        shown = np.where(epoch == state.epoch, before, count)[writer[by_thread] // WARP]
        for is_wrong, problem in (
            (written == -1, "while a thread is still copying to it"),
            (seen <= stamp[in_bulk], "while the copy engine is still copying to it"),
            (written[by_thread] == state.epoch, "that a thread wrote with no barrier between"),
            (shown <= stamp[by_thread], "that a thread wrote with no fence before the barrier"),
        ):
            if is_wrong.any():
                raise _Misuse(f"a race: {access} {problem}")

    def _cells_at(self, addresses: Addresses, size: int) -> Addresses:
        if addresses.min() < 0 or addresses.max() + size > len(self._memory):
            raise _Misuse(f"out of bounds: {self._thread} reaches outside shared memory")
        return ((addresses.reshape(-1, 1) + np.arange(0, size, self._grain)) // self._grain).ravel()

    def _write_registers(self, text: str) -> None:
        self._warp.is_fenced = False

    def _fence_registers(self, text: str) -> None:
        self._warp.is_fenced = True

    def _read_registers(self, text: str) -> None:
        if any(self._warp.groups):
            raise _Misuse(f"a race: {self._thread} reads its totals while a wgmma is in flight")

    def _multiply(self, text: str) -> None:
        if not self._warp.is_fenced:
            raise _Misuse(f"a race: {self._thread} starts a wgmma with no fence for its registers")
        columns, kind = re.findall(r"m64n(\d+)k16\.f32\.(\w+)", text)[0]
        dtype = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}[kind]
        count, rows = int(columns) // 2, self._machine.operands
        flags = [each == "1" for each in text.rstrip(";").split(" 1, 1, 1, ")[1].split(", ")]
        if len(flags) == 2:
            first = self._state.thread // WARP % 4 * 16
            a, last = self._matrix(count, first, 16, flags[0]), count + 1
        else:
            halves = rows.view(np.uint16).reshape(WARP, -1, 4)[:, count : count + 4, :2]
            a, last = np.empty((16, 16), np.uint16), count + 4
            a[_ROWS, _COLUMNS] = halves[:, :2].reshape(WARP, 4)
            a[_ROWS, _COLUMNS + 8] = halves[:, 2:].reshape(WARP, 4)
        b = self._matrix(last, 0, 2 * count, flags[-1])
        product = np.einsum("ik,jk->ij", *(x.view(dtype).astype(np.float32) for x in (a, b)))
        own = product.reshape(16, -1, 8)[_ROWS, :, _COLUMNS].transpose(0, 2, 1)
        rows.view(np.float32)[:, : 2 * count : 2] += own.reshape(WARP, count)

    def _matrix(self, operand: int, first: int, count: int, is_transposed: bool) -> NDArray[Any]:
        """Reads some lines of the matrix that an operand describes, and holds their cells."""
        bits = self._machine.operands[:, operand]
        matrix = Descriptor.decoded(int(bits[0]), self._origin)
        if (
            (bits != bits[0]).any()
            or not matrix.width
            or matrix.start % (8 * matrix.width) >= matrix.width
        ):
            raise _Misuse(
                f"the descriptor of {self._thread} differs between lanes, or is misaligned"
            )
        addresses = matrix_addresses(matrix, first, count, is_transposed)
        at = self._cells_at(addresses, 2)
        cells = self._cells[at]
        owner = int(cells["owner"][0])
        name = quote(self._tensors[owner - 1].name) if owner else "shared memory"
        self._check_written(cells, f"a wgmma of {self._thread} reads {name},")
        if ((cells["written"] < self._state.block_epoch) | (cells["owner"] != owner)).any():
            raise _Misuse(
                f"an unwritten read: a wgmma of {self._thread} reads what nothing has written"
            )
        self._cells["held"][at] += 1
        self._warp.groups[-1].append(at)
        return self._memory.view(np.uint16)[addresses // 2]

    def _wait_for_products(self, text: str) -> None:
        groups, left = self._warp.groups, int(re.findall(r"\d+", text)[0])
        while len(groups) > left + 1:
            for at in groups.pop(0):
                self._cells["held"][at] -= 1
                self._cells["read"][at], self._cells["reader"][at] = self._state.epoch, -1

    def _number(self, address: int) -> int:
        return (address - self._origin) % (1 << 32) // _MBARRIER_BYTES

    def _mbarrier(self, address: int) -> _Mbarrier:
        if (found := self._mbarriers.get(self._number(address))) is None:
            raise _Misuse(f"{self._thread} uses an mbarrier that is not initialised")
        if found.epoch == self._state.epoch:
            raise _Misuse(f"a race: {self._thread} uses an mbarrier with no barrier since its init")
        return found

    def _init(self, text: str) -> None:
        if (number := self._number(self._operands[0])) in self._mbarriers:
            raise _Misuse(f"{self._thread} initialises an mbarrier that is in use")
        earlier = int(self.phases_seen[number].max())
        self._mbarriers[number] = _Mbarrier(
            number, self._state.epoch, self._own_fences, earlier, earlier
        )

    def _invalidate(self, text: str) -> None:
        mbarrier = self._mbarrier(self._operands[0])
        if self._is_in_use(mbarrier):
            raise _Misuse(f"{self._thread} invalidates an mbarrier while a bulk copy is in flight")
        del self._mbarriers[mbarrier.number]

    def _is_in_use(self, mbarrier: _Mbarrier) -> bool:
        return mbarrier.is_armed or bool(mbarrier.phases > self.phases_seen[mbarrier.number].max())

    def _expect(self, text: str) -> None:
        address, size, *_ = self._operands
        mbarrier = self._mbarrier(address)
        if mbarrier.is_armed:
            raise _Misuse(f"{self._thread} arrives twice in one phase of an mbarrier")
        mbarrier.is_armed = True
        self._count(mbarrier, size)

    def _count(self, mbarrier: _Mbarrier, size: int) -> None:
        mbarrier.expected_bytes += size
        if mbarrier.is_armed and not mbarrier.expected_bytes:
            mbarrier.phases, mbarrier.is_armed = mbarrier.phases + 1, False

    def _wait_for_phase(self, text: str) -> None:
        """Thread 0 starts all copies and runs first, so a phase that has not ended never will."""
        address, parity, *_ = self._operands
        mbarrier = self._mbarrier(address)
        if (mbarrier.phases - mbarrier.first_phase) % 2 == parity:
            raise _Misuse(f"{self._thread} would wait for ever at an mbarrier")
        self.phases_seen[mbarrier.number, self._state.thread // WARP] = mbarrier.phases

    def _copy(self, text: str) -> None:
        to, number, address, *corner = self._operands
        (source, view), mbarrier, state = self._maps[number], self._mbarrier(address), self._state
        start, size = (to - self._origin) % (1 << 32), view.element_bytes
        if start % max(_BULK_ALIGNMENT, 8 * view.swizzle_bytes) or corner[0] * size % 16:
            raise _Misuse(f"misaligned: a bulk copy of {self._thread}")
        if self._own_fences == mbarrier.fences:
            raise _Misuse(f"a race: {self._thread} starts a bulk copy with no fence since an init")
        offset, inside = np.zeros((), np.int64), np.ones((), bool)
        axes = zip(corner, view.box, view.shape, (size, *view.strides), strict=False)
        for first, length, extent, stride in reversed(list(axes)):
            position = np.arange(first, first + length)
            offset = np.add.outer(offset, position * stride)
            inside = np.logical_and.outer(inside, (position >= 0) & (position < extent))
        tensor = _bytes_at(source, self._tensors[view.tensor].bytes).view(f"u{size}")
        values = np.where(inside, tensor[np.where(inside, offset // size, 0)], 0).ravel()
        addresses = swizzled(start + size * np.arange(math.prod(view.box)), view.swizzle_bytes)
        at = self._cells_at(addresses, size)
        cells = self._cells[at]
        self._check_written(cells, f"a bulk copy of {self._thread} writes memory")
        if cells["held"].any() or (cells["read"] == state.epoch).any():
            raise _Misuse(f"a race: a bulk copy of {self._thread} writes what may still be read")
        self._memory.view(tensor.dtype)[addresses // size] = values
        owner = self._launch.sites[self._threads[state.thread, 0]].tensor + 1
        # The mbarrier orders this write, so it is dated before all of the block's barriers.
        cells["written"], cells["writer"] = state.block_epoch, -2 - mbarrier.number
        cells["owner"], cells["stamp"] = owner, mbarrier.phases
        self._cells[at] = cells
        self.copied_bytes += size * int(inside.sum())
        self._count(mbarrier, -size * values.size)


def _bytes_at(address: int, count: int) -> NDArray[np.uint8]:
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))
