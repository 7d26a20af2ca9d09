"""`ts.instruction`, and the built-in instructions. A trace refers to one by its name."""

import difflib
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding

from tensorsched.errors import ComputeError, ScheduleError
from tensorsched.ir.intervals import Interval
from tensorsched.ir.printer import quote
from tensorsched.ir.types import ELEMENT_TYPES, INT16
from tensorsched.ir.walk import reads_in
from tensorsched.language import Tensor, Value, compute, placeholder, reduce_axis, serial, sum, tf32
from tensorsched.language.tensor import checked_name, computation_of
from tensorsched.schedule.custom_instruction import Instruction, llvm_function

_DEEPEST_TERM = 16
_WIDEST_OPERAND = 1024  # bytes
_defined: dict[str, Instruction] = {}


def instruction(
    inputs: Sequence[Tensor],
    output: Tensor,
    *,
    name: str,
    llvm: str,
    features: Sequence[str] = (),
    terms_within: tuple[int, int] | None = None,
) -> Instruction:
    """Define an instruction for `tensorize` by what it computes.

    `output[l]` is a reduction over `r` of the `inputs`, each of which is read at `[l, r]`.
    `llvm` is the body of a function that returns `%total` combined with that, and gets the
    inputs flattened, as the vectors `%x0`, `%x1` and so on. It is used on targets that have
    all of `features`, by LLVM's names. With `terms_within`, it serves only a stage whose terms are
    known to lie from the first number to the second.
    """
    if checked_name(name) in built_in() | tensor_cores():
        raise ComputeError(f"there is a built-in instruction {quote(name)}. Use another name.")
    made = _define(inputs, output, name, llvm, features)
    if terms_within is not None:
        made = replace(made, _terms_within=_checked_range(terms_within))
    text = llvm_function(made, "@instruction")
    try:
        with binding.create_context() as context, binding.parse_assembly(text, context) as module:
            module.verify()
    except RuntimeError as error:
        raise ComputeError(
            f"the llvm of instruction {quote(name)} is not a valid body for\n"
            f"{text.splitlines()[0]}\n{error}"
        ) from None
    _defined[name] = made
    return made


def _checked_range(given: Any) -> Interval:
    with suppress(TypeError):
        ends = Interval(*map(operator.index, given))
        if ends.lo <= ends.hi:
            return ends
    raise ComputeError(f"terms_within is {given!r}. Give the least term and the greatest, as ints.")


def _define(
    inputs: Sequence[Tensor], output: Tensor, name: str, llvm: str, features: Sequence[str]
) -> Instruction:
    computation = computation_of(inputs, output)
    definition = computation.definitions[-1]
    reduction, axes = definition.reduction, (*definition.axes, *definition.reduce_axes)
    shape = tuple(axis.extent for axis in axes)
    if (
        reduction is None
        or (len(definition.axes), len(reduction.axes), len(reduction.terms)) != (1, 1, 1)
        or definition.results != reduction.state
        or reduction.terms[0].depth > _DEEPEST_TERM
        or set(definition.inputs) != set(computation.inputs)
        or any(read.indices != axes for read in reads_in(reduction.terms))
        or any(x.shape != shape or not 0 < x.bytes <= _WIDEST_OPERAND for x in definition.inputs)
        or any(size & (size - 1) for size in shape)
    ):
        raise ComputeError(
            f"instruction {quote(name)} must be one plain reduction, as in "
            "ts.compute((lanes,), lambda l: ts.sum(a[l, r] * b[l, r], axis=r)), of inputs with "
            f"the shape (lanes, terms): powers of two, and at most {_WIDEST_OPERAND} bytes."
        )
    needs = frozenset([features] if isinstance(features, str) else features)
    return Instruction(name, shape[0], shape[1], computation, reduction, llvm, needs)


def defined_by_users() -> list[list[Any]]:
    """The users' instructions as JSON, for cache keys and for other processes."""
    return [
        [
            serial.to_json(each._meaning),
            name,
            each._llvm,
            sorted(each._features),
            each._terms_within,
        ]
        for name, each in _defined.items()
    ]


def define_again(definitions: Sequence[Sequence[Any]]) -> None:
    """Defines the instructions that `defined_by_users` listed in another process."""
    for data, name, llvm, features, within in definitions:
        meaning = serial.outline(data)
        inputs, (output,) = [*map(Tensor, meaning.inputs)], map(Tensor, meaning.outputs)
        instruction(inputs, output, name=name, llvm=llvm, features=features, terms_within=within)


def instruction_named(name: object) -> Instruction:
    known = built_in() | tensor_cores() | _defined
    if not isinstance(name, str) or name not in known:
        nearest = difflib.get_close_matches(text := str(name)[:100], known, len(known), cutoff=0)
        raise ScheduleError(
            f"there is no instruction {text!r}. Define it with ts.instruction first, "
            f"or use one of: {', '.join(nearest)}."
        )
    return known[name]


@cache
def built_in() -> dict[str, Instruction]:
    """The CPUs' instructions. Of those that are equally fast, the rules take the first."""
    found = {}
    for entry in (*_x86(), *_pmaddubsw(), *_arm()):
        name, left, right, lanes, group, features, llvm, operations, steps, within = entry
        a, b = (placeholder((lanes, group), t, name=n) for t, n in ((left, "a"), (right, "b")))
        meaning = _dot_products(a, b, "float32" if left == "bfloat16" else "int32")
        full_name = f"{name}.{left}.{right}.{lanes}"
        made = _define([a, b], meaning, full_name, llvm, features.split())
        found[full_name] = replace(made, _terms_within=within, _steps=steps, _operations=operations)
    return found


@cache
def tensor_cores() -> dict[str, Instruction]:
    """A GPU's matrix products, with 32 bytes of terms. Lowering writes their code.

    `mma` takes a warp, and Hopper's `wgmma` four, with up to 256 columns.
    """
    found = {}
    for name, left, right, total in (
        ("mma.float16", "float16", "float16", "float32"),
        ("mma.bfloat16", "bfloat16", "bfloat16", "float32"),
        ("mma.tf32", "float32", "float32", "float32"),
        ("mma.int8", "int8", "int8", "int32"),
        ("mma.uint8", "uint8", "uint8", "int32"),
        ("mma.uint8_int8", "uint8", "int8", "int32"),
        ("wgmma.float16", "float16", "float16", "float32"),
        ("wgmma.bfloat16", "bfloat16", "bfloat16", "float32"),
    ):
        family, shape = name.partition(".")[0], (8, 32 // ELEMENT_TYPES[left].bytes)
        a, b = placeholder(shape, left, name="a"), placeholder(shape, right, name="b")
        row = _define([a, b], _dot_products(a, b, total, "tf32" in name), name, "", [family])
        found[name] = replace(row, rows=16) if family == "mma" else replace(row, rows=64, lanes=256)
    return found


def _dot_products(a: Tensor, b: Tensor, dtype: str, rounds_to_tf32: bool = False) -> Tensor:
    def factor(x: Value) -> Value:
        return tf32(x) if rounds_to_tf32 else x.astype(dtype)

    r = reduce_axis(a.shape[1], name="r")
    return compute(a.shape[:1], lambda n: sum(factor(a[n, r]) * factor(b[n, r]), r))


class _Entry(NamedTuple):
    name: str
    left: str
    right: str
    lanes: int
    group: int
    features: str
    llvm: str
    operations: float | None = 1
    steps: int = 1
    terms_within: Interval | None = None


def _x86() -> Iterator[_Entry]:
    for lanes, vnni in ((16, "avx512vnni"), (8, "avxvnni")):
        total, octets = f"<{lanes} x i32>", f"<{4 * lanes} x i8>"
        dot = f"call {total} @llvm.x86.avx512.vpdpbusd.{32 * lanes}({total}"
        code = f"%r = {dot} %total, {octets} %x0, {octets} %x1)\nret {total} %r"
        yield _Entry("vpdpbusd", "uint8", "int8", lanes, 4, vnni, code)
        # The first operand must be unsigned: a * b is (a + 128) * b - 128 * b. The rules rather
        # store one operand with that offset, which leaves no subtraction in the loop.
        code = f"""%a = xor {octets} %x0, splat (i8 -128)
            %over = {dot} %total, {octets} %a, {octets} %x1)
            %excess = {dot} zeroinitializer, {octets} splat (i8 -128), {octets} %x1)
            %r = sub {total} %over, %excess
            ret {total} %r"""
        yield _Entry("vpdpbusd", "int8", "int8", lanes, 4, vnni, code, operations=3)
    code = """%a = bitcast <32 x i16> %x0 to <32 x bfloat>
        %b = bitcast <32 x i16> %x1 to <32 x bfloat>
        %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
            <16 x float> %total, <32 x bfloat> %a, <32 x bfloat> %b)
        ret <16 x float> %r"""
    yield _Entry("vdpbf16ps", "bfloat16", "bfloat16", 16, 2, "avx512bf16", code)
    widen = {"int16": "bitcast <{} x i16>", "int8": "sext <{} x i8>", "uint8": "zext <{} x i8>"}
    for lanes, feature, intrinsic in (
        (16, "avx512bw", "avx512.pmaddw.d.512"),
        (8, "avx2", "avx2.pmadd.wd"),
        (4, "sse2", "sse2.pmadd.wd"),
    ):
        total, words = f"<{lanes} x i32>", f"<{2 * lanes} x i16>"
        for left, right in (("int16", "int16"), ("int8", "int8"), ("uint8", "int8")):
            code = f"""%a = {widen[left].format(2 * lanes)} %x0 to {words}
                %b = {widen[right].format(2 * lanes)} %x1 to {words}
                %pairs = call {total} @llvm.x86.{intrinsic}({words} %a, {words} %b)
                %r = add {total} %total, %pairs
                ret {total} %r"""
            # The form for int16 serves 8 bits too, and lets the rules widen an operand beforehand.
            operations = 2 if left == "int16" else None
            yield _Entry("pmaddwd", left, right, lanes, 2, feature, code, operations)


def _pmaddubsw() -> Iterator[_Entry]:
    """It adds pairs of products in 16 bits, and saturates. The smaller the products are, the more
    of its results can be added in 16 bits too, before they are widened."""
    for lanes, feature, pairs, widen in (
        (16, "avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        (8, "avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        (4, "ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    ):
        total, words, octets = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
        for steps in 1, 2, 4, 8:
            lines = [f"%sum0 = bitcast {words} zeroinitializer to {words}"]
            for n in range(steps):
                operands = f"{octets} %x{2 * n}, {octets} %x{2 * n + 1}"
                lines.append(f"%pairs{n} = call {words} @llvm.x86.{pairs}({operands})")
                lines.append(f"%sum{n + 1} = add {words} %sum{n}, %pairs{n}")
            operands = f"{words} %sum{steps}, {words} splat (i16 1)"
            lines.append(f"%wide = call {total} @llvm.x86.{widen}({operands})")
            lines += [f"%r = add {total} %total, %wide", f"ret {total} %r"]
            within = Interval(INT16.lowest // (2 * steps), INT16.highest // (2 * steps))
            yield _Entry(
                "pmaddubsw" + f"_x{steps}" * (steps > 1), "uint8", "int8", lanes, 4 * steps,
                feature, "\n".join(lines), 2 * steps + 1, steps, within,
            )  # fmt: skip


def _arm() -> Iterator[_Entry]:
    for name, left, right, feature in (
        ("sdot", "int8", "int8", "dotprod"),
        ("udot", "uint8", "uint8", "dotprod"),
        ("usdot", "uint8", "int8", "i8mm"),
    ):
        code = f"""%r = call <4 x i32> @llvm.aarch64.neon.{name}.v4i32.v16i8(
                <4 x i32> %total, <16 x i8> %x0, <16 x i8> %x1)
            ret <4 x i32> %r"""
        yield _Entry(name, left, right, 4, 4, feature, code)
    code = """%a = bitcast <8 x i16> %x0 to <8 x bfloat>
        %b = bitcast <8 x i16> %x1 to <8 x bfloat>
        %r = call <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(
            <4 x float> %total, <8 x bfloat> %a, <8 x bfloat> %b)
        ret <4 x float> %r"""
    yield _Entry("bfdot", "bfloat16", "bfloat16", 4, 2, "bf16", code)
