"""The range of a loop."""

import operator
from dataclasses import dataclass
from typing import Any

from tensorsched.frontends.numpy import measuring
from tensorsched.frontends.numpy.variables import variable
from tensorsched.ir.types import INDEX
from tensorsched.language import compute
from tensorsched.language.sizes import Size, answer_to, is_number


@dataclass(frozen=True)
class Span:
    """A range whose bounds may be sizes. That of a while loop has no `stop`."""

    start: Any = 0
    stop: Any = None
    step: int = 1

    @property
    def trips(self) -> int | None:
        """Their number, if it is known now."""
        if self.stop is None or not is_number(behind := self.start - self.stop):
            return None
        return max(-int(behind // self.step), 0)

    def has_trips(self) -> bool | None:
        if self.stop is None:
            return True
        return answer_to(self.start < self.stop if self.step > 0 else self.start > self.stop)


def _whole(bound: Any) -> Any:
    """A size that has left the index algebra, as through a float, is measured like data."""
    if not isinstance(bound, Size) or bound._expr.dtype is INDEX:
        return bound
    return variable(compute((), lambda: bound, name="bound"))


def span_of(start: Any, stop: Any, step: Any = 1) -> Span:
    """Only the start of a range must be exact. No call would reach a stop that is far out."""
    if not (step := operator.index(step)):
        raise ValueError("range() arg 3 must not be zero")
    start, stop = (_whole(each) for each in (start, stop))
    start = measuring.as_size(start, 0)
    usual = measuring.typical_number(start) + step * measuring.USUAL_LENGTH
    stop = measuring.as_size(stop, usual, saturates=True)
    start, stop = (x if isinstance(x, Size) else operator.index(x) for x in (start, stop))
    return Span(start, stop, step)
