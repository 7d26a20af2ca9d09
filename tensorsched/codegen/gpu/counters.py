"""Keeps the quotients and remainders of a loop's variable as counters.

A pipeline of three slots asks for `step % 3` in every step. Dividing takes a GPU about ten
instructions, and a counter that wraps around takes three.
"""

from collections.abc import Callable

from tensorsched.codegen.text import literal
from tensorsched.codegen.values import Values
from tensorsched.ir import index
from tensorsched.ir.expr import ZERO, is_op
from tensorsched.ir.stmt import For, all_expressions
from tensorsched.ir.walk import postorder


def start_counters(values: Values, loop: For) -> Callable[[], None]:
    """Emits what goes before the loop, and gives what emits the start of each iteration."""
    code, divisions = values.code, dict[tuple[int, int], None]()
    is_plain = loop.start is ZERO and values.index_type(0, 2 * loop.var.hi) == "i32"
    for node in postorder(
        all_expressions(loop.body) if is_plain else (), lambda x: loop.var in x.vars
    ):
        if is_op(node, "mod", "floordiv") and node.dtype is loop.var.dtype:
            (terms, offset), divisor = index.terms_of(node.args[0]), node.args[1].lo
            if terms == {loop.var: 1} and divisor & (divisor - 1):
                divisions[offset, divisor] = None
    counters = [(code.alloca(4), code.alloca(4)) for _ in divisions]
    for (offset, divisor), pair in zip(divisions, counters, strict=True):
        for counter, first in zip(pair, divmod(offset, divisor), strict=True):
            code.do(f"store {literal(first, 'i32')}, {counter}")

    def advance() -> None:
        for (offset, divisor), pair in zip(divisions, counters, strict=True):
            quotient, rest = (code.let(f"load i32, {counter}", "i32") for counter in pair)
            whole = index.add(loop.var, offset)
            values.known.setdefault(index.floordiv(whole, divisor), quotient)
            values.known.setdefault(index.mod(whole, divisor), rest)
            wraps = code.compare("icmp eq", rest, divisor - 1)
            carried = code.binary("add", quotient, code.convert("zext", wraps, "i32"))
            following = code.select(wraps, rest.like(0), code.binary("add", rest, 1))
            for counter, value in zip(pair, (carried, following), strict=True):
                code.do(f"store {value}, {counter}")

    return advance
