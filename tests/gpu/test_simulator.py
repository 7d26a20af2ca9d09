"""The simulator finds planted faults, counts rightly, and runs what a GPU would be given."""

import dataclasses
import hashlib
import re

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import runtime
from tensorsched.codegen.emit import emit
from tensorsched.codegen.gpu.simulated import BASIC_IMPORTS, for_the_host
from tensorsched.ir import index
from tensorsched.ir.expr import Read
from tensorsched.ir.stmt import NOTHING, Barrier, For, Store, map_children, statements_in, when
from tensorsched.ir.walk import rewrite
from tensorsched.language.tensor import computation_of
from tensorsched.lowering import lower_program
from tensorsched.runtime.simulator.machine import machine
from tensorsched.sketch import derive
from tensorsched.target import resolve_target
from tests.gpu.examples import SMALL

SIM = resolve_target("cuda-sim")


def mirror(double_buffer=False):
    """Two blocks of 64 threads each reverse two runs of 64 values, through shared memory."""
    x = ts.placeholder((4, 64), name="x")
    y = ts.compute((4, 64), lambda i, j: x[i, 63 - j], name="y")
    s = ts.Schedule(y)
    blocks, turns = s[y].split(s[y].axes[0], 2)
    s[y].bind(blocks, "blockIdx.x")
    s[y].bind(s[y].axes[1], "threadIdx.x")
    copy = s[s.cache_read(x, scope="shared")]
    copy.compute_at(s[y], turns)
    copy.bind(copy.axes[1], "threadIdx.x")
    if double_buffer:
        copy.double_buffer()
    return lower_program(computation_of([x], y), s, SIM)


def run(program, change=lambda stmt: stmt, arrays=None, edit=str):
    def visit(stmt):
        return change(map_children(stmt, visit))

    emitted = emit(program.map_nests(visit), SIM)
    module = dataclasses.replace(emitted, llvm_ir=edit(emitted.llvm_ir)).compiled(SIM)
    arrays = arrays or [np.arange(256, dtype=np.float32).reshape(4, 64)]
    return runtime.load(module, [], SIM, single=True, source=str)(*arrays)


def barriers_of(program):
    return [x for nest in program.nests for x in statements_in(nest.body) if isinstance(x, Barrier)]


def without(barrier):
    return lambda stmt: NOTHING if stmt is barrier else stmt


def moved(name, shift, places=False):
    """Change the last index of the reads, or the places, in the tensor `name`."""

    def rule(node):
        if not isinstance(node, Read) or node.buffer.name != name:
            return node
        return Read(node.buffer, shift(*node.indices), node.mask)

    def change(stmt):
        if not isinstance(stmt, Store):
            return stmt
        if places:
            return Store(rewrite(stmt.places, rule), stmt.values)
        return Store(stmt.places, rewrite(stmt.values, rule))

    return change


@pytest.mark.parametrize("double_buffer", [False, True])
def test_the_program_is_right_before_a_fault_is_planted(double_buffer):
    assert run(mirror(double_buffer))[3, 0] == 255


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (
            0,
            r"a race: thread 0 writes x.shared\[0, 0\], which thread 63 read with no barrier|"
            r"a race: thread 32 reads x.shared\[0, 31\], which thread 31 wrote with no barrier",
        ),
        (1, r"an unwritten read: thread 0 reads x.shared\[0, 63\] before any thread has written"),
    ],
)
def test_a_barrier_taken_out_is_caught(number, message):
    program = mirror()
    with pytest.raises(ts.DeviceError, match=f"in block 0 of y, ({message})"):
        run(program, without(barriers_of(program)[number]))


@pytest.mark.parametrize("name", ["matmul", "float16", "transpose"])
def test_no_barrier_of_a_derived_schedule_can_go_unnoticed(name):
    inputs, output = SMALL[name].declare()
    program = lower_program(computation_of(inputs, output), derive(output, SIM)[0], SIM)
    assert barriers_of(program)
    for barrier in barriers_of(program):
        with pytest.raises(ts.DeviceError, match=r"\.shared\["):
            run(program, without(barrier), SMALL[name].arrays())


def test_a_copy_that_is_not_waited_for_is_caught():
    with pytest.raises(
        ts.DeviceError, match=r"reads x.shared\[0, 0, 63\] while thread 63 is still"
    ):
        run(
            mirror(True),
            edit=lambda text: text.replace("call void @llvm.nvvm.cp.async.wait.group(i32 0)", ""),
        )


@pytest.mark.parametrize("threads", [5, 32], ids=["within a warp", "between warps"])
def test_a_divergent_barrier_is_caught(threads):
    program = mirror()
    thread = next(
        x.var
        for x in statements_in(program.nests[0].body)
        if isinstance(x, For) and x.kind == "threads"
    )
    barrier = barriers_of(program)[0]
    with pytest.raises(
        ts.DeviceError, match=f"diverge: thread {threads} waits at a barrier for x.shared"
    ):
        run(program, lambda x: when(index.less(thread, threads), x) if x is barrier else x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            moved("x", lambda i, j: (i, index.add(j, 1))),
            r"thread 63 reads x\[4, 0\], outside its shape \(4, 64\)",
        ),
        (
            moved("x.shared", lambda i, j: (i, index.sub(j, 1))),
            r"thread 63 reads x.shared\[-1, 63\], outside",
        ),
        (
            moved("y", lambda i, j: (i, index.floordiv(j, 2)), True),
            r"thread 1 writes y\[0, 0\], which thread 0 wrote",
        ),
        (
            moved("y", lambda i, j: (index.mod(i, 2), j), True),
            r"writes y\[0, 0\], which another block wrote",
        ),
        (
            moved("y", lambda i, j: (index.mul(index.floordiv(i, 2), 2), j), True),
            r"no thread of y writes y\[1, 0\]",
        ),
    ],
)
def test_a_stray_access_is_caught(change, message):
    with pytest.raises(ts.DeviceError, match=message):
        run(mirror(), change)


@pytest.mark.parametrize(("padding", "conflicts"), [(0, 32 * 31), (1, 0), (2, 32)])
def test_bank_conflicts_are_counted(padding, conflicts):
    x = ts.placeholder((32, 32))
    y = ts.ops.transpose(x)
    s = ts.Schedule(y)
    block, rows = s[y].split(s[y].axes[0], 32)
    copy = s[s.cache_read(x, scope="shared")]
    copy.compute_at(s[y], block)
    for stage, outer in ((s[y], rows), (copy, copy.axes[0])):
        stage.bind(outer, "threadIdx.y")
        stage.bind(stage.axes[1], "threadIdx.x")
    if padding:
        copy.pad_rows(padding)
    (traffic,) = ts.build([x], y, schedule=s, target="cuda-sim").traffic(np.zeros((32, 32), "f"))
    assert (traffic.bank_conflicts, traffic.sectors, traffic.sector_use) == (conflicts, 256, 1)


def test_sectors_are_counted():
    x = ts.placeholder(8 * 3200)
    y = ts.compute(3200, lambda i: x[8 * i])
    s = ts.Schedule(y)
    for axis, name in zip(s[y].split(s[y].axes[0], 32), ("blockIdx.x", "threadIdx.x"), strict=True):
        s[y].bind(axis, name)
    (traffic,) = ts.build([x], y, schedule=s, target="cuda-sim").traffic(np.zeros(x.shape, "f"))
    assert (traffic.sectors, traffic.sector_use) == (100 * (32 + 4), 256 / (36 * 32))


@pytest.mark.parametrize("name", ["bfloat16", "conv", "softmax", "attention"])
def test_the_simulator_runs_the_gpus_code_with_nothing_but_the_hook_added(name):
    inputs, output = SMALL[name].declare()
    real, simulated = (
        emit(lower_program(computation_of(inputs, output), derive(output, each)[0], each), each)
        for each in (resolve_target("cuda:sm_80"), SIM)
    )
    hook = re.compile(r"\n  call void @ts_(access|meet)\(.*")
    assert hook.search(simulated.llvm_ir) and hook.sub("", simulated.llvm_ir) == real.llvm_ir
    launches = [dataclasses.replace(each, sites=()) for each in simulated.launches.run]
    assert launches == list(real.launches.run)
    # For the host, only names change: of address spaces, the calling convention and intrinsics.
    host = for_the_host(simulated.llvm_ir, simulated.launches).splitlines()
    for theirs, ours in zip(simulated.llvm_ir.splitlines(), host, strict=False):
        plain = re.sub(r" addrspace\(\d\)", "", theirs).replace("ptx_kernel", "internal")
        assert ours == plain.replace("@llvm.nvvm.", "@sim.")


def test_what_earlier_exports_call_is_still_there_and_hashes_as_it_did():
    digest = hashlib.sha256(repr(BASIC_IMPORTS).encode()).hexdigest()
    assert digest == "d4b97c525ea624e9ce1a35ca7c14bef6c80ab44f768017a3b34851a405a55bb2"
    assert BASIC_IMPORTS.keys() <= machine().imports.keys()
