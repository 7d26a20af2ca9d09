"""`tensorize`, with the built-in instructions and with a user's own."""

import pytest

import tensorsched as ts
from tensorsched.builder import emitted_for
from tensorsched.language.tensor import computation_of
from tensorsched.schedule.custom_instruction import runs_on
from tensorsched.schedule.instruction_set import built_in
from tensorsched.target import resolve_target
from tests.schedule.examples import assert_nest, assert_right, scheduled

DISTANCE = """
    %d = sub <8 x i32> %x0, %x1
    %a = call <8 x i32> @llvm.abs.v8i32(<8 x i32> %d, i1 false)
    %even = shufflevector <8 x i32> %a, <8 x i32> poison, <4 x i32> <i32 0, i32 2, i32 4, i32 6>
    %odd = shufflevector <8 x i32> %a, <8 x i32> poison, <4 x i32> <i32 1, i32 3, i32 5, i32 7>
    %pairs = add <4 x i32> %even, %odd
    %r = add <4 x i32> %total, %pairs
    ret <4 x i32> %r
"""


def tensorized(x, instruction):
    stage = x.s[x.C]
    _, j, k = stage.loops
    _, _, ji, _ = stage.tile(j, k, instruction.lanes, instruction.group)
    stage.tensorize(ji, instruction)
    return x


def product(instruction):
    """Ragged in both of the instruction's loops, with the operands the other way round."""
    _, left, right, _ = instruction.name.split(".")
    A, B = ts.placeholder((3, 23), right, name="A"), ts.placeholder((23, 21), left, name="B")
    k, total = ts.reduce_axis(23), "float32" if "float" in left else "int32"
    # The widest weights with which an instruction that saturates is still exact.
    most = 64 // (instruction.group // 4) if "pmaddubsw" in instruction.name else None

    def element(i, j):
        a = ts.minimum(ts.maximum(A[i, k], -most), most) if most else A[i, k]
        return ts.sum(a.astype(total) * B[k, j].astype(total), axis=k)

    C = ts.compute((3, 21), element, name="C")
    return tensorized(scheduled([A, B], C), instruction)


@pytest.mark.parametrize("name", built_in())
def test_a_built_in_instruction_is_right_here_whether_or_not_the_chip_has_it(name):
    assert_right(product(built_in()[name]))


@pytest.mark.parametrize("name", built_in())
def test_a_built_in_instruction_is_selected_on_a_chip_that_has_it(name):
    instruction, chips = built_in()[name], ("x86-64", "haswell", "znver5", "neoverse-v1")
    target = next(t for t in (resolve_target(f"cpu:{c}") for c in chips) if runs_on(instruction, t))
    x = product(instruction)
    assembly = ts.build(x.inputs, x.C, schedule=x.s, target=target.name).source("asm")
    # With VNNI, LLVM joins pmaddwd and the addition after it.
    assert name.split(".")[0].split("_")[0] in assembly.replace("vpdpwssd", "pmaddwd")


def test_the_two_loops_must_stay_innermost():
    x = product(built_in()["sdot.int8.int8.4"])
    *_, ko, _, ki = x.s[x.C].loops
    with pytest.raises(ts.ScheduleError, match="stay innermost"):
        x.s[x.C].reorder(ki, ko)


def distance_instruction(llvm=DISTANCE, name="distance", **options):
    a, b = (ts.placeholder((4, 2), "int32", name=each) for each in "ab")
    r = ts.reduce_axis(2)
    meaning = ts.compute(4, lambda n: ts.sum(abs(a[n, r] - b[n, r]), r))
    return ts.instruction([a, b], meaning, name=name, llvm=llvm, **options)


def distances(reduce=ts.sum):
    A, B = ts.placeholder((3, 7), "int32", name="A"), ts.placeholder((6, 7), "int32", name="B")
    k = ts.reduce_axis(7)
    C = ts.compute((3, 6), lambda i, j: reduce(abs(A[i, k] * 3 - B[j, k]), k), name="C")
    return scheduled([A, B], C)


def test_a_users_own_instruction():
    assert_nest(
        tensorized(distances(), distance_instruction()),
        """
        for i in range(3):
          for jo in range(2):
            for ko in range(4):
              for ki in unrolled(2):
                for ji in vectorized(4):
                  C[i, j] = C[i, j] + abs(A[i, k] * 3 - B[j, k])  # distance
        """,
    )


def test_its_code_is_what_runs_unless_the_target_lacks_a_feature():
    assert_right(tensorized(distances(), distance_instruction()))
    idle = "ret <4 x i32> %total"
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_right(tensorized(distances(), distance_instruction(idle)))
    assert_right(tensorized(distances(), distance_instruction(idle, features=["neon", "sse2"])))


def test_any_name_will_do():
    assert_right(tensorized(distances(), distance_instruction(name='@"a b\\\n名')))


def test_the_stage_must_reduce_in_the_same_way():
    with pytest.raises(ts.ScheduleError, match="must have the same reduction"):
        tensorized(distances(ts.max), distance_instruction())


def test_a_bad_definition_is_explained():
    a, r = ts.placeholder((4, 2)), ts.reduce_axis(2)
    for element in (
        lambda n: a[n, 0],
        lambda n: ts.sum(a[3 - n, r], r),
        lambda n: ts.sum(a[n, r], r) + 1,
    ):
        with pytest.raises(ts.ComputeError, match="must be one plain reduction"):
            ts.instruction([a], ts.compute(4, element), name="bad", llvm="")
    with pytest.raises(ts.ComputeError, match="built-in instruction"):
        distance_instruction(name="sdot.int8.int8.4")
    with pytest.raises(ts.ComputeError, match=r"(?s)<8 x i32> %x1\) \{.*undefined value"):
        distance_instruction("ret <4 x i32> %sum")


def test_a_wide_operand_that_is_masked_off_reads_no_further_than_the_zeros():
    a, r = ts.placeholder((64, 16), "int8"), ts.reduce_axis(16)
    total = ts.compute(64, lambda n: ts.sum(a[n, r].astype("int32"), r))
    wide = ts.instruction([a], total, name="wide", llvm="ret <64 x i32> %total")
    x = ts.placeholder((2, 64, 16), "int64")

    def element(i, n):
        # Too many conditions for each outcome to get code of its own.
        guarded = sum(ts.where(i % m > m - 3, x[i % m - m + 2, n, r], m) for m in range(3, 9))
        return ts.sum(guarded.astype("int8").astype("int32"), r)

    y = ts.compute((99, 64), element)
    s = ts.Schedule(y)
    _, _, lanes, _ = s[y].tile(*s[y].loops[1:], 64, 16)
    s[y].tensorize(lanes, wide)
    text = emitted_for(computation_of([x], y), s, resolve_target("cpu")).llvm_ir
    assert "@instruction" in text and "call <1024 x i64> @llvm.masked.load" in text
    assert text.count("@zeros") == 1  # its definition, of half this operand's size
