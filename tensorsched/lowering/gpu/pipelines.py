"""Software pipelines: copies into shared memory that run some iterations ahead of their readers.

Each copied tensor has a ring of slots. With three, and copies that the threads make themselves:

    copy(0); commit; copy(1); commit
    for step in range(n):
      wait until one group of copies is in flight      # that of `step` has come
      barrier                                          # for all threads, and step - 1 has been read
      if step + 2 < n: copy(step + 2)                  # into the slot of step - 1
      commit
      read the slot of `step`

A bulk copy is started by one thread, and counted by its slot's mbarrier, for which all threads
wait. Hopper's products may also be in flight when an iteration ends. The barrier and the copies
then come last, after a wait for the products of the iteration before.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorsched.ir import index
from tensorsched.ir.expr import ZERO, Expr, Read, Var
from tensorsched.ir.stmt import (
    NOTHING,
    Arrivals,
    Barrier,
    Command,
    CommandName,
    Shared,
    Stmt,
    block,
    map_expressions,
    when,
)
from tensorsched.ir.types import UINT64
from tensorsched.ir.walk import substitute
from tensorsched.lowering.gpu.bulk_copies import bulk_copies
from tensorsched.lowering.gpu.layout import KernelLayout
from tensorsched.schedule.regions import Geometry


@dataclass
class Pipeline:
    """The asynchronous copies at one loop, which counts with `step` and runs `trips` times.

    A loop that is bound to blocks or threads has no `step`, since each passes through it once.
    """

    kernel: KernelLayout
    stages: Sequence[Geometry]
    lower: Callable[[Geometry], Stmt]
    step: Var | None
    trips: Expr

    def __post_init__(self) -> None:
        arrays = [x for each in self.stages for x in each.plan.definition.outputs]
        self.buffers = tuple(self.kernel.shared[array] for array in arrays)
        self.depth, self._slot = self.buffers[0].shape[0], self.kernel.slots[arrays[0]]
        self._in_bulk = [each for each in self.stages if each.plan.is_bulk_copy]
        self._by_threads = [each for each in self.stages if each not in self._in_bulk]
        self._arrivals = Arrivals(f"{arrays[0].name}.arrivals", (self.depth,), UINT64)
        self._is_first_thread = index.less(self.kernel.thread, 1)
        self._copies = block([*map(self.lower, self._by_threads), self._start_bulk_copies()])

    def statement(
        self, body: Stmt, repeat: Callable[[Stmt], Stmt], is_repeated: bool, drain: Stmt | None
    ) -> Stmt:
        """`repeat` makes the loop. If `body` leaves products in flight, `drain` waits for them.

        If the whole pipeline `is_repeated`, its last run may still be reading the slots.
        """
        barrier, step = Barrier(self.buffers), self.step or ZERO
        refill = self._fill(index.add(step, self.depth - 1)) if self.depth > 1 else NOTHING
        if self.depth == 1:
            steps = [barrier if self.step else NOTHING, self._copies, self._wait(), body]
        elif drain is None:
            steps = [self._wait(), barrier, refill, body]
        else:
            products = block([Command("wgmma.commit"), Command("wgmma.wait", (index.as_index(1),))])
            published = barrier if self._by_threads else NOTHING
            steps = [self._wait(), published, body, products, barrier, refill]
        first = [self._fill(index.as_index(n)) for n in range(self.depth - 1)]
        whole = block([*first, repeat(block(steps)), drain or NOTHING])
        if not self._in_bulk:
            return block([barrier if is_repeated else NOTHING, whole], self.buffers)
        start = [self._on_each_mbarrier("mbarrier.init"), Command("fence"), barrier]
        end = [barrier, self._on_each_mbarrier("mbarrier.inval")] if is_repeated else []
        buffers: tuple[Shared, ...] = (*self.buffers, self._arrivals)
        return block([*start, whole, *end], buffers)

    def _fill(self, iteration: Expr) -> Stmt:
        """Starts the copies for an iteration. Even none make a group, which waits count."""
        values = {self.step: iteration} if self.step else {}
        copies = map_expressions(self._copies, lambda exprs: substitute(exprs, values))
        commit = Command("copies.commit") if self._by_threads else NOTHING
        return block([when(index.less(iteration, self.trips), copies), commit])

    def _wait(self) -> Stmt:
        """Waits for the current slot. Other threads' copies show only after a barrier."""
        steps: list[Stmt] = []
        if self._by_threads:
            steps.append(Command("copies.wait", (index.as_index(self.depth - 2),)))
            outputs = (x for each in self._by_threads for x in each.plan.definition.outputs)
            steps += [Command("fence")] * (not self.kernel.read_by_wgmma.isdisjoint(outputs))
        if self._in_bulk:
            parity = index.mod(index.floordiv(self.step or ZERO, self.depth), 2)
            steps.append(Command("mbarrier.wait", (Read(self._arrivals, (self._slot,)), parity)))
        return block(steps)

    def _start_bulk_copies(self) -> Stmt:
        if not self._in_bulk:
            return NOTHING
        mbarrier = Read(self._arrivals, (self._slot,))
        made = [bulk_copies(self.kernel, each, mbarrier) for each in self._in_bulk]
        total = index.as_index(sum(size for _, size in made))
        expect = Command("mbarrier.expect", (mbarrier, total))
        return when(self._is_first_thread, block([expect, *(copies for copies, _ in made)]))

    def _on_each_mbarrier(self, name: CommandName) -> Stmt:
        slots = (Read(self._arrivals, (index.as_index(n),)) for n in range(self.depth))
        return when(self._is_first_thread, block(Command(name, (each,)) for each in slots))
