"""`rfactor`: gives each iteration of a loop a partial result of its own, and then combines those.

That turns a loop whose iterations share a total into one whose iterations are independent. For a
reduction and for an update with a combiner, with the loop `p` factored out:

    C[i] += A[i, p, k]              F[i, p] += A[i, p, k];      C[i] = sum over p of F[i, p]
    H[x[p, k]] += 1                 F[p, x[p, k]] += 1;         H[j] += sum over p of F[p, j]
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorsched.ir import index, make
from tensorsched.ir.bounds import Span
from tensorsched.ir.expr import FALSE, ZERO, Expr, Monoid, Read, Var
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Definition, combine
from tensorsched.language.kinds import Reduction, Update
from tensorsched.language.ranges import is_unbounded
from tensorsched.schedule.dataflow import inline, new_stage, without_reduction
from tensorsched.schedule.legality import refusal
from tensorsched.schedule.plan import Loop, Plan, Split
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.state import State

# The bytes left between partial results, so that no two threads write one pair of cache lines.
_GAP_BYTES = 128


def rfactor(state: State, given: Loop | Sequence[Loop]) -> int:
    """One loop becomes the partial results' last axis. Those of a list become their first axes."""
    factored = [given] if isinstance(given, Loop) else list(given)
    loop = next((each for each in factored if not each.is_reduction), factored[0])
    plan = state.plans[loop.stage]
    definition, reduction = plan.definition, plan.definition.reduction
    if (update := definition.update) and update.monoid:
        if len(factored) > 1:
            problem = "cannot factor out several loops of an update."
            raise refusal(state, loop, problem, "Fuse them first.")
        return _update_in_parts(state, plan, update, update.monoid, loop)
    if reduction is None or not loop.is_reduction:
        problem = f"cannot factor out {state.describe(loop)}: it is not a reduction loop."
        mend = "Name one of reduce_axes, a part of one, or a loop of an update with a combiner."
        raise refusal(state, loop, problem, mend)
    if any(map(is_unbounded, reduction.axes)):
        problem = f"cannot factor out {state.describe(loop)}: a range of its stage comes from data."
        raise refusal(state, loop, problem, "Share the loops over its results among threads.")
    extents = plan.extents(definition.shape)
    origins = {x: axis.origin for x, axis in zip(plan.reduce_axes, reduction.axes, strict=True)}
    variables = {x: Var(x.name, extents[x], origin=origins.get(x)) for x in plan.loops}
    valid, position = _by_loop(plan, plan.reduce_axes, reduction.axes, extents, variables)
    pairs = zip(substitute(reduction.terms, position), reduction.monoid.identity, strict=True)
    terms = tuple(make.select(valid, term, neutral) for term, neutral in pairs)
    kept = tuple(variables[each] for each in factored)
    rest = tuple(var for each, var in variables.items() if each.is_reduction and var not in kept)
    name = f"{plan.name}.partial"
    axes = (*definition.axes, *kept) if given is loop else (*kept, *definition.axes)
    if rest:
        inner = replace(reduction, axes=rest, terms=terms)
        partial = Definition(name, axes, reduction.state, kind=inner)
    else:
        partial = Definition(name, axes, terms)
    made = new_stage(state, partial, "global", like=plan)
    partials = tuple(Read(array, axes) for array in made.definition.outputs)
    outer = replace(definition, kind=replace(reduction, axes=kept, terms=partials))
    loops = tuple(each for each in plan.loops if each in factored or not each.is_reduction)
    bare = without_reduction(state, plan, "rfactor")
    state.put(replace(bare, definition=outer, reduce_axes=tuple(factored), loops=loops))
    return made.stage


def _update_in_parts(state: State, plan: Plan, update: Update, monoid: Monoid, loop: Loop) -> int:
    definition, base = plan.definition, update.base
    extents = plan.extents(definition.shape)
    variables = {x: Var(x.name, extents[x]) for x in plan.loops}
    valid, position = _by_loop(plan, plan.axes, definition.axes, extents, variables)
    flat = index.flatten(update.target, base.strides)
    mask, flat, value = substitute([update.mask, flat, *definition.results], position)
    name, width = f"{plan.name}.partial", base.size + _GAP_BYTES // base.dtype.bytes
    rows = Var("part", extents[loop]), Var("element", width)
    identity = new_stage(state, Definition(f"{name}.identity", rows, monoid.identity), "global")
    place, (neutral,) = (variables[loop], flat), identity.definition.outputs
    kind = Update(neutral, make.select(valid, mask, FALSE), place, monoid)
    made = new_stage(state, Definition(name, (*variables.values(),), (value,), kind=kind), "global")
    inline(state, identity.stage)

    axes = tuple(Var(f"i{n}", extent) for n, extent in enumerate(base.shape))
    part, total = Var(loop.name, extents[loop]), Var("total", dtype=base.dtype)
    term = Read(made.definition.outputs[0], (part, index.flatten(axes, base.strides)))
    results = combine(monoid, [Read(base, axes)], [total])
    reduction = Reduction(monoid, (part,), (term,), (total,))
    merged = Definition(plan.name, axes, results, definition.outputs, reduction)
    for each in plan.history:
        state.removal_notes[each] = f"was consumed by step {len(state.trace) + 1}, rfactor"
    bare, loops = Plan(plan.stage, merged, history=plan.history).new_loops(
        [axis.name for axis in axes], False
    )
    state.put(replace(bare, axes=loops, loops=loops).with_reduction_of(merged))
    return made.stage


def _by_loop(
    plan: Plan,
    roots: Sequence[Loop],
    axes: Sequence[Var],
    extents: Mapping[Loop, int],
    variables: Mapping[Loop, Var],
) -> tuple[Expr, dict[Var, Expr]]:
    """Where the current loops stand at a point of `axes`, and not past a split's end; and the
    value of each of those axes, whose loops were `roots`."""
    region = tuple(Span(ZERO, size) for size in plan.definition.shape)
    values = Geometry(plan, region, extents, variables, frozenset()).values
    own = {part for root in roots for part in plan.parts_of(root)}
    splits = [x.whole for x in plan.relations if isinstance(x, Split) and x.whole in own]
    tests = [index.less(values[whole], extents[whole]) for whole in splits]
    valid = make.all_of([*tests, *(index.less(0, axis.extent) for axis in axes)])
    return valid, {axis: values[root] for axis, root in zip(axes, roots, strict=True)}
