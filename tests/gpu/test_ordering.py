"""Each barrier, fence and wait of the fast kernels is needed, and the simulator misses none."""

import dataclasses
import re

import pytest

import tensorsched as ts
from tensorsched import runtime
from tensorsched.codegen import emit, native
from tensorsched.language.tensor import computation_of
from tensorsched.lowering import lower_program
from tensorsched.target import resolve_target
from tests.gpu.products import arrays_for, attention, derived, matmul

TARGET = "cuda-sim:sm_90"
_TILE = {"rows": 128, "columns": 64, "buffers": 3, "depth": 32}
KERNELS = {
    "mma": (matmul(32, 32, 256, result="float16"), {"buffers": 3}),
    "wgmma": (matmul(128, 64, 160), _TILE | {"hopper": 1}),
    "bulk copies": (matmul(128, 64, 160), _TILE | {"hopper": 2}),
    "attention": (attention(128, 16), {"hopper": 1, "keys": 32, "wide_stores": 0}),
}
ORDERING = re.compile(
    r"barrier\.cta|cp\.async\.(wait|commit)|\"(fence|wgmma\.(fence|commit|wait))|mbarrier"
)


def mutants(name, edit):
    """What is reported, if anything, when each ordering instruction in turn is edited."""
    (inputs, output), knobs = KERNELS[name]
    target, schedule = resolve_target(TARGET), derived(output, TARGET, **knobs)
    emitted = emit.emit(lower_program(computation_of(inputs, output), schedule, target), target)
    lines = emitted.llvm_ir.splitlines()
    for n, line in enumerate(lines):
        if ORDERING.search(line) and (edited := edit(line)) != line:
            text = "\n".join([*lines[:n], edited, *lines[n + 1 :]])
            module = dataclasses.replace(emitted, llvm_ir=text).compiled(target)
            try:
                runtime.load(module, [], target, single=True, source=str)(*arrays_for(inputs))
                yield line, ""
            except ts.DeviceError as error:
                yield line, str(error)


@pytest.fixture(autouse=True)
def unoptimized(monkeypatch):
    monkeypatch.setattr(emit, "compile_object", native.compile_as_written)


@pytest.mark.parametrize(
    ("name", "reports"),
    [
        ("mma", ["is still copying to it", "with no barrier between"]),
        pytest.param(
            "wgmma",
            [
                "while a thread is still copying to it",
                "with no fence before the barrier",
                "with no fence for its registers",
                "while a wgmma is still reading it",
                "reads its totals while a wgmma is in flight",
            ],
            marks=pytest.mark.long,
        ),
        (
            "bulk copies",
            [
                "an mbarrier that is not initialised",
                "would wait for ever",
                "while the copy engine is still copying to it",
                "writes what may still be read",
            ],
        ),
        pytest.param("attention", ["reads its totals while a wgmma"], marks=pytest.mark.long),
    ],
)
def test_any_one_taken_out_is_caught(name, reports):
    found = list(mutants(name, lambda line: ""))
    # The fence and the barrier after the queries' copy are repeated by the first step's.
    assert sum(not report for _, report in found) == (2 if name == "attention" else 0)
    for wanted in reports:
        assert any(wanted in report for _, report in found), wanted


@pytest.mark.parametrize("name", ["mma", "wgmma"])
def test_a_wait_that_leaves_one_more_group_in_flight_is_caught(name):
    def lax(line):
        return re.sub(
            r"(wait.group\D+(?:32 )?)(\d)(?=[;)])", lambda x: f"{x[1]}{int(x[2]) + 1}", line
        )

    found = list(mutants(name, lax))
    assert found and all("a race" in report for _, report in found)
