"""Bounds inference: how much of an attached stage one iteration of its consumer's loop needs.

A stage that is computed at a loop only has to make the elements that are read inside that loop.
With `C[i] = P[i] + P[i + 2]`, `i` split by 8, and `P` computed at the outer loop `io`, an iteration
reads `P` from `io * 8` to `io * 8 + 9`. That region gives `P` its buffer and its loop:

    for io in range(4):
      P: float32[10]
      for i in range(10):
        P[i] = A[io * 8 + i] * 2.0
      for ii in range(8):
        C[io * 8 + ii] = P[ii] + P[ii + 2]

Stages are visited consumers first. The loops outside the attachment are held fixed and those inside
it range freely, and `ir.bounds.span` gives each index a symbolic start and a constant extent.

A region is one box around all the reads, so it may hold elements that nothing reads, as between two
distant reads or beside a diagonal. An index from unbounded data needs its whole dimension. So does
a scan's own axis, since each element depends on all those before it. An index with a clamp or a
mirror needs little more than its interior does, as `ir.borders` explains.

A reduction over `k <= i` needs only the first part of each row. The region then has a `stop` that
moves with the outer loops, and nothing from there on is computed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, reduce

from tensorsched.caching import cached_property
from tensorsched.ir import index
from tensorsched.ir.borders import has_data, interior, steady_span, without_data
from tensorsched.ir.bounds import Span, is_shorter, span
from tensorsched.ir.expr import ZERO, Expr, Var
from tensorsched.ir.extents import is_fixed, most, typical
from tensorsched.ir.inequalities import bound
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.language.definition import Array
from tensorsched.language.ranges import stop_of
from tensorsched.schedule.plan import Fuse, Loop, Plan, Split
from tensorsched.schedule.state import State

_SHORT_AXIS = 64

Region = tuple[Span, ...]
# For each index of a read, two spans that both cover it: a steady one and the tightest one.
Access = tuple[tuple[Span, Span], ...]


@dataclass(frozen=True)
class Window:
    """A region that moves by `advance` along one dimension, or not at all, as `step` counts.

    It moves by whole tiles of `unit` rows, which the stage unrolls.
    """

    step: Var
    dimension: int | None = None
    advance: int = 0
    unit: int = 1


@dataclass(frozen=True, eq=False)
class Geometry:
    """A plan with its sizes.

    The loops may count past the end of `region`, and `region` may reach outside the tensor.
    Lowering masks both.
    """

    plan: Plan
    region: Region
    extents: Mapping[Loop, int]
    variables: Mapping[Loop, Var]  # Only the loops that are not split or fused have one.
    enclosing: frozenset[Var]  # The variables of other stages' loops around this one.
    step: Var | None = None  # That of the loop at which the stage is computed.

    @cached_property
    def window(self) -> Window | None:
        """How the region slides, if the stage is stored further out than it is computed.

        It must stand still, or move along one dimension, forwards, by a constant step that is
        shorter than itself. Otherwise each iteration computes its whole region.
        """
        plan, region, step = self.plan, self.region, self.step
        if plan.stored_at in (None, plan.computed_at) or step is None or not step.hi:
            return None
        if any(part.stop for part in region):  # An earlier iteration may have stopped short.
            return None
        moving = [n for n, part in enumerate(region) if step in part.start.vars]
        if not moving:
            return Window(step)
        n = moving[0]
        advance = index.stride(region[n].start, step)
        if len(moving) > 1 or advance is None or not is_fixed(region[n].extent):
            return None
        # A ring along the lanes would break vectors apart.
        is_last = n == len(region) - 1 and plan.vector_loop is not None
        if is_last or plan.vector_axis is plan.definition.axes[n]:
            return None
        splits = (x for x in plan.relations if isinstance(x, Split) and x.whole is plan.axes[n])
        unit = next((self.extents[x.inner] for x in splits if plan.kind(x.inner) == "unrolled"), 1)
        unit = 1 if advance % unit else unit
        return Window(step, n, advance, unit) if 0 < advance < region[n].extent else None

    @cached_property
    def values(self) -> dict[Loop, Expr]:
        """Each loop's value in terms of `variables`, for split and fused loops too."""
        return self._values(set())

    def _values(self, free: set[Loop]) -> dict[Loop, Expr]:
        """If all the parts of a loop are `free`, the loop gets one fresh variable in their place.

        That variable has the loop's true extent, so a split that does not divide adds nothing to
        the region.
        """

        def own(loop: Loop) -> Expr:
            free.add(loop)
            return Var(loop.name, self.extents[loop])

        values: dict[Loop, Expr]
        values = {loop: var if var.hi else ZERO for loop, var in self.variables.items()}
        for step in reversed(self.plan.relations):
            size = self.extents[step.inner]
            if isinstance(step, Fuse) and step.whole in free:
                values[step.outer], values[step.inner] = own(step.outer), own(step.inner)
            elif isinstance(step, Fuse):
                values[step.outer] = index.floordiv(values[step.whole], size)
                values[step.inner] = index.mod(values[step.whole], size)
            elif step.outer in free and step.inner in free:
                values[step.whole] = own(step.whole)
            else:
                values[step.whole] = index.add(
                    index.mul(values[step.outer], size), values[step.inner]
                )
        return values

    def position(self, values: Mapping[Loop, Expr]) -> dict[Var, Expr]:
        """The value of each of the definition's axes, given those of the loops."""
        plan, definition = self.plan, self.plan.definition
        spatial = zip(definition.axes, plan.axes, self.region, strict=True)
        found = {axis: index.add(part.start, values[loop]) for axis, loop, part in spatial}
        pairs = zip(definition.reduce_axes, plan.reduce_axes, strict=True)
        return found | {axis: values[loop] for axis, loop in pairs}

    def variables_around(self, loop: Loop) -> frozenset[Var]:
        """The variables that are fixed during one iteration of `loop`."""
        order = self.plan.order
        return self.enclosing.union(self.variables[each] for each in order[: order.index(loop) + 1])

    def accesses(self, arrays: Sequence[Array], fixed: Set[Var]) -> Iterable[Access]:
        """What each read of `arrays` covers while the variables in `fixed` keep their values."""
        free = {loop for loop, var in self.variables.items() if var not in fixed}
        position = self.position(self._values(free))
        definition = self.plan.definition
        # A read in a reduction's results is needed wherever the terms end.
        finishing = reads_in(definition.results) if definition.reduction else ()
        spans_of = cache(lambda x: self._spans(x, position, fixed))  # A stencil repeats indices.
        for read in reads_in(definition.expressions):
            if read.buffer in arrays:
                spans = map(spans_of, read.indices)
                stops = (self._stop(x, position, fixed, read in finishing) for x in read.indices)
                yield tuple(
                    (replace(steady, stop=stop), replace(tight, stop=stop))
                    for (steady, tight), stop in zip(spans, stops, strict=True)
                )

    def _spans(
        self, place: Expr, position: Mapping[Var, Expr], fixed: Set[Var]
    ) -> tuple[Span, Span]:
        (expr,) = substitute([place], position)
        tight = span(expr, fixed)
        if has_data(expr):
            tight = _shorter(tight, span(expr := without_data(expr), fixed))
        if interior(expr) is expr:
            return tight, tight
        # The loops may count past the tensor's ends, but what is read there is never used.
        axes = [axis for axis in self.plan.definition.axes if axis in place.vars]
        inside = [x for a in axes for x in (position[a], index.sub(a.extent - 1, position[a]))]
        return steady_span(expr, fixed, inside), tight

    def _stop(
        self, place: Expr, position: Mapping[Var, Expr], fixed: Set[Var], is_finishing: bool
    ) -> Expr | None:
        """If `place` is an axis of which only a first part is needed, where that part ends."""
        definition = self.plan.definition
        if not isinstance(place, Var):
            return None
        if place in definition.axes:
            return (
                self.region[definition.axes.index(place)].stop if fixed >= self.enclosing else None
            )
        stop = (
            None
            if is_finishing or not definition.reduction
            else stop_of(definition.reduction, place)
        )
        if stop is None or stop.reads:
            return None
        return bound(substitute([stop], position)[0], upper=True, fixed=fixed)


def cover(accesses: Iterable[Access], shape: Sequence[int]) -> Region:
    """One box around all `accesses`, no larger than the tensor."""
    boxes = [_shorter_union(*zip(*parts, strict=True)) for parts in zip(*accesses, strict=True)]
    return tuple(
        box if _saves_work(box.extent, size) else Span(ZERO, size, box.stop)
        for box, size in zip(boxes, shape, strict=True)
    )


def _saves_work(extent: int, size: int) -> bool:
    """A short, fixed axis may be unrolled, so it must not get an extent that sizes can stretch."""
    is_short = is_fixed(size) and size <= _SHORT_AXIS
    return is_shorter(extent, size) and not (is_short and most(extent) > size)


def _shorter_union(steady: Sequence[Span], tight: Sequence[Span]) -> Span:
    union = reduce(Span.union, steady)
    return union if steady == tight else _shorter(union, reduce(Span.union, tight))


def _shorter(first: Span, second: Span) -> Span:
    return first if typical(first.extent) <= typical(second.extent) else second


# Lets lowering split a stage's loops further, once their extents are known.
Refine = Callable[[Plan, Mapping[Loop, int]], tuple[Plan, Mapping[Loop, int]]]


def infer(state: State, root: int, refine: Refine | None = None) -> dict[int, Geometry]:
    """The geometry of a root stage and of all that is attached to it, consumers first."""
    found: dict[int, Geometry] = {}
    threads: set[Var] = set()
    taken: set[str] = set()
    for stage in reversed(state.in_order([root], set(state.inside(root)))):
        plan = state.plans[stage]
        # The rules ask after each stage of a nest in turn, so what has not changed is kept.
        around = [*state.consumers(stage), plan.computed_at.stage] if plan.computed_at else []
        key = plan, *(found[each] for each in around)
        if not (refine or plan.is_shared) and (known := state.geometries.get(key)):
            found[stage] = known
            threads.update(known.variables[loop] for loop in plan.on_threads)
            taken.update(var.name for var in known.variables.values())
            continue
        definition = plan.definition
        region = tuple(Span(ZERO, size) for size in definition.shape)
        enclosing: frozenset[Var] = frozenset()
        step = None
        if plan.computed_at:
            step = found[plan.computed_at.stage].variables[plan.computed_at]
            enclosing = found[plan.computed_at.stage].variables_around(plan.computed_at)
            if plan.is_shared:  # It must hold what any thread of the block reads.
                enclosing -= threads
            accesses = [
                access
                for consumer in state.consumers(stage)
                for access in found[consumer].accesses(definition.outputs, enclosing)
            ]
            whole = definition.kind.scan_axis
            needed = cover(accesses, definition.shape)
            region = tuple(region[n] if n == whole else part for n, part in enumerate(needed))
            if plan.stored_at:
                region = _in_whole_tiles(plan, region, step)
        extents: Mapping[Loop, int] = plan.extents([part.extent for part in region])
        if refine:
            plan, extents = refine(plan, extents)
        # A loop is unrolled as far as it can ever run.
        trips = {x: most(n) if plan.kind(x) == "unrolled" else n for x, n in extents.items()}
        variables = {x: Var(_fresh_name(x, plan, taken), trips[x]) for x in plan.order}
        threads.update(variables[loop] for loop in plan.on_threads)
        found[stage] = Geometry(plan, region, extents, variables, enclosing, step)
        if not refine:
            state.geometries[key] = found[stage]
    return found


def _in_whole_tiles(plan: Plan, region: Region, step: Var) -> Region:
    """Lengthens a sliding window at its start, so that no tile has both old rows and new ones."""
    extents = plan.extents([part.extent for part in region])
    window = Geometry(plan, region, extents, {}, frozenset(), step).window
    if window is None or (n := window.dimension) is None:
        return region
    extra = -region[n].extent % window.unit
    longer = Span(index.sub(region[n].start, extra), region[n].extent + extra)
    return (*region[:n], longer, *region[n + 1 :])


def _fresh_name(loop: Loop, plan: Plan, taken: set[str]) -> str:
    """A name that no other loop of the nest has. The loop `i` of a stage `P` may become `P.i`."""
    name = f"{plan.definition.name}.{loop.name}" if loop.name in taken else loop.name
    if name in taken:
        name += f".n{len(taken)}"
    taken.add(name)
    return name


def extents_of(state: State, stage: int) -> Mapping[Loop, int]:
    plan = state.plans[stage]
    if plan.computed_at is None:
        return plan.extents(plan.definition.shape)
    return infer(state, state.root_of(stage))[stage].extents
