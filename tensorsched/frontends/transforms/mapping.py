"""`ts.vmap`: traces a function for one example, and declares it again with an axis for the batch.

If a branch, the end of a loop or a shape differs between examples, no axis can express that. The
function then becomes the body of a loop over the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import measuring
from tensorsched.frontends.numpy.cutting import placeholder_like
from tensorsched.frontends.numpy.notes import current_place, notes
from tensorsched.frontends.numpy.scopes import Scope
from tensorsched.frontends.python.calls import called
from tensorsched.frontends.transforms.bodies import (
    Inside,
    Replay,
    new_body,
    regions_in,
    sources_of,
)
from tensorsched.frontends.transforms.values import (
    Transformed,
    Tree,
    as_tensor,
    leaves_in,
    require_function,
    with_leaves,
)
from tensorsched.frontends.trees import is_container, items_of
from tensorsched.ir import index
from tensorsched.ir.control import Body, Loop, Measure, Region
from tensorsched.ir.expr import ZERO, Read
from tensorsched.ir.extents import sizes_in, typical
from tensorsched.language.definition import Array
from tensorsched.language.sizes import for_users
from tensorsched.language.tensor import Tensor, traced_as
from tensorsched.transforms.copying import Copier, all_operands
from tensorsched.transforms.stages import axes_for, mapped, updated

Function = Callable[..., Any]


def vmap(function: Function, /, in_axes: Any = 0, out_axes: Any = 0) -> Transformed:
    """A function that applies `function` to each slice of its arguments, and stacks the results.

    `in_axes` is the axis to slice along, or None for an argument that all slices share. It is one
    for all arguments, or a tuple with an item for each, which may itself have the form of the
    argument's containers. `out_axes` says likewise where the new axis goes. Arguments that are
    given by keyword are sliced along axis 0.
    """
    require_function(function, "vmap")
    return Transformed(_mapped, function, in_axes, out_axes)


def _mapped(function: Function, in_axes: Any, out_axes: Any, /, *args: Any, **options: Any) -> Any:
    batch = _Batch()
    axes = _axis_of_each((args, options), (in_axes, 0), "in_axes")
    given = with_leaves((args, options), lambda x: batch.example(x, next(axes)))

    def run() -> Any:
        own, named = with_leaves(given, lambda x: Tensor(x) if isinstance(x, Array) else x)
        return called(function, *own, **named)

    return batch.results(run, out_axes)


def _axis_of_each(value: Any, axes: Any, name: str) -> Iterator[int | None]:
    """For each leaf. An axis that stands for a container is that of all in it."""
    if not is_container(axes):
        if axes is not None and type(axes) is not int:
            raise TypeError(f"{name} has {axes!r}. Give whole numbers or None")
        if not is_container(value):
            yield axes
        for each in items_of(value) if is_container(value) else ():
            yield from _axis_of_each(each, axes, name)
        return
    is_dict = isinstance(axes, dict)
    fits = is_container(value) and is_dict == isinstance(value, dict)
    if not fits or (axes.keys() != value.keys() if is_dict else len(axes) != len(value)):
        raise ComputeError(f"{name} has {axes!r} where there is {Tree(value)}. Give one for each.")
    for key in value if is_dict else range(len(value)):
        yield from _axis_of_each(value[key], axes[key], name)


def _moved(array: Array, source: int, target: int) -> Array:
    order = [n for n in range(len(array.shape)) if n != source]
    order.insert(target, source)
    axes = axes_for([array.shape[n] for n in order])
    return mapped(
        array.name, axes, Read(array, tuple(axes[order.index(n)] for n in range(len(axes))))
    )


def _checked_axis(axis: int, rank: int, name: str) -> int:
    if not -rank <= axis < rank:
        raise ComputeError(f"{name} has the axis {axis} for an array of {rank} dimensions.")
    return axis % rank


class _Batch:
    """One call of a mapped function."""

    def __init__(self) -> None:
        self._arguments: dict[Array, Array] = {}  # for each example, the batch with its axis first
        self._size = 0

    def example(self, leaf: Any, axis: int | None) -> Any:
        if axis is None or leaf is None or isinstance(leaf, str):
            return leaf
        array = as_tensor(leaf)._array
        whole = _moved(array, _checked_axis(axis, len(array.shape), "in_axes"), 0)
        self._size = self._size if self._arguments else whole.shape[0]
        if (sizes := for_users((self._size, whole.shape[0])))[0] != sizes[1]:
            raise ComputeError(
                f"vmap's arguments have {sizes[0]} and {sizes[1]} slices. Give as many."
            )
        self._arguments[example := Array(array.name, whole.shape[1:], array.dtype)] = whole
        return example

    def results(self, run: Callable[[], Any], out_axes: Any) -> Any:
        if not self._arguments:
            raise ComputeError("vmap has no argument to slice. Give in_axes an axis for one.")
        if traced_as.get():
            tree, body = self._traced(run)
            copies = self._replayed(body)
        else:
            tree = Tree(run(), "vmap's result")
            copier = Copier(dict(self._arguments), lambda array: True, self._size)
            copies = [*map(copier.copy, tree.arrays)]
        pairs = zip(
            leaves_in(tree.value), _axis_of_each(tree.value, out_axes, "out_axes"), strict=True
        )
        given, results = [axis for leaf, axis in pairs if leaf is not None], []
        for old, new, axis in zip(tree.arrays, copies, given, strict=True):
            is_batched = len(new.shape) > len(old.shape)
            if axis is None and is_batched:
                raise ComputeError("out_axes has None for a result that differs between slices.")
            if axis is not None and not is_batched:
                axes = axes_for((self._size, *old.shape))
                new = mapped(new.name, axes, Read(new, axes[1:]))
            if axis is not None:
                new = _moved(new, 0, _checked_axis(axis, len(new.shape), "out_axes"))
            results.append(new)
        return tree.holding(results)

    def _traced(self, run: Callable[..., Any]) -> tuple[Tree, Body]:
        gathered = notes.get()
        scope = Scope(gathered.scope, gathered.scope.is_speculative, [next(gathered.numbers)])
        with measuring.entered(scope):
            tree = Tree(run(), "vmap's result")
            if scope.saved or scope.stores:
                raise ComputeError(
                    "a function under vmap changes an array or a container that all slices share. "
                    "Change a copy, and return it."
                )
        body = Body(tuple(self._arguments), tuple(scope.steps), tuple(tree.arrays))
        if not Inside(body).sizes.isdisjoint(sizes_in(n for x in tree.arrays for n in x.shape)):
            raise ComputeError(
                "data decides the shape of a result under vmap, so it cannot be stacked."
            )
        return tree, body

    def _replayed(self, body: Body) -> list[Array]:
        try:
            return _Batching(body, dict(self._arguments), self._size).run()
        except _Diverges:
            return self._in_a_loop(body)

    def _in_a_loop(self, body: Body) -> list[Array]:
        outputs = [Array(x.name, (self._size, *x.shape), x.dtype) for x in body.results]
        params, (size,) = [*map(placeholder_like, outputs)], for_users((self._size,))
        with new_body() as scope:
            n, _ = measuring.new_size("slice", 0, size - 1, typical(self._size) // 2, False)
            slices = {}
            for example, whole in self._arguments.items():
                axes = axes_for(example.shape)
                slices[example] = mapped(example.name, axes, Read(whole, (n, *axes)))
            notes.get().repeated.update(slices.values())
            results = []
            for param, array in zip(params, Replay(body, slices).run(), strict=True):
                axes = axes_for(array.shape)
                results.append(updated(array.name, param, axes, (n, *axes), Read(array, axes)))
            bodies = (Body(tuple(params), tuple(scope.steps), tuple(results)),)
        bounds, inits = (ZERO, index.as_index(self._size)), (None,) * len(outputs)
        measuring.add_step(Loop(inits, tuple(outputs), bodies, bounds, current_place(), n, 1, None))
        return outputs


class _Diverges(Exception):
    """The slices do not all take the same way through the function."""


class _Batching(Replay):
    def measure(self, step: Measure) -> Measure:
        new = super().measure(step)
        if new.source.shape:
            raise _Diverges
        return new

    def batched_outputs(self, region: Region) -> list[bool]:
        inner = regions_in([x for body in region.bodies for x in body.steps])
        known: dict[Region, list[dict[Array, None]]] = {}

        def operands(array: Array) -> Sequence[Array]:
            if array not in inner:
                return all_operands(array)
            if (own := inner[array]) not in known:
                known[own] = sources_of(own, operands)
            return [
                x for x in known[own][own.outputs.index(array)] if x not in own.bodies[0].params
            ]

        def varies(array: Array) -> bool:
            return array not in region.bodies[0].params and self.copy(array).shape != array.shape

        batched = [any(map(varies, each)) for each in sources_of(region, operands)]
        if isinstance(region, Loop) and region.going is not None and batched[region.going]:
            raise _Diverges
        return batched
