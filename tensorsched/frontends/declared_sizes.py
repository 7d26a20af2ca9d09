"""The axes that a user has named as sizes beforehand, with `ts.jit(dynamic={...})`."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsched.errors import Error
from tensorsched.frontends.generalization import Place, Shapes, without_extents
from tensorsched.frontends.trees import Form
from tensorsched.graph.compiled import DeclaredSize
from tensorsched.ir.expr import SizeVar
from tensorsched.language.value import Value

_EXAMPLE = 'as in {"x": {0: ts.size("n")}}'


def declared_sizes(dynamic: Mapping[Any, Any]) -> tuple[DeclaredSize, ...]:
    found = []
    for argument, axes in dynamic.items():
        if not isinstance(argument, str) or not isinstance(axes, Mapping):
            raise Error(f"dynamic has {argument!r}: {axes!r}. Map names to axes, {_EXAMPLE}.")
        for axis, given in axes.items():
            size = given._expr if isinstance(given, Value) else None
            if type(axis) is not int or not isinstance(size, SizeVar):
                raise Error(
                    f"dynamic has {axis!r}: {given!r} for {argument!r}. Map the numbers of axes "
                    f"to plain sizes, {_EXAMPLE}."
                )
            found.append(DeclaredSize(argument, axis, size.name, size.hi, size.typical))
    return tuple(found)


def sizes_by_place(
    declared: Sequence[DeclaredSize], names: Sequence[str], forms: Sequence[Form]
) -> dict[Place, SizeVar]:
    """An argument that holds several arrays has the size in each of them."""
    found: dict[Place, SizeVar] = {}
    first: dict[str, tuple[str, int, SizeVar]] = {}
    shapes: Shapes = []
    for name, form in zip(names, forms, strict=True):
        start = len(shapes)
        without_extents([form], shapes)
        for each in (x for x in declared if x.argument == name):
            for n, shape in enumerate(shapes[start:], start):
                if not -len(shape) <= each.axis < len(shape):
                    raise ValueError(f"dynamic names axis {each.axis} of {name}, of shape {shape}.")
                extent, own = shape[each.axis], SizeVar(each.name, 0, each.most, each.typical)
                other, known, size = first.setdefault(each.name, (name, extent, own))
                if extent != known:
                    raise ValueError(
                        f"the size {size} is {known} in {other} and {extent} in {name}."
                    )
                if extent > size.hi:
                    raise ValueError(
                        f"the size {size} is {extent} in {name}; its most is {size.hi}."
                    )
                found[n, each.axis % len(shape)] = size
    return found
