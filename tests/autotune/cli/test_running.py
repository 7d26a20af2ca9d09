"""`run`, `profile` and `export` on kernels, and the files that they read. None needs an extra."""

import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from autotune.cli import arrays
from tensorsched import system

MATMUL = "matmul", "2x3", "3x4"
A, B = np.arange(6, dtype="f4").reshape(2, 3), np.arange(12, dtype="f4").reshape(3, 4)
WORK = """
import tensorsched as ts
def pick():
    table, index = ts.placeholder((5,)), ts.placeholder((3,), "int32")
    return [table, index], [ts.compute((3,), lambda i: n * table[index[i]]) for n in (1, 2)]
"""


def test_an_operator_runs_on_files_given_by_name_or_in_order(command):
    np.save("a.npy", np.asfortranarray(A))
    np.save("b.npy", B)
    ran = command("run", *MATMUL, "--input", "b.npy", "--input", "a=a.npy", "-o", "out.npz")
    assert (ran.status, ran.err) == (0, "") and "20 23 26 29 ..." in ran.out
    assert (np.load("out.npz")["matmul"] == A @ B).all()


def test_tensors_that_share_a_name_go_by_their_places(command):
    Path("work.py").write_text(WORK)
    np.save("table.npy", np.full(5, 7, "f4"))
    result = command("run", "work.py:pick", "--input", "input0=table.npy", "--json").json
    assert result["made_up"] == ["input1"]
    assert {row["name"]: row["min"] for row in result["outputs"]} == {"output0": 7, "output1": 14}


def test_bfloat16_travels_as_float32(command):
    np.save("x.npy", np.array([-1, 1.5], "f4"))
    ran = command("run", "relu", "2:bfloat16", "--input", "x.npy", "-o", "out.npz")
    assert "bfloat16[2]" in ran.out and np.load("out.npz")["relu"].tolist() == [0, 1.5]


def test_what_was_tuned_on_real_inputs_is_run_and_profiled(command):
    Path("work.py").write_text(WORK)
    np.save("index.npy", np.array([4, -1, 0], "i4"))
    words = "work.py:pick", "--input", "input1=index.npy"
    tuned = command("tune", *words, "--trials", 1, "--device", "/CPU:0", "--json").json
    assert command("run", "--json").json["workload"] == tuned["workload"]
    (kernel,) = command("profile", tuned["key"][:8], "--json").json["kernels"]
    assert kernel["seconds"] > 0 and kernel["bytes"] == tuned["bytes"]


BY_HAND = """
import tensorsched as ts

def plain():
    x = ts.placeholder((512, 512))
    y = ts.compute(x.shape, lambda i, j: ts.sqrt(x[i, j]), name="root")
    return [x], y, ts.Schedule(y)
"""


def test_a_schedule_by_hand_is_profiled_but_not_tuned(command):
    Path("hand.py").write_text(BY_HAND)
    assert "scalar code: root is not vectorized" in command("profile", "hand.py:plain").out
    refused = command("tune", "hand.py:plain")
    assert refused.status == 2 and "only `run` and `profile`" in refused.err


def test_exports_share_a_folder_and_run_from_it(command):
    ran = command("export", *MATMUL, "--output", "matmul")
    assert ran.status == 0 and "matmul/kernel.h" in ran.out
    assert (ts.load("matmul")(A, B) == A @ B).all()
    np.savez("in.npz", a=A, b=B)
    assert command("run", "matmul", "--input", "in.npz", "--json").json["outputs"][0]["max"] == 92

    ran = command("export", *MATMUL, "--constant", 1, "-o", "matmul", "--name", "fixed")
    assert "the constants are made up" in ran.err
    assert "Give --name one of: fixed, kernel" in command("run", "matmul").err
    assert command("run", "matmul", "--name", "fixed", "--json").json["made_up"] == ["a"]


def test_an_export_for_another_chip_says_so_when_it_is_run(command):
    other = "cpu:armv8-a" if system.architecture() == "x86_64" else "cpu:x86-64"
    assert command("export", "relu", 8, "-o", "out", "--target", other).status == 0
    ran = command("run", "out")
    assert ran.status == 1 and f"this machine is {system.architecture()}" in ran.err


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda file: np.save(file, np.array([Trap()])), "holds Python objects"),
        (lambda file: np.savez(file, x=np.array([Trap()])), "holds Python objects"),
        (lambda file: pickle.dump(Trap(), file), "neither a .npy nor a .npz file"),
        (lambda file: np.save(file, np.array(["1"])), "cannot hold the <U1 values"),
        (lambda file: np.save(file, np.array([1e300])), "cannot hold the float64 values"),
        (np.savez, "holds no arrays"),
    ],
)
def test_only_numbers_are_read(save, message, command):
    with open("x.npy", "wb") as file:
        save(file)
    ran = command("run", "relu", 1, "--input", "x.npy")
    assert ran.status == 1 and message in ran.err and not Path("unpickled").exists()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_file_cut_anywhere_is_refused(save, tmp_path):
    path = tmp_path / "x"
    with path.open("wb") as file:
        save(file, A)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ts.Error, match=r"cut short|neither"):
            arrays.read(path)


def test_an_archive_may_hold_other_files_too(tmp_path):
    np.savez(path := tmp_path / "x.npz", a=A)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.txt", "made by hand")
    assert list(arrays.read(path)) == ["a"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run exportd", 2, "no operator, file or folder"),
        ("run .", 1, "holds no export"),
        ("run . --target cuda", 2, "compiled already"),
        ("bench .", 2, "Only `tensorsched run` takes an export"),
        ("run relu 4 --name x", 2, "exports in a folder"),
        ("run relu 4 --dim n=1", 2, "no dimension is named"),
        ("run relu 4 --pass fusion", 2, "are for a model.onnx"),
        ("show relu 4 --as svg", 2, "a kernel is shown as: python"),
        ("show relu 4 --input 4", 2, "runs nothing"),
        ("profile relu 4 -o usual.jsonl", 2, "name a .json file"),
        ("export relu 4", 2, "--output"),
        ("export relu 4 -o out --name 1st", 1, "C identifiers"),
        ("tune relu 4 --device /job:far", 1, "this machine cannot serve"),
    ],
)
def test_mistakes_are_explained(line, status, message, command):
    ran = command(*line.split(), "--json")
    assert (ran.status, ran.out) == (status, "") and message in ran.err


def test_help_loads_no_compiler():
    code = "import sys, autotune.cli.app; print({'numpy', 'tensorsched'} & set(sys.modules))"
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"
