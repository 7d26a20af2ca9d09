"""A stage's table of nodes as expressions, admitting only what a declaration can make."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Read
from tensorsched.ir.extents import is_fixed
from tensorsched.ir.operators import OPERATORS
from tensorsched.ir.types import BOOL, ELEMENT_TYPES, INDEX, INT64, UINT64, DType
from tensorsched.ir.walk import checked_read
from tensorsched.language.definition import Array

# A declared index stays under a quarter of this, which leaves room for the difference of two.
_INDEX_RANGE = 2**58

_T = TypeVar("_T")


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ComputeError(otherwise)


def expect(value: object, kind: type[_T], what: str) -> _T:
    """`value`, which must be of exactly this JSON type: true is no integer here."""
    if not isinstance(value, kind) or type(value) is not kind:
        raise ComputeError(f"{what} is {type(value).__name__}, not {kind.__name__}.")
    return value


def pick(items: Sequence[_T], position: object, what: str) -> _T:
    number = expect(position, int, what)
    require(0 <= number < len(items), f"{what} does not exist at that point.")
    return items[number]


def dtype_named(name: object) -> DType:
    require(expect(name, str, "a type") in ELEMENT_TYPES, f"there is no type {name!r:.40}.")
    return ELEMENT_TYPES[str(name)]


class NodeTable:
    def __init__(self, rows: object, named: Mapping[str, Expr], arrays: Sequence[Array]) -> None:
        self._named, self._arrays = named, arrays
        self._nodes: list[Expr] = []
        for row in expect(rows, list, "the table of nodes"):
            try:
                node = self._node(*expect(row, list, "a node") or [None])
                # Storing a value may add a cast to an expression that is at the limit.
                require(node.depth <= limits.EXPRESSION_DEPTH + 1, "it is nested too deeply.")
            except ComputeError as error:
                raise ComputeError(f"node {len(self._nodes)}: {error}") from None
            self._nodes.append(node)

    def resolve(self, references: object) -> tuple[Expr, ...]:
        return tuple(map(self._operand, expect(references, list, "a list of operands")))

    def _operand(self, reference: object) -> Expr:
        if not isinstance(reference, str):
            return pick(self._nodes, reference, "an operand")
        require(reference in self._named, f"there is no variable {reference!r:.40}.")
        return self._named[reference]

    def _node(self, kind: object, *rest: Any) -> Expr:
        if kind == "const":
            require(len(rest) == 2, "a literal has a type and a value.")
            return _literal(*rest)
        if kind in ("read", "linear", "cast", "bitcast"):
            require(rest, f"{kind} lacks its attribute.")
            args = self.resolve(list(rest[1:]))
            if kind == "read":
                return read_of(pick(self._arrays, rest[0], "the tensor"), args)
            if kind == "linear":
                return _linear(expect(rest[0], list, "the list of factors"), args)
            require(len(args) == 1, "a cast has one operand.")
            return (make.cast if kind == "cast" else _bitcast)(args[0], dtype_named(rest[0]))
        name = expect(kind, str, "the operator")
        is_declarable = name in OPERATORS and not OPERATORS[name].is_internal
        require(is_declarable, f"there is no operator {name!r:.40}.")
        args = self.resolve(list(rest))
        require(_accepts(name, args), f"there is no operator {name!r} on such operands.")
        node = make.op(name, *args)
        return node if name == "select" else _in_range(node)


def _literal(type_name: object, value: Any) -> Expr:
    if type_name == INDEX.name:
        number = expect(value, int, "an index")
        require(INT64.lowest <= number <= UINT64.highest, "an index does not fit in 64 bits.")
        return Const(number, INDEX)
    dtype = dtype_named(type_name)
    if dtype is BOOL:
        return Const(expect(value, bool, "the literal"), BOOL)
    if dtype.is_integer:
        fits = dtype.lowest <= expect(value, int, "the literal") <= dtype.highest
        require(fits, f"the literal does not fit in {dtype}.")
        return Const(value, dtype)
    # Other programs write a whole float as an integer.
    if value in ("nan", "inf", "-inf") or (type(value) is int and value.bit_length() < 1024):
        value = float(value)
    return Const(expect(value, float, "the literal"), dtype)


def _bitcast(expr: Expr, dtype: DType) -> Expr:
    is_number = {expr.dtype, dtype}.isdisjoint({BOOL, INDEX})
    require(is_number and expr.dtype.bits == dtype.bits, "a bitcast keeps a number's bits.")
    return make.bitcast(expr, dtype)


def _in_range(expr: Expr) -> Expr:
    require(expr.sizes or max(-expr.lo, expr.hi) < _INDEX_RANGE, "index arithmetic may overflow.")
    return expr


def _linear(factors: list[Any], args: Sequence[Expr]) -> Expr:
    require(len(factors) == len(args) + 1, "a sum has one factor for each term, then an offset.")
    require(all(arg.dtype is INDEX for arg in args), "a term of a sum is not an index.")
    *weights, offset = (expect(factor, int, "a factor") for factor in factors)
    return _in_range(index.weighted_sum(zip(map(_in_range, args), weights, strict=True), offset))


def read_of(array: Buffer, indices: tuple[Expr, ...]) -> Expr:
    require(len(indices) == len(array.shape), "a read needs one index for each dimension.")
    for position, extent in zip(indices, array.shape, strict=True):
        require(position.dtype is INDEX, "a read's index is not an index.")
        # The proof of bounds leaves these out, because a declaration clamps them.
        if position.reads or any(var.dtype is not INDEX for var in position.vars):
            is_clamped = make.within([position], [extent]) is TRUE
            require(
                is_clamped or (position.sizes and not is_fixed(extent)),
                "an index from data is not clamped.",
            )
    return Read(array, indices)


def _accepts(name: str, args: Sequence[Expr]) -> bool:
    if not OPERATORS[name].signature.accepts(args):
        return False
    if name != "select":  # A select only passes its operands on, so they cannot overflow.
        for arg in args:
            _in_range(arg)
    return name != "checked" or _checks_its_own_read(*args)


def _checks_its_own_read(element: Expr, data: Expr, size: Expr, axis: Expr) -> bool:
    """A check of an update's mask has no read. It only raises, so any size is safe."""
    if (read := checked_read(element)) is None:
        return element.dtype is BOOL
    extents = read.buffer.shape[axis.lo : axis.lo + 1]
    return any(size in (ZERO, index.as_index(extent)) for extent in extents)
