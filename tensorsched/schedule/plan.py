"""How one stage runs: its loops, where they came from, and where the stage is placed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorsched.caching import cached_property
from tensorsched.ir.expr import Expr, Var
from tensorsched.ir.extents import ceil_div, is_fixed, larger, most
from tensorsched.ir.stmt import BLOCK_INDICES, THREAD_INDICES, LoopKind
from tensorsched.language.definition import Array, Definition
from tensorsched.language.overlaps import colliding_axes
from tensorsched.schedule.custom_instruction import Instruction


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop's identity. Its extent depends on where the stage is computed, so is not kept here."""

    stage: int
    number: int  # Its position in the plan's `history`.
    name: str
    is_reduction: bool


@dataclass(frozen=True)
class Split:
    whole: Loop
    outer: Loop
    inner: Loop
    size: int
    into_parts: bool  # Whether `size` is the outer loop's extent, and not the inner's.


@dataclass(frozen=True)
class Fuse:
    outer: Loop
    inner: Loop
    whole: Loop


@dataclass(frozen=True)
class Lookahead:
    """A request to prefetch what `loop` will read of `array` in `distance` iterations."""

    array: Array
    loop: Loop
    distance: int


@dataclass(frozen=True, eq=False)
class Plan:
    """One stage's schedule. It is immutable, so a refused step just puts the old plan back."""

    stage: int
    definition: Definition
    axes: tuple[Loop, ...] = ()
    reduce_axes: tuple[Loop, ...] = ()
    relations: tuple[Split | Fuse, ...] = ()
    loops: tuple[Loop, ...] = ()  # The current loops, outermost first.
    history: tuple[Loop, ...] = ()  # Every loop that the stage ever had.
    kinds: Mapping[Loop, LoopKind] = field(default_factory=dict)
    computed_at: Loop | None = None
    stored_at: Loop | None = None
    scope: str = "global"
    lookaheads: tuple[Lookahead, ...] = ()
    streaming: bool = False
    instruction: Instruction | None = None  # It replaces the two or three innermost loops.
    padding: int = 0  # The number of unused elements after each row in shared memory.
    is_swizzled: bool = False
    depth: int = 1  # How many iterations' regions a pipeline holds at once.
    is_bulk_copy: bool = False

    @property
    def name(self) -> str:
        return self.definition.name

    def kind(self, loop: Loop) -> LoopKind:
        return self.kinds.get(loop, "serial")

    def loop_over(self, declared: Expr) -> Loop | None:
        """The loop that was made for a user's reduce axis, even if it has been split since."""
        pairs = zip(self.definition.reduce_axes, self.reduce_axes, strict=True)
        return next((loop for axis, loop in pairs if axis.origin is declared), None)

    @property
    def is_shared(self) -> bool:
        return self.scope == "shared" and self.computed_at is not None

    @property
    def uses_tensor_cores(self) -> bool:
        return self.instruction is not None and self.instruction.rows > 1

    @cached_property
    def on_threads(self) -> frozenset[Loop]:
        return frozenset(x for x, kind in self.kinds.items() if kind in (*THREAD_INDICES, "lane"))

    @cached_property
    def bound(self) -> frozenset[Loop]:
        """The loops whose iterations run on different blocks or threads of a GPU."""
        return self.on_threads.union(x for x, kind in self.kinds.items() if kind in BLOCK_INDICES)

    @cached_property
    def vector_loop(self) -> Loop | None:
        return next((loop for loop, kind in self.kinds.items() if kind == "vectorized"), None)

    @cached_property
    def vector_axis(self) -> Var | None:
        """The declared axis that the vector loop was split from, unless it is a fusion of two."""
        loop = self.vector_loop
        for step in reversed(self.relations):
            if isinstance(step, Split) and loop in (step.outer, step.inner):
                loop = step.whole
        declared = (*self.definition.axes, *self.definition.reduce_axes)
        return dict(zip((*self.axes, *self.reduce_axes), declared, strict=True)).get(loop)  # type: ignore[arg-type]

    @cached_property
    def order(self) -> tuple[Loop, ...]:
        """The loops as they run: lanes advance together, so the vector loop is innermost."""
        return tuple(sorted(self.loops, key=lambda loop: loop is self.vector_loop))

    @cached_property
    def sequential(self) -> frozenset[Loop]:
        """The loops that step along a scan's axis, or in which an update's writes may collide."""
        definition = self.definition
        ordered = colliding_axes(definition) if definition.update else [definition.scan_var]
        roots = (x for x, axis in zip(self.axes, definition.axes, strict=True) if axis in ordered)
        return frozenset(part for root in roots for part in self.parts_of(root))

    def extents(self, shape: Sequence[int], terms: Sequence[int] = ()) -> dict[Loop, int]:
        """Every loop's extent when a region of `shape` is computed. An empty axis counts as 1.

        `terms` may replace the extents of the reduce axes. Lowering skips a stage whose shape is
        empty when it runs, so a symbolic extent of that shape stays as it is.
        """
        terms = terms or [axis.extent for axis in self.definition.reduce_axes]
        sizes = (*(size or 1 for size in shape), *(larger(size, 1) for size in terms))
        found = dict(zip((*self.axes, *self.reduce_axes), sizes, strict=True))
        for step in self.relations:
            if isinstance(step, Fuse):
                found[step.whole] = found[step.outer] * found[step.inner]
                continue
            whole = found[step.whole]
            inner = ceil_div(whole, step.size) if step.into_parts else min(step.size, most(whole))
            outer = ceil_div(whole, inner) if is_fixed(inner) else min(step.size, most(whole))
            found[step.outer], found[step.inner] = outer, inner
        return found

    def parts_of(self, whole: Loop) -> set[Loop]:
        """The loop, and all that were made from it."""
        found = {whole}
        for step in self.relations:
            if isinstance(step, Split) and step.whole in found:
                found |= {step.outer, step.inner}
            elif isinstance(step, Fuse) and (step.outer in found or step.inner in found):
                found.add(step.whole)
        return found

    def new_loops(self, names: Sequence[str], is_reduction: bool) -> tuple[Plan, tuple[Loop, ...]]:
        first = len(self.history)
        made = tuple(
            Loop(self.stage, first + n, name, is_reduction) for n, name in enumerate(names)
        )
        return replace(self, history=self.history + made), made

    def with_reduction_of(self, definition: Definition) -> Plan:
        """Gives a plan with no reduction loops those of `definition`, as its innermost loops."""
        plan, added = self.new_loops([axis.name for axis in definition.reduce_axes], True)
        return replace(plan, definition=definition, reduce_axes=added, loops=plan.loops + added)

    def split(self, loop: Loop, size: int, into_parts: bool = False) -> tuple[Plan, Loop, Loop]:
        plan, (outer, inner) = self.new_loops([f"{loop.name}o", f"{loop.name}i"], loop.is_reduction)
        at = self.loops.index(loop)
        plan = replace(
            plan,
            relations=(*self.relations, Split(loop, outer, inner, size, into_parts)),
            loops=(*self.loops[:at], outer, inner, *self.loops[at + 1 :]),
        )
        return plan, outer, inner


def plain_plan(stage: int, definition: Definition) -> Plan:
    plan, axes = Plan(stage, definition).new_loops([axis.name for axis in definition.axes], False)
    return replace(plan, axes=axes, loops=axes).with_reduction_of(definition)
