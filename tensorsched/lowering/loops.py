"""What every kind of stage is lowered from: its guards, its accesses and its scheduled loops."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorsched.caching import cached_property
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Expr, Read, is_op
from tensorsched.ir.stmt import Stmt, block, loop, when
from tensorsched.ir.walk import postorder, rewrite, substitute
from tensorsched.language.definition import Array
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
        return [step.whole for step in self.plan.relations if isinstance(step, Split)]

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
        return make.all_of([inside, make.within(self.indices, self.definition.shape), is_new])

    def _term_guard(self) -> Expr:
        if not all(axis.extent for axis in self.definition.reduce_axes):
            return FALSE
        return self._no_overshoot([each for each in self._split_loops if each.is_reduction])

    def _places(self) -> tuple[Read, ...]:
        outputs, storage, mask = self.definition.outputs, self.storage, self.element_guard
        if storage and storage.is_new is TRUE and not self.masks_unused_accesses:
            # No value in the padding of an attached stage's buffer is ever used. So the mask need
            # only keep the store inside the buffer, and the last vector can be stored whole.
            buffer, local = storage.locate(outputs[0], self.indices)
            inner = [x for x in self._split_loops if not x.is_reduction and x not in self.plan.axes]
            mask = make.op("and", self._no_overshoot(inner), make.within(local, buffer.shape))
        return tuple(self.nest.element(array, self.indices, mask) for array in outputs)

    def lowered(self, exprs: Sequence[Expr], active: Expr) -> tuple[Stmt, tuple[Expr, ...]]:
        """Rewrites the definition's `exprs` in terms of loop variables and buffers.

        Their values are used where `active` holds. The statement reports any bad index in them.
        """
        masks_unused = self.masks_unused_accesses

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
        unrolled copies, so it cannot be hoisted out of the tile. A clamped index needs no mask.
        """
        if read.mask is TRUE or not read.buffer.size:
            return read
        kinds = {var: self.plan.kind(each) for each, var in self.geometry.variables.items()}
        unrolled = {var for var, kind in kinds.items() if kind == "unrolled"}
        indices = list(read.indices)
        for n, (x, size) in enumerate(zip(read.indices, read.buffer.shape, strict=True)):
            divided = {v for node in postorder([x]) if is_op(node, "floordiv") for v in node.vars}
            if divided & unrolled and all(kinds.get(var) != "vectorized" for var in x.vars):
                indices[n] = index.minimum(index.maximum(x, ZERO), index.as_index(size - 1))
        if tuple(indices) == read.indices:
            return read
        return Read(read.buffer, tuple(indices), safe_to_read(read.buffer, indices))

    def plain_loops(self, loops: Sequence[Loop], body: Stmt) -> Stmt:
        """`body` inside `loops`, with no guards and no attached stages."""
        for each in reversed(loops):
            var = self.geometry.variables[each]
            if var.extent > 1:
                body = loop(var, ZERO, index.as_index(var.extent), self.plan.kind(each), body)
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
        return make.all_of(index.nonneg(index.add(outside, inside.hi)) for outside, inside in parts)

    @cached_property
    def _prefetches(self) -> list[tuple[Loop, Stmt]]:
        requests = [each for each in self.plan.lookaheads if each.array not in self.nest.storage]
        return [prefetch_for(each, self.geometry, self.nest.geometries) for each in requests]
