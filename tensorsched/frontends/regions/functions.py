"""`ts.fori_loop`, `ts.while_loop` and `ts.cond`. Outside a trace they are Python's own."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.scopes import slot_for
from tensorsched.frontends.numpy.variables import Variable
from tensorsched.frontends.python.calls import called
from tensorsched.frontends.regions.branches import chosen, truth
from tensorsched.frontends.regions.loops import LoopTracer
from tensorsched.frontends.regions.spans import Span, span_of
from tensorsched.language.tensor import traced_as

_State = TypeVar("_State")


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Any, _State], _State], init_val: _State
) -> _State:
    """`state = body_fun(i, state)` for each `i` in `range(lower, upper)`, from `init_val`.

    The bounds may be traced. The state is an array, a number, or tuples, lists and dicts of them,
    and keeps its shapes and types.
    """
    state = slot_for(init_val)

    def trip(i: Any) -> None:
        state.set(called(body_fun, i, state.get()))

    is_traced = isinstance(lower, Variable) or isinstance(upper, Variable)
    if traced_as.get() is None or (notes.get().must_unroll and not is_traced):
        for i in range(lower, upper):
            trip(i)
    elif (span := span_of(lower, upper)).has_trips() is not False:
        tracer = LoopTracer(span, trip, [state])
        tracer.commit(tracer.trace())
    return state.get()  # type: ignore[no-any-return]


def while_loop(
    cond_fun: Callable[[_State], Any], body_fun: Callable[[_State], _State], init_val: _State
) -> _State:
    """`state = body_fun(state)` as long as `cond_fun(state)` holds, from `init_val`."""
    state = slot_for(init_val)

    def test() -> Any:
        return called(cond_fun, state.get())

    def trip(_: Any) -> None:
        state.set(called(body_fun, state.get()))

    while (first := truth(test())) is True and (traced_as.get() is None or notes.get().must_unroll):
        trip(None)
    if first is not False:
        tracer = LoopTracer(Span(), trip, [state], test=test, first=first)
        tracer.commit(tracer.trace())
    return state.get()  # type: ignore[no-any-return]


def cond(
    pred: Any, true_fun: Callable[..., _State], false_fun: Callable[..., _State], *operands: Any
) -> _State:
    """`true_fun(*operands)` if `pred` holds, and else `false_fun(*operands)`.

    Only that one runs. The two give the same shapes and types.
    """
    found: _State = chosen(
        pred, lambda: called(true_fun, *operands), lambda: called(false_fun, *operands)
    )
    return found
