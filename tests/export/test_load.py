"""Writing an export's folder, and `ts.load`."""

import errno
import gc
import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorsched as ts
from tensorsched import system
from tensorsched.codegen import native
from tensorsched.runtime.export import manifest
from tensorsched.target import resolve_target
from tests.export import examples
from tests.export.toolchain import BASELINE, HOST, OTHER

HERE = BASELINE[HOST]
AT = np.array([4, -1, 0])
MANIFEST = "kernel.tensorsched.json"


@pytest.fixture(scope="module", params=["cpu", "cuda-sim"])
def original(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookup")
    examples.lookup(request.param).export(folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a copy")


def test_a_loaded_kernel_is_called_like_a_built_one_and_compiles_nothing(saved, monkeypatch):
    ts.load(saved)(AT)  # The runtime's own code is compiled once for an installation.
    monkeypatch.setattr(native, "_parsed", None)
    kernel = ts.load(saved)
    shutil.rmtree(saved)
    gc.collect()
    found, is_large = kernel(AT[::-1])
    assert (found.tolist(), is_large.tolist()) == ([0, 40, 40], [False, True, True])
    assert kernel(AT, out=(found, is_large))[0] is found and found.tolist() == [40, 40, 0]
    assert "int64[3]) -> (int: float32[3]" in repr(kernel)
    with pytest.raises(IndexError, match=r"index 7 .*größe"):
        kernel(np.array([0, 7, 0]))
    with pytest.raises(TypeError, match="größe"):
        kernel(AT.astype("int32"))
    for asking in (lambda: kernel.source("llvm"), lambda: kernel.export(saved)):
        with pytest.raises(ts.Error, match="no source"):
            asking()


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_constants_of_every_form_are_saved(tmp_path, target):
    values = [
        np.array(3, "int8"),
        np.zeros((0, 4), "float32"),
        np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T,
        np.array([True, False]),
    ]
    copies = [ts.compute(x.shape, lambda *i, x=x: ts.constant(x)[i]) for x in values]
    ts.build([], copies, target=target).export(tmp_path)
    for got, wanted in zip(ts.load(tmp_path)(), values, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_loaded_kernel_shares_the_pool_and_survives_a_fork(tmp_path):
    built, x = examples.product("cpu"), np.arange(4096, dtype="float32").reshape(8, 512)
    built.export(tmp_path)
    wanted, threads = built(x), set(os.listdir("/proc/self/task"))
    loaded = ts.load(tmp_path)
    np.testing.assert_array_equal(loaded(x), wanted)
    assert set(os.listdir("/proc/self/task")) <= threads
    if (child := os.fork()) == 0:
        os._exit(int((loaded(x) != wanted).any()))
    assert os.waitpid(child, 0)[1] == 0


def edited(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (MANIFEST, lambda data: data[:100], "is not JSON"),
        (MANIFEST, lambda data: b"[" * 10**6, "is not JSON"),
        (MANIFEST, lambda data: b"[]", "does not describe an export"),
        (MANIFEST, edited(arena_bytes=1), "fails its checksum"),
        (MANIFEST, edited(version=4), "version 4 of the format.*Upgrade"),
        (MANIFEST, None, "has no file"),
        ("kernel.o", lambda data: data[:-1], "kernel.o is damaged"),
        ("kernel.o", None, "No such file.*kernel.o"),
        ("kernel.weights", lambda data: data[:-1], "cut short or damaged"),
        ("kernel.weights", lambda data: data[:-1] + b"!", "cut short or damaged"),
        ("kernel.weights", lambda data: data[:30] + bytes(2) + data[32:], "not the one"),
        ("kernel.weights", None, "No such file.*kernel.weights"),
    ],
)
def test_damage_is_named(saved, file, change, message):
    data = (saved / file).read_bytes()
    (saved / file).unlink()
    if change:
        (saved / file).write_bytes(change(data))
    with pytest.raises(ts.Error, match=f"cannot load the export in .*a copy.*{message}"):
        ts.load(saved)


def test_a_manifest_may_be_saved_again_by_an_editor(saved):
    text = json.dumps(json.loads((saved / MANIFEST).read_bytes()), indent=4, ensure_ascii=False)
    (saved / MANIFEST).write_text(text, "utf-8-sig", newline="\r\n")
    assert ts.load(str(saved))(AT)[0].tolist() == [40, 40, 0]


def test_code_for_another_chip_is_refused(tmp_path, monkeypatch):
    examples.lookup(BASELINE[OTHER]).export(tmp_path)
    with pytest.raises(ts.Error, match=f"it is for {OTHER}"):
        ts.load(tmp_path)
    examples.lookup("cuda-sim").export(tmp_path)
    monkeypatch.setattr(manifest, "simulator_here", lambda: "another")
    with pytest.raises(ts.Error, match="simulator of another release"):
        ts.load(tmp_path)
    newest = {"x86_64": ["znver5", "sapphirerapids"], "aarch64": ["neoverse-v2"]}
    for cpu in newest[resolve_target("cpu").arch]:
        if not resolve_target(f"cpu:{cpu}").runs_here:
            examples.lookup(f"cpu:{cpu}").export(tmp_path)
            with pytest.raises(ts.Error, match=f"this machine lacks .* exported for {cpu}"):
                ts.load(tmp_path)


def test_a_folder_holds_several_and_an_export_replaces_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # and so no linker
    kernel = examples.lookup("cpu")
    (tmp_path / "mine.h").write_text("precious")
    with pytest.raises(ts.Error, match=r"mine\.h' exists and is not part of an export"):
        kernel.export(tmp_path, name="mine")
    kernel.export(tmp_path, name="a")
    kernel.export(tmp_path, name="b")
    examples.lookup("cuda:sm_90").export(tmp_path, name="b")
    assert set(os.listdir(tmp_path)) == {
        *("a.h", "a.o", "a.tensorsched.json", "a.weights"),
        *("b.ptx", "b.tensorsched.json", "b.weights", "mine.h"),
    }
    assert (tmp_path / "mine.h").read_text() == "precious"
    assert ts.load(tmp_path, name="a")(AT)[0].tolist() == [40, 40, 0]
    assert repr(ts.load(tmp_path, name="b")).endswith("for cuda:sm_90>")
    for name in (None, "c"):
        with pytest.raises(ts.Error, match="name= one of: a, b"):
            ts.load(tmp_path, name=name)


@pytest.mark.parametrize("script", ["#!/bin/sh\nexit 1", "#!/no/such/shell", "no program"])
def test_a_linker_that_fails_costs_only_the_library(tmp_path, monkeypatch, script):
    Path(tmp_path, "cc").write_text(script)
    Path(tmp_path, "cc").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="has no libkernel.so"):
        examples.lookup("cpu").export(tmp_path)
    assert ts.load(tmp_path)(AT)[0].tolist() == [40, 40, 0]


def test_an_export_that_fails_leaves_the_earlier_one_whole(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    examples.lookup("cpu").export(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(manifest, "write", full)
    with pytest.raises(ts.Error, match="No space left"):
        examples.lookup("cuda-sim").export(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_named_chips_loops_are_divided_for_threads_that_this_machine_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: 1)
    monkeypatch.setenv("TENSORSCHED_NUM_THREADS", "64")
    x = ts.placeholder((256, 256))
    built = {name: ts.build([x], ts.ops.matmul(x, x), target=name) for name in ("cpu", HERE)}
    assert ["parallel" in each.source("loops") for each in built.values()] == [False, True]
    built[HERE].export(tmp_path)
    ones, threads = np.ones(x.shape, "float32"), len(os.listdir("/proc/self/task"))
    assert (built[HERE](ones) == 256).all() and (ts.load(tmp_path)(ones) == 256).all()
    assert len(os.listdir("/proc/self/task")) <= threads


def test_a_loaded_export_has_no_need_of_its_files(saved):
    kernel = ts.load(saved)
    for file in saved.iterdir():
        file.write_bytes(b"")
    assert kernel(AT)[0].tolist() == [40, 40, 0]


def test_bad_names_and_folders_are_refused(tmp_path):
    kernel = examples.lookup("cpu")
    for name in ("", "a-b", "../a", "1a", "_a", "é", "a\n", "a" * 101, None, "m", "sem", "llvm"):
        with pytest.raises(ts.Error, match="named"):
            kernel.export(tmp_path / "new", name=name)
    assert not os.listdir(tmp_path)
    with pytest.raises(ts.Error, match="No such file"):
        ts.load(tmp_path / "absent")
    (tmp_path / "file").touch()
    with pytest.raises(ts.Error, match=r"cannot export to .*writable folder"):
        kernel.export(tmp_path / "file")
