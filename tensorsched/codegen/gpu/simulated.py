"""Kernels for the CPU: the same text, with NVVM's intrinsics left to the simulator to supply."""

import re

from tensorsched.codegen.gpu.values import MMA, TOTALS, load_matrices, words
from tensorsched.codegen.module import Launches


def _supplied(intrinsic: str) -> str:
    return intrinsic.replace("llvm.nvvm.", "sim.")


# What `runtime.simulator` defines, each with its result and parameters.
IMPORTS = {
    _supplied(name): signature
    for name, signature in {
        "ts_access": ("void", "i32, i1, ptr, ptr"),
        "ts_meet": ("void", "i32"),
        "llvm.nvvm.read.ptx.sreg.tid.x": ("i32", ""),
        "llvm.nvvm.read.ptx.sreg.ctaid.x": ("i32", ""),
        "llvm.nvvm.barrier.cta.sync.aligned.all": ("void", "i32"),
        "llvm.nvvm.shfl.sync.bfly.i32": ("i32", "i32, i32, i32, i32"),
        "llvm.nvvm.cp.async.wait.all": ("void", ""),
        **{
            f"llvm.nvvm.cp.async.{caches}.shared.global.{size}.s": ("void", "ptr, ptr, i32")
            for caches, size in (("ca", 4), ("ca", 8), ("cg", 16))
        },
        **{name: (TOTALS, ", ".join([word] * 6 + ["float"] * 4)) for name, word in MMA.values()},
        **{load_matrices(n, flip): (words(n), "ptr") for n in (2, 4) for flip in (False, True)},
    }.items()
}


def for_the_host(llvm_ir: str, plan: Launches) -> str:
    """Each kernel gains a `start.` function, which takes its arguments from an array."""
    text = _supplied(re.sub(r" addrspace\([13]\)", "", llvm_ir)).replace("ptx_kernel", "internal")
    parts = [f"declare {result} @{name}({given})" for name, (result, given) in IMPORTS.items()]
    counts = {each.function: len(each.slots) + 1 for each in (*plan.setup, *plan.run)}
    for function, count in counts.items():
        lines = [
            f"%at{n} = getelementptr ptr, ptr %arguments, i64 {n}\n%x{n} = load ptr, ptr %at{n}"
            for n in range(count)
        ]
        lines.append(f"call void @{function}({', '.join(f'ptr %x{n}' for n in range(count))})")
        body = "\n".join([*lines, "ret void"])
        parts.append(f"define void @start.{function}(ptr %arguments) {{\n{body}\n}}")
    return "\n".join([text, *parts])
