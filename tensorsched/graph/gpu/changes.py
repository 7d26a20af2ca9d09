"""Calls a GPU's graph that changes some of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def with_changed_arguments(
    kernel: Callable[..., Any], changed: Sequence[int], donors: Sequence[int]
) -> Callable[..., tuple[Any, ...]]:
    """The first results are the new values of the arguments at the positions `changed`.

    An argument on the GPU is written to there, and is then its own result.
    """

    def run(*arguments: Any) -> tuple[Any, ...]:
        there = {
            n: arguments[at]
            for n, at in enumerate(changed)
            if not isinstance(arguments[at], np.ndarray)
        }
        if copied := {n: x for n, x in there.items() if donors[n] < 0}:
            results = kernel(*arguments, out=[*map(copied.get, range(len(donors)))])
        else:
            results = kernel(*arguments)
        return tuple([there.get(n, result) for n, result in enumerate(results)])

    return run
