"""Lowers a whole schedule to nests, and decides which of them run once, before any call."""

from collections.abc import Mapping
from functools import partial

from tensorsched.errors import ScheduleError
from tensorsched.ir.expr import is_op
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import Nest, Program, Stmt
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Array, Computation
from tensorsched.lowering.nest import NestLayout
from tensorsched.lowering.screening import screened
from tensorsched.lowering.stages import nest_statement
from tensorsched.lowering.vectors import fit_vectors
from tensorsched.schedule.regions import Geometry, infer
from tensorsched.schedule.state import State
from tensorsched.target import Target


def nest_for(
    state: State, root: int, target: Target, checked: bool = False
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
        geometries, target, lambda g: nest_statement(NestLayout(g, checked)), geometries_of
    )
    return geometries, body


def program_for(computation: Computation, state: State, target: Target, checked: bool) -> Program:
    known: set[Array] = set(computation.constants)  # These are known before any call.
    made: list[Array] = []
    read_in_calls: set[Array] = set()
    setup, nests = [], []
    for stage in state.stages():
        plan = state.plans[stage]
        if plan.computed_at is not None:
            continue
        geometries, body = nest_for(state, stage, target, checked)
        definitions = [geometry.plan.definition for geometry in geometries.values()]
        read = {array for each in definitions for array in each.inputs}
        read -= {array for each in definitions for array in each.outputs}
        nest = Nest(plan.name, body)
        made += [array for array in plan.definition.outputs if array not in state.outputs]
        is_precomputable = bool(read) and read <= known and not state.is_output(stage)
        # A stage that checks indices runs in the call, so that it is the call that raises.
        exprs = [expr for each in definitions for expr in each.expressions]
        if is_precomputable and not any(is_op(node, "checked") for node in postorder(exprs)):
            known.update(plan.definition.outputs)
            setup.append(nest)
        else:
            read_in_calls |= read
            nests.append(nest)
    derived = dict.fromkeys(array for array in made if array in known and array in read_in_calls)
    return Program(
        inputs=computation.inputs,
        outputs=tuple(state.outputs),
        constants=computation.constants,
        derived=tuple(derived),
        temporaries=tuple(array for array in made if array not in derived),
        setup=tuple(setup),
        nests=tuple(nests),
        faults=tuple(state.faults),
    )
