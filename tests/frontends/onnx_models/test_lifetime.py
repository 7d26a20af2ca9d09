"""A model that is pickled, copied or dropped."""

import copy
import gc
import multiprocessing
import os
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tests.frontends.onnx_models.helpers import floats, parsed

X, W, B = floats(4, 200), floats(200, 300), floats(1)


def saved(tmp_path, how):
    graph = "g (float[n, 200] x) => (float[n, 300] y) { p = MatMul(x, w) y = Add(p, b) }"
    proto, path = parsed(graph, w=W, b=B), tmp_path / "model.onnx"
    if how == "proto":
        return proto
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(proto, path, save_as_external_data=how == "external", **apart)
    return path


@pytest.mark.parametrize("how", ["proto", "file", "external"])
def test_a_pickle_needs_nothing_else(tmp_path, how):
    model = ts.from_onnx(source := saved(tmp_path, how))
    if how == "proto":
        source.Clear()
    for each in tmp_path.iterdir():
        each.unlink()
    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    for each in model, twice, copy.deepcopy(model), copy.copy(model):
        assert (each.inputs, each.outputs) == (model.inputs, model.outputs)
        assert_allclose(each(X), X @ W + B, atol=1e-4)


def test_a_pool_takes_a_model(tmp_path):
    model = ts.from_onnx(saved(tmp_path, "file"))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert_array_equal(pool.map(model, [X, -X]), [model(X), model(-X)])


@pytest.mark.parametrize("how", ["file", "external"])
def test_a_dropped_model_closes_its_files_at_once(tmp_path, how):
    path = saved(tmp_path, how)
    ts.from_onnx(path)(X)
    gc.collect()
    gc.disable()
    try:
        before, model = len(os.listdir("/proc/self/fd")), ts.from_onnx(path)
        assert np.isfinite(model(X[:3])).all()
        assert len(os.listdir("/proc/self/fd")) > before
        del model
        assert len(os.listdir("/proc/self/fd")) == before
    finally:
        gc.enable()
