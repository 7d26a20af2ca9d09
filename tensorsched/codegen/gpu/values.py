"""The operators that differ on a GPU: those of a warp, and two that NVPTX would round wrongly."""

import string
from collections.abc import Sequence

from tensorsched.codegen.gpu import hopper
from tensorsched.codegen.gpu.hopper import struct_of
from tensorsched.codegen.gpu.memory import ThreadMemory
from tensorsched.codegen.text import Val, literal
from tensorsched.codegen.unit import Unit
from tensorsched.codegen.values import Values
from tensorsched.ir.expr import Const, Expr, Op, Read, is_op
from tensorsched.lowering.gpu.shared_memory import ALIGNMENT

_INTEGERS = {"float": "i32", "double": "i64"}
# For each of our operators, NVVM's intrinsic, the type of its operands' words and that of a total.
MMA = {
    f"mma.{name}": (f"llvm.nvvm.mma.{intrinsic}", word, total)
    for name, intrinsic, word, total in (
        ("float16", "m16n8k16.row.col.f32.f32", "<2 x half>", "float"),
        ("bfloat16", "m16n8k16.row.col.bf16", "i32", "float"),
        ("tf32", "m16n8k8.row.col.tf32", "i32", "float"),
        ("int8", "m16n8k32.row.col.s8", "i32", "i32"),
        ("uint8", "m16n8k32.row.col.u8", "i32", "i32"),
        ("uint8_int8", "m16n8k32.row.col.u8.s8", "i32", "i32"),
        ("int8_uint8", "m16n8k32.row.col.s8.u8", "i32", "i32"),
    )
}
# Operators on floats that are one intrinsic, with its result. It takes the higher half first.
CONVERSIONS = {
    "pack.float16": ("llvm.nvvm.ff2f16x2.rn", "<2 x half>"),
    "pack.bfloat16": ("llvm.nvvm.ff2bf16x2.rn", "<2 x bfloat>"),
    "pack.tf32": ("llvm.nvvm.f2tf32.rna", "i32"),
    "ex2": ("llvm.nvvm.ex2.approx.ftz.f32", "float"),
}

# NVPTX's `frem` rounds a quotient. Long division, a bit at a time, is exact.
_REMAINDER = string.Template("""($float %a, $float %b) alwaysinline {
entry:
  %x = call $float @llvm.fabs($float %a)
  %y = call $float @llvm.fabs($float %b)
  %finite = fcmp olt $float %x, 0x7FF0000000000000
  %positive = fcmp ogt $float %y, 0.0
  %defined = and i1 %finite, %positive
  br i1 %defined, label %grow, label %undefined
grow:
  %step = phi $float [%y, %entry], [%twice, %grow]
  %twice = fadd $float %step, %step
  %fits = fcmp ole $float %twice, %x
  br i1 %fits, label %grow, label %shrink
shrink:
  %part = phi $float [%step, %grow], [%half, %shrink]
  %rest = phi $float [%x, %grow], [%left, %shrink]
  %goes = fcmp oge $float %rest, %part
  %less = fsub $float %rest, %part
  %left = select i1 %goes, $float %less, $float %rest
  %half = fmul $float %part, 0.5
  %more = fcmp ogt $float %part, %y
  br i1 %more, label %shrink, label %done
done:
  %signed = call $float @llvm.copysign($float %left, $float %a)
  ret $float %signed
undefined:
  ret $float 0x7FF8000000000000
}""")


def load_matrices(count: int, transposed: bool) -> str:
    return f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16"


class ThreadValues(Values):
    def __init__(self, unit: Unit, memory: ThreadMemory) -> None:
        super().__init__(unit, memory.code, memory.load)
        self._memory, memory.values = memory, self

    def operands(self, node: Expr) -> Sequence[Expr]:
        if is_op(node, "ldmatrix", "ldmatrix.trans", "descriptor"):
            return ()  # Its read stands for an address, and is not loaded.
        return super().operands(node)

    def write(self, node: Expr) -> Val:
        if not isinstance(node, Op):
            return super().write(node)
        code, name = self.code, node.name
        if name == "shuffle":
            return self._shuffle(self(node.args[0]), node.args[1].lo)
        if name in MMA:
            return self._multiply(node)
        if name.startswith("ldmatrix"):
            return self._load_matrices(node)
        if name == "descriptor":
            return hopper.descriptor(self._memory, node)
        if "wgmma" in name:
            return hopper.on_registers(self._memory, node, [self(arg) for arg in node.args])
        if name in CONVERSIONS:
            intrinsic, result = CONVERSIONS[name]
            found = code.call(intrinsic, Val("", result), *map(self, reversed(node.args)))
            return code.convert("bitcast", found, "float")
        if name == "part":
            element = "float" if node.dtype.is_float else "i32"
            return code.let(f"extractvalue {self(node.args[0])}, {node.args[1].lo}", element)
        if node.dtype.is_float and name in ("muladd", "rem"):
            args = [self(arg) for arg in node.args]
            if name == "muladd":  # always fused, so that the simulator rounds as the GPU does
                return code.call("llvm.fma", args[0], *args)
            text = _REMAINDER.substitute(float=args[0].type)
            return code.call(self.unit.define("remainder", args[0].type, text), args[0], *args)
        return super().write(node)

    def _shuffle(self, value: Val, distance: int) -> Val:
        """A shuffle moves 32 bits, so a 64-bit value takes two."""
        code = self.code
        bits = code.convert("bitcast", value, _INTEGERS.get(value.element, value.element))

        def moved(word: Val) -> Val:
            word = code.freeze(code.resize(word, "i32"))
            self._memory.hook_sync("shuffle")
            lanes = "i32 -1", word, literal(distance, "i32"), "i32 31"
            return code.resize(
                code.call("llvm.nvvm.shfl.sync.bfly.i32", word, *lanes), bits.element, False
            )

        result = moved(bits)
        if bits.element == "i64":
            high = code.binary("shl", moved(code.binary("lshr", bits, 32)), 32)
            result = code.binary("or", result, high)
        return code.convert("bitcast", result, value.element)

    def _multiply(self, node: Op) -> Val:
        (intrinsic, word, total), args = MMA[node.name], [self(arg) for arg in node.args]
        factors = [self.code.convert("bitcast", each, word) for each in args[4:]]
        self._memory.hook_sync("mma")
        # LLVM takes this intrinsic for a pure function. It would move it into a branch that only
        # some lanes take, as around a masked store, unless the call says that all must come.
        result, listed = struct_of(total, 4), ", ".join(map(str, [*factors, *args[:4]]))
        return self.code.let(f"call {result} @{intrinsic}({listed}) convergent", result)

    def _load_matrices(self, node: Op) -> Val:
        count, row = node.args
        assert isinstance(row, Read) and isinstance(count, Const)
        address = self._memory.address(row)
        self._memory.hook("warp read", row, address, ALIGNMENT // row.dtype.bytes)
        self._memory.hook_sync("ldmatrix", row.buffer)
        intrinsic = load_matrices(int(count.value), node.name.endswith("trans"))
        return self.code.call(intrinsic, Val("", struct_of("i32", int(count.value))), address)
