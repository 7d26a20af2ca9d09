"""Makes local sizes: the indices of loops, and the numbers that a call takes from its data."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.notes import current_place, notes
from tensorsched.frontends.numpy.numbers import COMPUTED
from tensorsched.frontends.numpy.scopes import Scope
from tensorsched.frontends.numpy.variables import Variable, raising_if, variable
from tensorsched.graph.flow import StraightLineOnly
from tensorsched.ir import index
from tensorsched.ir.control import Measure, Require, Step
from tensorsched.ir.expr import Expr
from tensorsched.ir.extents import as_extent, typical
from tensorsched.language import Value, compute, guards, maximum, minimum, where
from tensorsched.language.guards import Guards
from tensorsched.language.local_sizes import LocalSize, Premises
from tensorsched.language.sizes import Size, settled
from tensorsched.language.value import as_value

# A number from data lies within this of zero, so that its size fits the range of any other.
WIDEST = limits.TENSOR_ELEMENTS // 2 - 1
# What the rules aim at for a length that nothing bounds: a few vectors, in one thread.
USUAL_LENGTH = 64
_TOO_FAR = f"OverflowError: a bound from data is beyond {WIDEST:,}"


def tracing() -> Guards:
    """The trace's guards, which from now on know of local sizes."""
    gathered = notes.get()
    if gathered.must_unroll:
        raise StraightLineOnly(gathered.must_unroll)
    if (found := guards.current.get()) is None:
        guards.current.set(found := Guards({}, current_place))
    found.premises = found.premises or Premises(_add_requirement)
    return found


def _add_requirement(condition: Expr, error: str) -> None:
    """It needs only sizes, so it goes before the current stretch, and does not cut that in two."""
    notes.get().scope.steps.insert(-1, Require(condition, error))


def require(condition: Any, error: str) -> None:
    """`error` starts with the name of the exception that a call raises if the test fails."""
    tracing().require(as_value(condition)._expr, error)


def add_step(step: Step) -> None:
    gathered = notes.get()
    gathered.scope.steps += [step, next(gathered.numbers)]


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    """Afterwards, what was assumed or changed inside is forgotten."""
    gathered, assumed = notes.get(), guards.current.get()
    outer, premises = gathered.scope, assumed.premises if assumed else None
    gathered.scope = scope
    try:
        yield
    finally:
        scope.undo()
        gathered.scope = outer
        if assumed:
            assumed.premises = premises


@contextlib.contextmanager
def resumed(scope: Scope) -> Iterator[None]:
    """Adds to a scope that is not the innermost. A region around here comes after what is added."""
    gathered = notes.get()
    inner, gathered.scope = gathered.scope, scope
    try:
        yield
    finally:
        gathered.scope = inner


def sizes_since(first: LocalSize) -> set[LocalSize]:
    """That local size, and those that have been made within its scope."""
    premises = tracing().premises
    assert premises is not None
    return {*itertools.dropwhile(lambda size: size is not first, premises.ends)}


def new_scope(is_speculative: bool = False) -> Scope:
    """Where loops are unrolled, a branch has no stretch of its own, since both sides run."""
    gathered = notes.get()
    outer = gathered.scope
    if len([*outer.outwards()]) > limits.REGION_DEPTH:
        raise ComputeError(
            f"loops and branches on traced values are nested more than {limits.REGION_DEPTH} deep, "
            "which is the limit. Write a recursion as a loop."
        )
    stretch = outer.steps[-1] if gathered.must_unroll else next(gathered.numbers)
    return Scope(outer, is_speculative or outer.is_speculative, [stretch])


def new_size(
    name: str, least: Any, most: Any, usual: int, unrollable: bool
) -> tuple[LocalSize, int]:
    """A size for a number within these ends. It is never negative: the number is the size plus the
    offset that this also gives."""
    assumed, ends = tracing(), [as_value(each)._expr for each in (least, most)]
    offset = min(max(ends[0].lo, -WIDEST), 0)
    lo = min(max(ends[0].lo - offset, 0), limits.TENSOR_ELEMENTS - 1)
    hi = min(max(ends[1].hi - offset, lo + 1), limits.TENSOR_ELEMENTS)
    size = LocalSize(f"{name}#{next(notes.get().numbers)}", lo, hi, min(max(usual - offset, 1), hi))
    assert assumed.premises is not None
    lowest, highest = (index.sub(end, offset) for end in ends)
    assumed.premises = assumed.premises.with_size(size, lowest, highest, unrollable)
    return size, offset


def number_of(size: LocalSize, offset: int) -> int:
    found: int = settled(Value(index.add(size, offset), weak=True))
    return found


def typical_number(number: Any) -> int:
    return typical(as_extent(as_value(number)._expr))


def measured(
    x: Variable, least: Any, most: Any, usual: int, name: str = "size", of: Variable | None = None
) -> int:
    """The integer scalar `x` as a size, held within these ends. `of` is what it has come from."""
    scope = notes.get().scope
    key = x._array, *(as_value(each)._expr for each in (least, most))
    if (found := scope.recall(key)) is None:
        # A function can be compiled for each value of an int argument, as a loop can be unrolled.
        is_an_argument = (x if of is None else of).slot not in (None, COMPUTED)
        size, offset = new_size(name, least, most, usual, unrollable=is_an_argument)

        def element() -> Value:
            value = x[()]
            value = minimum(value, WIDEST) if x.dtype == "uint64" else value
            return minimum(maximum(value.astype("int64"), least), most).astype("int64") - offset

        add_step(Measure(size, variable(compute((), element, name=name))._array))
        found = scope.memo[key] = number_of(size, offset)
    return found  # type: ignore[no-any-return]


def _whole_number(x: Variable) -> Variable:
    if x.shape or np.dtype(str(x.dtype)).kind not in "iub":
        raise TypeError(f"a traced {x.dtype}{list(x.shape)} cannot be interpreted as an integer")
    return x


def as_size(given: Any, usual: int = USUAL_LENGTH, saturates: bool = False) -> Any:
    """A traced integer as a size. Anything else stays as it is.

    `n`, `n - 1` and `n + 1` share one size, so that bounds can be proved between them.
    """
    if not isinstance(given, Variable):
        return given
    if given.formula is not None:
        return given.formula
    if (known := _whole_number(given)._array.data) is not None:
        return int(known)
    root, shift = given.shifted or (given, 0)
    if (number := root.formula) is None and (
        number := notes.get().scope.recall(root._array)
    ) is None:
        number = measured(root, -WIDEST, WIDEST, usual - shift)
    if not saturates:
        require(number > -WIDEST, _TOO_FAR)
        require(number < WIDEST, _TOO_FAR)
    return number + shift


def as_length(given: Any, usual: int = USUAL_LENGTH) -> Any:
    """A traced integer as an extent. Anything else stays as it is."""
    if (
        not isinstance(given, Variable)
        or given.formula is not None
        or given._array.data is not None
    ):
        return as_size(given)
    (root, shift), scope = given.shifted or (given, 0), notes.get().scope
    if (number := scope.recall(root._array)) is not None and as_value(number + shift)._expr.lo >= 0:
        return number + shift
    # The check is on the data, so that the size itself is known never to be negative.
    wide, error = _whole_number(given), "ValueError: an extent from data is negative, or too large"
    checked = raising_if(wide, lambda: (wide[()] < 0) | (wide[()].astype("int64") >= WIDEST), error)
    length = measured(checked, 0, WIDEST, usual, of=given)
    scope.memo[root._array] = length - shift
    return length


def slice_end(given: Variable, size: int, lowest: int, highest: int, usual: int) -> int:
    """A traced bound of a slice, counted from the start and held within these ends."""
    scope, x = notes.get().scope, _whole_number(given)
    key = "end", x._array, as_value(size)._expr
    if (position := scope.recall(key)) is None:
        wide = "uint64" if x.dtype == "uint64" else "int64"
        position = scope.memo[key] = variable(
            compute((), lambda: _from_the_start(x[()].astype(wide), size), name="slice")
        )
    return measured(position, lowest, highest, usual, "end")


def _from_the_start(position: Value, size: int | Size) -> Value:
    return (
        position if position.dtype == "uint64" else where(position < 0, position + size, position)
    )
