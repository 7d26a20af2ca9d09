"""Puts numbers, or other sizes, in the place of a computation's sizes.

The index algebra then folds what it can. With `n = 1`, the result is what a declaration with a
fixed 1 gives. With a size of a narrower range, loops that cannot repeat and masks that cannot fail
are gone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Expr, Read, SizeVar, Var
from tensorsched.ir.extents import as_extent, evaluated, sizes_in
from tensorsched.ir.make import rebuild
from tensorsched.ir.walk import postorder
from tensorsched.language.arguments import CallSizes, size_sources
from tensorsched.language.definition import Array, Computation, Definition


class Resizer:
    """Give it each definition after those that it reads. `arrays` has what each one became."""

    def __init__(self, values: Mapping[SizeVar, int] | Mapping[Expr, Expr]) -> None:
        self._values: dict[Expr, Expr] = {old: index.as_index(x) for old, x in values.items()}
        self.arrays: dict[Buffer, Array] = {}

    def extent(self, extent: int) -> int:
        return extent if isinstance(extent, int) else as_extent(self.expressions([extent])[0])

    def array(self, array: Array) -> Array:
        if array not in self.arrays:
            shape = tuple(map(self.extent, array.shape))
            self.arrays[array] = array if shape == array.shape else replace(array, shape=shape)
        return self.arrays[array]

    def expressions(self, exprs: Sequence[Expr], own: Mapping[Expr, Expr] = {}) -> list[Expr]:
        done = {**self._values, **own}
        for node in postorder(exprs, lambda x: bool(x.sizes or x.reads) and x not in done):
            args = tuple([done.get(arg, arg) for arg in node.args])
            if isinstance(node, Var):
                done[node] = self._variable(node)
            elif isinstance(node, Read) and isinstance(node.buffer, Array):
                done[node] = Read(self.array(node.buffer), args[:-1], args[-1])
            elif args != node.args:
                done[node] = rebuild(node, args)
        return [done.get(expr, expr) for expr in exprs]

    def _variable(self, var: Var) -> Var:
        return Var(var.name, self.extent(var.extent), origin=var.origin) if var.sizes else var

    def definition(self, old: Definition) -> Definition:
        if not old.sizes and all(self.array(each) is each for each in old.inputs):
            return old
        axes, over = ([*map(self._variable, each)] for each in (old.axes, old.reduce_axes))
        own = dict[Expr, Expr](zip((*old.axes, *old.reduce_axes), (*axes, *over), strict=True))
        new = old.map_expressions(lambda exprs: self.expressions(exprs, own))
        kind = replace(new.reduction, axes=tuple(over)) if new.reduction else new.kind
        if new.update:
            kind = replace(new.update, base=self._base(new.update.base))
        new = replace(new, axes=tuple(axes), kind=kind).with_new_outputs()
        for before, after in zip(old.outputs, new.outputs, strict=True):
            self.arrays[before] = after
        return new

    def _base(self, base: Buffer) -> Buffer:
        if isinstance(base, Array):
            return self.array(base)
        return replace(base, shape=tuple(map(self.extent, base.shape)))

    def computation(self, old: Computation) -> Computation:
        for definition in old.definitions:
            self.definition(definition)
        return Computation([*map(self.array, old.inputs)], [*map(self.array, old.outputs)])


def specialized(computation: Computation, values: Mapping[str, int]) -> Computation:
    """The computation with a number for each of its sizes, given by name."""
    if not computation.sizes:
        return computation
    return Resizer({x: values[x.name] for x in computation.sizes}).computation(computation)


def for_arguments(computation: Computation, arrays: Sequence[object]) -> Computation:
    """The computation with the sizes that a call with these arguments has."""
    if not computation.sizes:
        return computation
    sources = size_sources(computation.inputs, computation.distinct_sizes)
    sizes = CallSizes(computation.inputs, sources, arrays)
    sizes.refuse_others(shapes_at(computation.inputs, sizes.values))
    return specialized(computation, sizes.values)


def shapes_at(arrays: Sequence[Buffer], values: Mapping[str, int]) -> list[tuple[int, ...]]:
    extents = {extent for array in arrays for extent in array.shape}
    sizes = {size: values[size.name] for size in sizes_in(extents)}
    numbers = {extent: evaluated(extent, sizes) for extent in extents}
    return [tuple([numbers[extent] for extent in array.shape]) for array in arrays]
