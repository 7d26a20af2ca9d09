"""Derivatives that an operator states for itself, in place of those that its definition implies.

A definition may be written for accuracy or speed in a way that differentiates badly: `arctan` goes
through `abs`, and a sort through the bits of its keys. Its author then attaches a `Derivative` to
the result. That changes no value, and costs nothing until a gradient is asked for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tensorsched.caching import cached_property
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor, traced_as

# `pullback(g, y, *operands)` takes the cotangent `g` of an element `y`, and gives each operand's.
Pullback = Callable[..., Sequence[Any]]
_Tensor = TypeVar("_Tensor", bound=Tensor)


@dataclass(frozen=True, eq=False)
class Derivative:
    """The result is differentiated as an element-wise function of operands that have its shape."""

    declare_operands: Callable[[], Sequence[Array]]
    pullback: Pullback

    @cached_property
    def operands(self) -> tuple[Array, ...]:
        """They are declared outside any trace, since that of the result may have moved on."""
        token = traced_as.set(None)
        try:
            return tuple(self.declare_operands())
        finally:
            traced_as.reset(token)


stated: WeakKeyDictionary[Array, Derivative] = WeakKeyDictionary()


def unchanged(g: Any, y: Any, x: Any) -> Sequence[Any]:
    """The pullback of the identity."""
    return [g]


def with_pullback(
    result: _Tensor,
    pullback: Pullback,
    operands: Sequence[Tensor],
    prepared: Callable[..., Sequence[Tensor]] = lambda *operands: operands,
) -> _Tensor:
    """`prepared(*operands)` declares the tensors that `pullback` is about, if those are others."""
    arrays = [each._array for each in operands]
    if result._array.dtype.is_float:
        stated[result._array] = Derivative(
            lambda: [each._array for each in prepared(*map(Tensor, arrays))], pullback
        )
    return result


def differentiated_like(
    result: _Tensor, equivalent: Callable[..., Tensor], *operands: Tensor
) -> _Tensor:
    """`equivalent(*operands)` must declare a tensor with the same elements."""
    return with_pullback(result, unchanged, operands, lambda *given: [equivalent(*given)])


def held_constant(result: _Tensor) -> _Tensor:
    """No gradient passes through it."""
    return with_pullback(result, lambda g, y: [], [])
