"""The list of programs, each with a function that makes its arguments."""

import numpy as np

from benchmarks.catalogs import Catalog

PROGRAMS = Catalog()
program = PROGRAMS.add


def definite(rng, n):
    """A symmetric matrix whose diagonal dominates."""
    a = rng.random((n, n))
    return a + a.T + 2 * n * np.eye(n)
