"""The tensor that a traced function sees, with the methods and operators of NumPy's arrays."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import indexing, python_numbers, reductions, sorting, ufuncs
from tensorsched.frontends.numpy.functions import FUNCTIONS
from tensorsched.frontends.numpy.masks import Selection
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.operands import Function, mask_for
from tensorsched.frontends.numpy.variables import (
    Variable,
    dtype_of,
    fresh,
    is_python_number,
    size_as_operand,
    variable,
)
from tensorsched.frontends.numpy.views import reshape
from tensorsched.ir import make
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.local_sizes import NotKnown
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import Size
from tensorsched.language.tensor import Tensor, traced_as
from tensorsched.language.value import Value

# Methods that are NumPy's function of the same name.
_METHODS = frozenset(
    [
        "all",
        "any",
        "argmax",
        "argmin",
        "argpartition",
        "argsort",
        "astype",
        "clip",
        "compress",
        "cumprod",
        "cumsum",
        "diagonal",
        "dot",
        "max",
        "mean",
        "min",
        "nonzero",
        "prod",
        "put",
        "ravel",
        "repeat",
        "round",
        "searchsorted",
        "squeeze",
        "std",
        "sum",
        "swapaxes",
        "take",
        "trace",
        "var",
    ]
)
_FOLDING: dict[str, Function] = {
    "reduce": reductions.fold,
    "reduceat": reductions.fold_segments,
    "accumulate": reductions.accumulate,
}
_signature = cache(inspect.signature)


class TypeName(str):
    """A type's name, as every tensor gives it, that also serves as NumPy's dtype."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __getattr__(self, name: str) -> Any:
        return getattr(ELEMENT_TYPES[str(self)].numpy, name)

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) or bool(ELEMENT_TYPES[str(self)].numpy == other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _operator(ufunc: np.ufunc, swapped: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *other: Any) -> Any:
        if traced_as.get():
            other = tuple(size_as_operand(x) if isinstance(x, Size) else x for x in other)
        if any(isinstance(each, Value | Selection) or each is None for each in other):
            return NotImplemented
        operands = (*other, self) if swapped else (self, *other)
        if all(map(is_python_number, operands)):
            return python_numbers.applied(ufunc, operands)
        return _called(ufunc, *operands)

    return method


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    def in_place(self: Traced, other: Any) -> Any:
        if self.kind is not np.ndarray:
            return NotImplemented  # A scalar never changes: its name gets the new value.
        return _stored(_called(ufunc, self, other), self)

    return _operator(ufunc), _operator(ufunc, swapped=True), in_place


@cache
def _element_wise(ufunc: np.ufunc) -> Function:
    return partial(ufuncs.call, ufunc)


def _called(ufunc: np.ufunc, *operands: Any) -> Variable:
    function = FUNCTIONS.get(ufunc) or _element_wise(ufunc)
    return variable(function(*map(size_as_operand, operands)))


def _checked_call(
    name: str, function: Function, args: Sequence[Any], options: dict[str, Any]
) -> Any:
    try:
        _signature(function).bind(*args, **options)
    except TypeError as error:
        raise ComputeError(f"{name} cannot be traced with these arguments: {error}.") from None
    return function(*args, **options)


def _delivered(result: Variable, out: object, where: Any) -> Variable:
    """With `where` and no `out`, NumPy leaves the other elements unset. Here they are 0."""
    if out is not None:
        return _stored(result, out, where)
    return result if where is True else fresh(ufuncs.where(where, result, False))


def _stored(result: Variable, out: object, where: Any = True) -> Variable:
    if type(out) is np.ndarray:
        out = notes.get().host_arrays.for_writing(out, is_traced=True)
    if not isinstance(out, Variable):
        raise ComputeError(f"a traced value cannot be written into a {type(out).__name__}.")
    if not np.can_cast(dtype_of(result), dtype_of(out), "same_kind"):
        raise ComputeError(f"cannot write {result.dtype} into {out.dtype}. Use .astype() first.")
    new = ufuncs.full(out.shape, result, out.dtype)
    out.write(new if where is True else ufuncs.where(mask_for(out, where), new, out))
    return out


def traced_call(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """What stands for a call of one of NumPy's functions."""
    name = f"{function.__module__}.{function.__name__}"
    if function not in FUNCTIONS:
        raise ComputeError(
            f"{name} cannot be traced. Call it outside the jitted function, or write it with "
            "other functions or with ts.compute."
        )
    options = {key: value for key, value in options.items() if key not in ("device", "like")}
    out = options.pop("out", None)
    result = _checked_call(name, FUNCTIONS[function], args, options)
    return result if out is None else _stored(result, out)


class Traced(Variable):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any
    ) -> Any:
        name = f"{ufunc.__name__}.{method}".removesuffix(".__call__")
        if any(isinstance(each, Selection) for each in operands):
            return NotImplemented
        if method == "at":
            return indexing.combine_at(ufunc, *operands)
        if method in _FOLDING and ufunc in reductions.FOLDS:
            result = _checked_call(name, _FOLDING[method], (ufunc, *operands), options)
            return result if out is None else _stored(result, out[0])
        if method not in ("__call__", "outer"):
            raise ComputeError(
                f"{name} cannot be traced. Write it with other functions or with ts.compute."
            )
        if method == "outer":
            first = indexing.get_item(variable(operands[0]), (..., *[None] * np.ndim(operands[1])))
            operands = first, variable(operands[1])
        where = options.pop("where", True)
        function = FUNCTIONS.get(ufunc) or _element_wise(ufunc)
        found = _checked_call(name, function, [*map(size_as_operand, operands)], options)
        pairs = zip(found if ufunc.nout > 1 else [found], out or [None] * ufunc.nout, strict=True)
        results = tuple(_delivered(variable(each), target, where) for each, target in pairs)
        return results if ufunc.nout > 1 else results[0]

    def __array_function__(
        self, function: Callable[..., Any], kinds: Any, args: Any, options: dict[str, Any]
    ) -> Any:
        if Selection in kinds:
            return NotImplemented
        return traced_call(function, args, options)

    @property
    def dtype(self) -> str:
        return TypeName(super().dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Any:
        return self

    @property
    def imag(self) -> Any:
        return FUNCTIONS[np.imag](self)

    def conjugate(self) -> Variable:
        return self

    conj = conjugate

    def transpose(self, *axes: Any) -> Any:
        return FUNCTIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, order: str = "C") -> Variable:
        return reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def copy(self, order: str = "C") -> Variable:
        new = fresh(self).as_array() if self.kind is np.ndarray else fresh(self)
        new.is_dense = order == "C" and self.kind is np.ndarray
        return new

    def __copy__(self, memo: object = None) -> Variable:
        return self.frozen()

    __deepcopy__ = __copy__

    def view(self, dtype: Any) -> Variable:
        """The same bits as another type of number. It cannot follow writes to this array."""
        old, new = element_type(str(self.dtype)), element_type(dtype)
        if old.bits != new.bits or "bool" in (old.kind, new.kind):
            raise ComputeError(
                f"a traced view of {old} must be a number of the same width, got {new}. "
                "Take its parts with shifts and masks."
            )
        bits = ufuncs.mapped("view", lambda x: Value(make.bitcast(x._expr, new)), self)
        return bits.viewing(self, None)

    def flatten(self) -> Variable:
        return fresh(reshape(self, -1))

    def item(self) -> Variable:
        kind = {"b": bool, "i": int, "u": int}.get(dtype_of(self).kind, float)
        return python_numbers.as_python_number(reshape(self, ()), kind)

    def fill(self, value: object) -> None:
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        if name in ("sort", "partition"):
            return partial(sorting.in_place, getattr(np, name), self)
        if name in _METHODS:
            function = getattr(np, name)
            return lambda *args, **options: self.__array_function__(
                function, (), (self, *args), options
            )
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise ComputeError(f"an array's .{name} cannot be traced. Use it on the function's result.")

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple | list) else (key,)
        if traced_as.get() is None or any(
            isinstance(x, Value) and not isinstance(x, Size) for x in items
        ):
            return Tensor.__getitem__(self, key)
        return indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.set_item(self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a scalar has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Variable]:  # type: ignore[override]
        return (indexing.get_item(self, n) for n in range(len(self)))

    def __repr__(self) -> str:
        if traced_as.get() and notes.get().scope.is_speculative:
            raise NotKnown("Python makes a text of a value that is not known until the call.")
        return super().__repr__()

    def __bool__(self) -> NoReturn:
        raise NotKnown(
            "a traced value is not known until the call, so Python cannot branch on it here. Use "
            "ts.cond or np.where, or name the argument that it comes from in static=. Python's own "
            "`if` and `while` take one only in a function whose source is in a file or a notebook."
        )

    def __float__(self) -> NoReturn:
        raise NotKnown(
            "a traced value is not known until the call, so it is no Python number. Use NumPy's "
            "functions in place of math's; for a size, name the argument in static=."
        )

    __index__ = __int__ = __round__ = __float__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise NotKnown(
            "a traced value cannot become one of NumPy's own arrays. Leave out np.asarray, use "
            "np.stack for np.array([...]), and ts.constant(table)[i] for table[i]."
        )

    def __pow__(self, exponent: Any) -> Any:
        # The short cuts of NumPy's operator, which tell for bools and for -0.0 and -inf.
        if self.kind is np.ndarray and type(exponent) is int and exponent == 2:
            return _called(np.square, self)
        is_root = type(exponent) is float and exponent == 0.5 and "float" in self.dtype
        if self.kind is np.ndarray and is_root:
            return _called(np.sqrt, self)
        return _operator(np.power)(self, exponent)

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __rpow__, __ipow__ = _arithmetic(np.power)[1:]
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __lt__, __le__, __gt__ = map(_operator, (np.less, np.less_equal, np.greater))
    __ge__, __eq__, __ne__ = map(_operator, (np.greater_equal, np.equal, np.not_equal))
    __neg__, __pos__ = map(_operator, (np.negative, np.positive))
    __abs__, __invert__ = map(_operator, (np.absolute, np.invert))
