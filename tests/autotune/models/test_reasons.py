"""What a profile says of schedules that are slow for a known reason."""

import dataclasses

import pytest

import tensorsched as ts
from autotune.models.reasons import reasons_for
from tensorsched.language.tensor import computation_of
from tensorsched.target import resolve_target

TARGET = dataclasses.replace(resolve_target("cpu:znver3"), threads=4)
X = ts.placeholder((2050, 2048))
P = ts.compute(X.shape, lambda i, j: ts.exp(X[i, j]), name="p")
Y = ts.compute((2048, 2048), lambda i, j: P[i, j] + P[i + 1, j] + P[i + 2, j], name="y")


def fast(s, stage, along=1):
    s[stage].reorder(s[stage].axes[1 - along], s[stage].axes[along])
    s[stage].parallel(s[stage].axes[1 - along])
    s[stage].vectorize(s[stage].axes[along])


def attached(s):
    fast(s, Y)
    s[P].compute_at(s[Y], s[Y].axes[0])
    s[P].vectorize(s[P].axes[1])


def inlined(s):
    s[P].inline()
    fast(s, Y)


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (lambda s: None, "scalar code: p is not vectorized; so it is with y"),
        (lambda s: None, "too few tasks: p runs on 1 of 4 threads"),
        (attached, "recomputation: p is computed 3.0 times over"),
        (inlined, "recomputation: y does 1.7 times the arithmetic, with p inlined into it"),
        (lambda s: (fast(s, P), fast(s, Y)), "where 33.6 MB would do, since p is stored whole"),
        (lambda s: (fast(s, P), fast(s, Y, along=0)), "gathered lanes: y "),
    ],
)
def test_a_slow_schedule_is_explained(schedule, words):
    schedule(s := ts.Schedule(Y))
    assert words in "\n".join(reasons_for(computation_of([X], Y), s, TARGET, {}))
