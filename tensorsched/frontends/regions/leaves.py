"""The values that pass through a region: how they are taken apart, typed and merged."""

from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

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
# A Python int that meets one of these stays apart from it. With a wider type, it takes that.
_WRAP_SOON = "int8", "int16", "uint8", "uint16", "uint32"


class Unsteady(ComputeError):
    """A value has no one type on all the ways through a region."""


class Missing:
    """What a name holds while it has no value. Loading it raises `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Kind(NamedTuple):
    """`python` is `np.ndarray`, `np.generic`, or the type of a Python number.

    An int with a `narrow` type is either a Python int or a NumPy scalar of that type, which would
    wrap around. Its array has the value, and then whether it is NumPy's.
    """

    python: type
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    narrow: str = ""

    def __str__(self) -> str:
        is_number = self.python in _NUMBERS
        return self.python.__name__ if is_number else f"{self.dtype}{list(self.shape)}"

    @property
    def user_shape(self) -> tuple[int, ...]:
        return for_users(self.shape)

    def placeholder(self, name: str) -> Array:
        return Array(name, (2,) if self.narrow else self.shape, element_type(self.dtype))

    def holding(self, array: Array) -> Variable:
        """What the traced function gets for a param or an output of this kind."""
        new: Any = variable(Tensor(array))
        if self.narrow:
            new, is_numpys = new[0], new[1] != 0
            new.narrow = self.narrow, is_numpys
        new.kind = np.generic if self.python is bool else self.python
        new.slot = COMPUTED if self.python in _NUMBERS else None
        return cast(Variable, new)

    def array_of(self, leaf: Any) -> Array:
        if self.narrow:
            own = kind_of(leaf)
            is_numpys = leaf.narrow[1] if own and own.narrow else own and own.python not in _NUMBERS
            pair: Any = [Tensor(self._replace(narrow="").array_of(x)) for x in (leaf, is_numpys)]
            return variable(np.stack(pair))._array
        if type(leaf) in _NUMBERS or isinstance(leaf, np.generic):  # LLVM can see a literal.
            return ufuncs.full(self.user_shape, np.array(leaf, self.dtype))._array
        x = variable(leaf)
        if (x._array.shape, dtype_of(x)) == (self.shape, self.dtype):
            return x._array
        return ufuncs.full(self.user_shape, ufuncs.astype(x, self.dtype))._array

    def selected(self, condition: Any, a: Any, b: Any) -> Array:
        """The array of `a if condition else b`."""
        return ufuncs.where(condition, *(Tensor(self.array_of(x)) for x in (a, b)))._array


def kind_of(leaf: Any) -> Kind | None:
    """None for what no array can hold."""
    if isinstance(leaf, Variable):
        is_bool = leaf.slot is not None and leaf.dtype == "bool"
        narrow = leaf.narrow[0] if leaf.narrow else ""
        return Kind(bool if is_bool else leaf.kind, leaf._array.shape, dtype_of(leaf), narrow)
    if isinstance(leaf, np.ndarray | np.generic):
        python: type = np.ndarray if isinstance(leaf, np.ndarray) else np.generic
        return Kind(python, leaf.shape, leaf.dtype) if leaf.dtype.kind not in "cOSU" else None
    python = leaf._python_type() if isinstance(leaf, Size) else type(leaf)
    return Kind(python, (), _NUMBERS[python]) if python in _NUMBERS else None


def described(leaf: Any) -> str:
    return str(
        kind_of(leaf)
        or (repr(leaf) if leaf is None or isinstance(leaf, str) else f"a {type(leaf).__name__}")
    )


def joined(a: Kind | None, b: Kind | None) -> Kind | None:
    """A kind that holds both, by NumPy's promotion. Arrays must agree in shape and type."""
    if a is None or b is None or len(a.shape) != len(b.shape):
        return None
    pairs = zip(a.user_shape, b.user_shape, strict=True)
    if not all(extent_of(n) == extent_of(m) or answer_to(n == m) for n, m in pairs):
        return None
    if a.python in _NUMBERS or b.python in _NUMBERS:
        numpys = [x.narrow or x.dtype for x in (a, b) if x.narrow or x.python not in _NUMBERS]
        is_whole = numpys and not a.shape and float not in (a.python, b.python)
        if is_whole and (narrow := np.result_type(*numpys).name) in _WRAP_SOON:
            return Kind(int, (), _NUMBERS[int], narrow)
    if a.python in _NUMBERS and b.python in _NUMBERS:
        return max(a, b, key=lambda each: [*_NUMBERS].index(each.python))._replace(narrow="")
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


def containers_in(value: Any) -> list[Any]:
    """The lists and dicts among nested containers."""
    if not is_container(value):
        return []
    inner = [found for item in items_of(value) for found in containers_in(item)]
    return inner if isinstance(value, tuple) else [value, *inner]


def note_copies(copies: Sequence[Any], sources: Sequence[Any], new: Container[int]) -> None:
    """After a region, names hold copies of the containers `sources`.

    That cannot be told from the real thing if each was `new` in its body, and had just one name.
    Otherwise neither may be changed from now on.
    """
    gathered, made = notes.get(), [x for value in copies for x in containers_in(value)]
    gathered.scope.objects |= {id(each): each for each in made}
    if len({*map(id, sources)}) < len(sources) or not all(id(each) in new for each in sources):
        gathered.twinned |= {id(each): each for each in (*made, *sources)}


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
