"""The list of programs, each with a function that makes its arguments."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Program(NamedTuple):
    """`arguments` takes a generator and a size. Tests use `small`, and the benchmark `large`."""

    function: Callable
    arguments: Callable
    small: int
    large: int


PROGRAMS: dict[str, Program] = {}


def program(arguments, small, large):
    def register(function):
        PROGRAMS[function.__name__] = Program(function, arguments, small, large)
        return function

    return register


def definite(rng, n):
    """A symmetric matrix whose diagonal dominates."""
    a = rng.random((n, n))
    return a + a.T + 2 * n * np.eye(n)
