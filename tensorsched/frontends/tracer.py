"""Traces a function for one signature, in the first way that works.

A long loop becomes a region on speculation, and only later code may show that Python needed its
numbers. The function is then traced again with such loops unrolled, and at last as it is written.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorsched import limits
from tensorsched.errors import Error
from tensorsched.frontends.captures import package_of
from tensorsched.frontends.generalization import simplified
from tensorsched.frontends.numpy.notes import current_place
from tensorsched.frontends.numpy.scopes import Unrolling
from tensorsched.frontends.numpy.tracing import Trace, trace, tracing
from tensorsched.frontends.python.calls import called
from tensorsched.frontends.trees import Form
from tensorsched.graph.compiled import Compiled, Options
from tensorsched.graph.flow import Flow, StraightLineOnly
from tensorsched.ir.expr import SizeVar
from tensorsched.language.guards import Guards
from tensorsched.language.local_sizes import NotKnown
from tensorsched.target import resolve_target


@dataclass(frozen=True)
class Tracer:
    """The last arguments go by their `keywords`. `example` has a value for each size."""

    function: Callable[..., Any]
    forms: Sequence[Form]
    names: Sequence[str]
    keywords: Sequence[str]
    example: Mapping[SizeVar, int]
    options: Options

    def compiled(self, traced: Callable[[str], Trace]) -> tuple[Trace, Compiled]:
        """`traced` is `trace`, with the caller's own checks around it."""
        try:
            return self._compiled(
                traced("a GPU" if resolve_target(self.options.target).gpu else "")
            )
        except StraightLineOnly as error:  # A device scope has asked for one.
            if resolve_target(self.options.target).gpu:
                raise
            what = error.what
        return self._compiled(traced(what))

    def _compiled(self, found: Trace) -> tuple[Trace, Compiled]:
        graph, guard = simplified(found.graph, found.assumed)
        unrolled = self._unrolled if isinstance(graph, Flow) else None
        with tracing():  # A user's pass may use NumPy's functions on tensors too.
            compiled = Compiled(graph, self.options, guard, found.changed, unrolled)
        return found._replace(graph=graph), compiled

    def _unrolled(self, what: str) -> Compiled:
        return self._compiled(self.trace(what))[1]

    def trace(self, must_unroll: str) -> Trace:
        """If there can be no regions, `must_unroll` names what is being compiled for."""
        first = Unrolling(package=package_of(self.function))
        try:
            return self._attempt(must_unroll, first)
        except Exception as error:
            for unrolling in _other_ways(first, error):
                try:
                    return self._attempt(must_unroll, unrolling)
                except Exception:
                    continue
            if first.has_spoiled and not isinstance(error, Error):
                error.add_note(
                    "If this is about raw bytes, such as 'V8': code that is not converted has read "
                    "a NumPy array after a traced value was written into it. Make it with like=x."
                )
            raise

    def _attempt(self, must_unroll: str, unrolling: Unrolling) -> Trace:
        def function(*values: object) -> object:
            count = len(values) - len(self.keywords)
            named = dict(zip(self.keywords, values[count:], strict=True))
            return called(self.function, *values[:count], **named)

        with tracing(must_unroll, unrolling):
            return trace(function, self.forms, self.names, Guards(self.example, current_place))


def _other_ways(first: Unrolling, error: Exception) -> Iterator[Unrolling]:
    """Those that may get past the error of the first attempt."""
    if 0 < first.saved_trips < limits.STAGES:
        yield Unrolling(speculates=False, package=first.package)
    # Converted code has other frames and raises other errors, which a function may mind.
    if first.has_converted and not first.loops and not isinstance(error, Error):
        yield Unrolling(converts=False)
    # NumPy wraps our refusal to become an element in an error of its own.
    is_unwritable = first.has_unconverted and isinstance(error.__cause__ or error, NotKnown)
    if is_unwritable or first.has_spoiled:
        yield Unrolling(traces_makers=True, package=first.package)
