"""Makes converted code's calls of built-ins, of NumPy and of other libraries."""

import contextlib
import copy
import functools
import math
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorsched.frontends.numpy.functions import FUNCTIONS
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.traced import traced_call
from tensorsched.frontends.numpy.variables import variable
from tensorsched.frontends.python import effects
from tensorsched.frontends.python.accesses import is_traced, leaves_in, load, loaded
from tensorsched.frontends.python.inspections import INSPECTIONS
from tensorsched.frontends.python.overloads import OVERLOADS
from tensorsched.language.sizes import Size

_WRITERS = np.copyto, np.put, np.putmask, np.put_along_axis, np.fill_diagonal, np.place
_WRITING_METHODS = "fill", "sort", "partition", "put", "resize", "setfield", "__setitem__"
_SIZED = "zeros", "ones", "empty", "full", "arange", "linspace", "eye", "identity", "tri"
_READING_METHODS = "copy", "count", "get", "index", "items", "keys", "values"
_PURE_PACKAGES = "tensorsched", "numpy", "math", "_operator", "itertools", "builtins", "copy"
_IMPURE = {
    *("print", "input", "open", "setattr", "delattr", "breakpoint", "setitem", "delitem"),
    *("__setattr__", "__delattr__", "__setitem__", "__delitem__", *effects.IN_PLACE_OPERATORS),
    *("save", "savez", "savetxt", "savez_compressed", "tofile", "dump", "seterr", "fromfile"),
}
_PLAIN = np.ndarray, np.generic, np.dtype, int, float, complex, str, type, range, types.NoneType
_MAKERS = (
    list, dict, set, sorted, copy.copy, copy.deepcopy, iter, zip, map, filter, enumerate, reversed,
)  # fmt: skip
# An array that is never written before it is read may as well hold zeros, which a trace can fill.
_ZEROED: dict[Any, Any] = {np.empty: np.zeros, np.empty_like: np.zeros_like}


def _package_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(function, functools.partial):
        return _package_of(function.func)
    if owner is not None and not isinstance(owner, types.ModuleType):
        function = owner if isinstance(owner, type) else type(owner)
    is_named = isinstance(getattr(function, "__module__", None), str) and not isinstance(
        function, np.ufunc
    )
    module: str = (function if is_named else type(function)).__module__
    return module if module.startswith("numpy.random") else module.partition(".")[0]


def library_call(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if (
        args
        and isinstance(function, types.MethodDescriptorType)
        and isinstance(args[0], function.__objclass__)
    ):
        function, args = getattr(args[0], function.__name__), args[1:]  # as `list.append(a, x)`
    if function is np.ndarray and not args[2:] and options.keys() <= {"shape", "dtype"}:
        function = np.zeros
    owner, package = getattr(function, "__self__", None), _package_of(function)
    name = getattr(function, "__name__", type(function).__name__)
    for each in (*args, owner) if function not in (isinstance, type) else ():
        effects.consumed(each)
    if isinstance(owner, effects.MUTABLE):
        if name not in _READING_METHODS and not effects.is_private(owner):
            raise effects.SideEffect(f"a {type(owner).__name__} is changed")
        result = function(*args, **options)
        return effects.made(result) if name == "copy" else load(result)
    has_callback = any(map(_may_have_an_effect, (*args, *options.values())))
    if (
        package not in _PURE_PACKAGES
        or name in _IMPURE
        or (has_callback and package != "tensorsched")
    ):
        effects.refuse_if_speculative(f"{name} is called, which may have an effect,")
        if package not in _PURE_PACKAGES:
            return _noted(function(*args, **options), package, [owner, *args, *options.values()])
    args, options = loaded(args), {key: loaded(x) for key, x in options.items()}
    if isinstance(function, Hashable) and function in INSPECTIONS and args and not options:
        return INSPECTIONS[function](*args)
    if package == "numpy":
        return _numpy_call(function, owner, name, [*args], options)
    if is_traced(args) and package != "tensorsched":
        function = OVERLOADS.get(function, function)
    result = function(*args, **options)
    is_new = package == "itertools" or any(function is each for each in _MAKERS)
    return effects.made(result) if is_new and not any(result is x for x in args) else load(result)


def _may_have_an_effect(argument: Any) -> bool:
    """As a callback."""
    if isinstance(argument, types.BuiltinMethodType):
        return isinstance(argument.__self__, effects.MUTABLE) or argument.__name__ in _IMPURE
    return isinstance(argument, types.FunctionType | types.MethodType | functools.partial)


@contextlib.contextmanager
def _read_only(given: Sequence[Any]) -> Iterator[list[Any]]:
    """NumPy then refuses any write that a region would miss. Add its results to the list."""
    arrays = notes.get().host_arrays
    held = [
        x
        for x in leaves_in(given)
        if type(x) is np.ndarray and x.flags.writeable and arrays.is_outer(x)
    ]
    results: list[Any] = []
    for each in held:
        each.flags.writeable = False
    try:
        yield results
    finally:
        for each in sorted(held, key=lambda x: x.base is not None):
            each.flags.writeable = True
        for each in (x for x in leaves_in(results) if type(x) is np.ndarray and all(x.strides)):
            if any(np.may_share_memory(each, x) for x in held):
                each.flags.writeable = True


def _numpy_call(
    function: Any, owner: Any, name: str, args: list[Any], options: dict[str, Any]
) -> Any:
    arrays, given = notes.get().host_arrays, [args, [*options.values()]]
    is_mixed = is_traced(given)

    def for_writing(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(for_writing, x))
        return arrays.for_writing(x, is_mixed) if type(x) is np.ndarray else x

    if "out" in options:
        options["out"] = for_writing(options["out"])
    if isinstance(function, np.ufunc):
        args = [variable(x) if type(x) in (list, tuple) and is_traced(x) else x for x in args]
        args[function.nin :] = map(for_writing, args[function.nin :])
    elif args and (function in _WRITERS or (isinstance(owner, np.ufunc) and name == "at")):
        args[0] = for_writing(args[0])
    if type(owner) is np.ndarray:
        if name in _WRITING_METHODS:
            function = getattr(for_writing(owner), name)
        elif is_mixed or is_traced(options.get("out")):
            function = getattr(arrays.adopt(owner), name)
    elif is_mixed and function in OVERLOADS:
        return OVERLOADS[function](*args, **options)
    elif function in FUNCTIONS and not isinstance(function, np.ufunc):
        # NumPy looks for traced values only where arrays stand, and not in shapes or nested lists.
        has_sizes = any(isinstance(each, Size) for each in leaves_in(given))
        if (
            has_sizes
            and function is np.prod
            and type(args[0]) is tuple
            and not (args[1:] or options)
        ):
            return math.prod(args[0])
        if is_mixed or (has_sizes and name in _SIZED):
            return traced_call(function, args, options)
        function = _ZEROED.get(function, function)
    with _read_only(operands := [owner, *args, *options.values()]) as results:
        results.append(function(*args, **options))
    return _noted(results[0], "numpy", operands)


def _noted(result: Any, package: str, given: Sequence[Any]) -> Any:
    """An array that NumPy or SciPy gives is new, unless it may lie in an argument's memory."""
    if package.startswith(("numpy", "scipy")):
        inputs = [x for x in leaves_in(given) if isinstance(x, np.ndarray)]
        others = [x for x in leaves_in(given[1:]) if not isinstance(x, _PLAIN)]
        for each in leaves_in([*result] if isinstance(result, tuple) else result):
            is_array = type(each) is np.ndarray and (package != "numpy" or not others)
            if is_array and not any(each is x or np.may_share_memory(each, x) for x in inputs):
                new = effects.made(each)
                result = new if each is result else result
    return load(result)
