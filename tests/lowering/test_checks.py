"""The checked build finds what a faulty compiler would do, and nothing else."""

from dataclasses import replace

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.ir.expr import TRUE
from tensorsched.ir.index import as_index
from tensorsched.lowering.loops import LoopBuilder
from tensorsched.lowering.nest import NestLayout
from tests.fuzz.check import PAIRS, check


def copy_in_tiles():
    x = ts.placeholder((2, 7), name="x")
    y = ts.compute((2, 7), lambda i, j: x[i, j], name="y")
    s = ts.Schedule(y)
    s[y].vectorize(s[y].split(s[y].axes[1], 4)[1])
    return x, y, s


def dot_products_in_pairs(rows, depth):
    a, k = ts.placeholder((rows, depth), name="a"), ts.reduce_axis(depth)
    b = ts.placeholder((rows, depth), name="b")
    c = ts.compute(rows, lambda i: ts.sum(a[i, k] * b[i, k], axis=k))
    s = ts.Schedule(c)
    _, _, lanes, _ = s[c].tile(*s[c].loops, 4, 2)
    s[c].tensorize(lanes, PAIRS)
    return a, b, c, s


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Faulty code must not be found by another test."""
    monkeypatch.setenv("TENSORSCHED_CACHE_DIR", str(tmp_path))


@pytest.fixture
def no_masks(own_cache, monkeypatch):
    element = NestLayout.element
    monkeypatch.setattr(
        NestLayout, "element", lambda self, array, at, mask: element(self, array, at, TRUE)
    )


def test_an_access_past_the_end_is_reported_by_tensor_and_index(no_masks):
    x, y, s = copy_in_tiles()
    with pytest.raises(IndexError, match=r"index 7 is out of range for axis 1 of [xy], .* size 7"):
        ts.build([x], y, schedule=s, checked=True)(np.zeros((2, 7), "float32"))


def test_an_element_that_is_never_written_comes_out_as_nan(own_cache, monkeypatch):
    x, y, s = copy_in_tiles()
    plain_loops = LoopBuilder.plain_loops

    def skipping_tiles(self, loops, body):
        made = plain_loops(self, loops, body)
        return replace(made, start=as_index(1)) if loops[0].name == "jo" else made

    monkeypatch.setattr(LoopBuilder, "plain_loops", skipping_tiles)
    out = np.zeros((2, 7), "float32")
    ts.build([x], y, schedule=s, checked=True)(np.ones_like(out), out=out)
    assert np.isnan(out[:, :4]).all() and (out[:, 4:] == 1).all()


@pytest.mark.parametrize(("rows", "depth"), [(8, 6), (7, 5)])
def test_an_instructions_operands_pass_their_checks(rows, depth):
    a, b, c, s = dot_products_in_pairs(rows, depth)
    assert "instruction" in check([(a, 7), (b, 7)], [c], s, checked=True)
