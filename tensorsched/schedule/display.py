"""A schedule as its loop nest."""

from collections.abc import Mapping
from itertools import dropwhile

from tensorsched.ir import index
from tensorsched.ir.bounds import Span
from tensorsched.ir.expr import ZERO, Buffer, Expr, Read, Var
from tensorsched.ir.printer import format_buffer, format_exprs, format_loop, format_version, quote
from tensorsched.ir.stmt import Shared
from tensorsched.language.definition import Definition, combine
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.regions import Geometry, infer
from tensorsched.schedule.state import State
from tensorsched.schedule.versions import versions_of


def format_schedule(state: State) -> str:
    lines: list[str] = []
    indent = "  " * bool(state.versions)
    for n, (condition, version) in enumerate(versions_of(state)):
        lines += [format_version(n, condition)] * bool(indent)
        for stage in version.stages():
            if version.plans[stage].computed_at is None:
                lines += _nest(infer(version, stage), stage, indent)
    return "\n".join(lines)


def _nest(geometries: Mapping[int, Geometry], stage: int, indent: str) -> list[str]:
    geometry, lines = geometries[stage], []
    plan = geometry.plan
    for loop in plan.order:
        name, extent = geometry.variables[loop].name, geometry.extents[loop]
        lines.append(indent + format_loop(name, plan.kind(loop), str(extent)))
        indent += "  "
        for each in plan.lookaheads:
            if each.loop is loop:
                lines.append(f"{indent}prefetch {quote(each.array.name)}, {each.distance} ahead")
        for inner_stage, other in reversed(list(geometries.items())):
            if (other.plan.stored_at or other.plan.computed_at) is loop:
                shape = tuple(part.extent for part in other.region)
                kind = Shared if other.plan.is_shared else Buffer
                for array in other.plan.definition.outputs:
                    buffer = format_buffer(kind(array.name, shape, array.dtype))
                    lines.append(f"{indent}{buffer}  # {_region(other)}")
            if other.plan.computed_at is loop:
                lines += _nest(geometries, inner_stage, indent)
    step, finish = _statements(plan)
    # Results are stored after the innermost reduction loops. If there are more reduction loops
    # further out, that happens only in their last iteration.
    outside = list(dropwhile(lambda loop: loop.is_reduction, reversed(plan.order)))
    if finish and any(loop.is_reduction for loop in outside):
        finish[-1] += "  # at the end"
    after = indent[: len(indent) - 2 * (len(plan.order) - len(outside))]
    return lines + [indent + line for line in step] + [after + line for line in finish]


def _region(geometry: Geometry) -> str:
    """The part of an attached stage that one iteration needs, and what later ones reuse of it."""
    region, window = geometry.region, geometry.window
    pairs = zip(region, geometry.plan.definition.shape, strict=True)
    parts = [_slice(part, size) for part, size in pairs]
    is_whole = all(part == ":" for part in parts)
    text = "all of it" if is_whole else f"[{', '.join(parts)}]"
    if window is None:
        repeats = is_whole and any(var.hi for var in geometry.enclosing)
        return text + ", again in each iteration" * repeats
    if window.dimension is None:
        return f"{text}, in the first iteration of {quote(window.step.name)}"
    return f"{text}, a window that slides by {window.advance}"


def _slice(part: Span, size: int) -> str:
    if part.start is ZERO and part.extent == size:
        return ":" if part.stop is None else f": {part.stop}"
    if part.extent == 1:
        return str(part.start)
    return f"{part.start} : {index.add(part.start, part.extent)}"


def _statements(plan: Plan) -> tuple[list[str], list[str]]:
    """What each iteration does, and what is done with a reduction's total."""
    definition = plan.definition
    places = [Read(array, definition.axes) for array in definition.outputs]
    notes = ["streaming"] * plan.streaming + ([plan.instruction.name] if plan.instruction else [])
    notes += ["double_buffer" if plan.depth == 2 else "pipeline"] * (plan.depth > 1)
    notes += ["pad_rows"] * bool(plan.padding) + ["swizzle"] * plan.is_swizzled
    notes += ["bulk_copy"] * plan.is_bulk_copy
    note = f"  # {', '.join(map(quote, notes))}" if notes else ""
    if update := definition.update:
        places = [Read(definition.outputs[0], update.target)]
        values = definition.results
        values = combine(update.monoid, places, values) if update.monoid else values
        return _assignment(places, values, note), []
    reduction = definition.reduction
    if reduction is None:
        return _assignment(places, definition.results, note), []
    direct = definition.results == reduction.state
    totals: list[Expr] = [*(places if direct else reduction.state)]
    lines = _assignment(totals, combine(reduction.monoid, totals, reduction.terms), note)
    return lines, [] if direct else _assignment(places, definition.results, "")


def _assignment(places: list[Read] | list[Expr], values: tuple[Expr, ...], note: str) -> list[str]:
    named, texts = format_exprs([*places, *values])
    return [*named, f"{', '.join(texts[: len(places)])} = {', '.join(texts[len(places) :])}{note}"]


def element_of(definition: Definition) -> str:
    axes: tuple[Var, ...] = definition.axes
    return f"{quote(definition.name)}[{', '.join(quote(axis.name) for axis in axes) or '()'}]"


def point_at(plan: Plan, marked: Loop | None, extents: Mapping[Loop, int]) -> str:
    """One stage's loops, for an error message."""
    lines = [
        "  " * (depth + 1)
        + format_loop(loop.name, plan.kind(loop), str(extents[loop]))
        + "    <-- here" * (loop is marked)
        for depth, loop in enumerate(plan.order)
    ]
    return "\n".join(lines)
