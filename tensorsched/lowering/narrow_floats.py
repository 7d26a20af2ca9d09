"""float16 and bfloat16 are for storage: each operator works in float32 and rounds back."""

from collections.abc import Sequence

from tensorsched.ir.expr import Const, Expr, Op, is_op
from tensorsched.ir.stmt import Stmt
from tensorsched.ir.types import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT64,
    UINT16,
    UINT32,
    DType,
)
from tensorsched.ir.walk import rewrite
from tensorsched.lowering.formula import BIAS, FRACTION_BITS, Term, apply, bits_of, where
from tensorsched.target import Target

_NARROW = (FLOAT16, BFLOAT16)


def widen_narrow_floats(exprs: Sequence[Expr], target: Target) -> tuple[Expr, ...]:
    """Afterwards 16-bit floats are only moved, or cast where the chip has an instruction for it."""
    native = target.has("f16c") or target.arch == "aarch64"

    def widen(node: Expr) -> Expr:
        if not isinstance(node, Op) or is_op(node, "select", "rarely", "bitcast", "checked"):
            return node
        if node.dtype not in _NARROW and node.args[0].dtype not in _NARROW:
            return node
        args = [_widened(Term(arg), native) for arg in node.args]
        result = args[0] if node.name == "cast" else apply(node.name, *args)
        if node.dtype in _NARROW:
            return _narrowed(result, node.dtype, native).expr
        return result.cast(node.dtype).expr

    return rewrite(exprs, widen)


def computes_in_16_bits(part: Expr | Stmt) -> bool:
    if not isinstance(part, Op) or part.name in ("select", "rarely", "bitcast"):
        return False
    types = {part.dtype, part.args[0].dtype}
    return not types.isdisjoint(_NARROW) and types != {FLOAT16, FLOAT32}


def _widened(x: Term, native: bool) -> Term:
    if x.dtype not in _NARROW:
        return x
    if isinstance(x.expr, Const) or (native and x.dtype is FLOAT16):
        return x.cast(FLOAT32)
    bits = x.bits.cast(UINT32)
    if x.dtype is BFLOAT16:
        return (bits << 16).view(FLOAT32)
    fields = (bits & 0x7FFF) << 13
    normal = fields + ((BIAS[FLOAT32] - BIAS[FLOAT16]) << 23)
    # Read a subnormal as if it had a leading one, and then subtract that one's value as a float.
    subnormal = ((normal + (1 << 23)).view(FLOAT32) - 2.0**-14).bits
    exponent = bits & 0x7C00
    finite = where(exponent.equals(0), subnormal, normal)
    magnitude = where(exponent.equals(0x7C00), fields | 0x7F800000, finite)
    return (magnitude | ((bits & 0x8000) << 16)).view(FLOAT32)


def _narrowed(x: Term, dtype: DType, native: bool) -> Term:
    if not x.dtype.is_float:
        # An integer that float32 has to round is far too large for float16.
        exact = dtype is FLOAT16 or x.dtype.bits <= 16
        x = x.cast(FLOAT32) if exact else _within_53_bits(x).cast(FLOAT64)
    if isinstance(x.expr, Const) or (native and dtype is FLOAT16 and x.dtype is FLOAT32):
        return x.cast(dtype)
    if dtype is BFLOAT16 and x.dtype is FLOAT32:  # Their exponents are alike.
        bits = where(x.differs(x), (x.bits >> 16) | 0x40, _shifted_to_nearest(x.bits, 16))
    else:
        bits = _magnitude_bits(abs(x), dtype) | ((x.bits >> (x.dtype.bits - 16)) & 0x8000)
    return bits.cast(UINT16).view(dtype)


def _within_53_bits(x: Term) -> Term:
    """Folds a large integer's low bits into a sticky bit, so that rounding twice does no harm."""
    if x.dtype.bits < 64:
        return x
    x = x.cast(INT64) if x.dtype is INDEX else x
    gathered = (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF
    return where(abs(x.cast(FLOAT64)) < 2.0**53, x, gathered)


def _magnitude_bits(x: Term, dtype: DType) -> Term:
    dropped = FRACTION_BITS[x.dtype] - FRACTION_BITS[dtype]
    rebias = (BIAS[x.dtype] - BIAS[dtype]) << FRACTION_BITS[x.dtype]
    normal = _shifted_to_nearest(x.at_most(2.0 ** (BIAS[dtype] + 1)).bits - rebias, dropped)
    # Adding `aligner` rounds to a multiple of the narrow type's least subnormal, and leaves that
    # multiple in the sum's low bits.
    least_normal = 2.0 ** (1 - BIAS[dtype])
    aligner = least_normal * 2.0**dropped
    subnormal = (x + aligner).bits - bits_of(aligner, x.dtype)
    number = where(x < least_normal, subnormal, normal)
    return where(x.differs(x), bits_of(float("nan"), dtype), number)


def _shifted_to_nearest(bits: Term, count: int) -> Term:
    """`bits / 2**count`, rounded to the nearest, and from halfway to the even one."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
