"""For a GPU: lowers each distinct kernel once, and joins all of them in one program."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tensorsched import records
from tensorsched.builder import first_that_fits
from tensorsched.codegen.statements import free_buffers
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.uses import uses_of
from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Expr, is_op
from tensorsched.ir.stmt import Nest, Program
from tensorsched.ir.walk import rewrite
from tensorsched.language.definition import Computation
from tensorsched.lowering import lower_program
from tensorsched.schedule import Schedule
from tensorsched.target import Target


def gpu_program(
    graph: Graph, kernels: Sequence[FusedKernel], target: Target, log: records.Log
) -> Program:
    given = {*graph.inputs, *graph.outputs, *graph.constants}
    faults: list[str] = []
    programs: dict[Hashable, Program] = {}
    prepared: dict[Hashable, dict[Buffer, Buffer]] = {}
    setup: list[Nest] = []
    calls: list[Nest] = []
    for use in uses_of(graph, kernels):
        if use.key not in programs:
            programs[use.key] = _lowered(use.computation, target, log, faults)
        program = programs[use.key]
        own = (*program.inputs, *program.outputs, *program.constants)
        actual = dict(zip(own, (*use.inputs, *use.outputs, *use.constants), strict=True))
        actual |= {each: _like(each) for each in program.temporaries}
        # Weights that several kernels use alike, as an unrolled recurrence's, are packed once.
        if (weights := (use.key, *use.constants)) not in prepared:
            prepared[weights] = {each: _like(each) for each in program.derived}
            setup += [_bound(nest, actual | prepared[weights]) for nest in program.setup]
        nests = [_bound(nest, actual | prepared[weights]) for nest in program.nests]
        (setup if use.runs_at_load else calls).extend(nests)
    early, late = (
        dict.fromkeys(b for nest in nests for b in nest.arguments.values() if b not in given)
        for nests in (setup, calls)
    )
    return Program(
        inputs=graph.inputs,
        outputs=graph.outputs,
        constants=graph.constants,
        derived=tuple(buffer for buffer in early if buffer in late),
        temporaries=tuple(b for b in early | late if (b in early) != (b in late)),
        setup=tuple(setup),
        nests=tuple(calls),
        faults=tuple(faults),
    )


def _like(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, buffer.shape, buffer.dtype)


def _bound(nest: Nest, actual: dict[Buffer, Buffer]) -> Nest:
    return replace(nest, arguments={b: actual[b] for b in nest.arguments})


def _lowered(
    computation: Computation, target: Target, log: records.Log, faults: list[str]
) -> Program:
    """Each nest lists its own buffers as `arguments`. The kernel's faults are added to `faults`."""
    program = first_that_fits(
        computation,
        target,
        log,
        lambda _, plan: lower_program(computation, _faults_from(plan(), len(faults)), target),
    )
    faults += program.faults
    setup, nests = (
        tuple(replace(nest, arguments={b: b for b in free_buffers(nest.body)}) for nest in each)
        for each in (program.setup, program.nests)
    )
    return replace(program, setup=setup, nests=nests)


def _faults_from(schedule: Schedule, taken: int) -> Schedule:
    """Fault codes count through the whole module, in which `taken` are in use already."""

    def renumbered(node: Expr) -> Expr:
        if not is_op(node, "checked"):
            return node
        return make.op("checked", *node.args[:3], index.add(node.args[3], taken))

    state = schedule._state
    for plan in list(state.plans.values()) if taken and state.faults else ():
        definition = plan.definition.map_expressions(lambda exprs: rewrite(exprs, renumbered))
        state.put(replace(plan, definition=definition))
    return schedule
