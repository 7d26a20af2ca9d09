"""Run-time errors as data. A fault word is 0, or tells which check failed and on which index."""

from collections.abc import Sequence

from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, Const, Expr, is_op
from tensorsched.ir.intervals import Interval, intervals_of
from tensorsched.ir.stmt import FAULT_INDEX_BITS, NOTHING, Report, Stmt
from tensorsched.ir.types import INT64, UINT64
from tensorsched.ir.walk import postorder, rewrite

_NONE = Const(0, UINT64)


def fault_word(happens: Expr, code: int, position: Expr) -> Expr:
    """Where the fault `happens`, a word with `code` in its top bits and `position` in the rest."""
    if code >> (64 - FAULT_INDEX_BITS):
        raise ComputeError("the computation has too many checked reads. Build it in several parts.")
    limit = 1 << (FAULT_INDEX_BITS - 1)
    held = make.op("max", make.op("min", position, Const(limit - 1, INT64)), Const(-limit, INT64))
    low = make.op("and", make.cast(held, UINT64), Const(2 * limit - 1, UINT64))
    high = Const(code << FAULT_INDEX_BITS, UINT64)
    return make.select(happens, make.op("or", low, high), _NONE)


def either(words: Sequence[Expr]) -> Expr:
    result: Expr = _NONE
    for word in dict.fromkeys(words):
        if word is not _NONE:
            result = word if result is _NONE else make.op("max", result, word)
    return result


def is_set(word: Expr) -> Expr:
    """Whether a fault word is not 0. This is much cheaper than the word, which few calls need."""
    tests: dict[Expr, Expr] = {}

    def test(node: Expr) -> Expr:
        has_code = is_op(node, "or") and any(isinstance(x, Const) and x.value for x in node.args)
        return tests.get(node) or (TRUE if has_code else make.op("ne", node, _NONE))

    for node in postorder([word], lambda x: x.dtype is UINT64 and is_op(x, "select", "max")):
        first, second = node.args[-2:]
        if is_op(node, "max") or node.args[0] is make.op("ne", first, _NONE):
            tests[node] = make.op("or", test(first), test(second))
        else:
            tests[node] = make.select(node.args[0], test(first), test(second))
    return test(word)


def report(word: Expr) -> Stmt:
    return NOTHING if word is _NONE else Report(word)


def _always_passes(position: Interval, size: Expr) -> bool:
    return -size.lo <= position.lo and position.hi < size.lo


def take_out_checks(exprs: Sequence[Expr], active: Expr) -> tuple[Stmt, tuple[Expr, ...]]:
    """A statement that reports any bad index whose element is used, and `exprs` with no checks."""
    nodes = postorder(exprs)
    if not any(is_op(node, "checked") for node in nodes):
        return NOTHING, tuple(exprs)
    words: dict[Expr, Expr] = {}
    known = intervals_of(node.args[1] for node in nodes if is_op(node, "checked"))
    for node in nodes:
        found = [words[arg] for arg in node.args]
        if is_op(node, "select"):
            found[1:] = [make.select(node.args[0], *found[1:])]
        elif is_op(node, "checked") and not _always_passes(known[node.args[1]], node.args[2]):
            _, position, size, code = node.args
            below = make.op("lt", position, make.cast(index.mul(size, -1), INT64))
            above = make.op("le", make.cast(size, INT64), position)
            # If the index was itself read through a bad index, report that first fault.
            own = fault_word(make.op("or", below, above), code.lo, position)
            found = [make.select(make.op("ne", found[1], _NONE), found[1], either([own, found[0]]))]
        words[node] = either(found)
    word = make.select(active, either([words[expr] for expr in exprs]), _NONE)
    word, *plain = rewrite([word, *exprs], lambda e: e.args[0] if is_op(e, "checked") else e)
    return report(word), tuple(plain)
