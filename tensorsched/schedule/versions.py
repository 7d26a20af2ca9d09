"""Versions of a schedule, each for a range of sizes, of which a call runs the first that fits.

A version starts as a copy of its schedule in which the sizes have those narrower ranges. So a
version for `n == 1` is scheduled and compiled exactly as a fixed shape would be.
"""

from collections.abc import Iterator

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, Expr, SizeVar, is_op
from tensorsched.ir.extents import as_extent
from tensorsched.schedule.state import Ranges, State


def split_ranges(condition: Expr) -> tuple[dict[str, tuple[int, int]], list[Expr]]:
    """The ranges that a condition keeps single sizes within, and its other parts."""
    ranges, others = dict[str, tuple[int, int]](), []
    for part in make.conjuncts(condition):
        terms, offset = index.terms_of(part.args[0]) if is_op(part, "nonneg") else ({}, 0)
        size, sign = next(iter(terms.items()), (None, 0))
        if len(terms) == 1 and isinstance(size, SizeVar):
            lo, hi = ranges.get(size.name, (size.lo, size.hi))
            ranges[size.name] = (max(lo, -offset), hi) if sign > 0 else (lo, min(hi, offset))
        else:
            others.append(part)
    return ranges, others


def within(sizes: list[SizeVar], ranges: Ranges) -> dict[SizeVar, int]:
    """What each size becomes in these ranges: a number, or a size with a narrower range."""
    found = {}
    for size in (each for each in sizes if each.name in ranges):
        lo, hi = (min(max(end, size.lo), size.hi) for end in ranges[size.name])
        found[size] = lo if lo >= hi else as_extent(SizeVar(size.name, lo, hi, size.typical))
    return found


def specialize(state: State, ranges: Ranges) -> State:
    if state.is_version:
        raise ScheduleError("a version has no versions. Join the conditions with &, in one call.")
    if len(state.versions) >= limits.VERSIONS:
        raise ScheduleError(f"a schedule may have {limits.VERSIONS} versions. Widen their ranges.")
    version = state.resized(within(state.sizes, ranges))
    version.is_version = True
    state.versions.append((ranges, version))
    return version


def versions_of(state: State) -> Iterator[tuple[Expr, State]]:
    """Each version with its test. Last comes `state` itself, for whatever sizes are left."""
    sizes = {size.name: size for size in state.sizes}
    left = {name: (size.lo, size.hi) for name, size in sizes.items()}
    for ranges, version in state.versions:
        cuts = [x for x, (lo, hi) in ranges.items() if lo > left[x][0] or hi < left[x][1]]
        if any(hi < left[x][0] or lo > left[x][1] for x, (lo, hi) in ranges.items()):
            continue  # Earlier versions have taken all its sizes.
        test = make.all_of(_test(sizes[name], ranges[name], left[name]) for name in cuts)
        yield test, version.resized(within(version.sizes, left))
        if not cuts:
            return
        (lo, hi), (least, most) = ranges[cuts[0]], left[cuts[0]]
        if len(cuts) == 1 and lo <= least:
            left[cuts[0]] = max(least, hi + 1), most
        elif len(cuts) == 1 and hi >= most:
            left[cuts[0]] = least, min(most, lo - 1)
    yield TRUE, state.resized(within(state.sizes, left)) if state.versions else state


def _test(size: SizeVar, wanted: tuple[int, int], known: tuple[int, int]) -> Expr:
    above = index.at_most(wanted[0], size) if wanted[0] > known[0] else TRUE
    return make.op("and", above, index.at_most(size, wanted[1]) if wanted[1] < known[1] else TRUE)
