"""Repeats, on a caller's own lists and dicts, the changes that a traced function made to them.

A function that does `state["w"] = state["w"] - g` changes the dict that it was traced with. Here
that is written down as a plan over numbered objects: first every container and leaf of the
arguments, then the graph's outputs, and then the containers that the function made. Objects keep
their identity as they do in plain Python, so an entry that is only moved is never copied.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorsched.frontends.trees import (
    LEAVES,
    Form,
    assembled,
    container,
    form_of,
    is_container,
    items_of,
)


class _Contents(NamedTuple):
    """A container's keys, if it is a dict, and the numbers of its items."""

    kind: type
    keys: tuple[object, ...] | None
    items: list[int]


class _Output(NamedTuple):
    """A leaf that is made from the graph's output at `position`, or else is a constant."""

    form: Form
    position: int


def objects_in(forms: Sequence[Form], values: Sequence[Any]) -> Iterator[Any]:
    """Each value, followed by all that is inside it."""
    for (kind, _, inner), value in zip(forms, values, strict=True):
        yield value
        if kind is not None and kind not in LEAVES:
            yield from objects_in(inner, items_of(value))


class Watch:
    """Made before a function is traced, to tell afterwards which containers it changed."""

    def __init__(self, forms: Sequence[Form], values: Sequence[Any]) -> None:
        self.objects = list(objects_in(forms, values))
        self._before = {
            n: each.copy()
            for n, each in enumerate(self.objects)
            if type(each) is list or _is_dict(each)
        }

    def includes_any(self, values: Iterable[object]) -> bool:
        return not set(map(id, self.objects)).isdisjoint(id(x) for x in values if x is not None)

    def changed(self) -> list[int]:
        return [n for n, old in self._before.items() if not _is_same(old, self.objects[n])]


def _is_dict(value: object) -> bool:
    return isinstance(value, dict) and is_container(value)


def _is_same(old: Any, new: Any) -> bool:
    before, after = ([*map(id, each), *map(id, items_of(each))] for each in (old, new))
    return before == after


class _Planner:
    """Numbers the objects that a traced function left behind, each after those that it holds."""

    def __init__(self, given: Sequence[Any], outputs: list[Any]) -> None:
        self.steps: list[_Contents | _Output] = []
        self._first, self._outputs = len(given), outputs
        self._numbers = {id(each): n for n, each in enumerate(given)}
        self._positions = {id(each): n for n, each in enumerate(outputs)}

    def number_of(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self.steps.append(self.contents(value) if is_container(value) else self._output(value))
            self._numbers[id(value)] = self._first + len(self.steps) - 1
        return self._numbers[id(value)]

    def contents(self, value: Any) -> _Contents:
        keys = tuple(value) if isinstance(value, dict) else None
        return _Contents(type(value), keys, [*map(self.number_of, items_of(value))])

    def _output(self, value: Any) -> _Output:
        if id(value) in self._positions:
            return _Output(form_of(value, []), self._positions[id(value)])
        position = len(self._outputs)
        return _Output(form_of(value, self._outputs), position)


class Changes:
    """The plan. It adds to `outputs` the arrays that the containers need and that are not there."""

    def __init__(self, watch: Watch, result: object, outputs: list[Any]) -> None:
        planner = _Planner(watch.objects, outputs)
        self._changed = {n: planner.contents(watch.objects[n]) for n in watch.changed()}
        self._result, self._steps = planner.number_of(result), planner.steps

    def refuse_shared(self, objects: Sequence[Any]) -> None:
        """Tracing took each place in the arguments for a container of its own."""
        for n in self._changed:
            if sum(each is objects[n] for each in objects) > 1:
                raise ValueError(
                    f"the function changes a {type(objects[n]).__name__} that stands twice in its "
                    "arguments. Pass it once, or pass a copy"
                )

    def apply(self, objects: list[Any], outputs: Sequence[Any]) -> Any:
        """Changes the caller's containers, among `objects`, and gives the function's result."""
        for step in self._steps:
            if isinstance(step, _Output):
                objects.append(
                    assembled(step.form, iter(outputs[step.position : step.position + 1]).__next__)
                )
            else:
                objects.append(container(step.kind, step.keys, [objects[n] for n in step.items]))
        for number, (_, keys, items) in self._changed.items():
            target, values = objects[number], [objects[n] for n in items]
            if keys is None:
                target[:] = values
            else:
                if keys != tuple(target):
                    target.clear()
                target.update(zip(keys, values, strict=True))
        return objects[self._result]
