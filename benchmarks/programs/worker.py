"""One system's process, which prepares a program and times it."""

import copy
import functools
import statistics
import sys
import time
import types
import warnings

import numpy as np

from benchmarks.programs import PROGRAMS
from benchmarks.replies import serve

ROUND_SECONDS = 0.1


def leaves(value):
    if isinstance(value, tuple | list):
        return [leaf for each in value for leaf in leaves(each)]
    return [] if value is None else [np.asarray(value)]


def check(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        digits = {"float32": 1e-4, "float64": 1e-7}.get(theirs.dtype.name, 0)
        np.testing.assert_allclose(
            ours, theirs, digits, digits * np.abs(theirs.astype(float)).max()
        )


def _by_numba(function, parallel):
    """With the helpers that it calls, which Numba takes only if they are compiled too."""
    import numba

    space = dict(function.__globals__)
    for name in function.__code__.co_names:
        if isinstance(space.get(name), types.FunctionType):
            space[name] = _by_numba(space[name], parallel)
    return numba.njit(types.FunctionType(function.__code__, space), parallel=parallel)


def _by_tensorsched(function):
    import tensorsched as ts

    return ts.jit(function, log=False)


SYSTEMS = {
    "NumPy": lambda function: function,
    "Numba": functools.partial(_by_numba, parallel=False),
    "Numba, parallel": functools.partial(_by_numba, parallel=True),
    "tensorsched": _by_tensorsched,
}


class Runner:
    def __init__(self, system):
        self._compiled = SYSTEMS[system]

    def prepare(self, name, reference):
        """The first system writes its results and changed arguments to the file `reference`."""
        program = PROGRAMS[name]
        self._given = program.arguments(np.random.default_rng(0), program.large)
        self._own, start = copy.deepcopy(self._given), time.perf_counter()
        self._function = self._compiled(program.function)
        found = leaves([self._function(*self._own), self._own])
        seconds = time.perf_counter() - start
        try:
            with open(reference, "xb") as file:
                np.savez(file, *found)
        except FileExistsError:
            with np.load(reference) as expected:
                check(found, [*expected.values()])
        return {"seconds": seconds}

    def time(self):
        """Each call starts from the same values, which are put back outside the timing."""
        times, deadline = [], time.perf_counter() + ROUND_SECONDS
        while not times or time.perf_counter() < deadline:
            for own, given in zip(self._own, self._given, strict=True):
                if isinstance(own, np.ndarray):
                    own[...] = given
            start = time.perf_counter()
            self._function(*self._own)
            times.append(time.perf_counter() - start)
        return {"seconds": statistics.median(times)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve(Runner(sys.argv[1]))
