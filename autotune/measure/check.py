"""Whether a kernel's results are the reference's, given that schedules round differently."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from autotune.measure.inputs import Values, aligned
from autotune.measure.roofline import usual_extent
from tensorsched.ir.expr import Op
from tensorsched.ir.printer import quote
from tensorsched.ir.types import BFLOAT16, FLOAT32, FLOAT64, DType
from tensorsched.ir.walk import postorder
from tensorsched.language import serial
from tensorsched.language.definition import Array, Computation
from tensorsched.language.overlaps import colliding_axes
from tensorsched.language.reference import sample, values_at

SAMPLED_ELEMENTS = 96
SUSPECT_ELEMENTS = 32
_CHUNK = 1 << 16
# How often the literals are nudged, and by how many units in the last place at most.
_LITERAL_NUDGES, _LITERAL_ULPS = 4, 8


class Checker:
    """The reference gives a sample of each output, since the whole may take minutes.

    The other elements are compared with those of the first kernel that passed, and the reference
    settles where the two differ.
    """

    def __init__(self, computation: Computation, arrays: Sequence[Values], seed: int) -> None:
        self._computation, self._arrays = computation, arrays
        self._rng = np.random.default_rng(seed)
        self._tolerance = relative_tolerance(computation)
        outputs = computation.outputs
        samples = sample(computation, arrays, SAMPLED_ELEMENTS, self._rng)
        self._samples = dict(zip(outputs, samples, strict=True))
        self._typical = {output: _typical(self._samples[output][1]) for output in outputs}
        self._results = {each: aligned(np.zeros(each.shape, each.dtype.numpy)) for each in outputs}
        self._trusted: dict[Array, Values] = {}

    def poisoned_outputs(self) -> tuple[Values, ...]:
        """Outputs filled with NaN or an unlikely integer, so that unwritten elements show."""
        for output, result in self._results.items():
            result.reshape(-1).view(np.uint8).fill(0xFF if output.dtype.is_float else 0xA5)
        return tuple(self._results.values())

    def problem(self) -> str | None:
        """What is wrong with what the kernel wrote, if anything."""
        for output, result in self._results.items():
            if problem := self._judge(output, *self._samples[output]):
                return problem
            suspects = self._suspects(output, result.reshape(-1))
            if suspects.size and (
                problem := self._judge(output, suspects, self._reference(output, suspects))
            ):
                return problem
        if not self._trusted:
            self._trusted = {output: result.flatten() for output, result in self._results.items()}
        return None

    def _suspects(self, output: Array, flat: Values) -> Values:
        found = [np.empty(0, np.intp)]
        for start in range(0, flat.size, _CHUNK):
            ours = flat[start : start + _CHUNK]
            if self._trusted:
                theirs = self._trusted[output][start : start + _CHUNK]
                if not np.array_equal(_bits(ours), _bits(theirs)):
                    found.append(start + np.flatnonzero(~self._close(output, ours, theirs)))
            elif output.dtype.is_float:
                found.append(start + np.flatnonzero(np.isnan(ours)))
        suspects = np.concatenate(found)
        return suspects[:: max(math.ceil(suspects.size / SUSPECT_ELEMENTS), 1)]

    def _judge(self, output: Array, flat: Values, wanted: Values) -> str | None:
        got = self._results[output].reshape(-1)[flat]
        off = ~self._close(output, got, wanted)
        if self._trusted:  # An element that was excused once need not be looked into again.
            off &= ~self._close(output, got, self._trusted[output][flat])
        if not off.any():
            return None
        flat, got, wanted = flat[off], got[off], wanted[off]
        off = ~self._within_sensitivity(output, flat, got, wanted)
        if off.any() and output.dtype.is_float:
            off &= ~self._within_own_rounding(output, flat, got, wanted)
        if not off.any():
            return None
        n = int(np.argmax(off))
        position = [int(each) for each in np.unravel_index(flat[n], output.shape)]
        return f"{quote(output.name)}{position} is {got[n]}, and the reference gives {wanted[n]}"

    def _close(self, output: Array, got: Values, wanted: Values) -> Values:
        if not output.dtype.is_float:
            return np.asarray(_bits(got) == _bits(wanted))
        got, wanted = _wide(got), _wide(wanted)
        with np.errstate(all="ignore"):
            # Cancellation leaves small elements with the absolute error of typical ones.
            allowed = self._tolerance * (np.abs(wanted) + self._typical[output])
            close: Values = np.abs(got - wanted) < allowed
        return close if close.all() else close | _same(got, wanted)

    def _within_sensitivity(
        self, output: Array, flat: Values, got: Values, wanted: Values
    ) -> Values:
        """Whether inputs off by a rounding error would move the reference as far.

        That excuses ill-conditioned elements, such as a sum near zero or a tie in an argmax.
        """
        excused = np.zeros(flat.size, bool)
        for _ in range(2):
            signs = [self._rng.integers(2, size=a.shape, dtype="i1") * 2 - 1 for a in self._arrays]
            for way in (1, -1):
                nudged = [
                    self._nudged(array, declared.dtype, way * sign)
                    for array, declared, sign in zip(
                        self._arrays, self._computation.inputs, signs, strict=True
                    )
                ]
                with contextlib.suppress(IndexError), np.errstate(all="ignore"):
                    moved = self._reference(output, flat, nudged)
                    shift = np.abs(moved.astype("f8") - wanted.astype("f8"))
                    error = np.abs(got.astype("f8") - wanted.astype("f8"))
                    excused |= _same(got, moved) | ((shift > 0) & (error <= 2 * shift))
        return excused

    def _within_own_rounding(
        self, output: Array, flat: Values, got: Values, wanted: Values
    ) -> Values:
        """Whether literals off by a rounding error would move the reference as far.

        That excuses what is computed from indices alone, such as the place at which an image is
        interpolated. Such a nudge may also carry a `floor` past a whole number, which would excuse
        anything, so only small errors count.
        """
        picks = [flat if each is output else flat[:0] for each in self._computation.outputs]
        exact, shift = wanted.astype("f8"), np.zeros(flat.size)
        for _ in range(_LITERAL_NUDGES):
            nudged = _with_nudged_literals(self._computation, self._rng)
            with contextlib.suppress(IndexError), np.errstate(all="ignore"):
                found = values_at(
                    nudged, self._arrays, dict(zip(nudged.outputs, picks, strict=True))
                )
                shift = np.fmax(
                    shift, np.abs(found[self._computation.outputs.index(output)] - exact)
                )
        with np.errstate(all="ignore"):
            small = math.sqrt(self._tolerance) * (np.abs(exact) + self._typical[output])
            return np.asarray(np.abs(got.astype("f8") - exact) <= np.minimum(2 * shift, small))

    def _nudged(self, array: Values, dtype: DType, signs: Values) -> Values:
        if not dtype.is_float:
            return array
        wide = _wide(array)
        with np.errstate(all="ignore"):
            step = wide * max(self._tolerance, _epsilon(dtype))
            return np.asarray(wide + step * signs).astype(array.dtype)

    def _reference(
        self, output: Array, flat: Values, arrays: Sequence[Values] | None = None
    ) -> Values:
        outputs = self._computation.outputs
        picks = {each: flat if each is output else flat[:0] for each in outputs}
        return values_at(self._computation, arrays or self._arrays, picks)[outputs.index(output)]


def _with_nudged_literals(computation: Computation, rng: np.random.Generator) -> Computation:
    data = serial.to_json(computation)
    for stage in data["stages"]:
        for node in stage["nodes"]:
            if node[0] == "const" and node[1] in ("float32", "float64") and type(node[2]) is float:
                node[2] *= 1 + _LITERAL_ULPS * float(np.finfo(node[1]).eps) * rng.uniform(-1, 1)
    return serial.outline(data, computation.constant_values)


def relative_tolerance(computation: Computation) -> float:
    """Allows for several roundings in the coarsest type, and those of the longest sum."""
    coarsest, longest = _epsilon(FLOAT64), 1
    for each in computation.definitions:
        exprs = [*each.expressions, *(each.reduction.monoid.combined if each.reduction else ())]
        for node in postorder(exprs):
            if isinstance(node, Op) and node.dtype.is_float:
                coarsest = max(coarsest, _epsilon(node.dtype))
        chain = [each.scan_var] if each.scan_var else each.reduce_axes
        chain = colliding_axes(each) if each.update and each.update.monoid else chain
        longest = max(longest, math.prod(usual_extent(each, axis) for axis in chain))
    accumulator = min(coarsest, _epsilon(FLOAT32))
    return 4 * coarsest + accumulator * (32 + 4 * math.sqrt(longest))


def _epsilon(dtype: DType) -> float:
    # ml_dtypes knows bfloat16's, but importing it takes over a second.
    return 2**-7 if dtype is BFLOAT16 else float(np.finfo(dtype.numpy).eps)


def _wide(values: Values) -> Values:
    return values.astype(np.float32) if values.itemsize < 4 else values


def _bits(values: Values) -> Values:
    return values.view(f"u{values.itemsize}")


def _same(a: Values, b: Values) -> Values:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _typical(values: Values) -> float:
    """The median size of the nonzero elements. A mean would let a few huge ones hide errors."""
    sizes = np.abs(values.astype("f8"))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0
