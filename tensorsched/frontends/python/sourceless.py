"""The last resort for a function with no source that writes traced values into a new NumPy array.

Its code cannot be changed, but its globals can. In a copy of them, `np.zeros` and its kin give
traced arrays.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsched.frontends.numpy.traced import traced_call

_MAKERS: Any = np.zeros, np.ones, np.empty, np.full, np.eye, np.identity


def _traced(maker: Any, /, *args: Any, **options: Any) -> Any:
    return traced_call(maker, args, options)


def with_traced_makers(
    function: types.FunctionType, callee: Callable[[Any], Any]
) -> types.FunctionType:
    """`callee` gives what stands for each other function that it names."""
    makers = {each.__name__: functools.partial(_traced, each) for each in _MAKERS}
    module = types.ModuleType("numpy")
    vars(module).update(makers, __getattr__=functools.partial(getattr, np))

    def replaced(value: Any) -> Any:
        if any(value is each for each in _MAKERS):
            return makers[value.__name__]
        is_sibling = type(value) is types.FunctionType and value.__globals__ is function.__globals__
        return module if value is np else callee(value) if is_sibling else value

    space = {name: replaced(value) for name, value in function.__globals__.items()}
    twin = types.FunctionType(
        function.__code__, space, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
