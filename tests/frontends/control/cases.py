"""Registers functions that must do under `ts.jit` what they do in plain Python."""

import copy

import numpy as np

import tensorsched as ts

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 40))
A, B = RNG.standard_normal((2, 20, 20))
K = RNG.integers(20, size=40)


def recorder():
    """A dict, and a decorator that adds to it. `loops` is how many must become regions."""
    cases = {}

    def case(*args, loops=None):
        def register(function):
            cases[function.__name__] = function, args, loops
            return function

        return register

    return cases, case


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert [*found] == [*expected]
        found, expected = [*found.values()], [*expected.values()]
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif expected is None or isinstance(expected, str):
        assert found == expected
    else:
        found, expected = np.asarray(found), np.asarray(expected)
        assert found.shape == expected.shape
        assert found.dtype == expected.dtype or not expected.ndim
        digits = {"float32": 1e-4, "float64": 1e-9}.get(expected.dtype.name, 0)
        np.testing.assert_allclose(found, expected, digits, digits)


def assert_agrees(function, args, loops=None, jitted=None):
    jitted = jitted or ts.jit(function)
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    assert_same([jitted(*ours), ours], [expected, theirs])
    if loops is not None:
        assert jitted.graph(*args).source("traced").count(" = for ") == loops
