"""What every kind of stage is lowered from: its guards, its accesses and its scheduled loops."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from tensorsched.caching import cached_property
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Expr, Read, Var, is_op
from tensorsched.ir.extents import as_extent, is_fixed, larger
from tensorsched.ir.inequalities import bound
from tensorsched.ir.stmt import Stmt, block, loop, when
from tensorsched.ir.walk import postorder, reads_in, rewrite, substitute
from tensorsched.language.definition import Array
from tensorsched.language.ranges import is_unbounded, range_tests, stop_of
from tensorsched.lowering.faults import take_out_checks
from tensorsched.lowering.nest import NestLayout
from tensorsched.lowering.prefetch import prefetch_for
from tensorsched.lowering.storage import safe_to_read
from tensorsched.schedule.plan import Loop, Split
from tensorsched.schedule.regions import Geometry


class LoopBuilder(ABC):
    """Builds the parts of one stage's statement. A subclass puts them together."""

    def __init__(self, nest: NestLayout, geometry: Geometry) -> None:
        self.nest, self.geometry, self.plan = nest, geometry, geometry.plan
        self.definition = geometry.plan.definition
        self.position = geometry.position(geometry.values)
        self.indices = [self.position[axis] for axis in self.definition.axes]
        self.storage = nest.storage.get(self.definition.outputs[0])
        # Usually an access whose value is unused may go anywhere inside its buffer.
        self.masks_unused_accesses = nest.checked
        # Where a GPU's threads reduce together, only their leader stores the result.
        self.is_leader: Expr = TRUE

    @abstractmethod
    def statement(self) -> Stmt:
        """The whole stage, with all that is attached to it."""

    def attached_statement(self, geometry: Geometry) -> Stmt:
        return type(self)(self.nest, geometry).statement()

    def _no_overshoot(self, loops: Sequence[Loop]) -> Expr:
        """When a split does not divide a loop, its two parts count past that loop's end."""
        values, extents = self.geometry.values, self.geometry.extents
        return make.all_of(index.less(values[each], extents[each]) for each in loops)

    @cached_property
    def _split_loops(self) -> list[Loop]:
        """The loops that may count past their end. One that is unrolled runs to its bound."""
        longer = [
            x for x, v in self.geometry.variables.items() if v.extent != self.geometry.extents[x]
        ]
        return [*(step.whole for step in self.plan.relations if isinstance(step, Split)), *longer]

    @property
    def in_region(self) -> Expr:
        return self._no_overshoot([each for each in self._split_loops if not each.is_reduction])

    # A subclass overrides the methods behind these three attributes. Reading a cached attribute
    # through `super()` would store the base class's value for good.

    @cached_property
    def element_guard(self) -> Expr:
        """True where the loops stand at an element that is to be computed."""
        return self._element_guard()

    @cached_property
    def term_guard(self) -> Expr:
        """True where the loops stand at a term of the reduction."""
        return self._term_guard()

    @cached_property
    def places(self) -> tuple[Read, ...]:
        """Where the current element of each output is stored, with the store's mask."""
        return self._places()

    def _element_guard(self) -> Expr:
        inside = self.in_region
        is_new = self.storage.is_new if self.storage else TRUE
        pairs = zip(self.indices, self.geometry.region, strict=True)
        is_needed = [index.less(position, part.stop) for position, part in pairs if part.stop]
        in_tensor = make.within(self.indices, self.definition.shape)
        return make.all_of([inside, in_tensor, is_new, *is_needed])

    def _term_guard(self) -> Expr:
        reduction, values = self.definition.reduction, self.geometry.values
        if reduction is None:
            return TRUE
        # The loops over an empty axis run once, so that the totals are stored.
        roots = dict(zip(self.plan.reduce_axes, reduction.axes, strict=True))
        parts = [each for each in self._split_loops if each.is_reduction]
        tests = [
            index.less(values[x], roots[x].extent if x in roots else self.geometry.extents[x])
            for x in (*parts, *roots)
            if x not in roots or not is_unbounded(roots[x])
        ]
        # What an attached stage holds is not there yet when a loop around it is tested.
        in_range = [x for x in range_tests(reduction) if not self._reads_attached(x)]
        return make.all_of([*tests, *self._lowered_range(in_range)])

    def _reads_attached(self, expr: Expr) -> bool:
        return any(read.buffer in self.nest.storage for read in reads_in([expr]))

    @cached_property
    def trips(self) -> Mapping[Loop, int]:
        """How often each loop runs. That is its extent, unless its range comes from data."""
        reduction = self.definition.reduction
        extents = {loop: var.extent for loop, var in self.geometry.variables.items()}
        if reduction is None or not any(map(is_unbounded, reduction.axes)):
            return extents
        terms = [axis.extent for axis in reduction.axes]
        for n, axis in enumerate(reduction.axes):
            if is_unbounded(axis) and (stop := stop_of(reduction, axis)):
                terms[n] = as_extent(self._lowered_range([stop])[0])
        pairs = zip(self.plan.reduce_axes, reduction.axes, strict=True)
        endless = {loop for loop, axis in pairs if is_unbounded(axis)}
        for step in self.plan.relations:
            endless |= {step.outer} if step.whole in endless else set()
        found = self.plan.extents([part.extent for part in self.geometry.region], terms)
        return {x: found[x] if x in endless else n for x, n in extents.items()}

    def _places(self) -> tuple[Read, ...]:
        outputs, storage, mask = self.definition.outputs, self.storage, self.element_guard
        if storage and not self.masks_unused_accesses:
            # No value in the padding of an attached stage's buffer is ever used. So the mask need
            # only keep the store inside the buffer, and the last vector can be stored whole.
            buffer, local = storage.locate(outputs[0], self.indices)
            inner = [x for x in self._split_loops if not x.is_reduction and x not in self.plan.axes]
            mask = make.op("and", self._no_overshoot(inner), make.within(local, buffer.shape))
            if storage.ring is not None:  # A row past the region's end would overwrite a live one.
                rows = self._no_overshoot([self.plan.axes[storage.ring]])
                mask = make.all_of([mask, rows, storage.is_new])
            elif storage.is_new is not TRUE:
                mask = self.element_guard
        return tuple(self.nest.element(array, self.indices, mask) for array in outputs)

    def lowered(self, exprs: Sequence[Expr], active: Expr) -> tuple[Stmt, tuple[Expr, ...]]:
        """Rewrites the definition's `exprs` in terms of loop variables and buffers.

        Their values are used where `active` holds. The statement reports any bad index in them.
        """
        return self._lowered(exprs, active, self.masks_unused_accesses)

    def _lowered_range(self, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        """A range is worked out wherever the loops stand, past the last element too."""
        return self._lowered(exprs, TRUE, masks_unused=False)[1]

    def _lowered(
        self, exprs: Sequence[Expr], active: Expr, masks_unused: bool
    ) -> tuple[Stmt, tuple[Expr, ...]]:
        def bounded(node: Expr) -> Expr:
            if not isinstance(node, Read) or not isinstance(node.buffer, Array):
                return node
            return Read(node.buffer, node.indices, make.within(node.indices, node.buffer.shape))

        def located(node: Expr) -> Expr:
            if not isinstance(node, Read) or not isinstance(node.buffer, Array):
                return node
            mask = make.op("and", active, node.mask) if masks_unused else None
            element = self.nest.element(node.buffer, node.indices, mask)
            return element if masks_unused or self.plan.bound else self._clamped(element)

        if masks_unused:
            exprs = rewrite(exprs, bounded, lambda node: node.reads)
        exprs = rewrite(substitute(exprs, self.position), located, lambda node: node.reads)
        return take_out_checks(exprs, active)

    def _clamped(self, read: Read) -> Read:
        """Clamps an index into range where that is cheaper than masking the read.

        When two row loops are fused, one tile can span two rows. Its mask then differs between the
        unrolled copies, so it cannot be hoisted out of the tile. The same goes for the last tile
        along a symbolic extent, which may have any number of rows. A clamped index needs no mask.
        """
        if read.mask is TRUE or not read.buffer.size:
            return read
        kinds = {var: self.plan.kind(each) for each, var in self.geometry.variables.items()}
        unrolled = {var for var, kind in kinds.items() if kind == "unrolled"}
        spatial = {var for each, var in self.geometry.variables.items() if not each.is_reduction}
        rows = unrolled & spatial if self.definition.reduction else set()
        indices = list(read.indices)
        for n, (x, size) in enumerate(zip(read.indices, read.buffer.shape, strict=True)):
            divided = {v for node in postorder([x]) if is_op(node, "floordiv") for v in node.vars}
            is_ragged = not is_fixed(size) and x.vars & rows and not x.reads
            if (divided & unrolled or is_ragged) and all(
                kinds.get(v) != "vectorized" for v in x.vars
            ):
                indices[n] = index.minimum(index.maximum(x, ZERO), larger(size - 1, 0))
        if tuple(indices) == read.indices:
            return read
        return Read(read.buffer, tuple(indices), safe_to_read(read.buffer, indices))

    def plain_loops(self, loops: Sequence[Loop], body: Stmt) -> Stmt:
        """`body` inside `loops`, with no guards and no attached stages."""
        for each in reversed(loops):
            var = self.geometry.variables[each]
            if var.hi:
                body = loop(var, ZERO, index.as_index(self.trips[each]), self.plan.kind(each), body)
        return body

    def scheduled_loops(self, loops: Sequence[Loop], body: Stmt, guard: Expr) -> Stmt:
        """`body` inside `loops`, with their attached stages and prefetches.

        An iteration is skipped if `guard` is false throughout it.
        """
        order, tests = self.plan.order, {}
        known = self._may_hold(guard, order[order.index(loops[0]) :]) if loops else TRUE
        entry = known
        for each in loops:
            # A sliding window reuses what earlier iterations computed, so none may be skipped.
            attached = self.nest.computed_at.get(each, ())
            slides = any(other.plan.stored_at not in (None, each) for other in attached)
            if self.plan.kind(each) not in ("unrolled", "vectorized") and not slides:
                test = self._may_hold(guard, order[order.index(each) + 1 :])
                tests[each] = make.all_of(
                    part for part in make.conjuncts(test) if part not in make.conjuncts(known)
                )
                known = test
        for each in reversed(loops):
            body = self.scheduled_loop(each, body, tests.get(each, TRUE))
        return when(entry, body)

    def scheduled_loop(self, loop: Loop, body: Stmt, test: Expr) -> Stmt:
        """One loop. Where `test` holds, an iteration runs what is attached and then `body`."""
        nest = self.nest
        before = [prefetch for at, prefetch in self._prefetches if at is loop]
        before += map(self.attached_statement, nest.computed_at.get(loop, ()))
        buffers = tuple(nest.storage[a].buffers[a] for a in nest.stored_at.get(loop, ()))
        return self.plain_loops([loop], when(test, block([*before, body], buffers)))

    def _may_hold(self, guard: Expr, inner: Sequence[Loop]) -> Expr:
        """A test that is false only if `guard` fails in all iterations of the `inner` loops."""
        if guard is FALSE:
            return FALSE
        moving = [self.geometry.variables[each] for each in inner]
        parts = [index.separate(part.args[0], moving) for part in make.conjuncts(guard)]
        return make.all_of(index.nonneg(index.add(x, _highest(y, moving))) for x, y in parts)

    @cached_property
    def _prefetches(self) -> list[tuple[Loop, Stmt]]:
        requests = [each for each in self.plan.lookaheads if each.array not in self.nest.storage]
        return [prefetch_for(each, self.geometry, self.nest.geometries) for each in requests]


def _highest(expr: Expr, moving: Sequence[Var]) -> Expr | int:
    return bound(expr, upper=True, fixed=expr.vars.difference(moving)) if expr.sizes else expr.hi
