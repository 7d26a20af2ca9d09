"""A machine instruction, known by what it computes."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorsched.ir import make
from tensorsched.ir.expr import Buffer, Expr, Op, Read, is_op
from tensorsched.ir.intervals import Interval, unwidened
from tensorsched.ir.operators import OPERATORS
from tensorsched.ir.printer import quote
from tensorsched.ir.types import DType
from tensorsched.language.definition import Array, Computation, Definition, combine
from tensorsched.language.kinds import Reduction
from tensorsched.language.stored_values import BY_DEFINITION
from tensorsched.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """Reduces `group` terms into each of `lanes` totals. `ts.instruction` makes one."""

    name: str
    lanes: int
    group: int
    _meaning: Computation
    _reduction: Reduction
    _llvm: str
    _features: frozenset[str]
    rows: int = 1  # A tensor core has several rows of `lanes` totals.
    # Its precondition. An instruction that saturates is exact only if every term is in this range.
    _terms_within: Interval | None = None
    # The code takes its operands in this many pieces, each with the next few terms of every lane.
    _steps: int = 1
    # How many of the chip's operations it takes. The rules do not choose one that has no count.
    _operations: float | None = None

    @property
    def _operands(self) -> tuple[Array, ...]:
        return self._meaning.inputs

    def __repr__(self) -> str:
        return f"<Instruction {quote(self.name)}: {self.lanes} x {self.group} of {meaning(self)}>"


def meaning(instruction: Instruction) -> str:
    types = ", ".join(f"{quote(array.name)}: {array.dtype}" for array in instruction._operands)
    within = instruction._terms_within
    condition = f", if that is known to lie from {within.lo} to {within.hi}" if within else ""
    return f"{instruction._reduction.terms[0]} with {types}{condition}"


def admits(instruction: Instruction, terms: Interval) -> bool:
    within = instruction._terms_within
    return within is None or (within.lo <= terms.lo and terms.hi <= within.hi)


def takes_short_groups(instruction: Instruction) -> bool:
    """Whether it is a built-in sum of integer products, to which a factor of zero adds nothing."""
    return instruction._operations is not None and instruction._operands[0].dtype.is_integer


def runs_on(instruction: Instruction, target: Target) -> bool:
    return instruction._features <= target.features


def llvm_function(instruction: Instruction, symbol: str) -> str:
    """The definition of `symbol`, which takes the totals and then the operands."""

    def vector(count: int, dtype: DType) -> str:
        scalar = {"float32": "float", "float64": "double"}.get(dtype.name, f"i{dtype.bits}")
        return f"<{count} x {scalar}>"

    total = vector(instruction.lanes, instruction._reduction.state[0].dtype)
    operands = [f", {vector(x.size, x.dtype)} %x{n}" for n, x in enumerate(instruction._operands)]
    head = f"define internal {total} {symbol}({total} %total{''.join(operands)})"
    return f"{head} {{\n{instruction._llvm}\n}}"


def operands_in(definition: Definition, instruction: Instruction) -> tuple[Expr, ...] | None:
    """The parts of a stage's term that the instruction's operands stand for, if it fits."""
    ours, theirs = instruction._reduction, definition.reduction
    if theirs is None or [var.dtype for var in theirs.state] != [ours.state[0].dtype]:
        return None
    if combine(theirs.monoid, ours.monoid.left, ours.monoid.right) != ours.monoid.combined:
        return None
    found = next(_bindings(ours.terms[0], theirs.terms[0], {}), None)
    if found is None or not admits(instruction, BY_DEFINITION.interval(theirs.terms[0])):
        return None
    return tuple(found[array] for array in instruction._operands)


def _bindings(pattern: Expr, expr: Expr, bound: dict[Buffer, Expr]) -> Iterator[dict[Buffer, Expr]]:
    if pattern.dtype is not expr.dtype:
        return
    if is_op(pattern, "cast") and pattern.dtype.is_integer and pattern.args[0].dtype.is_integer:
        # Any integer that fits an operand's type may be that operand, whatever its own type is.
        narrow = pattern.args[0].dtype
        if BY_DEFINITION.interval(expr).fits(narrow):
            yield from _bindings(pattern.args[0], make.cast(unwidened(expr), narrow), bound)
            return
    if isinstance(pattern, Read):
        if bound.get(pattern.buffer, expr) is expr:
            yield {**bound, pattern.buffer: expr}
    elif isinstance(pattern, Op) and isinstance(expr, Op) and pattern.name == expr.name:
        may_swap = OPERATORS[expr.name].is_commutative
        for args in (expr.args, expr.args[::-1]) if may_swap else (expr.args,):
            options = [bound]
            for part, arg in zip(pattern.args, args, strict=True):
                options = [more for each in options for more in _bindings(part, arg, each)]
            yield from options
    elif pattern is expr:
        yield bound
