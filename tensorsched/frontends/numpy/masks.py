"""`x[mask]` for a traced mask, which is gathered only if its length is needed.

Statements such as `a[a < 0] *= 0.1` and `a[m] = b[m] + 1` only work on the selected elements one by
one, and then put them back. So a selection keeps all the elements, and the write keeps the old ones
where the mask is false. Sums and means skip the others in the same way.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensorsched.frontends.numpy import compaction, measuring, ufuncs
from tensorsched.frontends.numpy.notes import current_place, notes
from tensorsched.frontends.numpy.variables import Variable, dtype_of, fresh, variable
from tensorsched.frontends.numpy.views import reshape, sliced
from tensorsched.frontends.trees import Deferred
from tensorsched.language import Tensor, compute
from tensorsched.language.sizes import is_one

_SKIPPING = np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all


def is_traced_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == "bool"


class _NeedsLength(Exception):
    """The work cannot be done on all the elements."""


def _gathered(operand: Any) -> Any:
    if type(operand) in (list, tuple):
        return type(operand)(map(_gathered, operand))
    return operand.array() if isinstance(operand, Selection) else operand


def _forwarded(function: Any) -> Callable[..., Any]:
    return lambda self, *args: function(self.array(), *args)


class Selection(NDArrayOperatorsMixin, Deferred):
    """The elements of `whole` where `mask` holds. The mask's axes are followed by `after` others.

    If NumPy would move the selected axis to the front, `is_moved` is set.
    """

    def __init__(self, whole: Variable, mask: Variable, after: int, is_moved: bool) -> None:
        self._whole, self._mask, self._after, self._is_moved = whole, mask, after, is_moved
        self._scope, self._before = notes.get().scope, whole.ndim - mask.ndim - after
        self._dense: Variable | None = None
        self._place = current_place()

    @classmethod
    def of(cls, x: Variable, items: list[Any]) -> "Selection":
        """`whole` is a view of `x`. `items` have one ellipsis, and no array but one mask."""
        at = next(n for n, item in enumerate(items) if is_traced_mask(item))
        mask = fresh(items[at])
        whole = sliced(x, [*items[:at], *[slice(None)] * mask.ndim, *items[at + 1 :]])
        kept = [item is None or isinstance(item, slice) for item in items]
        after = sum(kept[at + 1 :])
        if any(item is ... for item in items[at + 1 :]):
            after = whole.ndim - mask.ndim - sum(kept[:at])
        end = whole.ndim - after
        if whole.shape[end - mask.ndim : end] != mask.shape:
            raise IndexError(f"a mask of shape {mask.shape} does not fit the shape {x.shape}")
        picking = [n for n, item in enumerate(items) if not kept[n] and item is not ...]
        return cls(whole, mask, after, picking[-1] - picking[0] >= len(picking))

    def read(self) -> "Selection":
        """As `x[mask]` is, a copy."""
        return self._with(fresh(self._whole))

    def write(self, value: Any) -> bool:
        """False if the value has an element for each selected one, and so nothing was written."""
        try:
            new = ufuncs.full(self._whole.shape, self._spread(value), self._whole.dtype)
        except _NeedsLength:
            return False
        self._whole.write(ufuncs.where(self._wide_mask, new, self._whole))
        return True

    @property
    def _wide_mask(self) -> Variable:
        return sliced(self._mask, [..., *[None] * self._after])

    @property
    def _axis(self) -> int:
        return 0 if self._is_moved else self._before

    def array(self) -> Variable:
        """It is gathered in the scope that made the selection, and so once, not in every trip."""
        if self._dense is None:
            gathered = notes.get()
            label, gathered.label = gathered.label, self._place
            try:
                with measuring.resumed(self._scope):
                    self._dense = self._gather().as_array()
            finally:
                gathered.label = label
        return self._dense

    def _gather(self) -> Variable:
        shape, front, axis = self._whole.shape, self._before, self._axis
        before, after = shape[:front], shape[len(shape) - self._after :]
        flat = reshape(self._whole, (*before, math.prod(self._mask.shape), *after))
        if flat.ndim == 1:
            return compaction.compacted(self._mask, lambda i: flat[i], flat.dtype)
        picks = compaction.flatnonzero(self._mask)

        def element(*i: Any) -> Any:
            others = [*i[:axis], *i[axis + 1 :]]
            return flat[(*others[:front], picks[i[axis]], *others[front:])]

        sizes = [*before, *after]
        return variable(
            compute((*sizes[:axis], *picks.shape, *sizes[axis:]), element, name="gather")
        )

    def _with(self, whole: Any) -> "Selection":
        return Selection(variable(whole), self._mask, self._after, self._is_moved)

    def _spread(self, operand: Any) -> Any:
        """An operand that broadcasts with `whole` as it would with the selected elements."""
        if isinstance(operand, Selection):
            is_alike = (operand._after, operand._is_moved) == (self._after, self._is_moved)
            is_alike = is_alike and (not self._is_moved or operand._whole.ndim == self._whole.ndim)
            is_usable = is_alike and operand._dense is None
            if not is_usable or not compaction.is_same(operand._mask._array, self._mask._array):
                raise _NeedsLength
            return operand._whole
        if np.ndim(operand) <= self._after:
            return operand
        if np.ndim(operand) > self.ndim or not all(map(is_one, np.shape(operand))):
            raise _NeedsLength
        return np.reshape(operand, ())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        try:
            return self._element_wise(ufunc, method, *operands, **options)
        except _NeedsLength:
            options = {name: _gathered(each) for name, each in options.items()}
            return getattr(ufunc, method)(*_gathered(operands), **options)

    def _element_wise(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any
    ) -> "Selection":
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or "where" in options:
            raise _NeedsLength
        spread = [*map(self._spread, operands)]
        if out is None:
            return self._with(ufunc(*spread, **options))
        if not isinstance(target := out[0], Selection) or target._scope is not notes.get().scope:
            raise _NeedsLength
        target._whole = ufunc(*spread, out=fresh(variable(self._spread(target))), **options)
        return target

    def __array_function__(
        self, function: Any, _: object, args: Any, options: dict[str, Any]
    ) -> Any:
        try:
            if function in (np.where, np.clip, np.round) and not options and len(args) > 1:
                return self._with(function(*map(self._spread, args)))
            if function in _SKIPPING and len(args) <= 2 and options.keys() <= {"axis", "ddof"}:
                return self._reduced(function, *args, **options)
        except _NeedsLength:
            pass
        if function is np.ndim:
            return self.ndim
        return function(*_gathered(args), **{name: _gathered(x) for name, x in options.items()})

    def _reduced(self, function: Any, a: Any, axis: Any = None, **options: Any) -> Any:
        if axis is not None and not (
            isinstance(axis, int) and axis in (self._axis, self._axis - self.ndim)
        ):
            raise _NeedsLength
        axes = None if axis is None else tuple(range(self._before, self._before + self._mask.ndim))
        return function(self._spread(a), axis=axes, where=self._wide_mask, **options)

    def astype(self, dtype: Any, **options: Any) -> Any:
        if self._dense is None:
            return self._with(ufuncs.astype(self._whole, dtype))
        return ufuncs.astype(self._dense, dtype, **options)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self._whole)

    @property
    def ndim(self) -> int:
        return self._before + 1 + self._after

    @property
    def shape(self) -> tuple[int, ...]:
        with measuring.resumed(self._scope):
            count, shape = compaction.count_of(self._mask), self._whole.shape
        sizes = [*shape[: self._before], *shape[len(shape) - self._after :]]
        return *sizes[: self._axis], count, *sizes[self._axis :]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        if (function := getattr(np, name, None)) in _SKIPPING:
            return lambda *args, **options: function(self, *args, **options)
        return getattr(self.array(), name)

    __array__, __bool__ = _forwarded(np.asarray), _forwarded(bool)
    __len__, __iter__ = _forwarded(len), _forwarded(iter)
    __getitem__, __setitem__ = map(_forwarded, (operator.getitem, operator.setitem))
