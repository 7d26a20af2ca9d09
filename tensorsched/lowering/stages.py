"""A root stage, and all that is attached to it, as loops."""

from collections.abc import Mapping, Sequence

from tensorsched.caching import cached_property
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Expr, Read, is_op
from tensorsched.ir.stmt import NOTHING, Stmt, Store, block, loop, when
from tensorsched.ir.walk import postorder, rewrite, substitute
from tensorsched.language.definition import Array, Reduction
from tensorsched.lowering.faults import take_out_checks
from tensorsched.lowering.prefetch import prefetch_for
from tensorsched.lowering.reductions import accumulate, reduction_loops
from tensorsched.lowering.storage import Storage, safe_to_read, storage_for
from tensorsched.schedule.plan import Loop, Split
from tensorsched.schedule.regions import Geometry


class Group:
    """The stages of one nest, consumers first. An `exact` build masks every idle access."""

    def __init__(self, geometries: Mapping[int, Geometry], exact: bool) -> None:
        self.geometries, self.exact = list(geometries.values()), exact
        self.storage: dict[Array, Storage] = {}
        self.computed_at: dict[Loop, list[Geometry]] = {}
        self.stored_at: dict[Loop, list[Array]] = {}
        for geometry in reversed(self.geometries):
            plan, at = geometry.plan, geometry.plan.computed_at
            if at is not None:
                storage = storage_for(geometry, geometries[at.stage].variables[at])
                self.storage.update(dict.fromkeys(plan.definition.outputs, storage))
                self.computed_at.setdefault(at, []).append(geometry)
                self.stored_at.setdefault(plan.stored_at or at, []).extend(plan.definition.outputs)

    def statement(self) -> Stmt:
        return self.loops_of(self.geometries[0]).statement()

    def loops_of(self, geometry: Geometry) -> "StageLoops":
        return StageLoops(self, geometry)

    def element(self, array: Array, indices: Sequence[Expr], mask: Expr | None = None) -> Read:
        """With no `mask`, one that just keeps the read inside the buffer."""
        storage = self.storage.get(array)
        buffer, local = storage.locate(array, indices) if storage else (array, tuple(indices))
        if mask is None:
            is_inside = storage and storage.holds(array, indices)
            mask = TRUE if is_inside else safe_to_read(buffer, local)
        return Read(buffer, local, mask)


class StageLoops:
    """The parts from which one stage's statement is put together."""

    def __init__(self, group: Group, geometry: Geometry) -> None:
        self.group, self.geometry, self.plan = group, geometry, geometry.plan
        self.definition = geometry.plan.definition
        self.position = geometry.position(geometry.values)
        self.indices = [self.position[axis] for axis in self.definition.axes]
        self.storage = group.storage.get(self.definition.outputs[0])
        self.exact = group.exact
        self.leads: Expr = TRUE  # whether this thread is the one to finish a reduction

    def _no_overshoot(self, loops: Sequence[Loop]) -> Expr:
        values, extents = self.geometry.values, self.geometry.extents
        return make.all_of(index.less(values[each], extents[each]) for each in loops)

    @cached_property
    def _split_loops(self) -> list[Loop]:
        return [step.whole for step in self.plan.relations if isinstance(step, Split)]

    @property
    def in_region(self) -> Expr:
        return self._no_overshoot([each for each in self._split_loops if not each.is_reduction])

    @cached_property
    def wanted(self) -> Expr:
        """Whether the loops stand at an element that is to be computed."""
        return self._wanted()

    def _wanted(self) -> Expr:
        inside = self.in_region
        is_new = self.storage.is_new if self.storage else TRUE
        return make.all_of([inside, make.within(self.indices, self.definition.shape), is_new])

    @cached_property
    def counted(self) -> Expr:
        """Whether the loops stand at a term of the reduction."""
        return self._counted()

    def _counted(self) -> Expr:
        if not all(axis.extent for axis in self.definition.reduce_axes):
            return FALSE
        return self._no_overshoot([each for each in self._split_loops if each.is_reduction])

    @cached_property
    def places(self) -> tuple[Read, ...]:
        """Where the current element of each output is stored."""
        return self._places()

    def _places(self) -> tuple[Read, ...]:
        outputs, storage, mask = self.definition.outputs, self.storage, self.wanted
        if storage and storage.is_new is TRUE and not self.exact:
            # Nobody uses what lands in a private buffer's spare room, so whole vectors may.
            buffer, local = storage.locate(outputs[0], self.indices)
            inner = [x for x in self._split_loops if not x.is_reduction and x not in self.plan.axes]
            mask = make.op("and", self._no_overshoot(inner), make.within(local, buffer.shape))
        return tuple(self.group.element(array, self.indices, mask) for array in outputs)

    def lowered(self, exprs: Sequence[Expr], active: Expr) -> tuple[Stmt, tuple[Expr, ...]]:
        """The definition's `exprs` over the loops and buffers, after the report of their faults."""
        exact = self.exact

        def bounded(node: Expr) -> Expr:
            if not isinstance(node, Read) or not isinstance(node.buffer, Array):
                return node
            return Read(node.buffer, node.indices, make.within(node.indices, node.buffer.shape))

        def located(node: Expr) -> Expr:
            if not isinstance(node, Read) or not isinstance(node.buffer, Array):
                return node
            mask = make.op("and", active, node.mask) if exact else None
            element = self.group.element(node.buffer, node.indices, mask)
            return element if exact or self.plan.bound else self._clamped(element)

        if exact:
            exprs = rewrite(exprs, bounded, lambda node: node.reads)
        exprs = rewrite(substitute(exprs, self.position), located, lambda node: node.reads)
        return take_out_checks(exprs, active)

    def _clamped(self, read: Read) -> Read:
        """A mask that divides a tile's unrolled loop, as where rows are joined, is one that no
        test outside the tile can settle. Holding that index inside costs the tile nothing."""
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

    def statement(self) -> Stmt:
        if 0 in self.definition.shape:
            return NOTHING
        if self.definition.reduction:
            return reduction_loops(self, self.definition.reduction)
        results, scan = self.definition.results, self.definition.scan
        if scan:
            axes, step = list[Expr](self.definition.axes), self.definition.axes[scan.axis]
            axes[scan.axis] = index.sub(step, 1)
            previous = [
                make.select(index.less(step, 1), initial, Read(array, tuple(axes)))
                for initial, array in zip(scan.initial, self.definition.outputs, strict=True)
            ]
            results = substitute(results, dict(zip(scan.state, previous, strict=True)))
        faults, values = self.lowered(results, self.wanted)
        body = block([faults, Store(self.places, values, self.plan.streaming)])
        return self.scheduled(self.plan.order, body, self.wanted)

    def accumulate(
        self, reduction: Reduction, inner: Sequence[Loop], totals: tuple[Read, ...]
    ) -> Stmt:
        return accumulate(self, reduction, inner, totals)

    def gather_totals(
        self, reduction: Reduction, tile: Sequence[Loop], totals: tuple[Read, ...]
    ) -> Stmt:
        """Bring in what other threads have of the same totals. Only a GPU's threads have any."""
        return NOTHING

    def bare(self, loops: Sequence[Loop], body: Stmt) -> Stmt:
        """`body` in `loops`, and nothing more."""
        for each in reversed(loops):
            var = self.geometry.variables[each]
            if var.extent > 1:
                body = loop(var, ZERO, index.as_index(var.extent), self.plan.kind(each), body)
        return body

    def scheduled(self, loops: Sequence[Loop], body: Stmt, guard: Expr) -> Stmt:
        """`body` in `loops`, with what is attached, in the iterations where `guard` may hold."""
        group, order, tests = self.group, self.plan.order, {}
        known = self._possible(guard, order[order.index(loops[0]) :]) if loops else TRUE
        entry = known
        for each in loops:
            # A sliding window counts on every iteration, from the first.
            guests = group.computed_at.get(each, ())
            slides = any(g.plan.stored_at not in (None, each) for g in guests)
            if self.plan.kind(each) not in ("unrolled", "vectorized") and not slides:
                test = self._possible(guard, order[order.index(each) + 1 :])
                tests[each] = make.all_of(
                    part for part in make.conjuncts(test) if part not in make.conjuncts(known)
                )
                known = test
        for each in reversed(loops):
            body = self.around(each, body, tests.get(each, TRUE))
        return when(entry, body)

    def around(self, loop: Loop, body: Stmt, test: Expr) -> Stmt:
        """One loop, which runs what is attached to it and then `body`, where `test` holds."""
        group = self.group
        early = [asking for host, asking in self._prefetches if host is loop]
        early += [group.loops_of(g).statement() for g in group.computed_at.get(loop, ())]
        buffers = tuple(group.storage[a].buffers[a] for a in group.stored_at.get(loop, ()))
        return self.bare([loop], when(test, block([*early, body], buffers)))

    def _possible(self, guard: Expr, inner: Sequence[Loop]) -> Expr:
        """False only if `guard` fails in all iterations of the `inner` loops."""
        if guard is FALSE:
            return FALSE
        moving = [self.geometry.variables[each] for each in inner]
        parts = [index.separate(part.args[0], moving) for part in make.conjuncts(guard)]
        return make.all_of(index.nonneg(index.add(outside, inside.hi)) for outside, inside in parts)

    @cached_property
    def _prefetches(self) -> list[tuple[Loop, Stmt]]:
        group = self.group
        wanted = [each for each in self.plan.lookaheads if each.array not in group.storage]
        return [prefetch_for(each, self.geometry, group.geometries) for each in wanted]
