"""`ts.grad`, `ts.value_and_grad`, `ts.vjp` and `ts.stop_gradient`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.jit import jit
from tensorsched.frontends.python.calls import called
from tensorsched.frontends.transforms.closures import OuterValues
from tensorsched.frontends.transforms.regions import TracedBackward
from tensorsched.frontends.transforms.values import (
    Transformed,
    Tree,
    is_bare,
    own_copy,
    require_function,
)
from tensorsched.ir.printer import format_buffer
from tensorsched.language.definition import Array
from tensorsched.language.derivatives import held_constant, unchanged, with_pullback
from tensorsched.language.tensor import Tensor, traced_as
from tensorsched.transforms.backward import Backward
from tensorsched.transforms.copying import Copier
from tensorsched.transforms.stages import filled

Function = Callable[..., Any]


class _Pullback:
    """Runs a function on traced or bare tensors, and can then be called with its cotangents."""

    def __init__(self, function: Any, primals: Sequence[Any], has_aux: bool) -> None:
        self._primals = Tree(tuple(primals), "an argument to differentiate by")
        for each in self._primals.arrays:
            if not each.dtype.is_float:
                raise ComputeError(
                    f"cannot differentiate by {format_buffer(each)}, which holds no floats. "
                    "Convert it, or pass it in an argument that is not differentiated by."
                )
        self._sources, returned = self._primals.arrays, function
        if callable(function):
            # Copies tell the arguments from other uses of the same arrays, as in a closure.
            self._sources = [_marked(each) for each in self._sources]
            returned = called(function, *self._primals.holding(self._sources))
        self.value, self.aux = _with_aux(returned, has_aux)
        self.results = Tree(self.value, "the result to differentiate")
        self._is_traced = traced_as.get() is not None
        # A schedule by hand should not find the copies among its stages.
        originals = dict(zip(self._sources, self._primals.arrays, strict=True))
        self._unmarked = Copier(originals, lambda array: True).copy
        if not self._is_traced:
            self.value, self.aux = (Tree(x).mapped(self._unmarked) for x in (self.value, self.aux))

    def __call__(self, cotangent: Any) -> Any:
        if self._is_traced != (traced_as.get() is not None):
            raise ComputeError("call a pullback in the same jitted function as its ts.vjp.")
        return self.gradients(self.results.matched(cotangent))

    def gradients(self, cotangents: Sequence[Array]) -> Any:
        backward = (TracedBackward if self._is_traced else Backward)(self._sources)
        pairs = zip(self.results.arrays, cotangents, strict=True)
        found = backward.gradients([pair for pair in pairs if pair[0].dtype.is_float])
        return self._primals.holding(found if self._is_traced else [*map(self._unmarked, found)])


def _marked(array: Array) -> Array:
    return with_pullback(own_copy(array), unchanged, [Tensor(array)])._array


def vjp(function: Any, /, *primals: Any, has_aux: bool = False) -> Any:
    """`function(*primals)`, and its pullback: from a cotangent of that to one of each primal.

    With `has_aux`, the function returns `(result, aux)`, and this gives `aux` as a third item.
    With tensors as primals it gives tensors. Those that are already declared from the primals may
    then stand in the place of the function.
    """
    if not (is_bare(function) and is_bare(primals)):
        require_function(function, "vjp")
    if traced_as.get() or is_bare(primals):
        pullback = _Pullback(function, primals, has_aux)
        return (pullback.value, pullback, pullback.aux)[: 2 + has_aux]
    return _vjp_of_arrays(function, primals, has_aux)[: 2 + has_aux]


def _vjp_of_arrays(function: Function, primals: Any, has_aux: bool) -> tuple[Any, Function, Any]:
    """The pullback runs the function again, and by then the caller may have changed what it reads.

    So the primals are copied, and the pullback is traced at once, which freezes the other values.
    """
    kept = Tree.copied(primals)
    value, aux = _with_aux(jit(function)(*Tree.copied(primals)), has_aux)
    outer: OuterValues | None = None

    @jit
    def backward(given: Any, cotangent: Any) -> Any:
        if outer and (name := outer.first_change()):
            raise ComputeError(
                f"{name} has changed since ts.vjp, and the pullback would have to be traced again. "
                "Pass it as a primal, or give NumPy arrays with the types of the result."
            )
        return _Pullback(function, given, has_aux)(cotangent)

    def pullback(cotangent: Any) -> Any:
        is_number = type(cotangent) is float and isinstance(value, np.floating)
        return backward(kept, type(value)(cotangent) if is_number else cotangent)

    backward.graph(kept, value)
    outer = OuterValues(function)
    return value, pullback, aux


def _with_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise ComputeError("with has_aux, the function must return a pair: (result, aux).")
    return (returned[0], returned[1]) if has_aux else (returned, None)


def value_and_grad(
    function: Function, /, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Transformed:
    """A function that gives the scalar `function(*args)`, and its gradient by `args[argnums]`.

    With a tuple of positions, the gradient is a tuple too. With `has_aux`, the function returns
    `(scalar, aux)`, and that pair is the value.
    """
    return _checked(_value_and_gradient, function, argnums, has_aux)


def grad(
    function: Function, /, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Transformed:
    """As `value_and_grad`, but it gives the gradient alone, or with `has_aux` `(gradient, aux)`."""
    return _checked(_gradient, function, argnums, has_aux)


def _checked(run: Function, function: Function, argnums: Any, has_aux: bool) -> Transformed:
    require_function(function, "grad")
    try:
        several = isinstance(argnums, tuple | list)
        argnums = tuple(map(operator.index, argnums)) if several else operator.index(argnums)
    except TypeError:
        raise TypeError(f"argnums is {argnums!r}. Give a position, or a tuple of them") from None
    return Transformed(run, function, argnums, has_aux)


def _gradient(
    function: Function, argnums: Any, has_aux: bool, /, *args: Any, **options: Any
) -> Any:
    value, found = _value_and_gradient(function, argnums, has_aux, *args, **options)
    return (found, value[1]) if has_aux else found


def _value_and_gradient(
    function: Function, argnums: Any, has_aux: bool, /, *args: Any, **options: Any
) -> Any:
    several = isinstance(argnums, tuple)
    numbers = argnums if several else [argnums]
    positions = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
    if len({*positions}) < len(numbers):
        raise TypeError(
            f"argnums is {argnums!r}, and the call has {len(args)} positional arguments. It "
            "must name distinct ones of those"
        )

    def of_primals(*primals: Any) -> Any:
        own = dict(zip(positions, primals, strict=True))
        return called(function, *(own.get(n, x) for n, x in enumerate(args)), **options)

    pullback = _Pullback(of_primals, [args[n] for n in positions], has_aux)
    results = pullback.results
    if not results.is_one_array or results.arrays[0].shape or not results.arrays[0].dtype.is_float:
        raise ComputeError(
            f"a gradient is of one float scalar, and the function gives {results}. Sum that, "
            "use ts.vjp, or give has_aux=True if it is (scalar, aux)."
        )
    found = pullback.gradients([filled("one", results.arrays[0], 1)])
    value = (pullback.value, pullback.aux) if has_aux else pullback.value
    return value, found if several else found[0]


def stop_gradient(x: Any, /) -> Any:
    """The same arrays, but no gradient passes through them."""
    if not traced_as.get() and not is_bare(x):
        return x
    return Tree(x).mapped(lambda array: held_constant(own_copy(array))._array, floats_only=True)
