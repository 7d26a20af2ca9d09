import dataclasses
import pickle
import resource
import threading

import numpy as np
import pytest

from tensorsched.codegen.module import Parameter
from tests.runtime.modules import (
    SIGNATURE,
    buffer,
    copier,
    inspector,
    kernel,
    memory,
    module,
    run_script,
)

ROW = np.zeros(4, "float32")


@pytest.mark.parametrize("size", [0, 1, 1000, 10_000, 600_000])
def test_fresh_outputs_are_ordinary_aligned_arrays(size):
    values = np.arange(size, dtype="float32")
    copy = kernel(copier((size,)))
    result, other = copy(values), copy(values)
    del copy
    assert type(result) is np.ndarray and result.base is None
    assert result.flags.writeable and result.flags.owndata and result.ctypes.data % 64 == 0
    result += 1
    result.resize(2 * size + 1, refcheck=False)
    np.testing.assert_array_equal(result, np.append(values + 1, np.zeros(size + 1)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(other)), values)
    other.__setstate__(ROW.__reduce__()[2])
    np.testing.assert_array_equal(other, ROW)


def test_recycled_blocks_are_never_shared():
    random = np.random.default_rng(0)
    copies = {size: kernel(copier((size,))) for size in (9_000, 10_000, 12_000, 40_000)}
    alive = []
    for round_ in range(6):
        for size in random.choice(list(copies), 100):
            alive.append(
                (len(alive) + round_, copies[size](np.full(size, len(alive) + round_, "f")))
            )
        assert all((array == mark).all() for mark, array in alive)
        random.shuffle(alive)
        del alive[20:]


def test_a_steady_loop_has_no_page_faults():
    size = 9 << 20  # Past the size that malloc itself would ever keep.
    fill = "call void @llvm.memset.p0.i64(ptr %{}, i8 1, i64 " + str(4 * size) + ", i1 false)"
    touch = kernel(
        module(
            f"""define i64 @ts_run{SIGNATURE} {{
              {buffer("y", 0)} {fill.format("y")} {fill.format("arena")} ret i64 0
            }}""",
            outputs=(Parameter("y", (size,), "int32"),),
            arena_bytes=4 * size,
        )
    )
    faults = []
    for _ in range(8):
        result = touch()
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
    assert result[-1] == 0x01010101
    assert faults[-1] - faults[3] < 10


def test_hundreds_of_results_are_recycled():
    nothing = module(f"define i64 @ts_run{SIGNATURE} {{ ret i64 0 }}")
    many = kernel(dataclasses.replace(nothing, outputs=(Parameter("y", (200_000,), "int8"),) * 200))
    assert not any(each.fill(7) for each in many())
    assert all(each[-1] == 7 for each in many())


def test_spare_memory_is_bounded():
    nothing = module(f"define i64 @ts_run{SIGNATURE} {{ ret i64 0 }}")
    big = kernel(dataclasses.replace(nothing, outputs=(Parameter("y", (100 << 20,), "int8"),) * 12))
    before = memory()[0]
    big()
    assert memory()[0] - before < 600 << 20


@pytest.mark.parametrize("size", [1, 100, 100_000, 3_000_000])
def test_arenas_are_aligned(size):
    arena = kernel(inspector(thread_bytes=size))(ROW)[2]
    assert arena and arena % 64 == 0


def test_callers_run_at_once_with_an_arena_each():
    # Each call waits inside the kernel for the other, which it could not do holding the GIL.
    meet = kernel(
        module(
            f"""@arrived = internal global i64 0
            define i64 @ts_run{SIGNATURE} {{
              {buffer("y", 0)}
              store ptr %arena, ptr %y
              atomicrmw add ptr @arrived, i64 1 seq_cst
              br label %wait
            wait:
              %arrived = load atomic i64, ptr @arrived seq_cst, align 8
              %odd = trunc i64 %arrived to i1
              br i1 %odd, label %wait, label %done
            done:
              ret i64 0
            }}""",
            outputs=(Parameter("y", (), "int64"),),
            arena_bytes=1 << 20,
        )
    )
    for _ in range(2):
        theirs = np.zeros((), "int64")
        thread = threading.Thread(target=meet, kwargs={"out": theirs})
        thread.start()
        ours = meet()
        thread.join()
        assert abs(ours - theirs) >= 1 << 20


def test_failing_to_allocate():
    huge = Parameter("huge", (1 << 60,), "int8")
    inspect = inspector()
    for fields in {"arena_bytes": 1 << 70}, {"outputs": (*inspect.outputs, huge)}:
        with pytest.raises(MemoryError, match="bytes"):
            kernel(dataclasses.replace(inspect, **fields))(ROW)


def test_outputs_outlive_the_runtime_at_exit():
    run_script("""
        import sys
        import numpy as np
        from tests.runtime.modules import copier, kernel

        sys.kept = np.kept = kernel(copier((100_000,)))(np.zeros(100_000, "float32"))
    """)
