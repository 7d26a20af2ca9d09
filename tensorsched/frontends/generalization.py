"""Decides which extents of a function's arguments become sizes, and which calls a trace serves.

Calls that differ only in their arrays' extents are one *family*. The first of a family is compiled
for its own shapes. When other shapes arrive, the axes that have changed become sizes, and axes that
were equal in every call share one. The trace's guards then simplify its graph: after `n == m` there
is one size less, and after `n >= 3` one with a narrower range.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorsched import limits
from tensorsched.frontends.trees import LEAVES, Form
from tensorsched.graph.flow import Flow
from tensorsched.graph.ir import Graph
from tensorsched.ir import index, make
from tensorsched.ir.expr import Expr, SizeVar, is_op
from tensorsched.ir.extents import as_extent, sizes_in
from tensorsched.language.arguments import size_sources
from tensorsched.language.guards import Guards, value_at
from tensorsched.language.resizing import Resizer, shapes_at
from tensorsched.language.sizes import for_users
from tensorsched.schedule.versions import split_ranges, within

Shapes = list[tuple[int, ...]]
Place = tuple[int, int]  # an array among the arguments, and one of its axes
# For each axis, None if it may never vary, or else a name for it. Equal names may share a size.
Names = Mapping[Place, str | None]


def without_extents(forms: Sequence[Form], shapes: Shapes) -> Hashable:
    """What the calls of a family have in common. This adds each array's shape to `shapes`."""
    found: list[Hashable] = []
    for kind, first, second in forms:
        if kind in LEAVES:
            shapes.append(first)
            found.append((kind, len(first), second))
        else:
            found.append((kind, first, second if kind is None else without_extents(second, shapes)))
    return tuple(found)


def with_shapes(forms: Sequence[Form], shapes: Iterator[Any]) -> tuple[Form, ...]:
    def changed(kind: Any, first: Any, second: Any) -> Form:
        if kind in LEAVES:
            return kind, next(shapes), second
        return kind, first, second if kind is None else with_shapes(second, shapes)

    return tuple(changed(*form) for form in forms)


@dataclass
class Family:
    """What the calls so far have shown."""

    # For each axis, its extent in every call that needed a trace.
    history: dict[Place, tuple[int, ...]] = field(default_factory=dict)
    fixed: set[Place] = field(default_factory=set)  # The function needs these axes' numbers.
    # Why each other axis was fixed in some trace. That matters only once it changes.
    pinned: dict[Place, str] = field(default_factory=dict)
    guards: set[str] = field(default_factory=set)  # those of all the traces so far
    traces: int = 0  # how many of those had a new guard
    gave_up: bool = False
    # How many calls changed an axis for the first time, or told apart two that shared a size.
    surprises: int = 0

    def see(self, shapes: Shapes) -> None:
        before = self._count_of_sizes()
        for place, extent in _extents(shapes):
            self.history[place] = (*self.history.get(place, ())[-_REMEMBERED:], extent)
        self.surprises += self._count_of_sizes() > before

    def _count_of_sizes(self) -> int:
        return len({seen for place, seen in self.history.items() if self.has_changed(place)})

    def has_changed(self, place: Place) -> bool:
        return len(set(self.history[place])) > 1

    def sizes_for(
        self, names: Names, all_vary: bool, declared: Mapping[Place, SizeVar]
    ) -> dict[Place, SizeVar]:
        """The size of each axis that is to be symbolic in the next trace."""
        shared: dict[Hashable, SizeVar] = {size: size for size in declared.values()}
        found = {
            x: size for x, size in declared.items() if x not in self.fixed and not self.gave_up
        }
        # Where one axis after another starts to change, the rest are likely to follow.
        all_apart = self.surprises > _MOST_SURPRISES
        all_vary = all_vary or all_apart
        for place, seen in self.history.items():
            name, has_changed = names.get(place, ""), self.has_changed(place)
            if place in declared:
                continue
            if self.gave_up or name is None or place in self.fixed or not (all_vary or has_changed):
                continue
            key = (name, seen) if name or (has_changed and not all_apart) else place
            if key not in shared:
                is_free = name and all(size.name != name for size in shared.values())
                label = name if is_free else f"{name or 'n'}{len(shared)}"
                while any(size.name == label for size in shared.values()):
                    label += "'"
                # A power of two, so that nearby first calls find each other's code on disk.
                typical = 1 << round(np.log2(max(*seen, 1)))
                shared[key] = SizeVar(label, 0, limits.TENSOR_ELEMENTS, typical)
            found[place] = shared[key]
        return found


# Of an axis's extents, the latest so many are kept.
_REMEMBERED = 16
# A batch, a length, a height and a width may each start to change in a call of its own.
_MOST_SURPRISES = 4


def _extents(shapes: Shapes) -> Iterator[tuple[Place, int]]:
    return (((n, axis), x) for n, shape in enumerate(shapes) for axis, x in enumerate(shape))


def symbolic(shapes: Shapes, sizes: Mapping[Place, SizeVar]) -> tuple[Shapes, dict[SizeVar, int]]:
    """The shapes with those sizes in them, and the value that each has in this call."""
    example = {sizes[place]: extent for place, extent in _extents(shapes) if place in sizes}
    general = [
        for_users(
            tuple(as_extent(index.as_index(sizes.get((n, a), x))) for a, x in enumerate(shape))
        )
        for n, shape in enumerate(shapes)
    ]
    return general, example


def simplified(graph: Graph | Flow, assumed: Guards) -> tuple[Graph | Flow, Expr]:
    """The graph with all that the guards tell of single sizes built in, and the other guards."""
    guard = make.all_of(assumed.conditions)
    while values := _solved(guard) or within(sizes_in([guard]), split_ranges(guard)[0]):
        resizer = Resizer(values)
        graph, (guard,) = graph.resized(resizer), resizer.expressions([guard])
    return graph, guard


def _solved(guard: Expr) -> dict[SizeVar, int]:
    """The sizes that an equation gives in terms of others, as `total == past + new` does."""
    facts = [part.args[0] for part in make.conjuncts(guard) if is_op(part, "nonneg")]
    found: dict[SizeVar, int] = {}
    for zero in (fact for fact in facts if index.mul(fact, -1) in facts):
        terms = index.terms_of(zero)[0]
        # The latest size goes, so that the first argument keeps its own.
        for size in sorted(zero.sizes, key=lambda size: -size.serial):
            value = index.sub(size, zero)
            is_plain = terms.get(size) == 1 and size not in value.sizes and value.lo >= 0
            in_use = set(sizes_in(found.values()))
            if is_plain and zero.sizes.isdisjoint(found) and size not in in_use:
                is_wider = size.hi < min(value.hi, limits.TENSOR_ELEMENTS) or value.lo < size.lo
                found |= {} if is_wider else {size: as_extent(value)}
    return found


class Reach:
    """The calls that a graph with sizes serves."""

    def __init__(self, graph: Graph | Flow, guard: Expr) -> None:
        self._inputs, self._guard = graph.inputs, guard
        self._sources = size_sources(graph.inputs, graph.distinct_sizes)

    def includes(self, shapes: Shapes) -> bool:
        values = {x.name: shapes[x.argument][x.axis] for x in self._sources}
        return (
            all(x.least <= values[x.name] <= x.most for x in self._sources)
            and shapes_at(self._inputs, values) == shapes
            and bool(value_at(self._guard, {x: values[x.name] for x in self._guard.sizes}))
        )
