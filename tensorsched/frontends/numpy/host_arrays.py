"""Lets a traced function write into NumPy's own arrays, if it has made them itself.

`np.zeros(8)` gives a real array, which works wherever one does. When a traced value is written into
it, a variable takes over its contents. Converted code passes each value that it loads through
`current`, so from then on it sees that variable in the place of the array and of its views.
Any other code would read the old contents, so the array is *spoiled*: until the trace ends, its
type is raw bytes, which NumPy refuses to compute with.
"""

import contextlib
import warnings
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.scopes import Scope
from tensorsched.frontends.numpy.variables import Variable, constant_of, variable
from tensorsched.frontends.numpy.views import reshape, strided
from tensorsched.language.definition import Array

Host = np.ndarray[Any, Any]


def root_of(array: Host) -> Host:
    """The array that owns the memory."""
    base: Any = array
    while (base := getattr(base, "base", None)) is not None:
        array = base if isinstance(base, np.ndarray) else array
    return array


@dataclass(eq=False)
class _Adopted:
    """`variable` has all the memory of `root`, with its axes in the order in which they lie."""

    root: Host
    variable: Variable
    first: Array
    checksum: int
    # The variable for each array that has been asked for. That keeps it the same object.
    views: dict[int, tuple[Host, Variable]] = field(default_factory=dict)
    is_spoiled: bool = False

    @property
    def is_changed(self) -> bool:
        return self.variable._held is not self.first or self.variable._is_lost


class _Made(NamedTuple):
    root: weakref.ref[Host]
    scope: Scope
    views: weakref.WeakValueDictionary[int, Host]


class HostArrays:
    def __init__(self) -> None:
        self._made: dict[int, _Made] = {}
        self._adopted: dict[int, _Adopted] = {}
        self._by_variable: dict[int, _Adopted] = {}

    def __bool__(self) -> bool:
        return bool(self._adopted)

    def note_made(self, array: Host) -> None:
        root = root_of(array)
        if root.flags.owndata and self._scope_of(root) is None:
            self._made[id(root)] = _Made(
                weakref.ref(root), notes.get().scope, weakref.WeakValueDictionary()
            )

    def _scope_of(self, root: Host) -> Scope | None:
        made = self._made.get(id(root))
        return made.scope if made and made.root() is root else None

    def current(self, array: Host) -> Any:
        """The array, or the variable that has its contents now."""
        root = array if array.base is None else root_of(array)
        if root is not array and self._scope_of(root):
            self._made[id(root)].views[id(array)] = array
        adopted = self._adopted.get(id(root))
        return self.adopt(array) if adopted and adopted.is_spoiled else array

    def is_outer(self, array: Host) -> bool:
        """Whether a region around here would miss what NumPy writes into it."""
        scope = notes.get().scope
        return scope.parent is not None and self._scope_of(root_of(array)) is not scope

    def for_writing(self, array: Host, is_traced: bool) -> Any:
        """What a write goes to. NumPy can do it if it happens just once, and has no traced part."""
        root, scope = root_of(array), notes.get().scope
        made_in = self._scope_of(root)
        if not is_traced and made_in is None and scope.parent is None:
            self._adopted.pop(id(root), None)
            return array
        if not is_traced and made_in is scope and id(root) not in self._adopted:
            return array
        if not array.flags.writeable:
            raise ValueError("assignment destination is read-only")
        return self.adopt(array)

    def adopt(self, array: Host) -> Variable:
        """A variable for the array. Unless the function has made that, it cannot be written."""
        root = root_of(array)
        made_in = self._scope_of(root)
        if made_in is None:
            root = array  # Its views cannot be written either, so they need not follow it.
        adopted = self._adopted.get(id(root))
        if adopted and made_in and not adopted.is_spoiled and adopted.checksum != _checksum(root):
            adopted = None  # NumPy has changed it since a traced index first read it.
        if adopted is None:
            covers = array.nbytes == root.nbytes and array.flags.c_contiguous
            dense = array if covers or made_in is None else _in_memory_order(root)
            owner = (_contents(dense) if made_in else variable(constant_of(dense))).as_array()
            owner.is_dense = dense.flags.c_contiguous
            owner.scope, owner.is_frozen = made_in or notes.get().scope, made_in is None
            adopted = _Adopted(root, owner, owner._held, _checksum(root) if made_in else 0)
            self._adopted[id(root)] = self._by_variable[id(owner)] = adopted
            adopted.views[id(dense)] = dense, owner
        if id(array) not in adopted.views:
            dense = next(iter(adopted.views.values()))[0]
            adopted.views[id(array)] = array, _view(adopted.variable, dense, array)
        return adopted.views[id(array)][1]

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """If this raises, the arrays that it has adopted are NumPy's again."""
        before = dict(self._adopted)
        try:
            yield
        except BaseException:
            for each in self._adopted.values():
                if each.is_spoiled and (not each.is_changed or id(each.root) not in before):
                    self._retype(each, is_spoiled=False)
            self._adopted = before
            raise

    def note_changed(self, x: Variable) -> None:
        adopted = self._by_variable.get(id(x))
        if adopted and not adopted.is_spoiled and not x.is_frozen:
            self._retype(adopted, is_spoiled=True)

    def mend_the_spoiled(self) -> bool:
        """One may have been left where it outlasts the trace. Tells whether there was any."""
        spoiled = [each for each in self._by_variable.values() if each.is_spoiled]
        for each in spoiled:
            self._retype(each, is_spoiled=False)
        return bool(spoiled)

    def _retype(self, adopted: _Adopted, is_spoiled: bool) -> None:
        adopted.is_spoiled, root, own = is_spoiled, adopted.root, adopted.first.dtype.numpy
        old, new = (own, np.dtype(f"V{own.itemsize}"))[:: 1 if is_spoiled else -1]
        views = [array for array, _ in adopted.views.values()]
        with warnings.catch_warnings(action="ignore"):
            for array in root, *views, *self._made[id(root)].views.values():
                if array.dtype == old:
                    array.dtype = new  # type: ignore[misc]


def _checksum(root: Host) -> int:
    return zlib.crc32(root.ravel("K").view(np.uint8).data)


def _contents(array: Host) -> Variable:
    """One value throughout is filled in by each call, which is faster than to copy a constant."""
    is_plain = array.dtype.kind in "biuf" and array.itemsize <= 8
    bits = array.view(f"u{array.itemsize}") if is_plain else None
    if bits is not None and array.size and bits.min() == bits.max():
        return ufuncs.full(array.shape, array.flat[0])
    return variable(constant_of(array))


def _in_memory_order(root: Host) -> Host:
    return root.transpose(np.argsort([-step for step in root.strides], kind="stable"))


def _view(owner: Variable, dense: Host, array: Host) -> Variable:
    """The variable that shows what `array` does of `dense`, which `owner` stands for."""
    if array.dtype not in (owner._held.dtype.numpy, dense.dtype, np.dtype(f"V{dense.itemsize}")):
        raise ComputeError("a view with another type cannot follow a traced write. Use .astype().")
    first = (array.ctypes.data - dense.ctypes.data) // dense.itemsize
    steps = [x // dense.itemsize * (n > 1) for x, n in zip(array.strides, array.shape, strict=True)]
    if array.size:
        starts = np.array(np.unravel_index(first, dense.shape), int)
        moves = [np.unravel_index(first + step, dense.shape) - starts for step in steps]
        spans = np.reshape(moves, (array.ndim, dense.ndim)).T * (np.array(array.shape, int) - 1)
        lowest, highest = starts + spans.clip(max=0).sum(1), starts + spans.clip(min=0).sum(1)
        if (lowest >= 0).all() and (highest < dense.shape).all():
            rows = [tuple(int(move[n]) for move in moves) for n in range(dense.ndim)]
            return strided(owner, array.shape, starts.tolist(), rows)
    # Its axes cut across the owner's, as those of a reshape do.
    is_whole = array.size == dense.size and array.flags.c_contiguous
    flat = reshape(owner, array.shape if is_whole else -1)
    return flat if is_whole else strided(flat, array.shape, [first], [tuple(steps)])
