"""Chooses the sizes at which a computation with `ts.size` extents is checked and timed.

A *probe* is one value for each size. A schedule's score is the geometric mean of its times at all
the probes, so a gain of a tenth counts the same at the smallest as at the largest. The first probe
is the typical one, and counts double. A computation with fixed shapes has one probe, with no sizes.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tensorsched import limits
from tensorsched.errors import Error
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.extents import as_extent, evaluated, sizes_in
from tensorsched.ir.types import FLOAT32
from tensorsched.language.arguments import CallSizes, size_sources
from tensorsched.language.definition import Array, Computation
from tensorsched.language.ranges import is_unbounded

Probe = Mapping[str, int]

# All of these are set by hand.
# One row, less than a vector, and a few tiles. They are odd, so that every tile has an edge.
_SMALL_SIZES = 1, 7, 61
# A size with a `typical` and no `most` is probed up to this multiple of it, and at least so far.
_BEYOND_TYPICAL, _LEAST_TOP = 8, 300
# Only a declared `typical` may take a stage past so many terms, or a tensor past so many elements.
# Either is a call of tens of milliseconds.
_MOST_TERMS, _MOST_ELEMENTS = 1 << 31, 1 << 23
_SHRINKING = 0.8
_MOST_PROBES = 8
# A probe that a traced function's guards refuse moves up by as much as this, to find one they pass.
_MOST_NUDGE = 64


def probes_of(
    computation: Computation, is_allowed: Callable[[Probe], bool] = lambda probe: True
) -> list[Probe]:
    """The typical sizes, then all the sizes together at each level, then each alone at 1."""
    sizes, tops = computation.distinct_sizes, _tops(computation)

    def at(values: Iterable[int]) -> dict[str, int]:
        pairs = zip(sizes, values, strict=True)
        return {x.name: min(max(value, x.lo, 1), tops[x.name]) for x, value in pairs}

    middle = at(middle_size(tops[x.name]) for x in sizes)
    typical = at(x.typical or middle[x.name] for x in sizes)
    least, *small = (at([value] * len(sizes)) for value in _SMALL_SIZES)
    wanted = [typical, least, tops, *small, middle]
    wanted += [typical | {name: value} for name, value in least.items()]
    probes: list[Probe] = []
    for probe in wanted:
        nudged = ({x.name: min(probe[x.name] + n, x.hi) for x in sizes} for n in range(_MOST_NUDGE))
        found = next(filter(is_allowed, nudged), None)
        if found is not None and not any(is_near(found, other) for other in probes):
            probes.append(found)
    if not probes:
        raise Error(
            "the function was traced under conditions that none of the sizes to be timed meets. "
            "Give each size a typical= that suits it."
        )
    return probes[:_MOST_PROBES]


def sizes_of_call(computation: Computation, arguments: Sequence[object]) -> Probe:
    sources = size_sources(computation.inputs, computation.distinct_sizes)
    return CallSizes(computation.inputs, sources, arguments).values


def with_size_inputs(computation: Computation) -> Computation:
    """The computation, with an empty input for each size that a call could not otherwise tell.

    A model's kernel may have such sizes, since the model tells it them. Its schedules stay valid.
    """
    sizes = computation.distinct_sizes
    pairs = zip(sizes, size_sources(computation.inputs, sizes), strict=True)
    hidden = [size for size, source in pairs if source.argument < 0]
    added = [Array(f"size of {size.name}", (as_extent(size), 0), FLOAT32) for size in hidden]
    return Computation([*computation.inputs, *added], computation.outputs) if added else computation


def weights(count: int) -> list[float]:
    """Each probe's share of the score."""
    return [(1 + (n == 0)) / (count + 1) for n in range(count)]


def score(values: Sequence[float]) -> float:
    """The weighted geometric mean of a figure, given at each probe."""
    if len(values) == 1:
        return values[0]
    pairs = zip(values, weights(len(values)), strict=True)
    return math.prod(math.pow(value, weight) for value, weight in pairs)


def middle_size(top: int) -> int:
    """Halfway to the top, on a logarithmic scale, from a small size that is well below it."""
    small = max((size for size in _SMALL_SIZES if 4 * size < top), default=1)
    return math.isqrt(small * top)


def is_near(one: Probe, other: Probe) -> bool:
    """Whether timing both would tell little more than timing one."""
    return all(
        max(one[name], other[name]) < 2 * max(min(one[name], other[name]), 1) for name in one
    )


def _tops(computation: Computation) -> dict[str, int]:
    """The largest value of each size. The one furthest above its floor shrinks until all fit."""
    floors = {x.name: min(max(x.typical or 1, x.lo), x.hi) for x in computation.distinct_sizes}
    tops = {x.name: max(_wanted_top(x), floors[x.name]) for x in computation.distinct_sizes}
    bounds = dict.fromkeys((array.shape for array in computation.inputs), _MOST_ELEMENTS)
    for stage in computation.definitions:
        over = [axis.extent for axis in stage.reduce_axes if not is_unbounded(axis)]
        bounds[*stage.shape, *over] = _MOST_TERMS
    bounds |= dict.fromkeys((array.shape for array in computation.outputs), _MOST_ELEMENTS)
    bounds |= dict.fromkeys((stage.shape for stage in computation.definitions), _MOST_ELEMENTS)

    for shape, bound in bounds.items():
        names = {size.name for size in sizes_in(shape)}
        if not names <= tops.keys():  # It has a size that comes from data.
            continue
        while shrinkable := sorted(name for name in names if tops[name] > floors[name]):
            values = {x: tops[x.name] for x in computation.sizes}
            if math.prod(evaluated(extent, values) for extent in shape) <= bound:
                break
            name = max(shrinkable, key=lambda name: tops[name] / floors[name])
            tops[name] = max(int(tops[name] * _SHRINKING), floors[name])
    return tops


def _wanted_top(size: SizeVar) -> int:
    if size.typical and size.hi == limits.TENSOR_ELEMENTS:
        return min(max(_BEYOND_TYPICAL * size.typical, _LEAST_TOP), size.hi)
    return min(size.hi, _MOST_ELEMENTS)
