"""Links a graph for a GPU: lowers each distinct kernel once, and joins them in one program."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tensorsched import records
from tensorsched.builder import first_that_fits
from tensorsched.codegen.statements import free_buffers
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernel_calls import MemoryPlan
from tensorsched.graph.kernels import FusedKernel
from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Expr, is_op
from tensorsched.ir.stmt import Nest, Program
from tensorsched.ir.walk import rewrite
from tensorsched.language.definition import Computation
from tensorsched.lowering import lower_program
from tensorsched.schedule import Schedule
from tensorsched.target import Target


def gpu_program(
    graph: Graph,
    kernels: Sequence[FusedKernel],
    target: Target,
    log: records.Log,
    changed: Sequence[int] = (),
) -> tuple[Program, tuple[int, ...]]:
    """The first outputs are the new values of the inputs at the positions `changed`.

    Also gives `Module.donors`: those of these inputs into which the kernels write.
    """
    plan = MemoryPlan(graph, [*map(_with_safe_aliases, kernels)], changed)
    pairs = list(zip(graph.outputs, plan.donors, strict=True))
    # Results that lie in the memory of what they replace.
    in_place: dict[Buffer, Buffer] = {x: graph.inputs[n] for x, n in pairs if n >= 0}
    given = {*graph.inputs, *graph.outputs, *graph.constants}
    faults: list[str] = []
    programs: dict[Hashable, Program] = {}
    packed: dict[Hashable, dict[Buffer, Buffer]] = {}
    setup: list[Nest] = []
    run: list[Nest] = []
    for call in plan.steps():
        if call.key not in programs:
            programs[call.key] = _lowered(call.computation, target, log, faults)
        program = programs[call.key]
        own = (*program.inputs, *program.outputs, *program.constants)
        if any(nest.is_update for nest in program.nests):
            in_place |= {
                x: in_place.get(y, y) for x, y in call.overwrites.items() if x not in given
            }
        passed = (in_place.get(x, x) for x in (*call.inputs, *call.outputs, *call.constants))
        actual = dict(zip(own, passed, strict=True))
        actual |= {each: _fresh_copy(each) for each in program.temporaries}
        # Equal kernels with the same weights, as in an unrolled loop, share one packed copy.
        if (weights := (call.key, *call.constants)) not in packed:
            packed[weights] = {each: _fresh_copy(each) for each in program.derived}
            setup += [_with_buffers(nest, actual | packed[weights]) for nest in program.setup]
        needed = (x for x in program.nests if not _copies_to_itself(x, actual))
        nests = [_with_buffers(nest, actual | packed[weights]) for nest in needed]
        (setup if call.runs_at_load else run).extend(nests)
    in_setup, in_calls = (
        dict.fromkeys(b for nest in nests for b in nest.arguments.values() if b not in given)
        for nests in (setup, run)
    )
    whole = Program(
        inputs=graph.inputs,
        outputs=tuple(x if n < 0 else Buffer(x.name, (0,), x.dtype) for x, n in pairs),
        constants=graph.constants,
        derived=tuple(buffer for buffer in in_setup if buffer in in_calls),
        temporaries=tuple(b for b in in_setup | in_calls if (b in in_setup) != (b in in_calls)),
        setup=tuple(setup),
        nests=tuple(run),
        faults=tuple(faults),
    )
    return whole, plan.donors if changed else ()


def _with_safe_aliases(kernel: FusedKernel) -> FusedKernel:
    """A kernel's loads may be moved past its stores, since its arguments are taken to lie apart.

    That does no harm only if each element that is overwritten is read just for its own new value.
    """
    is_simple = kernel.is_update or all(stage.is_map for stage in kernel.operators)
    return replace(kernel, may_run_in_place=is_simple and len(kernel.outputs) == 1)


def _copies_to_itself(nest: Nest, actual: dict[Buffer, Buffer]) -> bool:
    return nest.copies is not None and len({actual.get(x, x) for x in nest.copies}) == 1


def _fresh_copy(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, buffer.shape, buffer.dtype)


def _with_buffers(nest: Nest, actual: dict[Buffer, Buffer]) -> Nest:
    return replace(nest, arguments={b: actual[own] for b, own in nest.arguments.items()})


def _lowered(
    computation: Computation, target: Target, log: records.Log, faults: list[str]
) -> Program:
    """Lower one kernel, with each nest's buffers as its `arguments`, and extend `faults`."""
    program = first_that_fits(
        computation,
        target,
        log,
        lambda _, plan: lower_program(computation, _renumber_faults(plan(), len(faults)), target),
    )
    faults += program.faults
    setup, nests = (
        tuple(
            replace(nest, arguments={b: nest.arguments.get(b, b) for b in free_buffers(nest.body)})
            for nest in each
        )
        for each in (program.setup, program.nests)
    )
    return replace(program, setup=setup, nests=nests)


def _renumber_faults(schedule: Schedule, taken: int) -> Schedule:
    """Fault codes are unique in a module, so number these after the `taken` ones in use."""

    def renumbered(node: Expr) -> Expr:
        if not is_op(node, "checked"):
            return node
        return make.op("checked", *node.args[:3], index.add(node.args[3], taken))

    state = schedule._state
    for plan in list(state.plans.values()) if taken and state.faults else ():
        definition = plan.definition.map_expressions(lambda exprs: rewrite(exprs, renumbered))
        state.put(replace(plan, definition=definition))
    return schedule
