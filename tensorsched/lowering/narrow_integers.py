"""Computes integers in the narrowest type that holds them exactly, so that a vector has more lanes.

Code for images widens its pixels to 32 or 64 bits, to be safe from overflow. With `uint8` pixels,

    uint8((int32(a) + int32(b) * 2 + int32(c)) >> 2)

becomes

    uint8((int16(a) + int16(b) * 2 + int16(c)) >> 2)

An operator is narrowed only if its operands and its result all fit, so no value changes. Its
operands must also be narrow already, since converting them would cost more than it saves.
"""

from collections.abc import Sequence

from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Op, Read, is_op
from tensorsched.ir.intervals import Interval, interval_from, unwidened
from tensorsched.ir.stmt import Accumulator
from tensorsched.ir.types import BOOL, INDEX, INT16, INT32, UINT8, UINT16, UINT32, DType
from tensorsched.ir.walk import postorder

_CANDIDATES = {"int": (UINT8, INT16, UINT16, INT32), "uint": (UINT8, UINT16, UINT32)}
_ON_ANY_WIDTH = {"min", "max", "select", "and", "or", "xor", "eq", "ne", "lt", "le"}
# Chips have few instructions for these on 8 bits.
_FROM_16_BITS = {"add", "sub", "mul", "neg", "abs", "shl", "shr", "floordiv", "mod"}


def narrow_integers(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    # LLVM finds the chip's dot products in a reduction's step only if that stays as it was written.
    nodes, steps = postorder(exprs), set[Expr]()
    if not any(node.dtype.is_integer and node.dtype is not INDEX for node in nodes):
        return tuple(exprs)
    for node in nodes:
        if _is_total(node) or not steps.isdisjoint(node.args):
            steps.add(node)
    found: dict[Expr, Interval] = {}
    done: dict[Expr, Expr] = {}
    for node in postorder(each for each in exprs if each not in steps):
        found[node] = interval_from(node, [found[arg] for arg in node.args])
        args = tuple([done[arg] for arg in node.args])
        narrow = _narrowed(node, args, found) if isinstance(node, Op) else None
        done[node] = narrow or (node if args == node.args else make.rebuild(node, args))
    return tuple([done.get(each, each) for each in exprs])


def _is_total(node: Expr) -> bool:
    return isinstance(node, Read) and isinstance(node.buffer, Accumulator)


def _narrowed(node: Op, args: tuple[Expr, ...], found: dict[Expr, Interval]) -> Expr | None:
    dtype = args[-1].dtype
    if not dtype.is_integer or dtype is INDEX or dtype.bits == 8:
        return None
    if node.name == "cast":
        source = unwidened(args[0])
        if (
            is_op(source, "cast")
            and source.args[0].dtype is INDEX
            and found[node.args[0]].fits(INT32)
        ):
            source = make.cast(source.args[0], INT32) if source.dtype.bits > 32 else source
        return make.cast(source, node.dtype)
    if node.name not in _ON_ANY_WIDTH and node.name not in _FROM_16_BITS:
        return None
    first = int(node.name == "select")
    operands = [unwidened(arg) for arg in args[first:]]
    least = max((x.dtype.bits for x in operands if not isinstance(x, Const)), default=dtype.bits)
    values = [found[each] for each in (*node.args[first:], node)]
    for narrow in _CANDIDATES[dtype.kind][node.name in _FROM_16_BITS :]:
        if least <= narrow.bits < dtype.bits and all(each.fits(narrow) for each in values):
            if _may_wrap(node, values, narrow):
                return None
            result = make.op(node.name, *args[:first], *(make.cast(x, narrow) for x in operands))
            return result if node.dtype is BOOL else make.cast(result, dtype)
    return None


def _may_wrap(node: Op, values: Sequence[Interval], narrow: DType) -> bool:
    """A shift by the type's whole width or more is an operator of its own."""
    return node.name in ("shl", "shr") and values[1].hi >= narrow.bits
