import dataclasses

import numpy as np
import pytest

import tensorsched as ts
from autotune.cost_model.features import NAMES, features_of, figures_of
from tensorsched.language.tensor import computation_of
from tensorsched.lowering import loop_nests
from tensorsched.schedule import Schedule
from tensorsched.target import resolve_target
from tests.programs import PROGRAMS

TARGET = dataclasses.replace(resolve_target("cpu:x86-64-v3"), threads=4)


def matmul_figures(rows, columns, n=512, parts=None):
    a, b, k = ts.placeholder((n, n)), ts.placeholder((n, n)), ts.reduce_axis(n)
    c = ts.compute((n, n), lambda i, j: ts.sum(a[i, k] * b[k, j], axis=k))
    s = Schedule(c)
    io, jo, ii, ji = s[c].tile(*s[c].axes, rows, columns)
    s[c].reorder(io, jo, *s[c].reduce_axes, ii, ji)
    s[c].unroll(ii)
    s[c].vectorize(ji)
    if parts:
        s[c].parallel(s[c].split(io, parts=parts)[0])
    return figures_of(loop_nests(computation_of([a, b], c), s, TARGET), TARGET)


def test_a_register_tile_shares_its_loads():
    figures, turns = matmul_figures(4, 16), 512**3 / (4 * 16)
    assert set(figures) >= set(NAMES) - {"tasks", "launches", "prefetches"}
    assert (figures["loads"], figures["broadcasts"]) == (2 * turns, 4 * turns)
    assert (figures["hot_lanes"], figures["hot_copies"], figures["hot_turns"]) == (8, 8, 512)
    assert figures["stores"] == 512 * 512 / 8
    assert figures["spills"] == 0 < matmul_figures(8, 32)["spills"]


def test_the_estimate_prefers_a_tile_that_fills_the_registers():
    thin, good, huge = (matmul_figures(*tile)["estimate"] for tile in [(1, 8), (4, 16), (16, 32)])
    assert good < min(thin, huge)


def test_data_that_fits_in_a_cache_comes_in_once():
    assert matmul_figures(4, 16, n=32)["l1_traffic"] == 3 * 32 * 32 * 4
    large = matmul_figures(4, 16)
    assert large["l3_traffic"] == 3 * 512 * 512 * 4 < large["l2_traffic"] <= large["l1_traffic"]


@pytest.mark.parametrize(("parts", "imbalance"), [(None, 4), (2, 2), (8, 1)])
def test_idle_threads_show(parts, imbalance):
    assert matmul_figures(4, 16, parts=parts)["imbalance"] == pytest.approx(imbalance)


@pytest.mark.parametrize("declare", PROGRAMS)
def test_any_program_gives_a_finite_row(declare):
    computation = declare()
    schedule = Schedule([ts.Tensor(array) for array in computation.outputs])
    row = features_of(loop_nests(computation, schedule, TARGET), TARGET)
    assert row.shape == (len(NAMES),) and np.isfinite(row).all()
