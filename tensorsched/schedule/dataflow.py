"""The primitives that move, remove or add stages. `Stage` and `Schedule` document them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tensorsched import limits
from tensorsched.errors import ComputeError, ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.bounds import Span
from tensorsched.ir.expr import TRUE, ZERO, Const, Expr, Read, Var
from tensorsched.ir.printer import quote
from tensorsched.ir.walk import reads_in, replace_nodes, rewrite, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.kinds import Reduction
from tensorsched.language.ranges import is_unbounded
from tensorsched.language.tensor import checked_shape
from tensorsched.schedule.layout import Digit, check_digits, source_indices
from tensorsched.schedule.legality import refusal
from tensorsched.schedule.plan import Loop, Plan, Split
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.state import State


def movable(state: State, stage: int, action: str) -> Plan:
    plan = state.plans[stage]
    if state.is_output(stage):
        raise ScheduleError(
            f"cannot {action} {quote(plan.name)}: it is an output, so all of it must be stored. "
            f"Do that to a stage that feeds it, such as s.cache_write({quote(plan.name)})."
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

    def expand(read: Read) -> Expr:
        result = definition.results[definition.outputs.index(read.buffer)]
        return substitute([result], dict(zip(definition.axes, read.indices, strict=True)))[0]

    if definition.reduction:
        _merge_reduction(state, plan, definition.reduction, expand)
    else:
        for consumer in state.consumers(stage):
            _redirect(state, consumer, definition.outputs, expand)
    state.remove(stage, f"was inlined by step {len(state.trace) + 1}")


def _merge_reduction(
    state: State, plan: Plan, reduction: Reduction, expand: Callable[[Read], Expr]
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
            "that has no reduction or scan, and reads one element of it with no guard. "
            "Use compute_at to keep it small."
        )
    terms = substitute(reduction.terms, dict(zip(definition.axes, indices, strict=True)))
    results = replace_nodes(consumer.results, {read: expand(read) for read in reads})
    merged = replace(consumer, results=results, kind=replace(reduction, terms=terms))
    state.put(first.with_reduction_of(_not_too_deep(merged)))


def new_stage(state: State, definition: Definition, scope: str, like: Plan | None = None) -> Plan:
    try:
        checked_shape(definition.shape, definition.name)
    except ComputeError as error:
        raise ScheduleError(str(error)) from None
    plan = state.add(definition.with_new_outputs())
    plan = replace(plan, scope=scope, computed_at=like.computed_at if like else None)
    state.put(plan)
    return plan


def cache_read(
    state: State, array: Array, scope: str, digits: Sequence[Digit], readers: Sequence[int]
) -> int:
    """With no `readers` named, all stages that read `array` read the copy."""
    check_digits(digits, array)
    name = quote(array.name)
    for reader in set(readers) - state.readers[array]:
        other = quote(state.stage_names[reader])
        raise ScheduleError(f"{other} does not read {name}. List only stages that do as readers.")
    readers = sorted(set(readers) or state.readers[array])
    if not readers:
        raise ScheduleError(f"no stage reads {name}, so a copy has no use. Try cache_write.")
    axes = tuple(Var(f"d{n}", digit.extent(array.shape)) for n, digit in enumerate(digits))
    source = source_indices(digits, axes, len(array.shape))
    padded = make.select(
        make.within(source, array.shape), Read(array, source), Const(0, array.dtype)
    )
    plan = new_stage(state, Definition(f"{array.name}.{scope}", axes, (padded,)), scope)
    (copy,) = plan.definition.outputs
    for reader in readers:
        _redirect(
            state, reader, [array], lambda r: Read(copy, tuple(d.of(r.indices) for d in digits))
        )
    return plan.stage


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


def rfactor(state: State, loop: Loop) -> int:
    plan = state.plans[loop.stage]
    definition, reduction = plan.definition, plan.definition.reduction
    if reduction is None or not loop.is_reduction:
        problem = f"cannot factor out {state.describe(loop)}: it is not a reduction loop."
        raise refusal(state, loop, problem, "Name one of reduce_axes, or a part of one.")
    if any(map(is_unbounded, reduction.axes)):
        problem = f"cannot factor out {state.describe(loop)}: a range of its stage comes from data."
        raise refusal(state, loop, problem, "Share the loops over its results among threads.")
    extents = plan.extents(definition.shape)
    origins = {x: axis.origin for x, axis in zip(plan.reduce_axes, reduction.axes, strict=True)}
    variables = {x: Var(x.name, extents[x], origin=origins.get(x)) for x in plan.loops}
    terms = _terms_by_loop(plan, reduction, extents, variables)
    kept = variables[loop]
    rest = tuple(var for each, var in variables.items() if each.is_reduction and each is not loop)
    name, axes = f"{plan.name}.partial", (*definition.axes, kept)
    if rest:
        inner = replace(reduction, axes=rest, terms=terms)
        partial = Definition(name, axes, reduction.state, kind=inner)
    else:
        partial = Definition(name, axes, terms)
    made = new_stage(state, partial, "global", like=plan)
    partials = tuple(Read(array, axes) for array in made.definition.outputs)
    outer = replace(definition, kind=replace(reduction, axes=(kept,), terms=partials))
    loops = tuple(each for each in plan.loops if each is loop or not each.is_reduction)
    bare = without_reduction(state, plan, "rfactor")
    state.put(replace(bare, definition=outer, reduce_axes=(loop,), loops=loops))
    return made.stage


def _terms_by_loop(
    plan: Plan, reduction: Reduction, extents: Mapping[Loop, int], variables: Mapping[Loop, Var]
) -> tuple[Expr, ...]:
    """The terms as functions of the current loops. Past a split's end they are the identity."""
    region = tuple(Span(ZERO, size) for size in plan.definition.shape)
    values = Geometry(plan, region, extents, variables, frozenset()).values
    valid = make.all_of(
        index.less(values[step.whole], extents[step.whole])
        for step in plan.relations
        if isinstance(step, Split) and step.whole.is_reduction
    )
    position = {axis: values[x] for axis, x in zip(reduction.axes, plan.reduce_axes, strict=True)}
    valid = make.all_of([valid, *(index.less(0, axis.extent) for axis in reduction.axes)])
    pairs = zip(substitute(reduction.terms, position), reduction.monoid.identity, strict=True)
    return tuple(make.select(valid, term, neutral) for term, neutral in pairs)
