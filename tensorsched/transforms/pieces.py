"""An array's cotangent as a list of pieces, one from each read of it, and how they are added up.

Large pieces become the terms of one map, which fuses with its neighbours. A small piece, such as
one row of a matrix, or a scatter is added by an update, whose time does not depend on the array.
"""

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Buffer, Expr, Read, Var
from tensorsched.ir.extents import typical
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array
from tensorsched.language.local_sizes import has_locals
from tensorsched.language.reductions import monoid_of
from tensorsched.transforms.stages import axes_for, mapped, or_zero, updated, widened, zero

# These are hand-set. A piece with less than this share of an array's elements is small, but a few
# small ones, such as the borders of a grid, still join the map.
_SMALL_SHARE, _MOST_SMALL_TERMS = 1 / 8, 12


@dataclass(frozen=True)
class Piece:
    """`values[axes]` is added at `position`, wherever `inside` holds.

    A piece that `is_chosen` has come through one side of a `where`. The forward pass then used only
    the elements that the piece covers and that pass its `mask`. At the others, the derivative of
    the array's own stage may be NaN, so it must be skipped and not multiplied by zero.
    """

    values: Buffer
    axes: tuple[Var, ...]
    position: tuple[Expr, ...]
    inside: Expr = TRUE
    is_scatter: bool = False
    is_chosen: bool = False
    mask: Buffer | None = None


def whole(values: Array) -> Piece:
    axes = axes_for(values.shape)
    return Piece(values, axes, axes)


def linear_terms(position: Expr) -> dict[Var, int] | None:
    """The step of each variable, if the index is linear in those and reads no memory."""
    terms = {atom: n for atom, n in index.terms_of(position)[0].items() if not atom.is_of_sizes}
    steps = {atom: n for atom, n in terms.items() if isinstance(atom, Var)}
    return steps if len(steps) == len(terms) else None


def tells_apart(steps: Mapping[Var, int]) -> bool:
    """Whether the variables can be read off their weighted sum, as digits can off a number."""
    reach = 0
    for each in sorted(steps, key=lambda x: abs(steps[x])):
        if abs(steps[each]) <= reach:
            return False
        reach += abs(steps[each]) * each.hi
    return True


def _inverse(piece: Piece, axes: Sequence[Var]) -> tuple[tuple[Expr, ...], Expr] | None:
    """The point of a piece that lands on the element at `axes`, and the test that there is one."""
    point: dict[Var, Expr] = {}
    tests: list[Expr] = []
    for axis, position in zip(axes, piece.position, strict=True):
        steps = {x: n for x, n in (linear_terms(position) or {}).items() if x not in point}
        if piece.is_scatter or not tells_apart(steps):
            return None
        ends = {x: index.as_index(x.extent - 1 if n < 0 else 0) for x, n in steps.items()}
        rest = index.sub(axis, substitute([position], point | ends)[0])
        for each in sorted(steps, key=lambda x: -abs(steps[x])):
            digit, rest = index.floordiv(rest, abs(steps[each])), index.mod(rest, abs(steps[each]))
            point[each] = index.sub(ends[each], digit) if steps[each] < 0 else digit
            tests.append(make.within([digit], [each.extent]))
        tests.append(make.within([rest], [1]))
    return tuple(point.get(each, ZERO) for each in piece.axes), make.all_of(tests)


def total(
    array: Buffer, pieces: Sequence[Piece], name: str, stored: Container[Buffer]
) -> tuple[Array, Array | None]:
    """The sum of the pieces, and a mask of the elements that were used, or None if all were.

    Small pieces are added in place to one that is `stored` anyway, as a loop's running total is.
    """
    axes = axes_for(array.shape)
    inverses = {n: pair for n, piece in enumerate(pieces) if (pair := _inverse(piece, axes))}
    small = [n for n in inverses if _is_small(pieces[n], array)]
    is_moving = any(has_locals(x) for n in small for x in pieces[n].position)
    large = [pieces[n].values for n in inverses if n not in small]
    stage = getattr(large[0], "producer", None) if large else None
    is_stored = len(large) == 1 and (large[0] in stored or bool(stage and stage.update))
    if is_moving or is_stored or len(small) > _MOST_SMALL_TERMS:
        inverses = {n: found for n, found in inverses.items() if n not in small}
    terms = [or_zero(test, Read(pieces[n].values, at)) for n, (at, test) in inverses.items()]
    if terms[1:]:
        terms = [functools.reduce(functools.partial(make.op, "add"), map(widened, terms))]
    found = mapped(name, axes, make.cast(terms[0], array.dtype) if terms else zero(array.dtype))
    for piece in (each for n, each in enumerate(pieces) if n not in inverses):
        value, add = Read(piece.values, piece.axes), monoid_of("add", array.dtype)
        found = updated(name, found, piece.axes, piece.position, value, add, piece.inside)
    if not inverses.keys() >= {*small} or not all(each.is_chosen for each in pieces):
        return found, None
    tests = [
        make.select(test, Read(mask, at), FALSE) if (mask := pieces[n].mask) else test
        for n, (at, test) in inverses.items()
    ]
    is_needed = functools.reduce(functools.partial(make.op, "or"), tests or [FALSE])
    if is_needed is TRUE:
        return found, None
    needed = mapped(f"{name}.needed", axes, is_needed)
    for piece in (each for n, each in enumerate(pieces) if n not in inverses):
        is_used = make.op("and", piece.inside, Read(piece.mask, piece.axes) if piece.mask else TRUE)
        needed = updated(needed.name, needed, piece.axes, piece.position, TRUE, None, is_used)
    return found, needed


def _is_small(piece: Piece, array: Buffer) -> bool:
    return typical(piece.values.size) < _SMALL_SHARE * typical(array.size)
