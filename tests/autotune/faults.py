"""Makes a worker's compiler go wrong in a way that the schedule's split factor chooses."""

import dataclasses
import os

from autotune.measure import worker
from tensorsched.codegen.native import compile_object

COMPILER_HANGS, COMPILER_CRASHES, HANGS, CRASHES, DOES_NOTHING = range(2, 7)
_BODIES = {
    HANGS: "br label %again\nagain:\nstore volatile i8 0, ptr %spot\nbr label %again",
    CRASHES: "call void @llvm.trap()\nunreachable",
    DOES_NOTHING: "ret i64 0",
}


def plant():
    compile_module = worker.compile_module

    def faulty(computation, schedule, target):
        factor = schedule.trace[0][2] if len(schedule.trace) == 1 else None
        while factor == COMPILER_HANGS:
            pass
        if factor == COMPILER_CRASHES:
            os.abort()
        module = compile_module(computation, schedule, target)
        if factor not in _BODIES:
            return module
        header = "define i64 @ts_run(ptr %buffers, ptr %arena, ptr %pool)"
        source = f"{header} {{\n%spot = alloca i8\n{_BODIES[factor]}\n}}"
        return dataclasses.replace(module, code=compile_object(source, target))

    worker.compile_module = faulty
