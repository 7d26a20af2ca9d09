"""`x[mask]` for a traced mask, as far as its length is not needed.

Statements such as `a[a < 0] *= 0.1` and `a[m] = b[m] + 1` only work on the selected elements one by
one, and then put them back. So a selection keeps all the elements, and the write keeps the old ones
where the mask is false.
"""

from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.variables import Variable, current_place, dtype_of, fresh, variable
from tensorsched.frontends.numpy.views import sliced
from tensorsched.graph.structure import redirected
from tensorsched.language import Tensor
from tensorsched.language.definition import Array, meaning_of

# Two masks that are written out apart are compared through this many operators.
_COMPARED_DEPTH = 8
_NO_LENGTH = (
    "the size of x[mask] depends on data, so it can only be changed element by element and "
    "written back under the same mask. Otherwise use np.where(mask, x, 0)."
)


def is_traced_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == "bool"


def _refuse(*_: object, **__: object) -> NoReturn:
    raise ComputeError(_NO_LENGTH)


class Selection(NDArrayOperatorsMixin):
    """The elements of `whole` where `mask` holds. The mask's axes are followed by `after` others.

    If NumPy would move the selected axis to the front, `is_moved` is set.
    """

    def __init__(self, whole: Variable, mask: Variable, after: int, is_moved: bool) -> None:
        self.whole, self._mask, self._after, self._is_moved = whole, mask, after, is_moved
        self._place = current_place()

    @classmethod
    def of(cls, x: Variable, items: list[Any]) -> "Selection":
        """`whole` is a view of `x`. `items` have one ellipsis, and no array but one mask."""
        (at, *others) = (n for n, item in enumerate(items) if isinstance(item, Tensor | np.ndarray))
        if others or not is_traced_mask(items[at]):
            _refuse()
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
        return self._with(fresh(self.whole))

    def write(self, value: Any) -> None:
        wide = sliced(self._mask, [..., *[None] * self._after])
        new = ufuncs.full(self.whole.shape, self._spread(value), self.whole.dtype)
        self.whole.write(ufuncs.where(wide, new, self.whole))

    def _with(self, whole: Any) -> "Selection":
        return Selection(variable(whole), self._mask, self._after, self._is_moved)

    def _spread(self, operand: Any) -> Any:
        """An operand that broadcasts with `whole` as it would with the selected elements."""
        if isinstance(operand, Selection):
            is_alike = (operand._after, operand._is_moved) == (self._after, self._is_moved)
            is_alike = is_alike and (not self._is_moved or operand.whole.ndim == self.whole.ndim)
            if not is_alike or not _is_same(operand._mask._array, self._mask._array):
                _refuse()
            return operand.whole
        if np.ndim(operand) > self._after and all(size == 1 for size in np.shape(operand)):
            return np.reshape(operand, ())
        return _refuse() if np.ndim(operand) > self._after else operand

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any
    ) -> "Selection":
        if method != "__call__" or ufunc.signature or ufunc.nout > 1:
            _refuse()
        result = self._with(ufunc(*map(self._spread, operands), **options))
        if out is None:
            return result
        if not isinstance(target := out[0], Selection):
            _refuse()
        target.whole = fresh(variable(self._spread(target)))
        ufunc(*map(self._spread, operands), out=target.whole, **options)
        return target

    def __array_function__(
        self, function: Any, _: object, args: Any, options: dict[str, Any]
    ) -> "Selection":
        if function not in (np.where, np.clip, np.round) or options or len(args) == 1:
            _refuse()
        return self._with(function(*map(self._spread, args)))

    def astype(self, dtype: Any) -> "Selection":
        return self._with(ufuncs.astype(self.whole, dtype))

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.whole)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        _refuse()

    def __dlpack__(self, **_: object) -> NoReturn:
        """This is asked of what a function returns, when none of the user's lines is running."""
        raise ComputeError(f"{self._place}: {_NO_LENGTH}")

    __array__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = _refuse


def _is_same(a: Array, b: Array, depth: int = _COMPARED_DEPTH) -> bool:
    """Whether two arrays are computed in the same way from the same ones."""
    if a is b or not (a.producer and b.producer and depth):
        return a is b
    ours, theirs = a.producer.inputs, b.producer.inputs
    if len(ours) != len(theirs) or a.producer.outputs.index(a) != b.producer.outputs.index(b):
        return False
    pairs = dict(zip(ours, theirs, strict=True))
    is_alike = all(_is_same(*pair, depth - 1) for pair in pairs.items())
    return is_alike and meaning_of(redirected(a.producer, pairs)) == meaning_of(b.producer)
