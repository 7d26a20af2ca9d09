"""Small modules written directly in LLVM IR, to test the runtime apart from the compiler."""

import contextlib
import dataclasses
import functools
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tensorsched.codegen.module import Module, Parameter
from tensorsched.codegen.native import compile_as_written
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime import load
from tensorsched.target import resolve_target

SIGNATURE = "(ptr %buffers, ptr %arena, ptr %pool)"


def module(llvm_ir, **fields):
    code = compile_as_written(llvm_ir, resolve_target("cpu"))
    return dataclasses.replace(Module(code, (), (), (), (), 0, 0, ()), **fields)


def kernel(compiled, constants=(), *, threads=None, single=None):
    target = resolve_target("cpu")
    target = dataclasses.replace(target, threads=threads or target.threads)
    single = len(compiled.outputs) == 1 if single is None else single
    return load(compiled, constants, target, single=single, source=str.upper)


def buffer(name, index):
    return f"""
      %{name}.at = getelementptr ptr, ptr %buffers, i64 {index}
      %{name} = load ptr, ptr %{name}.at
    """


def copy(to, source, size):
    return f"call void @llvm.memcpy.p0.p0.i64(ptr %{to}, ptr %{source}, i64 {size}, i1 false)\n"


@functools.cache
def copier(shape, dtype="float32", count=1):
    """Copies input x{n} to output y{n}, in the order of n."""
    size = math.prod(shape) * ELEMENT_TYPES[dtype].bytes
    body = "".join(
        buffer(f"x{n}", n) + buffer(f"y{n}", count + n) + copy(f"y{n}", f"x{n}", size)
        for n in range(count)
    )
    return module(
        f"define i64 @ts_run{SIGNATURE} {{ {body} ret i64 0 }}",
        inputs=tuple(Parameter(f"x{n}", shape, dtype) for n in range(count)),
        outputs=tuple(Parameter(f"y{n}", shape, dtype) for n in range(count)),
    )


@functools.cache
def inspector(**fields):
    """Gives the addresses of its input, its output and its arena."""
    return module(
        f"""define i64 @ts_run{SIGNATURE} {{
          {buffer("x", 0)} {buffer("y", 1)}
          {copy("y", "buffers", 16)}
          %third = getelementptr ptr, ptr %y, i64 2
          store ptr %arena, ptr %third
          ret i64 0
        }}""",
        inputs=(Parameter("x", (4,), "float32"),),
        outputs=(Parameter("y", (3,), "int64"),),
        **fields,
    )


@functools.cache
def census(count):
    """For each index of a parallel region: adds 1, then notes the slot and the thread.

    Its input is how many microseconds each range sleeps, which lets other threads join in.
    """
    return module(
        f"""define internal void @task(ptr %buffers, i64 %begin, i64 %end, i64 %slot) {{
        start:
          {buffer("delay", 0)} {buffer("rows", 1)}
          %microseconds = load i32, ptr %delay
          %thread = call i64 @pthread_self()
          %hurry = icmp eq i32 %microseconds, 0
          br i1 %hurry, label %loop, label %rest
        rest:
          call i32 @usleep(i32 %microseconds)
          br label %loop
        loop:
          %i = phi i64 [%begin, %start], [%begin, %rest], [%next, %loop]
          %visits = getelementptr [3 x i64], ptr %rows, i64 %i, i64 0
          %slots = getelementptr [3 x i64], ptr %rows, i64 %i, i64 1
          %threads = getelementptr [3 x i64], ptr %rows, i64 %i, i64 2
          atomicrmw add ptr %visits, i64 1 monotonic
          store i64 %slot, ptr %slots
          store i64 %thread, ptr %threads
          %next = add i64 %i, 1
          %more = icmp slt i64 %next, %end
          br i1 %more, label %loop, label %done
        done:
          ret void
        }}
        define i64 @ts_run{SIGNATURE} {{
          {buffer("rows", 1)}
          call void @llvm.memset.p0.i64(ptr %rows, i8 0, i64 {count * 24}, i1 false)
          %parallel_for = load ptr, ptr %pool
          call void %parallel_for(ptr %pool, ptr @task, ptr %buffers, i64 {count})
          ret i64 0
        }}
        declare i64 @pthread_self()
        declare i32 @usleep(i32)""",
        inputs=(Parameter("delay", (), "int32"),),
        outputs=(Parameter("rows", (count, 3), "int64"),),
    )


def workers():
    """The thread ids of this process's pool."""
    found = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # Other threads may end meanwhile.
            if (task / "comm").read_text() == "tensorsched\n":
                found.append(int(task.name))
    return found


def memory():
    """The bytes that this process has mapped, and those of them that are resident."""
    pages = Path("/proc/self/statm").read_text().split()[:2]
    return [int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages]


def run_script(script, **environment):
    """Runs Python in a fresh process, which must exit cleanly and quietly, and gives its output."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
