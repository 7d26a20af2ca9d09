"""What converted code is told when it asks what a traced value is: what plain Python would say."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsched.frontends.numpy.masks import Selection
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.variables import Variable
from tensorsched.frontends.regions import leaves
from tensorsched.language.local_sizes import NotKnown
from tensorsched.language.sizes import Size


def _stand_in(x: Any) -> Any:
    """A value of the type that `x` would have with no tracing."""
    if isinstance(x, Selection):
        return np.empty((0,) * x.ndim, x.dtype)
    if not isinstance(x, Variable | Size) or (kind := leaves.kind_of(x)) is None:
        return x
    if kind.python not in (np.ndarray, np.generic):
        return kind.python()
    array = np.zeros((0,) * len(kind.shape), kind.dtype)
    return array if kind.python is np.ndarray else array[()]


def identical(a: Any, b: Any) -> Any:
    """`a is b`."""
    if a is b or not (isinstance(a, Variable | Size) or isinstance(b, Variable | Size)):
        return a is b
    first, second = _stand_in(a), _stand_in(b)
    if type(first) is type(second) is bool:
        return a == b
    if type(first) is type(second) is np.ndarray:
        has_twins = any(isinstance(x, Variable) and x.twins for x in (a, b))
        if has_twins or notes.get().scope.is_speculative:
            raise NotKnown("which array this is, is not known until the call. Keep a flag for it.")
    return False


INSPECTIONS: dict[Any, Callable[..., Any]] = {
    isinstance: lambda x, kinds: isinstance(x, kinds) or isinstance(_stand_in(x), kinds),
    type: lambda x, *others: type(_stand_in(x), *others),
    hasattr: lambda x, name: hasattr(_stand_in(x), name),
    np.isscalar: lambda x: np.isscalar(_stand_in(x)),
    np.iterable: lambda x: np.iterable(_stand_in(x)),
}
