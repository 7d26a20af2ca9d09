"""Lowers each distinct kernel once, and joins all of them in one program."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tensorsched import records
from tensorsched.build import first_that_fits
from tensorsched.codegen.statements import free_buffers
from tensorsched.compute.definition import Computation
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import Kernel
from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Expr, is_op
from tensorsched.ir.stmt import Nest, Program
from tensorsched.ir.walk import rewrite
from tensorsched.lower import lower_program
from tensorsched.schedule import Schedule
from tensorsched.target import Target


def link(graph: Graph, kernels: Sequence[Kernel], target: Target, log: records.Log) -> Program:
    homes, running = _shared_memory(graph, kernels), needing_work(graph, kernels)
    last_reader = {homes.get(array, array): kernel for kernel in running for array in kernel.reads}
    given = {*graph.inputs, *graph.outputs, *graph.constants}
    fixed = given | graph.known
    faults: list[str] = []
    programs: dict[Hashable, Program] = {}
    prepared: dict[Hashable, dict[Buffer, Buffer]] = {}
    setup: list[Nest] = []
    calls: list[Nest] = []
    for kernel in running:
        computation, arrays = kernel.declared({})
        if (key := kernel.key(computation)) not in programs:
            programs[key] = _lowered(computation, target, log, faults)
        program = programs[key]
        passed = (*program.inputs, *program.constants, *program.outputs)
        actual = {own: homes.get(a, a) for own, a in zip(passed, arrays, strict=True)}
        actual |= {own: _like(own) for own in program.temporaries}
        # Weights that several kernels use alike, as an unrolled recurrence's, are packed once.
        weights = key, *(actual[own] for own in program.constants)
        if weights not in prepared:
            prepared[weights] = {own: _like(own) for own in program.derived}
            setup += [_bound(nest, actual | prepared[weights], {}) for nest in program.setup]
        places = [homes.get(array, array) for array in kernel.reads]
        dying = [
            array
            for array, place in zip(kernel.reads, places, strict=True)
            if last_reader[place] is kernel and place not in fixed and places.count(place) == 1
        ]
        pairs = {
            homes.get(new, new): homes.get(old, old)
            for new, old in kernel.overwrites(dying).items()
            if homes.get(new, new) not in given
        }
        nests = [_bound(nest, actual | prepared[weights], pairs) for nest in program.nests]
        (setup if kernel.is_early else calls).extend(nests)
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


def _shared_memory(graph: Graph, kernels: Sequence[Kernel]) -> dict[Buffer, Buffer]:
    """Arrays that are another's bytes in a new shape, and so need no memory and no copy."""
    homes: dict[Buffer, Buffer] = {}
    outputs = set(graph.outputs)
    for kernel in kernels:
        if kernel.reshapes is None:
            continue
        source, result = homes.get(kernel.reshapes, kernel.reshapes), kernel.outputs[0]
        if result not in outputs:
            homes[result] = source
        elif source not in {*outputs, *graph.inputs} and kernel.reshapes not in graph.known:
            # Whoever makes the source writes it straight to the output.
            homes = {array: result if home is source else home for array, home in homes.items()}
            homes[source] = result
    return homes


def needing_work(graph: Graph, kernels: Sequence[Kernel]) -> list[Kernel]:
    """All but the reshapes that share their source's memory."""
    homes = _shared_memory(graph, kernels)

    def is_free(source: Buffer | None, result: Buffer) -> bool:
        return source is not None and homes.get(source, source) is homes.get(result, result)

    return [kernel for kernel in kernels if not is_free(kernel.reshapes, kernel.outputs[0])]


def _like(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, buffer.shape, buffer.dtype)


def _bound(nest: Nest, actual: dict[Buffer, Buffer], overwrites: dict[Buffer, Buffer]) -> Nest:
    return replace(nest, arguments={b: actual[b] for b in nest.arguments}, overwrites=overwrites)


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
