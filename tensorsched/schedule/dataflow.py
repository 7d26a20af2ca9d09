"""The primitives that move, remove or add stages. `Stage` and `Schedule` document them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tensorsched import limits
from tensorsched.errors import ComputeError, ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, Const, Expr, Monoid, Read, Var, is_op
from tensorsched.ir.extents import is_fixed
from tensorsched.ir.printer import quote
from tensorsched.ir.walk import reads_in, replace_nodes, rewrite, substitute
from tensorsched.language.definition import Array, Definition, combine
from tensorsched.language.kinds import MAP, Reduction
from tensorsched.language.tensor import checked_shape
from tensorsched.schedule.layout import Digit, check_digits, source_indices
from tensorsched.schedule.legality import refusal
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.state import State

# A core overlaps neighbouring elements' chains of up to about this many multiply-adds.
_LONGEST_CHAIN = 16


def movable(state: State, stage: int, action: str) -> Plan:
    plan = state.plans[stage]
    if state.is_output(stage):
        raise ScheduleError(
            f"cannot {action} {quote(plan.name)}: it is an output, so all of it must be stored. "
            f"Do that to a stage that feeds it, such as s.cache_write({quote(plan.name)})."
        )
    if state.is_written_in_place(stage):
        raise ScheduleError(
            f"cannot {action} {quote(plan.name)}: an update may write anywhere, so it and its "
            "start are stored whole. Do that to a stage that feeds it."
        )
    return plan


def compute_at(state: State, stage: int, loop: Loop) -> None:
    state.put(replace(movable(state, stage, "attach"), computed_at=loop))


def compute_root(state: State, stage: int) -> None:
    state.put(replace(state.plans[stage], computed_at=None, stored_at=None))


def store_at(state: State, stage: int, loop: Loop) -> None:
    plan = movable(state, stage, "move the storage of")
    if plan.computed_at is None:
        raise ScheduleError(
            f"cannot store {quote(plan.name)} at {state.describe(loop)}: it is computed outside "
            "all loops. Call compute_at first."
        )
    state.put(replace(plan, stored_at=loop))


def _redirect(
    state: State, stage: int, arrays: Sequence[Array], to: Callable[[Read], Expr]
) -> None:
    """Replace a stage's reads of `arrays`."""

    def rule(node: Expr) -> Expr:
        return to(node) if isinstance(node, Read) and node.buffer in arrays else node

    plan = state.plans[stage]
    changed = plan.definition.map_expressions(lambda es: rewrite(es, rule, lambda e: e.reads))
    state.put(replace(plan, definition=_not_too_deep(changed)))


def _not_too_deep(definition: Definition) -> Definition:
    if max(expr.depth for expr in definition.expressions) > limits.EXPRESSION_DEPTH:
        raise ScheduleError(
            f"{quote(definition.name)} would be nested more than {limits.EXPRESSION_DEPTH:,} "
            "deep, which is the limit. Leave a stage of the chain stored."
        )
    return definition


def inline(state: State, stage: int) -> None:
    plan = movable(state, stage, "inline")
    definition = plan.definition
    if definition.scan_var:
        raise ScheduleError(
            f"cannot inline {quote(plan.name)}: each step of a scan needs the one before. "
            "Use compute_at to keep it small."
        )

    def expanded(read: Read) -> Expr:
        result = definition.results[definition.outputs.index(read.buffer)]
        return substitute([result], dict(zip(definition.axes, read.indices, strict=True)))[0]

    if definition.reduction:
        _merge_reduction(state, plan, definition.reduction, expanded)
    else:
        for consumer in state.consumers(stage):
            _redirect(state, consumer, definition.outputs, expanded)
    state.remove(stage, f"was inlined by step {len(state.trace) + 1}")


def _merge_reduction(
    state: State, plan: Plan, reduction: Reduction, expanded: Callable[[Read], Expr]
) -> None:
    """Moves a reduction into its only consumer, whose results then use the totals directly."""
    definition = plan.definition
    first, *others = (state.plans[stage] for stage in state.consumers(plan.stage))
    consumer = first.definition
    reads = [read for read in reads_in(consumer.expressions) if read.buffer in definition.outputs]
    indices = reads[0].indices
    if (
        others
        or not consumer.is_map
        or any(read.indices != indices for read in reads)
        or make.within(indices, definition.shape) is not TRUE
    ):
        raise ScheduleError(
            f"cannot inline {quote(plan.name)}: a reduction can only merge into a sole consumer "
            "that is element-wise, and reads one element of it with no guard. "
            "Use compute_at to keep it small."
        )
    terms = substitute(reduction.terms, dict(zip(definition.axes, indices, strict=True)))
    results = replace_nodes(consumer.results, {read: expanded(read) for read in reads})
    merged = replace(consumer, results=results, kind=replace(reduction, terms=terms))
    state.put(first.with_reduction_of(_not_too_deep(merged)))


def expand(state: State, stage: int) -> None:
    plan = state.plans[stage]
    definition, reduction = plan.definition, plan.definition.reduction
    problem = f"cannot expand {quote(plan.name)}"
    if reduction is None:
        raise ScheduleError(f"{problem}: it is no reduction, so it has no terms to write out.")
    extents = [axis.extent for axis in reduction.axes]
    if not is_fixed(*extents) or math.prod(extents) * definition.node_count > limits.UNROLLED_NODES:
        raise ScheduleError(
            f"{problem}: that takes a fixed number of terms, with at most "
            f"{limits.UNROLLED_NODES:,} operations in all. Unroll a part of the loop instead."
        )
    points = itertools.product(*(map(index.as_index, range(extent)) for extent in extents))
    places = (dict(zip(reduction.axes, point, strict=True)) for point in points)
    terms: list[Sequence[Expr]] = [substitute(reduction.terms, place) for place in places]
    add = functools.partial(_accumulated, reduction.monoid)
    is_weighted = is_op(reduction.terms[0], "mul")
    if terms and len(extents) > 1 and (not is_weighted or len(terms) > _LONGEST_CHAIN):
        # With no weights, the windows of neighbouring rows have whole rows of terms in common.
        # With many weights, one total would make each term wait for the one before.
        rows = (terms[n : n + extents[-1]] for n in range(0, len(terms), extents[-1]))
        terms = [functools.reduce(add, row) for row in rows]
    start: Sequence[Expr] = reduction.monoid.identity
    totals = functools.reduce(add, terms, start)
    results = substitute(definition.results, dict(zip(reduction.state, totals, strict=True)))
    written_out = _not_too_deep(replace(definition, results=results, kind=MAP))
    state.put(replace(without_reduction(state, plan, "expand"), definition=written_out))


def _accumulated(monoid: Monoid, totals: Sequence[Expr], terms: Sequence[Expr]) -> Sequence[Expr]:
    """As in a reduction's loop, a product is added to its total with one rounding."""
    grown, (term, *others) = combine(monoid, totals, terms), terms
    is_product = not others and is_op(term, "mul") and term.dtype.is_float and term.dtype.bits > 16
    if is_product and is_op(grown[0], "add") and grown[0].args == (totals[0], term):
        return [make.op("muladd", *term.args, totals[0])]
    if not others and is_op(grown[0], "min", "max") and not isinstance(totals[0], Const):
        # The first operand is the one that is tested for NaN, which then need not wait.
        return [make.rebuild(grown[0], grown[0].args[::-1])]
    return grown


def new_stage(state: State, definition: Definition, scope: str, like: Plan | None = None) -> Plan:
    try:
        checked_shape(definition.output_shape, definition.name)
    except ComputeError as error:
        raise ScheduleError(str(error)) from None
    plan = state.add(definition.with_new_outputs())
    plan = replace(plan, scope=scope, computed_at=like.computed_at if like else None)
    state.put(plan)
    return plan


def cache_read(
    state: State, array: Array, scope: str, digits: Sequence[Digit], readers: Sequence[int | Loop]
) -> int:
    """With no `readers` named, all stages that read `array` read the copy."""
    check_digits(digits, array)
    name, used = quote(array.name), _axes_by_reader(state, array, readers)
    if array in state.producers and state.update_started_by(state.producers[array]) is not None:
        raise ScheduleError(f"{name} is written in place, so a copy has no use. Try cache_write.")
    if not used:
        raise ScheduleError(f"no stage reads {name}, so a copy has no use. Try cache_write.")
    axes = tuple(Var(f"d{n}", digit.extent(array.shape)) for n, digit in enumerate(digits))
    source = source_indices(digits, axes, len(array.shape))
    padded = make.select(
        make.within(source, array.shape), Read(array, source), Const(0, array.dtype)
    )
    plan = new_stage(state, Definition(f"{array.name}.{scope}", axes, (padded,)), scope)
    (copy,) = plan.definition.outputs

    def moved(axes: set[Var], read: Read) -> Read:
        return Read(copy, tuple(d.of(read.indices) for d in digits)) if axes <= read.vars else read

    for reader in sorted(used):
        _redirect(state, reader, [array], partial(moved, used[reader]))
    return plan.stage


def _axes_by_reader(
    state: State, array: Array, readers: Sequence[int | Loop]
) -> dict[int, set[Var]]:
    """For each stage that is to read the copy, the axes that a read must use in order to do so."""
    used: dict[int, set[Var]] = {}
    for reader in readers or state.readers[array]:
        plan = state.plans[reader.stage if isinstance(reader, Loop) else reader]
        definition, axes = plan.definition, used.setdefault(plan.stage, set())
        pairs = zip((*plan.axes, *plan.reduce_axes), definition.variables, strict=False)
        axes.update(axis for loop, axis in pairs if loop is reader)
        what = f"{quote(plan.name)} does not read {quote(array.name)}"
        if plan.stage not in state.readers[array]:
            raise ScheduleError(f"{what}. List only stages that do as readers.")
        reads = (read for read in reads_in(definition.expressions) if read.buffer is array)
        if axes and not any(axes <= read.vars for read in reads):
            raise ScheduleError(f"{what} along all those axes at once. List fewer as readers.")
    return used


def without_reduction(state: State, plan: Plan, step: str) -> Plan:
    """`plan` without its reduction loops. The other loops keep their splits, order and kinds."""
    for loop in plan.history:
        if loop.is_reduction:
            state.removal_notes[loop] = f"was consumed by step {len(state.trace) + 1}, {step}"
    return replace(
        plan,
        reduce_axes=(),
        relations=tuple(each for each in plan.relations if not each.whole.is_reduction),
        loops=tuple(loop for loop in plan.loops if not loop.is_reduction),
        kinds={loop: kind for loop, kind in plan.kinds.items() if not loop.is_reduction},
        lookaheads=tuple(each for each in plan.lookaheads if not each.loop.is_reduction),
        instruction=None,
    )


def cache_write(state: State, stage: int, scope: str) -> int:
    plan = state.plans[stage]
    if plan.definition.update:
        raise ScheduleError(
            f"cannot cache the writes of {quote(plan.name)}: an update may write anywhere. "
            "If it has a combiner, s.rfactor gives it private results."
        )
    for loop in plan.loops:
        if loop.is_reduction and (loop not in plan.reduce_axes or loop in plan.kinds):
            problem = f"cannot cache the writes of {quote(plan.name)}: its reduction is scheduled."
            raise refusal(state, loop, problem, "Call cache_write first, and schedule its result.")
    definition = plan.definition
    cache = new_stage(state, replace(definition, name=f"{plan.name}.{scope}"), scope, like=plan)
    copies = tuple(Read(array, definition.axes) for array in cache.definition.outputs)
    copy = Definition(plan.name, definition.axes, copies, definition.outputs)
    state.put(replace(without_reduction(state, plan, "cache_write"), definition=copy))
    return cache.stage
