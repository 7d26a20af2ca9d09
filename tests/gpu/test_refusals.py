"""A schedule that a GPU could not run, or on which its threads would race, is refused."""

import pytest

import tensorsched as ts

SETUP = """
A = ts.placeholder((2048, 96), "float16", name="A")
B = ts.placeholder((96, 64), "float16", name="B")
P = ts.compute(A.shape, lambda i, j: A[i, j] + 1, name="P")
C = ts.ops.matmul(P, B, out_dtype="float32", name="C")
s = ts.Schedule(C)
(i, j), (k,) = s[C].axes, s[C].reduce_axes
"""
TILE = (
    "io, jo, ii, ji = s[C].tile(i, j, 16, 8); ko, ki = s[C].split(k, 16); "
    "s[C].reorder(ko, ii, ji, ki)"
)
AT_STEP = {
    "s[C].bind(i, 'threadIdx.x')": "2,048 threads, and a block has at most 1,024",
    "s[C].bind(j, 'threadIdx.y'); s[C].bind(k, 'threadIdx.x')": "6,144 threads",
    "s[C].bind(k, 'blockIdx.x')": r"race on C\[i, j\](.|\n)*rfactor",
    "s[C].bind(k, 'threadIdx.y')": "Bind it to threadIdx.x",
    "s[C].bind(i, 'blockIdx.x'); s[C].bind(j, 'blockIdx.x')": "loop i is bound to it already",
    "s[C].bind(j, 'thread')": "expected a GPU index: blockIdx.x",
    "s[C].bind(j, 'threadIdx.x'); s[C].split(j, 2)": "it is threadIdx.x",
    "s[P].compute_at(s[C], i); s[P].bind(s[P].axes[1], 'threadIdx.x')": r'store_in\("shared"\)',
    "s[P].bind(s[P].axes[0], 'blockIdx.x'); s[P].compute_at(s[C], i)": "blocks cannot see",
    "s[C].bind(j, 'threadIdx.x'); s[P].compute_at(s[C], k); s[P].store_at(s[C], i)": "overwrite",
    "s[C].store_in('shared')": "it is an output",
    "s[P].pad_rows(1)": "it has none in shared memory",
    "s[P].compute_at(s[C], k); s[P].double_buffer()": "element-wise stage in shared memory",
    "s[P].online_softmax(16)": "not the weights of a softmax",
    "s[C].tensorize(j, 'mma.float16')": "the three innermost loops",
    "s[C].tensorize(i, 'mma.float16')": "up to 16 rows, 8 columns and 16 terms",
    f"{TILE}; s[C].tensorize(ii, 'mma.bfloat16')": "same reduction, operators and types",
    f"{TILE}; s[C].tensorize(ii, 'mma.float16'); s[C].unroll(ki)": "plain ones",
    f"{TILE}; s[C].tensorize(ii, 'mma.float16'); s[P].compute_at(s[C], ii)": "one instruction",
    f"{TILE}; s[C].tensorize(ii, 'mma.float16'); s[C].bind(io, 'threadIdx.x')": "4,096 threads",
}
WHOLE = "s[P].compute_at(s[C], s[C].split(i, 2048)[0])"
AT_BUILD = {
    (f"s[P].store_in('shared'); {WHOLE}", "cuda:sm_90"): (
        "393,216 bytes of shared memory, and cuda:sm_90 gives a block 232,448"
    ),
    (WHOLE, "cuda-sim"): "bytes of local memory, and a thread has 262,144",
    ("s[C].bind(i, 'blockIdx.x')", "cpu"): "C is scheduled for a GPU, and the target is cpu",
}


def after(steps):
    names = {"ts": ts}
    exec(SETUP + steps, names)
    return names


@pytest.mark.parametrize("steps", AT_STEP)
def test_a_step_is_refused_with_its_reason(steps):
    with pytest.raises(ts.ScheduleError, match=AT_STEP[steps]):
        after(steps)


@pytest.mark.parametrize(("steps", "target"), AT_BUILD)
def test_what_depends_on_the_target_is_refused_by_the_build(steps, target):
    x = after(steps)
    with pytest.raises(ts.ScheduleError, match=AT_BUILD[steps, target]):
        ts.build([x["A"], x["B"]], x["C"], schedule=x["s"], target=target)


@pytest.mark.parametrize("name", ["cuda:sm_70", "cuda:", "cuda-sim:1", "cudas"])
def test_an_unknown_gpu_lists_the_known_ones(name):
    x = ts.placeholder(1)
    with pytest.raises(ts.Error, match=r"cuda-sim for the simulator.*:sm_75"):
        ts.build([x], ts.ops.relu(x), target=name)
