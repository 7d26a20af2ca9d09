"""Inputs that have gone wrong in other compilers' GPU code."""

import re

import numpy as np
import pytest

import autotune
import tensorsched as ts
from tensorsched.codegen.emit import emit
from tensorsched.language.tensor import computation_of
from tensorsched.lowering import lower_program
from tensorsched.sketch import derive
from tensorsched.target import resolve_target


def run(inputs, output, *arrays):
    return ts.build(inputs, output, target="cuda-sim")(*arrays)


def test_an_empty_tensor_launches_nothing_and_an_empty_sum_is_zero():
    x, k = ts.placeholder((0, 10)), ts.reduce_axis(0)
    empty, kernel = np.empty((0, 10), np.float32), ts.build([x], ts.ops.relu(x), target="cuda-sim")
    assert kernel(empty).shape == (0, 10) and kernel.traffic(empty) == []
    assert run([x], ts.compute(10, lambda j: ts.sum(x[k, j], axis=k)), empty).tolist() == [0] * 10


def test_a_long_sum_is_exact():
    k, one = ts.reduce_axis(2**25), ts.placeholder(())
    assert run([one], ts.compute((), lambda: ts.sum(one[()], axis=k)), 1.0) == 2**25


def test_nan_passes_through_a_team_of_threads():
    x, k = ts.placeholder((2, 3000)), ts.reduce_axis(3000)
    outputs = [ts.compute(2, lambda i, f=f: f(x[i, k], axis=k)) for f in (ts.max, ts.argmax)]
    array = np.full((2, 3000), -np.inf, np.float32)
    array[1, [1700, 2900]] = np.nan
    greatest, where = run([x], outputs, array)
    np.testing.assert_array_equal(greatest, [-np.inf, np.nan])
    assert where.tolist() == [0, 1700]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_remainder_of_floats_is_exact(dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    values = np.array([0, -0.0, 0.1, -3, 7, 1e30, -1e-30, 3 * tiny, tiny, np.inf, np.nan], dtype)
    x = ts.placeholder(len(values), dtype)
    got = run([x], ts.compute(x.shape * 2, lambda i, j: x[i] % x[j]), values)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, values[:, None] % values)


def test_a_gather_wraps_once_and_then_raises():
    table, at = ts.placeholder(5, name="table"), ts.placeholder(1, "int64")
    kernel = ts.build([table, at], ts.compute(1, lambda i: table[at[i]]), target="cuda-sim")
    assert kernel(np.arange(5, dtype=np.float32), np.array([-1])) == 4
    with pytest.raises(IndexError, match="index 7 is out of range for axis 0 of table"):
        kernel(np.arange(5, dtype=np.float32), np.array([7]))


@pytest.mark.parametrize(("rows", "width"), [(500, "i32"), (522, "i64")])
def test_an_address_takes_64_bits_only_past_two_to_the_31_elements(rows, width):
    row, target = ts.placeholder(2**22, "int8"), resolve_target("cuda:sm_80")
    output = ts.compute((rows, 2**22), lambda i, j: row[j])
    program = lower_program(computation_of([row], output), derive(output, target)[0], target)
    emitted = emit(program, target)
    number = emitted.launches.run[0].slots.index(1)
    assert set(re.findall(rf"%buffer{number}, (i\d+) %", emitted.llvm_ir)) == {width}


def test_the_simulator_is_never_timed(tmp_path):
    x = ts.placeholder(8)
    with pytest.raises(ts.Error, match="the simulator's time says nothing"):
        autotune.tune([x], ts.ops.relu(x), target="cuda-sim", log=tmp_path / "log.jsonl")
    assert not list(tmp_path.iterdir())
