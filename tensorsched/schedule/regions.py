"""Bounds inference: which part of each stage is computed at a time, and by which loop values."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import reduce

from tensorsched.caching import cached_property
from tensorsched.ir import index
from tensorsched.ir.bounds import Span, span
from tensorsched.ir.expr import ZERO, Expr, Var
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.language.definition import Array
from tensorsched.schedule.plan import Fuse, Loop, Plan
from tensorsched.schedule.state import State

Region = tuple[Span, ...]


@dataclass(frozen=True, eq=False)
class Geometry:
    """A plan with its sizes. Loops may overshoot `region`, and that may overhang the tensor."""

    plan: Plan
    region: Region
    extents: Mapping[Loop, int]
    variables: Mapping[Loop, Var]  # of the loops that run
    enclosing: frozenset[Var]

    @cached_property
    def values(self) -> dict[Loop, Expr]:
        """Where each loop stands, those that were split or fused included."""
        return self._values(set())

    def _values(self, sweeping: set[Loop]) -> dict[Loop, Expr]:
        """A loop made up wholly of `sweeping` ones gets its own variable, with no overshoot."""

        def own(loop: Loop) -> Expr:
            sweeping.add(loop)
            return Var(loop.name, self.extents[loop])

        values: dict[Loop, Expr]
        values = {loop: var if var.extent > 1 else ZERO for loop, var in self.variables.items()}
        for step in reversed(self.plan.relations):
            size = self.extents[step.inner]
            if isinstance(step, Fuse) and step.whole in sweeping:
                values[step.outer], values[step.inner] = own(step.outer), own(step.inner)
            elif isinstance(step, Fuse):
                values[step.outer] = index.floordiv(values[step.whole], size)
                values[step.inner] = index.mod(values[step.whole], size)
            elif step.outer in sweeping and step.inner in sweeping:
                values[step.whole] = own(step.whole)
            else:
                values[step.whole] = index.add(
                    index.mul(values[step.outer], size), values[step.inner]
                )
        return values

    def position(self, values: Mapping[Loop, Expr]) -> dict[Var, Expr]:
        """What the definition's axes stand for."""
        plan, definition = self.plan, self.plan.definition
        spatial = zip(definition.axes, plan.axes, self.region, strict=True)
        found = {axis: index.add(part.start, values[loop]) for axis, loop, part in spatial}
        pairs = zip(definition.reduce_axes, plan.reduce_axes, strict=True)
        return found | {axis: values[loop] for axis, loop in pairs}

    def variables_around(self, loop: Loop) -> frozenset[Var]:
        """Those that stand still during one iteration of `loop`."""
        order = self.plan.order
        return self.enclosing.union(self.variables[each] for each in order[: order.index(loop) + 1])

    def accesses(self, arrays: Sequence[Array], still: Set[Var]) -> Iterable[Region]:
        """What each read of `arrays` covers while the variables in `still` keep their values."""
        sweeping = {loop for loop, var in self.variables.items() if var not in still}
        position = self.position(self._values(sweeping))
        for read in reads_in(self.plan.definition.expressions):
            if read.buffer in arrays:
                yield tuple(span(each, still) for each in substitute(read.indices, position))


def cover(accesses: Iterable[Region], shape: Sequence[int]) -> Region:
    """One box around all `accesses`, no larger than the tensor."""
    boxes = [reduce(Span.union, parts) for parts in zip(*accesses, strict=True)]
    return tuple(
        box if box.extent < size else Span(ZERO, size)
        for box, size in zip(boxes, shape, strict=True)
    )


# Lets lowering split a stage's loops further, once their extents are known.
Refine = Callable[[Plan, Mapping[Loop, int]], tuple[Plan, Mapping[Loop, int]]]


def infer(state: State, root: int, refine: Refine | None = None) -> dict[int, Geometry]:
    """The geometry of a root stage and of all that is attached to it, consumers first."""
    found: dict[int, Geometry] = {}
    threads: set[Var] = set()
    for stage in reversed(state.in_order([root], set(state.inside(root)))):
        plan = state.plans[stage]
        definition = plan.definition
        region = tuple(Span(ZERO, size) for size in definition.shape)
        enclosing: frozenset[Var] = frozenset()
        if plan.computed_at:
            enclosing = found[plan.computed_at.stage].variables_around(plan.computed_at)
            if plan.is_shared:  # it holds what any thread of the block reads
                enclosing -= threads
            accesses = [
                access
                for consumer in state.consumers(stage)
                for access in found[consumer].accesses(definition.outputs, enclosing)
            ]
            whole = definition.scan.axis if definition.scan else None
            needed = cover(accesses, definition.shape)
            region = tuple(region[n] if n == whole else part for n, part in enumerate(needed))
        extents: Mapping[Loop, int] = plan.extents([part.extent for part in region])
        if refine:
            plan, extents = refine(plan, extents)
        variables = {loop: Var(loop.name, extents[loop]) for loop in plan.order}
        threads.update(variables[loop] for loop in plan.on_threads)
        found[stage] = Geometry(plan, region, extents, variables, enclosing)
    return found


def extents_of(state: State, stage: int) -> Mapping[Loop, int]:
    plan = state.plans[stage]
    if plan.computed_at is None:
        return plan.extents(plan.definition.shape)
    return infer(state, state.root_of(stage))[stage].extents
