"""Runs the code for an AVX-512 target on any machine.

The schedule is derived, lowered and written as LLVM IR for the AVX-512 chip, with its 16 lanes, 32
registers and masked moves. Only the last step differs: LLVM compiles that IR for this machine, and
splits each vector into as many narrower ones as it takes. So this checks all that we do for such a
chip, but not LLVM's choice of AVX-512 instructions, nor the chip itself.
"""

import contextlib
import os
import re
import sys
import tempfile
from unittest.mock import patch

from tensorsched.codegen import native
from tensorsched.target import Target, resolve_target

# The second adds the int8 and bfloat16 dot products.
AVX512_TARGETS = {"cpu:x86-64-v4": 3, "cpu:znver4": 2}

_DOT_PRODUCT = re.compile(
    r"<(\d+) x \w+> @llvm\.(x86\.avx512\w*\.(pmaddubs|pmaddw|vpdpbusd|dpbf16ps)[\w.]*)"
)
_PERMUTE = re.compile(r"(<(\d+) x (i\d+)>) @llvm\.(x86\.avx512\.permvar[\w.]*)")
# LLVM cannot split an intrinsic, so each is written out. These are the type of its totals, the type
# of its operands, how each of the two is widened, and how many products go into a lane.
_MEANINGS = {
    "pmaddubs": ("i32", "i8", ("zext", "sext"), 2),
    "pmaddw": ("i32", "i16", ("sext", "sext"), 2),
    "vpdpbusd": ("i32", "i8", ("zext", "sext"), 4),
    "dpbf16ps": ("float", "i16", ("zext", "zext"), 2),
}


@contextlib.contextmanager
def split_vectors():
    """Meanwhile, kernels and graphs that are built for an AVX-512 target can be called."""
    translate, runs_here = native._translated, Target.runs_here.fget

    def translate_for_this_machine(llvm_ir, output, settings):
        if f"cpu:{settings.cpu}" in AVX512_TARGETS:
            llvm_ir = _portable(llvm_ir)
            settings = native._settings(resolve_target("cpu"), level=settings.level)
        return translate(llvm_ir, output, settings)

    def can_run(target):
        return target.name in AVX512_TARGETS or runs_here(target)

    with (
        # This code must not be found later under the key of real AVX-512 code.
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TENSORSCHED_CACHE_DIR=cache),
        patch.object(native, "_translated", translate_for_this_machine),
        patch.object(Target, "runs_here", property(can_run)),
        # A frozen program starts no compiling processes, which would lack these patches.
        patch.object(sys, "frozen", True, create=True),
    ):
        yield


def _portable(llvm_ir):
    """The same IR with no intrinsic of x86's."""
    llvm_ir = llvm_ir.replace("call void @llvm.x86.sse.sfence()", "fence seq_cst")
    # For a chip with no bfloat16, LLVM may handle that type with calls into a compiler's library.
    llvm_ir = llvm_ir.replace("<32 x bfloat>", "<32 x i16>")
    for lanes, name, meaning in sorted(set(_DOT_PRODUCT.findall(llvm_ir))):
        llvm_ir = llvm_ir.replace(f"@llvm.{name}(", f"@{name}(")
        llvm_ir += _dot_product(name, int(lanes), meaning)
    for vector, lanes, bits, name in sorted(set(_PERMUTE.findall(llvm_ir))):
        llvm_ir = llvm_ir.replace(f"@llvm.{name}(", f"@{name}(")
        llvm_ir += _permute(name, vector, int(lanes), bits)
    return llvm_ir


def _permute(name, vector, lanes, element):
    """A function that picks lanes of its first operand by the low bits of its second."""
    lines = [f"%low = and {vector} %picks, splat ({element} {lanes - 1})"]
    for n in range(lanes):
        before = f"%result{n - 1}" if n else "poison"
        lines += [
            f"%pick{n} = extractelement {vector} %low, i32 {n}",
            f"%lane{n} = extractelement {vector} %x, {element} %pick{n}",
            f"%result{n} = insertelement {vector} {before}, {element} %lane{n}, i32 {n}",
        ]
    body = "\n".join([*lines, f"ret {vector} %result{lanes - 1}"])
    return (
        f"\ndefine internal {vector} @{name}({vector} %x, {vector} %picks) noinline {{\n{body}\n}}"
    )


def _dot_product(name, lanes, meaning):
    """A function that adds each group of neighbouring products to one lane of the totals."""
    element, narrow, (widen_a, widen_b), group = _MEANINGS[meaning]
    multiply, add = ("fmul", "fadd") if element == "float" else ("mul", "add")
    totals = f"<{lanes} x {element}>"
    operand, products = (f"<{lanes * group} x {each}>" for each in (narrow, element))
    parameters = [f"{operand} %a", f"{operand} %b"]
    integers, lines = f"<{lanes * group} x i32>", []
    for each, widen in ("a", widen_a), ("b", widen_b):
        shift = 16 if element == "float" else 0  # A bfloat16 is the upper half of a float32.
        lines += [
            f"%low_{each} = {widen} {operand} %{each} to {integers}",
            f"%bits_{each} = shl {integers} %low_{each}, splat (i32 {shift})",
            f"%wide_{each} = bitcast {integers} %bits_{each} to {products}",
        ]
    lines.append(f"%products = {multiply} {products} %wide_a, %wide_b")
    if meaning.startswith("pmadd"):  # These take no totals.
        lines.append(f"%sum0 = freeze {totals} zeroinitializer")
    else:
        parameters.insert(0, f"{totals} %sum0")
    for n in range(group):
        picks = ", ".join(f"i32 {lane * group + n}" for lane in range(lanes))
        lines += [
            f"%term{n} = shufflevector {products} %products, {products} poison, "
            f"<{lanes} x i32> <{picks}>",
            f"%sum{n + 1} = {add} {totals} %sum{n}, %term{n}",
        ]
    result = f"%sum{group}"
    if meaning == "pmaddubs":  # It saturates.
        for limit, end in ("smin", 32767), ("smax", -32768):
            arguments = f"{totals} {result}, {totals} splat (i32 {end})"
            result = f"%{limit}"
            lines.append(f"{result} = call {totals} @llvm.{limit}({arguments})")
        lines.append(f"%words = trunc {totals} {result} to <{lanes} x i16>")
        totals, result = f"<{lanes} x i16>", "%words"
    body = "\n".join([*lines, f"ret {totals} {result}"])
    return f"\ndefine internal {totals} @{name}({', '.join(parameters)}) noinline {{\n{body}\n}}"
