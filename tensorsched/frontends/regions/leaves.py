"""The values that pass through a region: how they are taken apart, typed and merged."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.numbers import COMPUTED
from tensorsched.frontends.numpy.variables import Variable, dtype_of, variable
from tensorsched.frontends.trees import Deferred, container, is_container, items_of
from tensorsched.language import Tensor
from tensorsched.language.definition import Array
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import Size, answer_to, extent_of, for_users

_NUMBERS: dict[type, np.dtype[Any]] = {x: np.dtype(x) for x in (bool, int, float)}


class Unsteady(ComputeError):
    """A value has no one type on all the ways through a region."""


class Missing:
    """What a name holds while it has no value. Loading it raises `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Kind(NamedTuple):
    """`python` is `np.ndarray`, `np.generic`, or the type of a Python number."""

    python: type
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        is_number = self.python in _NUMBERS
        return self.python.__name__ if is_number else f"{self.dtype}{list(self.shape)}"

    @property
    def user_shape(self) -> tuple[int, ...]:
        return for_users(self.shape)

    def placeholder(self, name: str) -> Array:
        return Array(name, self.shape, element_type(self.dtype))

    def holding(self, array: Array) -> Variable:
        """What the traced function gets for a param or an output of this kind."""
        new = variable(Tensor(array))
        new.kind = np.generic if self.python is bool else self.python
        new.slot = COMPUTED if self.python in _NUMBERS else None
        return new

    def array_of(self, leaf: Any) -> Array:
        if type(leaf) in _NUMBERS or isinstance(leaf, np.generic):  # LLVM can see a literal.
            return ufuncs.full(self.user_shape, np.array(leaf, self.dtype))._array
        x = variable(leaf)
        if (x._array.shape, dtype_of(x)) == (self.shape, self.dtype):
            return x._array
        return ufuncs.full(self.user_shape, ufuncs.astype(x, self.dtype))._array


def kind_of(leaf: Any) -> Kind | None:
    """None for what no array can hold."""
    if isinstance(leaf, Variable):
        is_bool = leaf.slot is not None and leaf.dtype == "bool"
        return Kind(bool if is_bool else leaf.kind, leaf._array.shape, dtype_of(leaf))
    if isinstance(leaf, np.ndarray | np.generic):
        python: type = np.ndarray if isinstance(leaf, np.ndarray) else np.generic
        return Kind(python, leaf.shape, leaf.dtype) if leaf.dtype.kind not in "cOSU" else None
    python = leaf._python_type() if isinstance(leaf, Size) else type(leaf)
    return Kind(python, (), _NUMBERS[python]) if python in _NUMBERS else None


def described(leaf: Any) -> str:
    return str(kind_of(leaf) or ("None" if leaf is None else f"a {type(leaf).__name__}"))


def joined(a: Kind | None, b: Kind | None) -> Kind | None:
    """A kind that holds both, by NumPy's promotion. Arrays must agree in shape and type."""
    if a is None or b is None or len(a.shape) != len(b.shape):
        return None
    pairs = zip(a.user_shape, b.user_shape, strict=True)
    if not all(extent_of(n) == extent_of(m) or answer_to(n == m) for n, m in pairs):
        return None
    if a.python in _NUMBERS and b.python in _NUMBERS:
        return max(a, b, key=lambda each: [*_NUMBERS].index(each.python))
    if a.shape and a.dtype != b.dtype:
        return None
    dtype = np.result_type(*(x.python() if x.python in _NUMBERS else x.dtype for x in (a, b)))
    return Kind(np.ndarray if a.python is b.python is np.ndarray else np.generic, a.shape, dtype)


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Size):
        return bool(a._expr is b._expr)
    if isinstance(a, np.generic | int | float | str):
        return repr(a) == repr(b)
    return isinstance(a, Missing)


def flattened(value: Any) -> tuple[Hashable, list[Any]]:
    """The structure of nested containers, and their leaves as they are now."""
    if not is_container(value):
        if isinstance(value, Deferred):
            return None, [value.array()]
        is_host = type(value) is np.ndarray
        return None, [notes.get().host_arrays.current(value) if is_host else value]
    parts = [*map(flattened, items_of(value))]
    keys = tuple(value) if isinstance(value, dict) else None
    structure: Any = type(value), keys, tuple(inner for inner, _ in parts)
    return structure, [leaf for _, leaves in parts for leaf in leaves]


def rebuilt(structure: Any, leaves: Sequence[Any] | Iterator[Any]) -> Any:
    rest = iter(leaves)
    if structure is None:
        return next(rest)
    kind, keys, inner = structure
    return container(kind, keys, [rebuilt(each, rest) for each in inner])


def as_object(leaf: Any) -> Variable | None:
    """The variable for an array, which can be changed in place. None for a number."""
    if isinstance(leaf, np.ndarray):
        found: Variable = notes.get().host_arrays.adopt(leaf)
        return found
    return leaf if isinstance(leaf, Variable) and leaf.kind is np.ndarray else None


def memories_of(leaf: Any) -> list[Variable]:
    """The variables whose memory an array shares, or may share."""
    found = as_object(leaf)
    return [] if found is None else [found._owner, *found._owner.twins]
