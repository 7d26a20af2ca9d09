"""What a `for` loop runs over, as a range of positions and the item at each."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.frontends.numpy import measuring
from tensorsched.frontends.numpy.variables import Variable
from tensorsched.frontends.python.accesses import Source, load
from tensorsched.frontends.regions.spans import Span, span_of
from tensorsched.frontends.trees import Deferred
from tensorsched.language.sizes import at_least, at_most, is_number

# A shorter list is not worth the look at all its items.
_LONG_LIST = 64


class Counted(NamedTuple):
    span: Span
    item: Callable[[Any], Any]
    plain: Callable[[], Any] | None = None  # makes what Python itself would have here

    @property
    def length(self) -> Any:
        span = self.span
        distance = span.stop - span.start if span.step > 0 else span.start - span.stop
        return at_least((distance + abs(span.step) - 1) // abs(span.step), 0)

    def nth(self, n: Any) -> Any:
        return self.item(self.span.start + n * self.span.step)


def counted(iterable: Any) -> Counted | None:
    """None for what only Python can run through."""
    if type(iterable) is Counted:
        return iterable
    if type(iterable) is range:
        return _range(iterable.start, iterable.stop, iterable.step)
    is_array = isinstance(iterable, Variable | Deferred) or type(iterable) is np.ndarray
    is_array = is_array and np.ndim(iterable) > 0
    if is_array or (type(iterable) in (tuple, bytes) and len(iterable) >= _LONG_LIST):
        length = iterable.shape[0] if is_array else len(iterable)
        return Counted(Span(0, length), lambda n: Source(load(iterable))[n])
    return None


def _plain(iterable: Any) -> Any:
    return iterable.plain() if type(iterable) is Counted and iterable.plain else iterable


def _range(first: Any, stop: Any = None, step: Any = 1, /) -> Counted:
    start, stop = (0, first) if stop is None else (first, stop)
    if not isinstance(step, Variable) and is_number(step):
        return Counted(span_of(start, stop, step), lambda position: position)
    start, stop, step = (measuring.as_size(each) for each in (start, stop, step))
    measuring.require(step != 0, "ValueError: range() arg 3 must not be zero")
    forwards, backwards = (
        at_most(at_least(sign * step, 0), 1) * (at_least(sign * (stop - start), 0) + abs(step) - 1)
        for sign in (1, -1)
    )
    trips = (forwards + backwards) // at_least(abs(step), 1)
    return Counted(Span(0, trips), lambda n: start + n * step)


def _enumerate(items: Counted, start: Any = 0) -> Counted:
    return Counted(Span(0, items.length), lambda n: (start + n, items.nth(n)))


def _reversed(items: Counted) -> Counted:
    span = items.span
    last = span.stop - 1 if span.step == 1 else span.start + (items.length - 1) * span.step
    return Counted(Span(last, span.start - (1 if span.step > 0 else -1), -span.step), items.item)


def _zip(*parts: Counted, strict: bool = False) -> Counted:
    lengths = [each.length for each in parts]
    if strict and any(each != lengths[0] for each in lengths):
        raise ValueError("zip() arguments have different lengths")
    shortest = functools.reduce(at_most, lengths)
    return Counted(Span(0, shortest), lambda n: tuple(each.nth(n) for each in parts))


def _product(*parts: Counted, repeat: int = 1) -> Counted:
    parts *= repeat
    lengths = [operator.index(each.length) for each in parts]
    strides = [max(math.prod(lengths[n + 1 :]), 1) for n in range(len(parts))]

    def item(position: Any) -> tuple[Any, ...]:
        axes = zip(parts, lengths, strides, strict=True)
        return tuple(each.nth(position // stride % length) for each, length, stride in axes)

    return Counted(Span(0, math.prod(lengths)), item)


def _ndindex(*shape: Any) -> Counted:
    return _product(*map(_range, shape[0] if shape and type(shape[0]) is tuple else shape))


def _count(start: Any = 0, step: Any = 1) -> Counted:
    return Counted(Span(0, measuring.WIDEST), lambda n: start + n * step)


# Each with how many of its first arguments are iterables, where None stands for all.
_COUNTING: dict[Any, tuple[Callable[..., Counted], int | None]] = {
    range: (_range, 0),
    np.ndindex: (_ndindex, 0),
    itertools.count: (_count, 0),
    enumerate: (_enumerate, 1),
    reversed: (_reversed, 1),
    zip: (_zip, None),
    itertools.product: (_product, None),
}


def counted_call(
    function: Any, otherwise: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    """`function(*args)` in the head of a loop. `otherwise` makes the call as it is written."""

    def as_written() -> Any:
        return otherwise(*map(_plain, args), **options)

    if isinstance(function, type) and function in _COUNTING and _is_exact(function, args):
        make, leading = _COUNTING[function]
        parts = [*map(counted, args[:leading])]
        if all(parts):
            return make(*parts, *args[len(parts) :], **options)._replace(plain=as_written)
    return as_written()


def _is_exact(function: Any, args: Sequence[Any]) -> bool:
    """`count` adds up its floats, and `product` reads all items before the first trip."""
    if function is itertools.count:
        return not any(isinstance(each, float) for each in args)
    is_live = function is itertools.product and any(
        isinstance(x, Variable | np.ndarray) for x in args
    )
    return bool(args) and not is_live
