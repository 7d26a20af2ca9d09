"""The table of operators: for each name that an `Op` may have, its types, text and meaning.

The constructors, the printer, type promotion, the NumPy evaluator, the JSON reader, the loop IR's
verifier and differentiation all read this table. A new operator needs a row here, and either an
expansion in `lowering` or an instruction in `codegen`. Unless a row says otherwise, it means what
NumPy does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import IntEnum, auto
from typing import Any

import numpy as np

from tensorsched.ir import index, numerics
from tensorsched.ir.expr import Expr, Read, Var
from tensorsched.ir.signature import Signature, Slot, is_count
from tensorsched.ir.types import BOOL, FLOAT32, INDEX, INT64, UINT32

Function = Callable[..., Any]


class Precedence(IntEnum):
    """How tightly a symbol binds in Python, loosest first."""

    COMPARE = auto()
    OR = auto()
    XOR = auto()
    AND = auto()
    SHIFT = auto()
    SUM = auto()
    PRODUCT = auto()
    UNARY = auto()
    ATOM = auto()


@dataclass(frozen=True)
class Operator:
    name: str
    signature: Signature
    # The NumPy function. If the node chooses the result's type, it first takes the operand's type
    # and that one. Operators that span several lanes or threads have none.
    evaluate: Function | None = None
    # The operator is printed as this symbol if it has a precedence, and else as a call of it.
    symbol: str = ""
    precedence: Precedence | None = None
    _: KW_ONLY
    on_integers: Function | None = None  # Takes the place of `evaluate` for integers.
    on_indices: Callable[..., Expr] | None = None  # Builds the node within the index algebra.
    promotes_like: np.ufunc | None = None  # Takes the place of `evaluate` in type promotion.
    # For floats: `derivative(g, y, *operands)` takes the cotangent `g` of the result `y`, and gives
    # that of each operand, or None for zero. Its arguments are `transforms.expressions.Term`s.
    derivative: Function | None = None
    is_commutative: bool = False
    is_math: bool = False  # `lowering.math` expands it into many operations.
    is_internal: bool = False  # Only lowering makes it, so no declaration or record has it.
    is_collective: bool = False  # All the threads of a GPU's warp must execute it together.


_T, _ANY, _COUNT, _EXTENT = Slot.T, Slot.ANY, Slot.COUNT, Slot.EXTENT
_FLOAT, _INTEGER = ("float",), ("int", "uint")
_NUMBER, _BITS = (*_INTEGER, "float"), (*_INTEGER, "bool")
_ELEMENT = (*_NUMBER, "bool")


def _uniform(arity: int, *kinds: str) -> Signature:
    return Signature((_T,) * arity, _T, kinds)


def _has_constant_divisor(args: Sequence[Expr]) -> bool:
    return args[0].dtype is not INDEX or (is_count(args[1]) and args[1].lo > 0)


def _math(name: str, evaluate: Function, derivative: Function, **columns: Any) -> Operator:
    return Operator(name, _UNARY_FLOAT, evaluate, derivative=derivative, is_math=True, **columns)


def _flat(g: Any, y: Any, *operands: Any) -> list[None]:
    """The derivative of a step function."""
    return [None] * len(operands)


def _of_maximum(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Equal operands get half each."""
    share = a.call("eq", b).choose(g * 0.5, g)
    return b.call("le", a).choose(share, 0), a.call("le", b).choose(share, 0)


def _of_power(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """`a ** 0` is flat in `a` and `0 ** b` in `b`, where the formulas would give 0 * inf."""
    by_base = g * b.call("eq", 0).choose(0, b * a.call("pow", b - 1))
    return by_base, g * y * a.call("eq", 0).choose(1, a).call("log")


def _of_erf(g: Any, y: Any, x: Any) -> list[Any]:
    return [g * (2 / math.sqrt(math.pi) * (-x * x).call("exp"))]


def _of_magnitude(g: Any, x: Any) -> Any:
    return x.call("lt", 0).choose(-g, g)


def _comparison(name: str, evaluate: Function, symbol: str, **columns: Any) -> Operator:
    signature = Signature((_T, _T), BOOL, _ELEMENT)
    columns["promotes_like"] = np.maximum
    return Operator(name, signature, evaluate, symbol, Precedence.COMPARE, **columns)


def _collective(name: str, signature: Signature) -> Operator:
    return Operator(name, signature, is_internal=True, is_collective=True)


_UNARY_FLOAT, _BINARY_FLOAT = _uniform(1, *_FLOAT), _uniform(2, *_FLOAT)
_BINARY, _BITWISE, _SHIFT = _uniform(2, *_NUMBER), _uniform(2, *_BITS), _uniform(2, *_INTEGER)
# The index algebra keeps sums in `Linear` nodes, so only these can be an `Op` on indices.
_BINARY_OR_INDEX = _uniform(2, *_NUMBER, "index")
_DIVISION = replace(_BINARY_OR_INDEX, requires=_has_constant_divisor)
_BY_SIZE = Signature((INDEX, _EXTENT), INDEX, requires=lambda args: args[1].is_of_sizes)
_SELECT = Signature((BOOL, _T, _T), _T, (*_ELEMENT, "index"))
_MMA = Signature((_T,) * 4 + (UINT32,) * 6, _T, _NUMBER)
_MMA_TYPES = ("float16", "bfloat16", "tf32", "int8", "uint8", "uint8_int8", "int8_uint8")
_OF_ADDRESS = Signature((_T, _ANY), _T, _INTEGER, requires=lambda args: isinstance(args[1], Read))
_REGISTERS = Signature((_T,), _T, _NUMBER, is_variadic=True)
_INSTRUCTION = Signature(
    (_T, INDEX), _T, _ELEMENT, is_variadic=True, requires=lambda args: isinstance(args[1], Var)
)

# fmt: off
_ROWS = (
    # Arithmetic.
    Operator("add", _BINARY, np.add, "+", Precedence.SUM,
             on_indices=index.add, is_commutative=True, derivative=lambda g, y, a, b: (g, g)),
    Operator("sub", _BINARY, np.subtract, "-", Precedence.SUM, on_indices=index.sub,
             derivative=lambda g, y, a, b: (g, -g)),
    Operator("mul", _BINARY_OR_INDEX, np.multiply, "*", Precedence.PRODUCT,
             on_indices=index.mul, is_commutative=True,
             derivative=lambda g, y, a, b: (g * b, g * a)),
    Operator("div", _BINARY_FLOAT, np.true_divide, "/", Precedence.PRODUCT,
             derivative=lambda g, y, a, b: (g / b, -(g * y) / b)),
    Operator("floordiv", _DIVISION, np.floor_divide, "//", Precedence.PRODUCT,
             on_indices=index.floordiv, derivative=_flat),
    Operator("mod", _DIVISION, np.remainder, "%", Precedence.PRODUCT,
             on_indices=index.mod, derivative=lambda g, y, a, b: (g, -g * a.call("floordiv", b))),
    # The same two on indices, where the divisor is an expression of sizes.
    Operator("size_div", _BY_SIZE, np.floor_divide, "//", Precedence.PRODUCT,
             on_indices=index.floordiv),
    Operator("size_mod", _BY_SIZE, np.remainder, "%", Precedence.PRODUCT, on_indices=index.mod),
    Operator("neg", _uniform(1, *_NUMBER), np.negative, "-", Precedence.UNARY,
             derivative=lambda g, y, x: [-g]),
    Operator("abs", _uniform(1, *_NUMBER), np.absolute,
             derivative=lambda g, y, x: [_of_magnitude(g, x)]),
    Operator("min", _BINARY_OR_INDEX, np.minimum, on_indices=index.minimum, is_commutative=True,
             derivative=lambda g, y, a, b: _of_maximum(g, y, b, a)),
    Operator("max", _BINARY_OR_INDEX, np.maximum, on_indices=index.maximum, is_commutative=True,
             derivative=_of_maximum),
    Operator("sqrt", _UNARY_FLOAT, np.sqrt, derivative=lambda g, y, x: [g * 0.5 / y]),
    Operator("floor", _UNARY_FLOAT, np.floor, derivative=_flat),
    Operator("ceil", _UNARY_FLOAT, np.ceil, derivative=_flat),
    Operator("trunc", _UNARY_FLOAT, np.trunc, derivative=_flat),
    Operator("rint", _UNARY_FLOAT, np.rint, derivative=_flat),
    # Keeps 10 bits of the fraction. Like a cast, it passes a gradient on.
    Operator("tf32", Signature((FLOAT32,), FLOAT32), numerics.tf32, derivative=lambda g, y, x: [g]),

    # Math functions.
    Operator("pow", _BINARY, np.power, on_integers=numerics.integer_power, is_math=True,
             derivative=_of_power),
    _math("exp", np.exp, lambda g, y, x: [g * y]),
    _math("expm1", np.expm1, lambda g, y, x: [g * (y + 1)]),
    _math("log", np.log, lambda g, y, x: [g / x]),
    _math("log1p", np.log1p, lambda g, y, x: [g / (x + 1)]),
    _math("tanh", np.tanh, lambda g, y, x: [g * ((1 - y) * (1 + y))]),
    _math("erf", numerics.erf, _of_erf, promotes_like=np.tanh),
    _math("sin", np.sin, lambda g, y, x: [g * x.call("cos")]),
    _math("cos", np.cos, lambda g, y, x: [-g * x.call("sin")]),

    # Bitwise operators, which on bool are the logical ones.
    Operator("and", _BITWISE, np.bitwise_and, "&", Precedence.AND, is_commutative=True),
    Operator("or", _BITWISE, np.bitwise_or, "|", Precedence.OR, is_commutative=True),
    Operator("xor", _BITWISE, np.bitwise_xor, "^", Precedence.XOR, is_commutative=True),
    Operator("not", _uniform(1, *_BITS), np.invert, "~", Precedence.UNARY),
    Operator("shl", _SHIFT, np.left_shift, "<<", Precedence.SHIFT),
    Operator("shr", _SHIFT, np.right_shift, ">>", Precedence.SHIFT),

    # Comparisons. Every comparison of indices is rewritten with nonneg(i), which is i >= 0.
    _comparison("eq", np.equal, "==", is_commutative=True),
    _comparison("ne", np.not_equal, "!=", is_commutative=True),
    _comparison("lt", np.less, "<", on_indices=index.less),
    _comparison("le", np.less_equal, "<=", on_indices=index.at_most),
    Operator("nonneg", Signature((INDEX,), BOOL), lambda i: i >= 0, on_indices=index.nonneg),

    # select(c, a, b) may evaluate both sides. rarely(c, a, b) skips `a` if no lane needs it.
    Operator("select", _SELECT, np.where, "where", derivative=lambda g, y, c, a, b: (None, g, g)),
    Operator("rarely", _SELECT, np.where, is_internal=True),

    # Conversions to the node's own type. A bitcast keeps the bits, and a cast the value.
    Operator("cast", Signature((_ANY,), _ANY), numerics.cast, "{dtype}",
             derivative=lambda g, y, x: [g.as_type_of(x)]),
    Operator("bitcast", Signature((_ANY,), _ANY), numerics.bitcast, "{dtype}_from_bits"),

    Operator("copysign", _BINARY_FLOAT, np.copysign,
             derivative=lambda g, y, a, b: (_of_magnitude(g, a) * b.sign(), None)),

    # clamp(x, n) makes an index from data: it adds n if x is negative, and clips to [0, n).
    Operator("clamp", Signature((INT64, _EXTENT), INDEX), numerics.clamp),
    # checked(element, x, n, axis) is `element`, but raises an IndexError unless -n <= x < n.
    Operator("checked", Signature((_T, INT64, _EXTENT, _COUNT), _T, _ELEMENT),
             lambda element, *check: element, derivative=lambda g, y, *_: (g, None, None, None)),

    # C's truncating division and remainder. They give any value where C's are undefined.
    Operator("quot", _uniform(2, *_INTEGER), numerics.truncated_quotient, is_internal=True),
    Operator("rem", _BINARY, np.fmod, is_internal=True),
    # The minimum and maximum of floats that are known not to be NaN.
    Operator("least", _BINARY_FLOAT, np.minimum, is_internal=True),
    Operator("greatest", _BINARY_FLOAT, np.maximum, is_internal=True),
    # The product may or may not be rounded before the addition.
    Operator("muladd", _uniform(3, *_FLOAT), lambda a, b, c: a * b + c, is_internal=True),
    # @name(total, lane, *operands) is the instruction `name`. Its operands are wider vectors than
    # its result, so it binds a variable of its own, `lane`, for their lanes.
    Operator("@", _INSTRUCTION, is_internal=True),

    # shuffle(x, n) is the x of the thread whose number in the warp is this one's xor n.
    _collective("shuffle", Signature((_T, _COUNT), _T, _ELEMENT)),
    # mma.TYPE(*c, *a, *b) gives this thread's four totals of a matrix product.
    *(_collective(f"mma.{types}", _MMA) for types in _MMA_TYPES),
    # wgmma.TYPE(*c, *a, b) starts a product. `b` is a descriptor, and `a` one too or four words.
    _collective("wgmma.float16", _REGISTERS),
    _collective("wgmma.bfloat16", _REGISTERS),
    # descriptor(is_transposed, read) describes the matrix in shared memory that `read` starts.
    Operator("descriptor", _OF_ADDRESS, is_internal=True),
    # Both give their operands back. LLVM knows nothing of `wgmma` in flight, so these keep it from
    # moving a write of those registers after the fence, or a read of them before the wait.
    _collective("before_wgmma", _REGISTERS),
    _collective("after_wgmma", _REGISTERS),
    # ldmatrix(n, read) gives this thread's word of each of n matrices. `read` starts a row.
    _collective("ldmatrix", _OF_ADDRESS),
    _collective("ldmatrix.trans", _OF_ADDRESS),
    # part(x, n) is the nth of the values that one of those gives.
    Operator("part", Signature((_T, _COUNT), _T, _ELEMENT), is_internal=True),
    # These round floats to a tensor core's operand. Only the bits of the result mean anything.
    Operator("pack.float16", _BINARY_FLOAT, is_internal=True),
    Operator("pack.bfloat16", _BINARY_FLOAT, is_internal=True),
    Operator("pack.tf32", _UNARY_FLOAT, is_internal=True),
    # A GPU's own approximation of 2 ** x, which is within 2 ulp and flushes subnormals to zero.
    Operator("ex2", Signature((FLOAT32,), FLOAT32), is_internal=True),
)
# fmt: on

OPERATORS = {row.name: row for row in _ROWS}
MATH_FUNCTIONS = frozenset(row.name for row in _ROWS if row.is_math)
COMPARISONS = frozenset(row.name for row in _ROWS if row.precedence is Precedence.COMPARE)


def operator_named(name: str) -> Operator:
    """The row for an `Op`'s name. All instructions share one."""
    return OPERATORS["@" if name.startswith("@") else name]
