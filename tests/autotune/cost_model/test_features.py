import dataclasses

import numpy as np
import pytest

import tensorsched as ts
from autotune.cost_model.features import COSTS, TRAITS, cycles_of, features_of, figures_of
from tensorsched.language.tensor import computation_of
from tensorsched.lowering import loop_nests
from tensorsched.schedule import Schedule
from tensorsched.target import resolve_target
from tests.programs import PROGRAMS

TARGET = dataclasses.replace(resolve_target("cpu:x86-64-v3"), threads=4)


def figures(inputs, output, schedule, stage=0):
    return figures_of(loop_nests(computation_of(inputs, output), schedule, TARGET), TARGET)[stage]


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
    return figures([a, b], c, s)


def map_figures(body, rows=1):
    x = ts.placeholder((1024, 1024))
    y = ts.compute((64, 128), lambda i, j: body(x, i, j))
    s = Schedule(y)
    _, _, ii, ji = s[y].tile(*s[y].axes, rows, 8)
    s[y].unroll(ii)
    s[y].vectorize(ji)
    return figures([x], y, s)


VECTORS = 64 * 128 // 8


def test_a_register_tile_shares_its_loads():
    found, turns = matmul_figures(4, 16), 512**3 / (4 * 16)
    assert (found["loads"], found["broadcasts"]) == (2 * turns, 4 * turns)
    assert (found["lanes"], found["copies"], found["inner_turns"]) == (8, 8, 512)
    assert found["stores"] == 512 * 512 / 8
    assert found["spills"] == 0 < matmul_figures(8, 32)["spills"]


def test_rows_that_share_many_values_spill():
    def box(x, i, j):
        return sum(x[i + m, j + n] * (5 * m + n) for m in range(5) for n in range(5))

    assert map_figures(box)["shared_spills"] == 0 < map_figures(box, rows=4)["shared_spills"]


def test_each_unrolled_row_has_gathers_of_its_own():
    def looked_up(x, i, j):
        return x[x[i, j].astype("uint8"), 0]

    assert map_figures(looked_up, rows=4)["gathers"] == map_figures(looked_up)["gathers"] > 0


def test_one_channel_brings_its_pixels_into_the_cache_once():
    image = ts.placeholder((2048, 2048, 4), "uint8")
    alpha = ts.compute((2048, 2048), lambda y, x: image[y, x, 3])
    assert figures([image], alpha, Schedule(alpha))["l2_traffic"] == 5 * 2048 * 2048


def test_the_first_guess_prefers_a_tile_that_fills_the_registers():
    thin, good, huge = (cycles_of(matmul_figures(*x, n=48)) for x in [(1, 8), (4, 16), (16, 48)])
    assert good < min(thin, huge)


def test_data_that_fits_in_a_cache_stays_there():
    assert matmul_figures(4, 16, n=32)["l1_traffic"] == 0
    large = matmul_figures(4, 16)
    assert large["l3_traffic"] == 0 < 3 * 512 * 512 * 4 < large["l2_traffic"] <= large["l1_traffic"]


@pytest.mark.parametrize(("parts", "imbalance"), [(None, 4), (2, 2), (8, 1)])
def test_idle_threads_show(parts, imbalance):
    assert matmul_figures(4, 16, parts=parts)["imbalance"] == pytest.approx(imbalance)


def test_the_unrolled_rows_of_a_stencil_share_their_loads():
    def body(x, i, j):
        return x[i, j] + x[i + 1, j] + x[i + 2, j]

    assert map_figures(body)["loads"] == 3 * VECTORS
    assert map_figures(body, rows=4)["loads"] == 6 / 4 * VECTORS


def test_a_clamp_costs_only_in_the_edge_tiles():
    found = map_figures(lambda x, i, j: x[i, ts.maximum(j - 1, 0)])
    assert (found["loads"], found["gathers"], found["edge_loads"]) == (VECTORS, 0, 64)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (lambda x, i, j: x[i, 3 * j], "shuffles"),
        (lambda x, i, j: x[i, j // 2], "shuffles"),
        (lambda x, i, j: x[j, i], "gathers"),
    ],
)
def test_small_strides_are_shuffles_and_large_ones_gathers(body, kind):
    found = map_figures(body)
    assert [name for name in ("shuffles", "gathers") if found[name]] == [kind]


@pytest.mark.parametrize(("slides", "rows"), [(False, 3 * 64), (True, 66)])
def test_a_sliding_window_computes_each_row_once(slides, rows):
    x = ts.placeholder((66, 128))
    p = ts.compute(x.shape, lambda i, j: x[i, j] * 2)
    y = ts.compute((64, 128), lambda i, j: p[i, j] + p[i + 1, j] + p[i + 2, j])
    s = Schedule(y)
    outer, inner = s[y].split(s[y].axes[0], 64)
    s[p].compute_at(s[y], inner)
    if slides:
        s[p].store_at(s[y], outer)
    assert figures([x], y, s)["points"] == pytest.approx(rows * 128)


@pytest.mark.parametrize("declare", PROGRAMS)
def test_any_program_gives_finite_features(declare):
    computation = declare()
    schedule = Schedule([ts.Tensor(array) for array in computation.outputs])
    found = features_of(loop_nests(computation, schedule, TARGET), TARGET)
    table = np.hstack([found.counts, found.traits])
    assert table.shape[1] == len(COSTS) + len(TRAITS)
    assert np.isfinite(table).all() and (table >= 0).all()
