"""All the plans of a schedule, with indexes so that a step costs only as much as it touches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.borders import wraps_as_choices
from tensorsched.ir.expr import Buffer, Expr, SizeVar, is_op
from tensorsched.ir.extents import as_extent, sizes_in
from tensorsched.ir.printer import quote
from tensorsched.ir.walk import rewrite
from tensorsched.language.definition import Array, Definition, copy_of, definitions_of
from tensorsched.language.interpret import fault_of
from tensorsched.language.resizing import Resizer
from tensorsched.schedule.plan import Loop, Plan, plain_plan

# For some sizes, each given by its name, the least and the most that it may be.
Ranges = Mapping[str, tuple[int, int]]


class State:
    """Stages and tensors are known by their numbers, which depend on structure alone.

    Steps rewrite definitions, so `Array.producer` goes out of date. Use `producers` here.
    """

    def __init__(self, outputs: Sequence[Array]) -> None:
        self.outputs = dict.fromkeys(outputs)
        self.plans: dict[int, Plan] = {}
        self.stage_names: list[str] = []
        self.arrays: list[Array] = []
        self.array_numbers: dict[Array, int] = {}
        self.producers: dict[Array, int] = {}
        self.readers: defaultdict[Array, set[int]] = defaultdict(set)
        self.attached: defaultdict[Loop, set[int]] = defaultdict(set)
        # Each index error's message and its code, from 1. In a schedule, the last operand of a
        # `checked` node is that code, in place of the axis.
        self.faults: dict[str, int] = {}
        self.trace: list[list[Any]] = []
        # What became of each stage or loop that is gone, for error messages.
        self.removal_notes: dict[int | Loop, str] = {}
        # Each version's ranges of sizes, and the state that it is scheduled in.
        self.versions: list[tuple[Ranges, State]] = []
        self.is_version = False
        # In a resized state, what became of each array that the user holds.
        self.resized_arrays: dict[Buffer, Array] = {}
        # What `regions.infer` has found, by a plan and the geometries that it depends on.
        self.geometries: dict[tuple[object, ...], Any] = {}
        self._journal: list[tuple[int, Plan | None]] = []
        self._depth = 0
        for definition in definitions_of(outputs):
            self.add(self._with_numbered_faults(definition).map_expressions(wraps_as_choices))
        self._journal.clear()
        # In an order that depends on structure alone, since a trace knows them by number.
        self.sizes = sizes_in(x for plan in self.plans.values() for x in plan.definition.sizes)

    def resized(self, values: Mapping[SizeVar, int]) -> "State":
        """A copy with other sizes and an empty trace. Stages, loops and tensors keep their numbers.

        A stage is left out if nothing reads it at the new sizes.
        """
        new, resizer = State([]), Resizer(values)
        definitions = {n: resizer.definition(self.plans[n].definition) for n in self.stages()}
        new.outputs = dict.fromkeys(map(resizer.array, self.outputs))
        new.arrays, new.stage_names = [*map(resizer.array, self.arrays)], [*self.stage_names]
        new.array_numbers = {array: n for n, array in enumerate(new.arrays)}
        new.producers = {resizer.array(array): n for array, n in self.producers.items()}
        new.sizes = sizes_in(map(resizer.extent, map(as_extent, self.sizes)))
        new.faults, new.removal_notes = self.faults, dict(self.removal_notes)
        earlier = {old: resizer.array(array) for old, array in self.resized_arrays.items()}
        new.resized_arrays = resizer.arrays | earlier
        for stage, definition in reversed(definitions.items()):
            plan = self.plans[stage]
            if any(array in new.outputs or new.readers[array] for array in definition.outputs):
                ahead = tuple(replace(x, array=resizer.array(x.array)) for x in plan.lookaheads)
                new._set(stage, replace(plan, definition=definition, lookaheads=ahead))
            else:
                new.removal_notes[stage] = "is not read at these sizes"
        return new

    def _with_numbered_faults(self, definition: Definition) -> Definition:
        written = definition.update.base.name if definition.update else definition.name

        def number(node: Expr) -> Expr:
            if not is_op(node, "checked"):
                return node
            code = self.faults.setdefault(fault_of(node, written), len(self.faults) + 1)
            return make.op("checked", *node.args[:3], index.as_index(code))

        return definition.map_expressions(lambda exprs: rewrite(exprs, number))

    def add(self, definition: Definition) -> Plan:
        """An update gets a stage of its own that fills its buffer first, called its *start*.

        That stage copies the base. It can be scheduled, and the base can be inlined into it.
        """
        if definition.update and isinstance(base := definition.update.base, Array):
            start = self.add(copy_of(base, f"{definition.name}.start"))
            definition = definition.with_base(start.definition.outputs[0])
        if len(self.stage_names) >= 4 * limits.STAGES:
            raise ScheduleError(f"a schedule may have {4 * limits.STAGES:,} stages. Add fewer.")
        plan = plain_plan(len(self.stage_names), definition)
        self.stage_names.append(definition.name)
        for array in (*definition.inputs, *definition.outputs):
            if self.array_numbers.setdefault(array, len(self.arrays)) == len(self.arrays):
                self.arrays.append(array)
        self.producers.update(dict.fromkeys(definition.outputs, plan.stage))
        self.put(plan)
        return plan

    def put(self, plan: Plan) -> None:
        self._journal.append((plan.stage, self.plans.get(plan.stage)))
        self._set(plan.stage, plan)

    def remove(self, stage: int, note: str) -> None:
        self._journal.append((stage, self.plans[stage]))
        self._set(stage, None)
        self.removal_notes[stage] = note

    def _set(self, stage: int, plan: Plan | None) -> None:
        if old := self.plans.pop(stage, None):
            for array in old.definition.inputs:
                self.readers[array].discard(stage)
            if old.computed_at:
                self.attached[old.computed_at].discard(stage)
        if plan:
            self.plans[stage] = plan
            for array in plan.definition.inputs:
                self.readers[array].add(stage)
            if plan.computed_at:
                self.attached[plan.computed_at].add(stage)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the changes made inside, if they end in an error."""
        sizes = len(self._journal), len(self.stage_names), len(self.arrays), len(self.trace)
        changes, stages, arrays, steps = sizes
        self._depth += 1
        try:
            yield
        except BaseException:
            for stage, plan in reversed(self._journal[changes:]):
                self._set(stage, plan)
            for array in self.arrays[arrays:]:
                del self.array_numbers[array], self.producers[array]
            del self._journal[changes:], self.stage_names[stages:]
            del self.arrays[arrays:], self.trace[steps:]
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                self._journal.clear()

    def finish_step(self) -> list[int]:
        """Drops the stages that nothing reads any more, and returns those that have changed."""
        for stage, old in self._journal:  # Removing a stage adds to the journal.
            new = self.plans.get(stage)
            if old is None or (new and new.definition is old.definition):
                continue
            for source in self.sources(old):
                if source in self.plans and not (self.consumers(source) or self.is_output(source)):
                    self.remove(source, "is no longer read by any stage")
        for stage, old in self._journal:
            kept = self.plans[stage].loops if stage in self.plans else ()
            for loop in old.loops if old else ():
                if loop not in kept and (attached := self.attached.get(loop)):
                    raise ScheduleError(
                        f"this step removes {self.describe(loop)}, which holds "
                        f"{quote(self.stage_names[min(attached)])}. Take it before compute_at."
                    )
        return [stage for stage in dict(self._journal) if stage in self.plans]

    def is_output(self, stage: int) -> bool:
        return any(array in self.outputs for array in self.plans[stage].definition.outputs)

    def update_started_by(self, stage: int) -> int | None:
        """If the stage is the start of an update, that update."""
        array = self.plans[stage].definition.outputs[0]
        reader = next(iter(self.readers[array]), None)  # A start has no other.
        update = None if reader is None else self.plans[reader].definition.update
        return reader if update and update.base is array else None

    def is_written_in_place(self, stage: int) -> bool:
        """Whether it is an update or a start. The two share one buffer, which is always whole."""
        return (
            bool(self.plans[stage].definition.update) or self.update_started_by(stage) is not None
        )

    def consumers(self, stage: int) -> list[int]:
        arrays = self.plans[stage].definition.outputs
        return sorted({reader for array in arrays for reader in self.readers[array]})

    def sources(self, plan: Plan) -> list[int]:
        """The stages that `plan` reads."""
        return [self.producers[a] for a in plan.definition.inputs if a in self.producers]

    def enclosing(self, stage: int) -> list[Loop]:
        """The loops of other stages that run around this one, outermost first."""
        return self.around(self.plans[stage].computed_at)

    def around(self, loop: Loop | None) -> list[Loop]:
        """`loop` and all the loops outside it, outermost first."""
        found: list[Loop] = []
        while loop is not None:
            parent = self.plans[loop.stage]
            found[:0] = parent.order[: parent.order.index(loop) + 1]
            loop = parent.computed_at
        return found

    def root_of(self, stage: int) -> int:
        while loop := self.plans[stage].computed_at:
            stage = loop.stage
        return stage

    def inside(self, stage: int) -> list[int]:
        """The stage, and all that is attached to it, directly or not."""
        found = [stage]
        for parent in found:
            for loop in self.plans[parent].loops:
                found += sorted(self.attached.get(loop, ()))
        return found

    def in_order(self, ends: Iterable[int], among: set[int] | None = None) -> list[int]:
        """`ends` and the stages that they need, producers first."""
        order: list[int] = []
        seen: set[int] = set()
        stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(ends))]
        while stack:
            consumer, pending = stack[-1]
            for stage in pending:
                if stage not in seen and (among is None or stage in among):
                    seen.add(stage)
                    stack.append((stage, iter(self.sources(self.plans[stage]))))
                    break
            else:
                stack.pop()
                if consumer is not None:
                    order.append(consumer)
        return order

    def stages(self) -> list[int]:
        return self.in_order(self.producers[array] for array in self.outputs)

    def describe(self, loop: Loop) -> str:
        return f"loop {quote(loop.name)} of {quote(self.stage_names[loop.stage])}"
