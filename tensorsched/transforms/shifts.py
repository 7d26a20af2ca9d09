"""Finds the maxima that only keep exponentials from overflowing, and so need no gradient.

In `exp(x - m) / sum(exp(x - m))`, any other `m` would give the same result. Its cotangent is then
zero in exact arithmetic, and to compute it would take three more passes over `x`. The proof moves
each element of `m` by some `d`, and follows how each later array responds:

    x - m is shifted by -d;   exp(x - m) and its sum are scaled by exp(-d);   their ratio stays
"""

import contextlib
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from tensorsched.ir.expr import Buffer, Const, Expr, Read, is_op
from tensorsched.ir.walk import postorder, reads_in, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.transforms.stages import combiner_of


class _Response(NamedTuple):
    """A value becomes `value * exp(scale * d) + shift * d`. At most one of the two is not 0."""

    shift: float = 0
    scale: float = 0


_STAYS = _Response()
# An array's response, and for the element at its stage's axes, which element of `m` decides it.
_Moved = tuple[Definition, _Response, tuple[Expr, ...]]


class _Unknown(Exception):
    """A value responds in some other way."""


def idle_maxima(
    order: Sequence[Array],
    results: Container[Array],
    maker: Callable[[Array], Any],
    operands: Callable[[Array], Sequence[Array]],
) -> set[Array]:
    """The maxima whose value no result depends on. `order` has each array after its operands."""
    readers: defaultdict[Array, list[int]] = defaultdict(list)
    for n, array in enumerate(order):
        for each in operands(array):
            readers[each].append(n)

    def is_idle(peak: Array, stage: Definition) -> bool:
        rows = tuple(axis for axis in stage.axes if axis.hi)
        moved: dict[Buffer, _Moved] = {peak: (stage, _Response(shift=1), rows)}
        pending = sorted(readers[peak])
        while pending:
            array = order[heapq.heappop(pending)]
            if array not in moved and (found := _moved(array, maker(array), moved)):
                moved[array] = found
                for n in readers[array]:
                    heapq.heappush(pending, n)
        return not any(array in results for array in moved)

    idle = set()
    for array in order:
        if isinstance(stage := maker(array), Definition) and _combiner(stage) == "max":
            with contextlib.suppress(_Unknown):
                idle |= {array} if is_idle(array, stage) else set()
    return idle


def _combiner(stage: Definition) -> str:
    if not stage.reduction or stage.reduction.terms[1:]:
        return ""
    return combiner_of(stage.reduction.monoid, 0)


def _moved(array: Array, stage: Any, moved: Mapping[Buffer, _Moved]) -> _Moved | None:
    if not isinstance(stage, Definition) or not (stage.is_map or _combiner(stage) == "add"):
        raise _Unknown
    known: dict[Expr, _Response] = {}
    rows = set[tuple[Expr, ...]]()
    for read in (each for each in reads_in(stage.expressions) if each.buffer in moved):
        source, known[read], own = moved[read.buffer]
        rows.add(substitute(own, dict(zip(source.axes, read.indices, strict=True))))
    if len(rows) != 1 or not all(x.vars <= set(stage.axes) for each in rows for x in each):
        raise _Unknown
    if stage.reduction:
        known[stage.reduction.state[0]] = term = _response(stage.reduction.terms[0], known)
        if term.shift:
            raise _Unknown
    found = _response(stage.results[stage.outputs.index(array)], known)
    return None if found == _STAYS else (stage, found, rows.pop())


def _response(root: Expr, known: dict[Expr, _Response]) -> _Response:
    for node in postorder([root], lambda x: x.dtype.is_float and x not in known):
        parts = [known.get(arg, _STAYS) for arg in node.args]
        if not isinstance(node, Read) and any(each != _STAYS for each in parts):
            known[node] = _of_operator(node, parts)
    return known.get(root, _STAYS)


def _of_operator(node: Expr, parts: Sequence[_Response]) -> _Response:
    if is_op(node, "cast", "checked"):
        return parts[0]
    if is_op(node, "select"):
        sides = {
            x for x, arg in zip(parts[1:], node.args[1:], strict=True) if not _absorbs(arg, parts)
        }
        if len(sides) == 1:
            return sides.pop()
    a, b = parts[0], parts[-1]
    sign = -1 if is_op(node, "sub", "div") else 1
    if is_op(node, "neg"):
        return _Response(-a.shift, a.scale)
    if is_op(node, "add", "sub") and a.scale == b.scale:
        return _Response(a.shift + sign * b.shift, a.scale)
    if is_op(node, "mul", "div") and not a.shift and not b.shift:
        return _Response(scale=a.scale + sign * b.scale)
    if is_op(node, "exp") and not a.scale:
        return _Response(scale=a.shift)
    if is_op(node, "log") and not a.shift:
        return _Response(shift=a.scale)
    raise _Unknown


def _absorbs(side: Expr, parts: Sequence[_Response]) -> bool:
    """Whether one side of a select is a number that the other's response would leave as it is."""
    is_shifted = any(each.shift for each in parts)
    return isinstance(side, Const) and abs(side.value) == (math.inf if is_shifted else 0)
