"""Evaluates indices at chosen iterations of their loops.

Numbers answer in one way what would otherwise take a case for each kind of index. A typical
iteration lies in the interior of every clamp, and counting iterations gives the odds of any guard.
"""

import functools
import math
from collections.abc import Iterable, Set
from typing import Any

import numpy as np

from tensorsched.ir.expr import Const, Expr, Linear, Op, Var
from tensorsched.ir.operators import operator_named
from tensorsched.ir.types import BOOL, INDEX
from tensorsched.ir.walk import postorder
from tensorsched.language.elementwise import meaning

# A guard's odds are exact if its loops have at most so many iterations, and else are sampled.
MOST_SAMPLES = 2048
_MIXER, _PRIME = 48271, 2**31 - 1
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Values:
    """The values of indices and their tests, given a number or an array for each variable."""

    def __init__(self, variables: dict[Var, Any]) -> None:
        self._known: dict[Expr, Any] = {}
        self._known.update(variables.items())

    def __call__(self, expr: Expr) -> Any:
        known = self._known
        if expr not in known:
            for node in postorder([expr], lambda node: node not in known):
                known[node] = self._of(node)
        return known[expr]

    def _of(self, node: Expr) -> Any:
        if isinstance(node, Const):
            return node.value if node.dtype is INDEX else node.dtype.numpy.type(node.value)
        if isinstance(node, Linear):
            total = node.offset
            for atom, factor in zip(node.args, node.coefficients, strict=True):
                total = total + factor * self._known[atom]
            return total
        args = [self._known[arg] for arg in node.args]
        if isinstance(node, Op) and not node.reads:
            if evaluate := all(x.dtype in (INDEX, BOOL) for x in (node, *node.args)) and (
                operator_named(node.name).evaluate
            ):
                return evaluate(*args)
            with np.errstate(all="ignore"):
                return meaning(node)(*map(np.asarray, args))
        # Data may have any value, but reads of different places have different ones.
        mixed: Any = node.serial
        for arg in args:
            mixed = (mixed * _MIXER + np.asarray(arg).astype(np.int64)) % _PRIME
        return node.lo + mixed % (node.hi - node.lo + 1) if node.dtype is INDEX and args else mixed


def typical_iteration(loops: Iterable[Var]) -> dict[Var, Any]:
    """One near the middle. No two loops stand at the same place, or their reads would coincide."""
    return {
        var: int(var.extent * (0.35 + 0.3 * (n * _GOLDEN_RATIO % 1))) for n, var in enumerate(loops)
    }


class Odds:
    """In which share of the iterations some tests of indices all hold."""

    def __init__(self) -> None:
        self._known: dict[tuple[frozenset[Expr], Var | None], float] = {}

    def __call__(self, tests: Iterable[Expr], lane: Var | None = None) -> float:
        """A test holds for a vector if it does in the first `lane` or the last."""
        groups: list[tuple[frozenset[Var], frozenset[Expr]]] = []  # No two share a variable.
        for test in tests:
            if test.vars and not test.reads:
                variables, members = test.vars - {lane}, frozenset([test])
                for group in [each for each in groups if not variables.isdisjoint(each[0])]:
                    groups.remove(group)
                    variables, members = variables | group[0], members | group[1]
                groups.append((variables, members))
        for variables, members in groups:
            if (members, lane) not in self._known:
                self._known[members, lane] = _share(variables, members, lane)
        return math.prod(self._known[members, lane] for _, members in groups)


def _share(variables: Set[Var], tests: Iterable[Expr], lane: Var | None) -> float:
    ordered = sorted(variables, key=lambda var: var.serial)
    given = dict(zip(ordered, _samples(tuple(var.extent for var in ordered)), strict=True))
    values = Values(given | ({lane: np.array([[0], [lane.hi]])} if lane else {}))
    holds = [np.atleast_2d(values(test)).any(axis=0) for test in tests]
    return float(functools.reduce(np.logical_and, holds).mean())


@functools.lru_cache(maxsize=256)
def _samples(extents: tuple[int, ...]) -> list[Any]:
    if (count := math.prod(extents)) <= MOST_SAMPLES:
        return list(np.indices(extents).reshape(len(extents), max(count, 0)))
    # Each loop's values are spread evenly, in an order of its own.
    rng, spread = np.random.default_rng(0), (np.arange(MOST_SAMPLES) + 0.5) / MOST_SAMPLES
    return [(rng.permutation(spread) * extent).astype(np.int64) for extent in extents]
