"""The hooks for `for` and `while`, which decide whether a loop is unrolled or becomes a region.

A loop that traced values bound must be a region. Any other long one is traced as a region on trial.
If that fails, one trip is written out, since often only the first is different, and the rest are
tried again. After a second failure the loop is unrolled.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensorsched.frontends.numpy.notes import current_place, notes
from tensorsched.frontends.numpy.scopes import Verdict
from tensorsched.frontends.python import control, effects
from tensorsched.frontends.python.iterables import counted
from tensorsched.frontends.regions.loops import LoopTracer, Pass
from tensorsched.frontends.regions.spans import Span
from tensorsched.ir.control import Loop, steps_in
from tensorsched.language.sizes import is_local

# These are hand-set. So many trips, or so many in a whole nest, are written out, which lets them
# fuse with one another and with their neighbours.
_SHORT, _SHORT_NEST = 16, 64
# Python's ints have no bound. Where one may soon pass 64 bits, so many trips are left to Python.
_GROWING_TRIPS, _GROWING_WHILE_TRIPS = 1024, 64
# A loop on constants alone runs in NumPy, for about this many operators, which take half a second.
_HOST_WORK = 200_000
# Where each trip takes its own matrix from a constant, unrolling lets any work on that matrix be
# done beforehand. A compiled loop only packs it beforehand, but its body is traced just once.
_OPERATORS_OF_LAYERS = 512

Body = Callable[[Any], None]
Test = Callable[[], Any] | None


def for_statement(
    iterable: Any, body: Body, test: Test, live: Any, dead: Any, is_nest: bool
) -> None:
    if items := counted(iterable):
        _Loop(body, test, live, dead, is_nest, items.item).run(items.span)
        return
    loop, rest = _Loop(body, test, live, dead, is_nest), iter(effects.consumed(iterable))
    while (going := test() if test else True) is not False and (
        item := next(rest, loop)
    ) is not loop:
        loop.write_out(item, going)


def while_statement(body: Body, test: Test, live: Any, dead: Any, is_nest: bool) -> None:
    _Loop(body, test, live, dead, is_nest).run(Span())


class _Declined(Exception):
    """The trial has worked, but unrolling is better."""


class _Loop:
    def __init__(
        self,
        body: Body,
        test: Test,
        live: Any,
        dead: Any,
        is_nest: bool,
        item: Callable[[Any], Any] = lambda position: position,
    ) -> None:
        self._body, self._test, self._live, self._dead, self._item = body, test, live, dead, item
        self._notes, self._is_nest = notes.get(), is_nest
        self._state = self._notes.unrolling
        self._site = id(body.__code__)
        self._failures = self._inner_trips = self._operators = 0
        self._patience: float | None = None  # how many more trips are written out, by choice
        self._has_left_the_host = False

    def run(self, span: Span) -> None:
        state = self._state
        around = state.host_run
        if around is None and state.verdicts.get(self._site) is Verdict.CONSTANT:
            self._move_to_the_host()
        try:
            self._run(span)
        finally:
            state.host_run = around

    def _run(self, span: Span) -> None:
        state = self._state
        while (going := self._test() if self._test else True) is not False:
            if (has_trips := span.has_trips()) is False:
                return
            is_open = going is not True and span.stop is None
            is_bounded = not is_open and not (
                span.stop is not None and is_local(span.stop - span.start)
            )
            if not is_bounded or self._is_worth_a_trial(span, going):
                can_peel = has_trips and not is_open and (is_bounded or not self._failures)
                if self._is_traced(span, going, is_bounded, bool(can_peel)):
                    return
            elif span.trips is None and span.stop is not None:
                span = replace(span, stop=span.start + operator.index(span.stop - span.start))
            loops = state.loops
            self.write_out(self._item(span.start), going)
            self._is_nest |= state.loops > loops
            if self._failures > 1:
                state.verdicts[self._site] = Verdict.FAILED
            if span.stop is not None:
                span = Span(span.start + span.step, span.stop, span.step)

    def write_out(self, item: Any, going: Any) -> None:
        self._state.trips += 1
        self._state.work += 1
        if going is True:
            self._body(item)
        else:
            control.if_statement(
                going, lambda: self._body(item), lambda: None, self._live, self._dead
            )

    def _is_worth_a_trial(self, span: Span, going: Any) -> bool:
        state, trips = self._state, span.trips
        verdict = state.verdicts.get(self._site)
        if self._notes.must_unroll or verdict is Verdict.FAILED:
            return False
        if going is not True:
            return True
        if not state.speculates or state.handler:
            return False
        if state.host_run:
            operators, most = state.host_run
            if operators == self._notes.operators and state.work < most:
                return False
            self._has_left_the_host = True
        if self._patience is not None and self._patience > 0:
            self._patience -= 1
            return False
        is_nest = self._is_nest and verdict is not Verdict.SHORT
        return trips is None or trips > _SHORT or (is_nest and trips > 1)

    def _is_traced(self, span: Span, going: Any, is_bounded: bool, can_peel: bool) -> bool:
        """Whether the rest of the loop is now a region."""
        state, others = self._state, control.slots_of(self._dead)

        def trip(position: Any) -> None:
            before, operators = state.trips, self._notes.operators
            self._body(self._item(position))
            self._operators = self._notes.operators - operators
            self._inner_trips = state.trips - before

        slots, around, matrices = control.slots_of(self._live), state.host_run, state.matrices
        tracer = LoopTracer(
            span, trip, slots, test=self._test, first=going, is_speculative=is_bounded
        )
        try:
            with self._notes.host_arrays.on_trial(), control.restored(others):
                state.host_run = None
                try:
                    wide_ints, found = state.wide_ints, tracer.trace()
                    found.grows |= state.wide_ints > wide_ints
                finally:
                    state.host_run = around
                if (
                    is_bounded
                    and going is True
                    and self._prefers_unrolling(span, found, state.matrices > matrices)
                ):
                    raise _Declined
        except _Declined:
            return False
        except Exception as error:
            if not can_peel:
                raise
            self._failures += 1
            state.reason = f" The loop at {current_place()} is unrolled for this reason: {error}"
            return False
        tracer.commit(found)
        control.forget(others)
        state.loops += 1
        if is_bounded and going is True:
            state.saved_trips += 1 if self._has_left_the_host else span.trips or 1
        return True

    def _move_to_the_host(self) -> None:
        self._state.host_run = self._notes.operators, self._state.work + _HOST_WORK

    def _prefers_unrolling(self, span: Span, found: Pass, has_matrices: bool) -> bool:
        trips, verdicts = span.trips, self._state.verdicts
        is_fixed = trips is not None or span.stop is None
        if is_fixed and not self._has_left_the_host and found.is_constant():
            verdicts[self._site] = Verdict.CONSTANT
            self._move_to_the_host()
            return True
        if self._patience is not None:
            return False
        has_loops = any(isinstance(step, Loop) for step in steps_in(found.scope.steps))
        if trips is None:
            self._patience = _GROWING_WHILE_TRIPS * (found.grows and span.stop is None)
        elif trips <= _SHORT and not has_loops and trips * self._inner_trips <= _SHORT_NEST:
            self._patience, verdicts[self._site] = trips, Verdict.SHORT
        elif (found.grows and trips <= _GROWING_TRIPS) or (
            has_matrices and not has_loops and trips * self._operators <= _OPERATORS_OF_LAYERS
        ):
            self._patience = trips
        return bool(self._patience)
