"""Lets a traced function write into NumPy's own arrays, if it has made them itself.

`np.zeros(8)` gives a real array, which works wherever one does. When a traced value is written into
it, a variable takes over its contents. Converted code passes each value that it loads through
`current`, so from then on it sees that variable in the place of the array and of its views.
"""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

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
    # The variable for each array that has been asked for. That keeps it the same object.
    views: dict[int, tuple[Host, Variable]] = field(default_factory=dict)
    is_spoiled: bool = False

    @property
    def is_changed(self) -> bool:
        return self.variable._held is not self.first or self.variable._is_lost


class HostArrays:
    def __init__(self) -> None:
        self._made: dict[int, tuple[weakref.ref[Host], Scope]] = {}
        self._adopted: dict[int, _Adopted] = {}

    def __bool__(self) -> bool:
        return bool(self._adopted)

    def note_made(self, array: Host) -> None:
        root = root_of(array)
        if root.flags.owndata and self._scope_of(root) is None:
            self._made[id(root)] = weakref.ref(root), notes.get().scope

    def _scope_of(self, root: Host) -> Scope | None:
        reference, scope = self._made.get(id(root), (lambda: None, None))
        return scope if reference() is root else None

    def current(self, array: Host) -> Any:
        """The array, or the variable that has its contents now."""
        adopted = self._adopted.get(id(root_of(array)))
        return self.adopt(array) if adopted and adopted.is_changed else array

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
        if (adopted := self._adopted.get(id(root))) is None:
            covers = array.nbytes == root.nbytes and array.flags.c_contiguous
            dense = array if covers or made_in is None else _in_memory_order(root)
            owner = (_contents(dense) if made_in else variable(constant_of(dense))).as_array()
            owner.is_dense = dense.flags.c_contiguous
            owner.scope, owner.is_frozen = made_in or notes.get().scope, made_in is None
            adopted = self._adopted[id(root)] = _Adopted(root, owner, owner._held)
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
            self._adopted = before
            raise

    def spoil_the_stale(self) -> None:
        """Code that is not converted would read old contents. Raw bytes make NumPy refuse that."""
        for each in self._adopted.values() if notes.get().scope.parent is None else ():
            if each.is_changed and not each.is_spoiled:
                each.is_spoiled = True
                with warnings.catch_warnings(action="ignore"):
                    for array in each.root, *(array for array, _ in each.views.values()):
                        array.dtype = np.dtype(f"V{array.itemsize}")  # type: ignore[misc]

    def mend_the_spoiled(self) -> None:
        """The function may have left one of them where it outlasts the trace."""
        with warnings.catch_warnings(action="ignore"):
            for each in (x for x in self._adopted.values() if x.is_spoiled):
                for array in each.root, *(array for array, _ in each.views.values()):
                    array.dtype = each.first.dtype.numpy  # type: ignore[misc]


def _contents(array: Host) -> Variable:
    """One value throughout is filled in by each call, which is faster than to copy a constant."""
    bits = (
        array.view(f"u{array.itemsize}")
        if array.dtype.kind in "biuf" and array.itemsize <= 8
        else None
    )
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
