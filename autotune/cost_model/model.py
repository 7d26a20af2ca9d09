"""The trained cost model, which estimates a schedule's time before anything has been measured.

A schedule's time is the sum of its stages' times. A stage's time is its counts times their fitted
costs, times a factor from boosted trees, which see the mix of those costs and the stage's traits.
So the model applies to any number of stages, and tells which of them take the time.
`autotune.training` fits it.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from autotune.cost_model.features import COSTS, TRAITS, Features, Vector
from tensorsched.errors import Error

SHIPPED = Path(__file__).with_name("model.npz")
VERSION = 1
# The costs are in cycles of a clock of this speed. Each run finds out its own chip's.
CYCLES_PER_SECOND = 4e9
# What a call of the emptiest kernel takes.
CALL_CYCLES = 1500
# Added to each trait before its logarithm is taken, so that 0 stays finite and below 1.
_LOG_OFFSET = 2**-4
_LEVELS = np.array([[name.startswith(f"l{n}_") for n in (1, 2, 3)] for name in COSTS], np.float32)
# The trees see the mix of costs, the nest's traffic at each level, the traits and two totals.
_INPUTS = len(COSTS) + _LEVELS.shape[1] + len(TRAITS) + 2
# A schedule's signature has this many random waves over its stages' inputs. Over a distance of
# `_WAVELENGTH` in those, two stages cease to be alike.
_WAVES, _WAVELENGTH = 64, 8.0


@dataclass(frozen=True)
class Estimate:
    """`shares` has each stage's part of `seconds`, and `nests` the root stage that it runs in.

    Schedules with a like `mix` of costs and a like `signature` are misjudged in like ways. `code`
    counts instructions, and so tells how long the schedule takes to compile.
    """

    seconds: float
    shares: Mapping[int, float]
    nests: Mapping[int, int]
    mix: Vector
    signature: Vector
    code: float


@dataclass(frozen=True)
class CostModel:
    """The trees are complete and of one depth. Node n has the children 2n + 1 and 2n + 2, and a
    row goes to the second if its input in the node's column is above the node's threshold."""

    costs: Vector
    columns: NDArray[np.integer[Any]]
    thresholds: Vector
    leaves: Vector

    @classmethod
    def without_trees(cls, costs: Iterable[float]) -> Self:
        nothing = np.zeros((0, 1), np.float32)
        return cls(np.fromiter(costs, np.float32), nothing.astype(np.uint8), nothing, nothing)

    @classmethod
    def load(cls, path: Path) -> Self:
        def refusal(cause: str) -> Error:
            return Error(
                f"the cost model {str(path)!r} {cause}. Train it again with "
                "python -m autotune.training, or reinstall tensorsched."
            )

        try:
            with path.open("rb") as file, NpzFile(file, allow_pickle=False) as data:
                made_for = data["version"].tolist(), data["names"].tolist()
                model = cls(*(data[field.name] for field in fields(cls)))
        except OSError as error:
            raise refusal(f"cannot be read: {error.strerror or error}") from None
        except Exception as error:  # zipfile, zlib and NumPy each have errors of their own.
            raise refusal(f"is damaged: {error}") from None
        if made_for != (VERSION, [*COSTS, *TRAITS]):
            raise refusal("was made for other features than this release has")
        if not model._is_whole():
            raise refusal("is damaged: its arrays do not describe costs and trees")
        return model

    def _is_whole(self) -> bool:
        if any(x.dtype.kind not in "fu" or not np.isfinite(x).all() for x in vars(self).values()):
            return False
        count, inner = self.columns.shape if self.columns.ndim == 2 else (-1, 0)
        shapes = self.costs.shape, self.thresholds.shape, self.leaves.shape
        return (
            shapes == ((len(COSTS),), (count, inner), (count, inner + 1))
            and not inner & (inner + 1)
            and self.columns.dtype.kind == "u"
            and bool((self.columns < _INPUTS).all() and (self.costs >= 0).all())
        )

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez_compressed(file, version=VERSION, names=[*COSTS, *TRAITS], **vars(self))

    def inputs(self, features: Features) -> tuple[Vector, Vector]:
        """Each stage's cycles before the trees' factor, and the row that the trees see."""
        parts = features.counts * self.costs
        cycles = parts.sum(axis=1, keepdims=True) + 1
        together = features.nests[:, None] == features.nests
        nest_cycles = np.einsum("st,tx->sx", together, cycles)
        # Whether arithmetic hides a stage's traffic depends on the other stages of its nest.
        nest_mix = np.einsum("st,tc,cl->sl", together, parts, _LEVELS) / nest_cycles
        sizes = np.log2(np.hstack([features.traits, cycles, nest_cycles]) + _LOG_OFFSET)
        return cycles[:, 0], np.hstack([parts / cycles, nest_mix, sizes], dtype=np.float32)

    def log_factors(self, rows: Vector) -> Vector:
        count, inner = self.columns.shape
        trees, each = np.arange(count), np.arange(len(rows))[:, None]
        nodes = np.zeros((len(rows), count), np.intp)
        for _ in range(inner.bit_length()):
            is_above = rows[each, self.columns[trees, nodes]] > self.thresholds[trees, nodes]
            nodes = 2 * nodes + 1 + is_above
        return np.asarray(self.leaves[trees, nodes - inner].sum(axis=1, dtype=np.float32))

    def estimate(self, versions: Iterable[tuple[Features, float]]) -> Estimate:
        """Of a schedule's versions with their weights, the geometric mean, as times are taken."""
        shares: dict[int, float] = {}
        nests: dict[int, int] = {}
        seconds, code, mix, signature = 1.0, 0.0, np.zeros(len(COSTS)), np.zeros(_WAVES)
        for features, weight in versions:
            cycles, rows = self.inputs(features)
            cycles = cycles * np.exp(self.log_factors(rows))
            total = float(cycles.sum()) + CALL_CYCLES
            seconds *= (total / CYCLES_PER_SECOND) ** weight
            parts = weight * cycles / total
            for stage, nest, part in zip(features.stages, features.nests, parts, strict=True):
                shares[int(stage)] = shares.get(stage, 0.0) + float(part)
                nests.setdefault(int(stage), int(nest))
            mix += np.einsum("s,sc->c", parts, rows[:, : len(COSTS)])
            signature += np.einsum("s,sw->w", parts, _waves(rows))
            code += float(features.traits[:, TRAITS.index("code")].sum())
        return Estimate(seconds, shares, nests, mix, signature, code)


@functools.cache
def cost_model(is_for_gpu: bool) -> CostModel:
    """The shipped model has seen only processors, so a GPU starts from the first guesses."""
    return CostModel.without_trees(COSTS.values()) if is_for_gpu else CostModel.load(SHIPPED)


def _waves(rows: Vector) -> Vector:
    """Random Fourier features, whose dot product is near 1 for like rows and 0 for others."""
    directions, phases = _directions(rows.shape[1])
    angles = np.einsum("sx,xw->sw", rows, directions) + phases
    return np.asarray(np.cos(angles) * math.sqrt(2 / _WAVES))


@functools.cache
def _directions(width: int) -> tuple[Vector, Vector]:
    rng = np.random.default_rng(0)
    # The mix of costs is in shares and the rest in logarithms, which vary far more.
    scales = np.where(np.arange(width) < len(COSTS), 2, 1 / _WAVELENGTH)[:, None]
    return rng.normal(size=(width, _WAVES)) * scales, rng.uniform(0, 2 * math.pi, _WAVES)
