"""Models on disk: weights read in place, external data, and files that are not right."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorsched as ts
from tensorsched.runtime import mapped
from tensorsched.runtime.mapped import mapping_of
from tests.frontends.onnx_models.helpers import evaluated, floats, parsed

W, B = floats(64, 48), floats(48)
LAYER = "g (float[n, 64] x) => (float[n, 48] y) { y = Gemm(x, w, b) }"


def saved(folder, location=None):
    path = folder / "model.onnx"
    external = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(parsed(LAYER, w=W, b=B), path, **external if location else {})
    return path


def edited(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def assert_is_the_layer(model, rows=3):
    x = floats(rows, 64)
    np.testing.assert_allclose(model(x), x @ W + B, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("location", [None, "weights.bin"])
def test_every_shape_reads_one_mapped_array(tmp_path, location):
    model = ts.from_onnx(saved(tmp_path, location))
    graphs = [model.graph(floats(rows, 64))._traced for rows in (1, 3)]
    first, second = (next(x.data for x in graph.constants if x.name == "w") for graph in graphs)
    assert first is second
    assert mapping_of(first) is not None
    assert_is_the_layer(model)


@pytest.mark.parametrize("place", ["initializer", "float_data", "constant", "subgraph"])
def test_a_large_tensor_is_not_copied(tmp_path, place):
    table = floats(1024, 1024)
    tensor = numpy_helper.from_array(table, "t")
    model = parsed("g (int64[2] i) => (float[2, 1024] y) { y = Gather(t, i) }")
    if place == "float_data":
        tensor = helper.make_tensor("t", tensor.data_type, table.shape, table.ravel())
    if place == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["t"], value=tensor))
    elif place == "subgraph":
        body = helper.make_graph([], "b", [], [helper.make_empty_tensor_value_info("u")], [tensor])
        body.initializer[0].name = "u"
        model.graph.node.insert(
            0, helper.make_node("If", ["c"], ["t"], then_branch=body, else_branch=body)
        )
        model.graph.initializer.append(numpy_helper.from_array(np.array(True), "c"))
    else:
        model.graph.initializer.append(tensor)
    onnx.save(model, tmp_path / "m.onnx")
    ts.from_onnx(model)  # so that what is imported does not count
    tracemalloc.start()
    opened = ts.from_onnx(tmp_path / "m.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes / 10
    np.testing.assert_array_equal(opened(np.array([5, -1])), table[[5, -1]])


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float64"]
)
def test_elements_stored_as_numbers(dtype):
    values = np.array([-3, 0, 1, 100]).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    model = parsed("g () => (y) { y = Identity(t) }")
    model.graph.initializer.append(helper.make_tensor("t", code, [4], values.tolist()))
    np.testing.assert_array_equal(evaluated(ts.from_onnx(model))[0], values, strict=True)


def test_a_usual_model_does_not_import_the_onnx_package(tmp_path):
    script = f"""
import sys, numpy, tensorsched
model = tensorsched.from_onnx({str(saved(tmp_path))!r})
model(numpy.ones((1, 64), "float32"))
assert not {{"onnx", "ml_dtypes"}} & set(sys.modules)
import onnx
tensorsched.from_onnx(onnx.load({str(tmp_path / "model.onnx")!r}))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(ts.__file__).parents[1])


def test_a_file_for_each_of_many_tensors(tmp_path):
    weights = {f"w{n}": np.full(100, n, "float32") for n in range(300)}
    model = parsed(f"g () => (float[100] y) {{ y = Sum({', '.join(weights)}) }}", **weights)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    assert (evaluated(ts.from_onnx(tmp_path / "m.onnx"))[0] == sum(range(300))).all()


def test_links_of_a_download_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(saved(blobs, "data").rename(blobs / "1"))
    (snapshot / "data").symlink_to((blobs / "data").rename(blobs / "2"))
    assert_is_the_layer(ts.from_onnx(snapshot / "model.onnx"))


def test_a_folder_written_with_a_backslash(tmp_path):
    (tmp_path / "parts").mkdir()
    assert_is_the_layer(ts.from_onnx(edited(saved(tmp_path, "parts/w"), location="parts\\w")))


def test_a_file_that_is_deleted_still_serves(tmp_path):
    model = ts.from_onnx(path := saved(tmp_path))
    path.unlink()
    assert_is_the_layer(model)


@pytest.mark.parametrize("location", [None, "data"])
def test_files_that_are_overwritten_during_calls_and_compilations(tmp_path, location):
    graph = "g (int64[n] i) => (float[n, 48] y) { rows = Gather(t, i)  y = Gemm(rows, w, b) }"
    table, external = floats(60_000, 64), {"save_as_external_data": True, "location": location}
    for folder, factor in (("live", 1), ("new", 2)):
        (tmp_path / folder).mkdir()
        proto = parsed(graph, t=table * factor, w=W * factor, b=B)
        onnx.save(proto, tmp_path / folder / "model.onnx", **external if location else {})
    model = ts.from_onnx(tmp_path / "live/model.onnx")
    has_copied, is_done = threading.Event(), threading.Event()

    def overwrite():
        while not is_done.wait(0.01):
            for file in (tmp_path / "new").iterdir():
                shutil.copyfile(file, tmp_path / "live" / file.name)  # in place, as cp does
            has_copied.set()

    model(np.arange(500))
    (writer := threading.Thread(target=overwrite)).start()
    try:
        assert has_copied.wait(60)
        for count in [500] * 200 + [7]:
            rows = np.random.default_rng(count).integers(len(table), size=count)
            np.testing.assert_allclose(model(rows), table[rows] @ W + B, rtol=1e-4, atol=1e-4)
    finally:
        is_done.set()
        writer.join()


def test_a_file_that_is_touched_serves_new_shapes(tmp_path):
    assert_is_the_layer(model := ts.from_onnx(path := saved(tmp_path)))
    os.utime(path, (1, 1))
    assert_is_the_layer(model, rows=1)


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_file_that_changes_while_it_is_opened(tmp_path, monkeypatch, is_rewritten):
    path, append, stamps = saved(tmp_path), mapped._append, iter(range(99))

    def disturbed(*arguments):
        if not (count := append(*arguments)) and is_rewritten:
            onnx.save(parsed(LAYER, w=-W, b=B), path)
        return count

    monkeypatch.setattr(mapped, "_append", disturbed)
    monkeypatch.setattr(mapped, "_stamp", lambda _: next(stamps))  # The real clock is too coarse.
    if is_rewritten:
        with pytest.raises(ts.Error, match="was written to while it was being opened"):
            ts.from_onnx(path)
    else:
        assert_is_the_layer(ts.from_onnx(path))


def test_with_no_temporary_folder_the_copy_is_in_memory(tmp_path, monkeypatch):
    path = saved(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        model = ts.from_onnx(path)
    os.truncate(path, 0)
    assert_is_the_layer(model)


def test_a_truncated_file(tmp_path):
    whole = (path := saved(tmp_path)).read_bytes()
    for size in (
        *range(200),
        *range(200, len(whole), 997),
        *range(len(whole) - 200, len(whole) - 9),
    ):
        path.write_bytes(whole[:size])
        with pytest.raises(ts.Error, match=r"model\.onnx is .*truncated"):
            ts.from_onnx(path)


def test_a_damaged_file_never_crashes(tmp_path):
    whole, rng = (path := saved(tmp_path, "data")).read_bytes(), np.random.default_rng(0)
    refused = 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            ts.from_onnx(path)
        except ts.Error:
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
)
def test_another_kind_of_file(tmp_path, contents, message):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(ts.Error, match=message):
        ts.from_onnx(tmp_path / "m.onnx")


def test_no_file(tmp_path):
    with pytest.raises(ts.Error, match=r"absent\.onnx: No such file"):
        ts.from_onnx(tmp_path / "absent.onnx")
    with pytest.raises(ts.Error, match="not a regular file"):
        ts.from_onnx(tmp_path)
    with pytest.raises(TypeError, match="a path or a ModelProto, got int"):
        ts.from_onnx(3)


def test_missing_or_short_external_data(tmp_path):
    path = saved(tmp_path, "data")
    with pytest.raises(ts.Error, match="Pass the model's path"):
        ts.from_onnx(onnx.load(path, load_external_data=False))
    os.truncate(tmp_path / "data", 100)
    with pytest.raises(ts.Error, match=r"'data' is truncated: it has 100 bytes.*'w'"):
        ts.from_onnx(path)
    (tmp_path / "data").unlink()
    with pytest.raises(ts.Error, match=r"'w' has its external data in 'data'.*No such file"):
        ts.from_onnx(path)


@pytest.mark.parametrize("entries", [{"offset": "-4"}, {"offset": "x"}, {"length": "8"}])
def test_external_data_that_does_not_fit(tmp_path, entries):
    with pytest.raises(ts.Error, match=r"'w' is not float32 of shape \(64, 48\)"):
        ts.from_onnx(edited(saved(tmp_path, "data"), **entries))


@pytest.mark.parametrize("location", ["../data", "..\\data", "{}/data", "link"])
def test_external_data_outside_the_folder(tmp_path, location):
    (inner := tmp_path / "inner").mkdir()
    saved(tmp_path, "data")
    (inner / "link").symlink_to(tmp_path / "data")
    with pytest.raises(ts.Error, match="outside the model's folder"):
        ts.from_onnx(edited(saved(inner, "data"), location=location.format(tmp_path)))
