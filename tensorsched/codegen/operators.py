"""Each operator on elements as LLVM instructions. None traps, whatever an idle lane holds."""

from collections.abc import Sequence

from tensorsched.codegen.text import Code, Val, register_type
from tensorsched.ir.expr import Const, Op
from tensorsched.ir.types import BOOL, FLOAT32, DType
from tensorsched.target import Target

_FLOAT_BINARY = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}
_FLOAT_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{"abs": "fabs", "muladd": "fmuladd"},
}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def apply(code: Code, node: Op, args: Sequence[Val], target: Target) -> Val:
    """`args` all have the same number of lanes."""
    name, dtype = node.name, node.args[0].dtype
    if name == "cast":
        return _cast(code, args[0], dtype, node.dtype)
    if name == "bitcast":
        return code.convert("bitcast", args[0], register_type(node.dtype))
    if not dtype.is_float:
        return _on_integers(code, node, args)
    if name in _FLOAT_BINARY:
        return code.binary(_FLOAT_BINARY[name], *args)
    if name in _FLOAT_TESTS:
        return code.compare(f"fcmp {_FLOAT_TESTS[name]}", *args)
    if name == "neg":
        return code.let(f"fneg {args[0]}", args[0].element, args[0].lanes)
    if name in ("least", "greatest"):
        return code.select(
            code.compare("fcmp olt" if name == "least" else "fcmp ogt", *args), *args
        )
    if name in ("min", "max"):
        return _extreme(code, node, *args, target=target)
    return code.call(f"llvm.{_FLOAT_INTRINSICS[name]}", args[0], *args)


def _on_integers(code: Code, node: Op, args: Sequence[Val]) -> Val:
    name, dtype, a, b = node.name, node.args[0].dtype, args[0], args[-1]
    sign = "s" if dtype.kind == "int" else "u"
    if name in ("eq", "ne", "lt", "le"):
        return code.compare(f"icmp {name if name in ('eq', 'ne') else sign + name}", a, b)
    if name in ("min", "max"):
        return code.call(f"llvm.{sign}{name}", a, a, b)
    if name == "not":
        return code.binary("xor", a, -1)
    if name == "neg":
        return code.binary("sub", a.like(0), a)
    if name == "abs":
        return code.call("llvm.abs", a, a, "i1 false") if sign == "s" else a
    if name in ("shl", "shr"):
        shift = "shl" if name == "shl" else "ashr" if sign == "s" else "lshr"
        return code.binary(shift, a, code.binary("and", b, dtype.bits - 1))
    if name in ("quot", "rem"):
        b = code.freeze(b)
        traps = code.compare("icmp eq", b, 0)
        if sign == "s":
            traps = code.binary("or", traps, code.compare("icmp eq", b, -1))
        divide = sign + ("div" if name == "quot" else "rem")
        return code.binary(divide, a, code.select(traps, b.like(1), b))
    return code.binary("or" if name == "add" and dtype is BOOL else name, a, b)


def _extreme(code: Code, node: Op, a: Val, b: Val, *, target: Target) -> Val:
    """A minimum or maximum that passes on NaN."""
    if target.arch != "x86_64":
        return code.call(f"llvm.{node.name}imum", a, a, b)
    # x86's instruction gives its second operand if either is NaN, so only the first needs a test.
    is_number = [isinstance(arg, Const) and arg.value == arg.value for arg in node.args]
    if is_number[1]:
        a, b = b, a
    found = code.select(code.compare("fcmp olt" if node.name == "min" else "fcmp ogt", a, b), a, b)
    if any(is_number):
        return found
    if target.has("avx512f") or not a.lanes:
        return code.select(code.compare("fcmp ord", a, 0.0), found, a)
    bits = f"i{node.dtype.bits}"
    ones = code.resize(code.compare("fcmp uno", a, 0.0), bits)
    either = code.binary("or", code.convert("bitcast", found, bits), ones)
    return code.convert("bitcast", either, a.element)


def _cast(code: Code, a: Val, source: DType, dtype: DType) -> Val:
    element, signed = register_type(dtype), source.kind == "int"
    if dtype is BOOL:
        return code.compare("fcmp une" if source.is_float else "icmp ne", a, 0)
    if not source.is_float and dtype.is_float:
        if source.bits == 64 and a.lanes:
            # x86 converts these lane by lane. Unoptimised, LLVM aborts if two are the same load.
            a = code.freeze(a)
        return code.convert("sitofp" if signed else "uitofp", a, element)
    if not source.is_float:
        return code.resize(a, element, signed)
    if not dtype.is_float:
        return _saturated(code, a, dtype)
    if source.bits == 16:
        a = code.convert("bitcast", a, "half")
    if dtype.bits == 16:
        return code.convert("bitcast", code.convert("fptrunc", a, "half"), element)
    return code.convert("fpext" if dtype.bits > source.bits else "fptrunc", a, element)


def _saturated(code: Code, a: Val, dtype: DType) -> Val:
    """With selects, since x86 does LLVM's own saturating cast a lane at a time.

    A scalar skips them with a branch, which keeps them out of the way of an index's latency.
    """
    if dtype.bits < 32:  # Both of its ends are exact as floats, so the float can be clipped.
        if dtype.kind == "int":
            a = code.select(code.compare("fcmp ord", a, 0.0), a, a.like(0.0))
        for test, end in ("ogt", float(dtype.lowest)), ("olt", float(dtype.highest)):
            a = code.select(code.compare(f"fcmp {test}", a, end), a, a.like(end))
        return code.resize(code.convert("fptosi", a, "i32"), register_type(dtype))
    whole = code.convert("fptosi" if dtype.kind == "int" else "fptoui", a, register_type(dtype))
    if a.lanes or dtype.kind != "int":
        return _held_in_range(code, a, whole, dtype)
    is_outside = code.compare("fcmp uge", code.call("llvm.fabs", a, a), float(dtype.highest + 1))
    return code.rarely(is_outside, lambda: _held_in_range(code, a, whole, dtype), whole)


def saturates_by_packing(node: Op, lanes: int, target: Target) -> bool:
    """Without AVX-512, x86 narrows integers fastest with the instructions that also saturate."""
    is_narrowing = node.name == "cast" and node.args[0].dtype is FLOAT32 and node.dtype.bits < 32
    has_lanes = lanes == 4 or (lanes == 8 and target.has("avx"))
    is_x86 = target.arch == "x86_64" and not target.has("avx512f")
    return is_narrowing and node.dtype.is_integer and has_lanes and is_x86


def packed(code: Code, a: Val, dtype: DType, rounds: bool) -> Val:
    """Converts floats to a narrow integer type, and first to the nearest whole number if asked.

    x86 converts NaN, and whatever is out of range, to the lowest int32. So only the upper end needs
    a limit beforehand, and NaN needs a test only if the type's lowest is not 0.
    """
    if dtype.kind == "int":
        a = code.select(code.compare("fcmp ord", a, 0.0), a, a.like(0.0))
    highest = a.like(float(dtype.highest))
    a = code.select(code.compare("fcmp olt", highest, a), highest, a)
    name = "cvt" if rounds else "cvtt"
    name = f"avx.{name}.ps2dq.256" if a.lanes == 8 else f"sse2.{name}ps2dq"
    whole = code.call(f"llvm.x86.{name}", Val("poison", "i32", a.lanes), a)
    for limit, end in ("smax", dtype.lowest), ("smin", dtype.highest):
        whole = code.call(f"llvm.{limit}", whole, whole, whole.like(end))
    return code.resize(whole, register_type(dtype))


def _held_in_range(code: Code, a: Val, whole: Val, dtype: DType) -> Val:
    for test, bound, result in (
        ("oge", dtype.highest + 1, dtype.highest),
        ("ole", dtype.lowest, dtype.lowest),
        ("uno", 0, 0),
    ):
        past = code.compare(f"fcmp {test}", a, float(bound))
        whole = code.select(past, whole.like(result), whole)
    return whole
