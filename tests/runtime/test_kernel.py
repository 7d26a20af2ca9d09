import dataclasses
import gc
import weakref

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.codegen.module import Parameter
from tensorsched.runtime import load
from tensorsched.target import resolve_target
from tests.runtime.modules import SIGNATURE, buffer, copier, copy, kernel, module, run_script

WORD = Parameter("word", (), "uint64")
ROW = Parameter("row", (4,), "float32")


@pytest.mark.parametrize(
    ("number", "index", "text"),
    [
        (1, 7, "index 7 is outside a"),
        (1, -(2**47), f"index {-(2**47)} is outside a"),
        (2, -1, "index -1 is outside b"),
        (3, 5, "index 5 is outside c"),
        (65535, 0, "index 0 is outside c"),
    ],
)
def test_faults(number, index, text):
    failing = module(
        f"define i64 @ts_run{SIGNATURE} {{ {buffer('x', 0)} %w = load i64, ptr %x ret i64 %w }}",
        inputs=(WORD,),
        outputs=(ROW,),
        faults=("is outside a", "is outside b", *["is outside c"] * 65533),
    )
    with pytest.raises(IndexError) as caught:
        kernel(failing)(number << 48 | index % 2**48)
    assert str(caught.value) == text


def test_setup_runs_once_and_its_results_stay_alive():
    compiled = module(
        f"""@runs = internal global i64 0
        define i64 @ts_setup{SIGNATURE} {{
          {buffer("constant", 2)} {buffer("derived", 3)} {copy("derived", "constant", 16)}
          atomicrmw add ptr @runs, i64 1 monotonic
          ret i64 0
        }}
        define i64 @ts_run{SIGNATURE} {{
          {buffer("row", 0)} {buffer("facts", 1)} {buffer("derived", 3)} {buffer("constant", 2)}
          {copy("row", "derived", 16)} {copy("facts", "constant.at", 16)}
          %runs = load i64, ptr @runs
          %third = getelementptr i64, ptr %facts, i64 2
          store i64 %runs, ptr %third
          ret i64 0
        }}""",
        outputs=(ROW, Parameter("facts", (3,), "int64")),
        constants=(ROW,),
        derived=(ROW,),
    )
    call = kernel(compiled, [np.arange(9, dtype="float32")[1::2]]).__call__
    gc.collect()
    for _ in range(2):
        row, (constant, derived, runs) = call()
        assert (row.tolist(), constant % 64, derived % 64, runs) == ([1, 3, 5, 7], 0, 0, 1)
    with pytest.raises(ValueError, match=r"row: float32\[4\].*float32\[3\]"):
        kernel(compiled, [np.zeros(3, "float32")])


def test_code_may_call_libm():
    compiled = module(
        f"""define i64 @ts_run{SIGNATURE} {{
          {buffer("x", 0)} {buffer("y", 1)}
          %value = load float, ptr %x
          %rest = frem float %value, 3.0
          store float %rest, ptr %y
          ret i64 0
        }}""",
        inputs=(Parameter("x", (), "float32"),),
        outputs=(Parameter("y", (), "float32"),),
    )
    assert kernel(compiled)(7.5) == 1.5


def test_a_missing_symbol_is_an_error_and_not_a_crash():
    text = f"""declare i64 @absent()
        define i64 @ts_run{SIGNATURE} {{ %result = call i64 @absent() ret i64 %result }}"""
    with pytest.raises(ts.Error, match="cannot load"):
        kernel(module(text))


def test_public_attributes():
    copy = kernel(copier((4,)))
    assert [name for name in dir(copy) if not name.startswith("_")] == ["export", "source"]
    assert copy.source("asm") == "ASM"
    assert repr(copy) == "<Kernel (x0: float32[4]) -> (y0: float32[4]) for cpu>"


def test_a_target_that_cannot_run_here():
    host = resolve_target("cpu")
    other = resolve_target("cpu:x86-64" if host.arch == "aarch64" else "cpu:armv8-a")
    newer = dataclasses.replace(host, features=host.features | {"telepathy"})
    for target, reason in (other, f"is {host.arch}"), (newer, "lacks telepathy"):
        foreign = load(copier((4,)), (), target, single=True, source=str.upper)
        assert foreign.source("asm") == "ASM"
        with pytest.raises(ts.Error, match=f"{target.name}.*{reason}"):
            foreign(np.zeros(4, "float32"))


def test_a_dropped_kernel_needs_no_collection():
    constant = kernel(copier((4,)))(np.zeros(4, "float32"))
    loaded = kernel(dataclasses.replace(copier((4,)), constants=(ROW,)), [constant])
    watch = weakref.ref(constant)
    del constant
    assert watch() is not None
    del loaded
    assert watch() is None


def test_dropped_kernels_leave_memory_level():
    run_script("""
        from tests.runtime.modules import copier, kernel, memory

        def resident_after(loads):
            for _ in range(loads):
                kernel(copier(()))(1)
            return memory()[1]

        before = resident_after(50)
        assert resident_after(500) - before < 1_000_000
    """)
