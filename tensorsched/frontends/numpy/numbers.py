"""Gives a jitted function's Python numbers the errors that they have in plain Python and NumPy.

Compiled code holds a Python int in 64 bits and converts it with no check, so it cannot tell that
300 does not fit in uint8, or that a divisor is 0. Such numbers come only from the arguments and
from Python's operators on them. Tracing writes those operations on a tape, which each call replays
in Python before any compiled code runs.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.ir.types import INT64
from tensorsched.language.definition import Array, Definition

# The slot of a number that only compiled code knows, and that is therefore not on the tape.
COMPUTED = -1
# The low 64 bits of their results depend only on the low 64 bits of their operands.
WRAPPING = (
    *(operator.add, operator.sub, operator.mul, operator.neg, operator.pos),
    *(operator.invert, operator.and_, operator.or_, operator.xor, operator.lshift),
)


class Tape:
    """Numbers are known by their slots, which count the arguments, literals and results."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._arguments: dict[int, int] = {}  # the place of each among the graph's inputs
        self._derived: dict[int, Callable[[Sequence[Any]], object]] = {}
        self._steps: list[tuple[int, Callable[..., Any], Sequence[int]]] = []
        self._integers: dict[Array, int] = {}  # the slots of the ints that operators gave
        self._wrapping: set[Array] = set()
        self._dense: set[int] = set()  # the arguments that must be in row-major order

    def literal(self, value: object) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def argument(self, position: int) -> int:
        self._arguments[slot := self.literal(None)] = position
        return slot

    def of_arrays(self, function: Callable[[Sequence[Any]], object]) -> int:
        """A number that follows from a call's arrays, as a size does."""
        self._derived[slot := self.literal(None)] = function
        return slot

    def step(self, function: Callable[..., Any], *operands: int) -> int:
        if COMPUTED in operands:
            return COMPUTED
        self._steps.append((slot := self.literal(None), function, operands))
        return slot

    def operation(self, function: Callable[..., Any], operands: Sequence[int], array: Array) -> int:
        """One of Python's operators, whose result the graph holds in `array`."""
        slot, last = self.step(function, *operands), self._values[operands[-1]]
        if function is operator.pow:
            self.step(_refuse_complex, slot)
        if array.dtype is INT64:
            self._integers[array] = slot
        # The remainder by a power of two is right even if its operand has wrapped around.
        takes_low_bits = function is operator.mod and type(last) is int and last.bit_count() == 1
        if function in WRAPPING or takes_low_bits:
            self._wrapping.add(array)
        return slot

    def conversion(self, slot: int, array: Array, dtype: np.dtype[Any]) -> None:
        """The number, which the graph holds in `array`, must fit the integer type `dtype`."""
        self.step(np.array, slot, self.literal(dtype))
        self._integers.pop(array, None)

    def require_dense(self, position: int) -> None:
        if position not in self._dense:
            self._dense.add(position)
            self.step(_refuse_gaps, self.of_arrays(operator.itemgetter(position)))

    def finished(
        self, stages: Sequence[Definition], outputs: Sequence[Array]
    ) -> Callable[[Sequence[Any]], None] | None:
        """The check of a call's arrays, if any can fail."""
        # An int may pass 64 bits where only wrapping operators use it. Others need all of it.
        exact = [stage for stage in stages if stage.outputs[0] not in self._wrapping]
        for array in {*outputs, *(array for stage in exact for array in stage.inputs)}:
            if array in self._integers:
                self.step(_refuse_wide, self._integers[array])
        self._integers, self._wrapping = {}, set()
        used = {slot for _, _, operands in self._steps for slot in operands}
        self._derived = {slot: each for slot, each in self._derived.items() if slot in used}
        return self._replay if self._steps else None

    def _replay(self, arrays: Sequence[Any]) -> None:
        values = self._values.copy()
        for slot, position in self._arguments.items():
            values[slot] = arrays[position].item()
        for slot, of_arrays in self._derived.items():
            values[slot] = of_arrays(arrays)
        for slot, function, operands in self._steps:
            values[slot] = function(*[values[each] for each in operands])


def _refuse_complex(value: object) -> None:
    if isinstance(value, complex):
        raise ValueError(
            "Python's ** gives a complex number here, which compiled code cannot hold. Use "
            "np.power, which gives NaN"
        )


def _refuse_gaps(array: Any) -> None:
    if not array.flags.c_contiguous:
        raise ValueError(
            "the function changes an argument that it has reshaped, and whether that reshape is a "
            "view depends on the argument's layout. Pass np.ascontiguousarray() of it"
        )


def _refuse_wide(value: int) -> None:
    if not -(2**63) <= value < 2**63:
        raise OverflowError(
            "Python's arithmetic on the arguments gives an integer that does not fit in 64 bits. "
            "Pass a float, or name the argument in static="
        )
