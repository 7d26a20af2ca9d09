"""Lowers a whole schedule to nests, and decides which of them run once, before any call."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from tensorsched.errors import ScheduleError
from tensorsched.ir.expr import TRUE, Buffer, Expr, Read
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import Nest, Program, Stmt, Version
from tensorsched.ir.walk import rewrite
from tensorsched.language.definition import Array, Computation, Definition, meaning_of
from tensorsched.lowering import costs
from tensorsched.lowering.in_place import copied_by, shared_buffers
from tensorsched.lowering.nest import NestLayout
from tensorsched.lowering.screening import screened
from tensorsched.lowering.setup import may_run_at_load
from tensorsched.lowering.stages import nest_statement
from tensorsched.lowering.vectors import fit_vectors
from tensorsched.schedule.regions import Geometry, infer
from tensorsched.schedule.state import State
from tensorsched.schedule.versions import versions_of
from tensorsched.target import Target


def nest_for(
    state: State, root: int, target: Target, checked: bool = False, overwrites: bool = False
) -> tuple[Mapping[int, Geometry], Stmt]:
    """A root stage and all that is attached to it: their geometries, and their loops."""
    if target.gpu:
        # A build for a CPU does not pay for importing this.
        from tensorsched.lowering.gpu.kernel import fit_to_gpu, kernel_for

        geometries = infer(state, root, partial(fit_to_gpu, target=target))
        return geometries, kernel_for(geometries, target)
    for plan in map(state.plans.__getitem__, state.inside(root)):
        if plan.bound or plan.uses_tensor_cores:
            raise ScheduleError(
                f"{quote(plan.name)} is scheduled for a GPU, and the target is {target.name}. "
                'Build it with target="cuda", or with "cuda-sim" to run it on the CPU.'
            )
    geometries_of = partial(infer, refine=partial(fit_vectors, target=target))
    geometries = geometries_of(state, root)
    body = screened(
        geometries,
        target,
        lambda g: nest_statement(NestLayout(g, checked, overwrites)),
        geometries_of,
    )
    return geometries, body


def program_for(
    computation: Computation, state: State, target: Target, checked: bool, overwrites: bool = False
) -> Program:
    lowered = _Versions(computation, state, target, checked, overwrites)
    *versions, last = (Version(test, lowered.nests(each)) for test, each in versions_of(state))
    derived = [array for array in lowered.made if array in lowered.derived]
    return Program(
        inputs=computation.inputs,
        outputs=tuple(state.outputs),
        constants=computation.constants,
        derived=tuple(derived),
        temporaries=tuple(array for array in lowered.made if array not in lowered.derived),
        setup=tuple(lowered.setup),
        nests=last.nests,
        faults=tuple(state.faults),
        sizes=computation.distinct_sizes,
        versions=tuple(versions),
    )


class _Versions:
    """Lowers a schedule's versions. Where they compute the same from the constants, as when they
    pack a weight in the same layout, they share one buffer."""

    def __init__(
        self,
        computation: Computation,
        state: State,
        target: Target,
        checked: bool,
        overwrites: bool,
    ):
        self._computation, self._state = computation, state
        self._target, self._checked, self._overwrites = target, checked, overwrites
        self._by_meaning: dict[Hashable, tuple[Buffer, ...]] = {}
        self._set_up: set[Buffer] = set()
        self.setup: list[Nest] = []
        self.made: dict[Buffer, None] = {}
        self.derived: set[Buffer] = set()

    def nests(self, state: State) -> tuple[Nest, ...]:
        computation, target = self._computation, self._target
        passed = (*computation.inputs, *self._state.outputs)
        # For the version's own arrays, the program's buffers that they stand for.
        same: dict[Buffer, Buffer] = {state.resized_arrays.get(each, each): each for each in passed}
        known: set[Array] = set(computation.constants)  # These are known before any call.
        owners = shared_buffers(state)
        same |= {array: same.get(owner, owner) for array, owner in owners.items()}
        nests = []
        for stage in state.stages():
            plan, outputs = state.plans[stage], state.plans[stage].definition.outputs
            if plan.computed_at is not None:
                continue
            definitions = [state.plans[each].definition for each in state.inside(stage)]
            read = {array for each in definitions for array in each.inputs}
            read -= {array for each in definitions for array in each.outputs}
            is_start = state.update_started_by(stage) is not None
            source = copied_by(state, stage) if is_start else None
            if source and same.get(source) is same[outputs[0]]:
                continue
            is_kept = state.is_output(stage) or state.is_written_in_place(stage)
            at_hand = {
                x for each in definitions for x in each.inputs if x in known or x not in read
            }
            runs_once = bool(read) and not is_kept
            if runs_once := runs_once and all(may_run_at_load(x, at_hand) for x in definitions):
                known.update(outputs)
            if any(x in self._set_up or (runs_once and x in self.made) for x in outputs):
                # Versions share an array that has no sizes, but only one may set up its buffer.
                same.update({array: replace(array) for array in outputs if array not in owners})
            own = tuple(same.get(array, array) for array in outputs)
            if runs_once and self._state.versions:
                earlier = self._by_meaning.setdefault(_meaning(plan.definition, same), own)
                if earlier is not own:
                    same.update(zip(outputs, earlier, strict=True))
                    continue
            geometries, body = nest_for(state, stage, target, self._checked, self._overwrites)
            used: list[Buffer] = [*read, *outputs]
            arguments = {x: same[x] for x in used if same.get(x, x) is not x}
            self.made |= dict.fromkeys(x for x in own if x not in self._state.outputs)
            if runs_once:
                self._set_up.update(own)
                self.setup.append(Nest(plan.name, body, arguments))
                continue
            self.derived.update(same.get(array, array) for array in read & known)
            pay: Expr = TRUE
            if any(each.sizes for each in definitions):
                pay = costs.threads_pay([state.plans[x] for x in state.inside(stage)], target)
            copies = (same.get(source, source), own[0]) if source else None
            loops = {number: [*each.variables.values()] for number, each in geometries.items()}
            is_update = bool(plan.definition.update)
            nests.append(Nest(plan.name, body, arguments, pay, is_update, copies, loops))
        return tuple(nests)


def _meaning(stage: Definition, same: Mapping[Buffer, Buffer]) -> Hashable:
    """What a stage computes from the program's buffers, whichever version it belongs to."""

    def shared(node: Expr) -> Expr:
        is_shared = isinstance(node, Read) and node.buffer in same
        return Read(same[node.buffer], node.indices) if is_shared else node  # type: ignore[attr-defined]

    return meaning_of(stage.map_expressions(lambda exprs: rewrite(exprs, shared)))
