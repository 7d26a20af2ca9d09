"""Refuses a function that draws random numbers while it is traced.

NumPy draws them with no traced value involved, so they would become constants and every call would
get the same noise. A function that may have drawn any is traced a second time. If the two graphs
agree, as when it seeds a generator of its own, its numbers are constants in plain Python too.
"""

import random
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.captures import Captures
from tensorsched.frontends.numpy.tracing import Trace
from tensorsched.graph.flow import text_of
from tensorsched.language import serial

_MEND = (
    "They would be the same in every call. Draw them outside the function and pass them as an "
    "argument, or for fixed numbers use a generator that the function itself seeds."
)


def traced_without_noise(trace: Callable[[], Trace], captures: Captures, name: str) -> Trace:
    """What `trace` gives, if that does not depend on random numbers."""
    # Library code, which `captures` does not follow, may draw from the two global generators.
    shared = [random, sys.modules.get("numpy.random"), *captures.generators]
    start = _states(shared)
    first = trace()
    if not captures.may_draw and _states(shared) == start:
        return first
    middle = _states(captures.generators)
    if not _are_equal(first, trace()):
        raise ComputeError(
            f"{name} draws random numbers while it is traced, or uses up an iterator: two traces "
            f"of it differ. {_MEND}"
        )
    if _states(captures.generators) != middle:
        # Two tosses of a coin may agree. But another thread may be the one that is drawing.
        message = f"random numbers were drawn while {name} was traced, perhaps by it. "
        warnings.warn(message + _MEND, RuntimeWarning, stacklevel=1)
    return first


def _states(generators: Iterable[Any]) -> list[str]:
    return [repr(_state(each)) for each in generators]


def _state(generator: Any) -> object:
    if generator is random or type(generator) is random.Random:
        return hash(generator.getstate()[1])
    if generator is None or "numpy.random" not in sys.modules:
        return None
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    is_global = isinstance(generator, types.ModuleType) and generator is np.random
    if is_global or isinstance(generator, np.random.RandomState):
        return _plain(generator.get_state(legacy=False))
    return None


def _plain(state: Any) -> object:
    """With each array as its bytes, since an array prints only in part."""
    if isinstance(state, dict):
        return [*map(_plain, state.values())]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _are_equal(first: Trace, second: Trace) -> bool:
    graphs = first.graph, second.graph
    if first.result != second.result or len({text_of(x, serial.key_of) for x in graphs}) > 1:
        return False
    pairs = zip(*(graph.constant_values for graph in graphs), strict=True)
    return all(a is b or a.tobytes() == b.tobytes() for a, b in pairs)
