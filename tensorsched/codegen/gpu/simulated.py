"""Kernels for the CPU: the same text, with NVVM's intrinsics left to the simulator to supply.

Each piece of inline PTX becomes a call that hands its text and its operands to the simulator.
"""

import re

from tensorsched.codegen.gpu.commands import MAP_ATTRIBUTES
from tensorsched.codegen.gpu.hopper import struct_of
from tensorsched.codegen.gpu.values import CONVERSIONS, MMA, load_matrices
from tensorsched.codegen.module import Launches

_INLINE_PTX = re.compile(r'call (.+) asm sideeffect "(.*?)", ".*?"\((.*)\) convergent')
# One thread gives these instructions. A whole warp gives the others.
_OF_ONE_THREAD = "mbarrier.init", "mbarrier.inval", "mbarrier.arrive", "cp.async.bulk"


def _supplied(intrinsic: str) -> str:
    return intrinsic.replace("llvm.nvvm.", "sim.")


def _products(*names: str) -> dict[str, tuple[str, str]]:
    return {
        _supplied(intrinsic): (struct_of(total, 4), ", ".join([word] * 6 + [total] * 4))
        for intrinsic, word, total in map(MMA.__getitem__, names)
    }


# What `runtime.simulator` defines, each with its result and parameters. An export for the simulator
# holds a hash of this first table, so new entries go in the second.
BASIC_IMPORTS = {
    "ts_access": ("void", "i32, i1, ptr, ptr"),
    "ts_meet": ("void", "i32"),
    "sim.read.ptx.sreg.tid.x": ("i32", ""),
    "sim.read.ptx.sreg.ctaid.x": ("i32", ""),
    "sim.barrier.cta.sync.aligned.all": ("void", "i32"),
    "sim.shfl.sync.bfly.i32": ("i32", "i32, i32, i32, i32"),
    "sim.cp.async.wait.all": ("void", ""),
    **{
        f"sim.cp.async.{caches}.shared.global.{size}.s": ("void", "ptr, ptr, i32")
        for caches, size in (("ca", 4), ("ca", 8), ("cg", 16))
    },
    **_products("mma.float16", "mma.bfloat16"),
    **{
        _supplied(load_matrices(n, flip)): (struct_of("i32", n), "ptr")
        for n in (2, 4)
        for flip in (False, True)
    },
}
IMPORTS = BASIC_IMPORTS | {
    "ts_operands": ("ptr", ""),
    "ts_interpret": ("void", "ptr, i1"),
    "sim.cp.async.commit.group": ("void", ""),
    "sim.cp.async.wait.group": ("void", "i32"),
    **_products(*MMA),
    **{
        _supplied(intrinsic): ("<2 x half>", "float, float")
        if " x " in result
        else (result, "float")
        for intrinsic, result in CONVERSIONS.values()
    },
}


def for_the_host(llvm_ir: str, plan: Launches) -> str:
    """Each kernel gains a `start.` function, which takes its arguments from an array."""
    text = _supplied(re.sub(r" addrspace\([13]\)", "", llvm_ir)).replace("ptx_kernel", "internal")
    text = text.replace("<2 x bfloat>", "<2 x half>")  # Such a pair is only passed on, as bits.
    pieces: dict[tuple[str, ...], str] = {}

    def call_of(found: re.Match[str]) -> str:
        types = (each.split()[0] for each in found[3].split(", ") if each)
        name = pieces.setdefault((found[1], found[2], *types), f"ptx{len(pieces)}")
        return f"call {found[1]} @{name}({found[3]})"

    text = _INLINE_PTX.sub(call_of, text.replace(f" {MAP_ATTRIBUTES}", ""))
    parts = [f"declare {result} @{name}({given})" for name, (result, given) in IMPORTS.items()]
    parts += [_interpreted(name, *piece) for piece, name in pieces.items()]
    launches = (*plan.setup, *plan.run)
    for function, count in {x.function: len(x.slots) + 1 + len(x.maps) for x in launches}.items():
        lines = [
            f"%at{n} = getelementptr ptr, ptr %arguments, i64 {n}\n%x{n} = load ptr, ptr %at{n}"
            for n in range(count)
        ]
        lines.append(f"call void @{function}({', '.join(f'ptr %x{n}' for n in range(count))})")
        body = "\n".join([*lines, "ret void"])
        parts.append(f"define void @start.{function}(ptr %arguments) {{\n{body}\n}}")
    return "\n".join([text, *parts])


def _interpreted(name: str, result: str, ptx: str, *types: str) -> str:
    """Each operand goes into 8 bytes of the lane's row, from which the first ones come back."""
    lines, whole = ["%row = call ptr @ts_operands()"], "poison"
    for n, each in enumerate(types):
        lines += [
            f"%at{n} = getelementptr i64, ptr %row, i64 {n}",
            f"store {each} %x{n}, ptr %at{n}",
        ]
    by_warp = int(not ptx.startswith(_OF_ONE_THREAD))
    lines.append(f"call void @ts_interpret(ptr @{name}.text, i1 {by_warp})")
    for n in range(0 if result == "void" else result.count(",") + 1):
        lines.append(f"%y{n} = load {types[n]}, ptr %at{n}")
        lines.append(f"%to{n} = insertvalue {result} {whole}, {types[n]} %y{n}, {n}")
        whole = f"%to{n}"
    lines.append("ret void" if result == "void" else f"ret {result} {whole}")
    parameters = ", ".join(f"{each} %x{n}" for n, each in enumerate(types))
    text = f'@{name}.text = private constant [{len(ptx) + 1} x i8] c"{ptx}\\00"'
    head = f"define internal {result} @{name}({parameters}) noinline {{"
    return "\n".join([text, head, *lines, "}"])
