import importlib.util
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from autotune.cli.meter import Meter
from tensorsched import records

MODEL = "encoder.onnx", "--dim", "batch=1", "--dim", "length=4"
IDS = np.array([[3, 10, 0, 7]])


def close(file, expected):
    return np.allclose(np.load(file)["hidden"], expected, atol=1e-5)


def test_made_up_inputs_are_valid_and_are_called_made_up(command, encoder):
    ran = command("run", *MODEL, "--output", "out.npz")
    assert ran.status == 0 and "hidden: float32[1,4,24]" in ran.out
    assert "made-up inputs: ids (zeros), types (zeros), mask (ones)" in ran.err
    assert close("out.npz", encoder(np.zeros((1, 4), int)))


def test_one_real_input_gives_the_sizes_of_the_others(command, encoder):
    np.save("ids.npy", IDS)
    result = command("run", "encoder.onnx", "ids.npy", "--json").json
    (row,), expected = result["outputs"], encoder(IDS)
    assert result["made_up"] == ["types", "mask"] and row["shape"] == [1, 4, 24]
    assert (row["max"], row["mean"]) == pytest.approx((expected.max(), expected.mean()), 1e-5)


def test_a_whole_shape_serves_as_its_dimensions_do(command, encoder):
    by_shape = command("run", "encoder.onnx", "--input", "mask=1x4x1", "--json").json
    assert by_shape == command("run", *MODEL, "--json").json


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_gives_inputs_by_name_or_in_order(save, command, encoder):
    mask = np.array([1.0, 0.1, 0, 1]).reshape(1, 4, 1)
    save("named.npz", mask=mask, ids=IDS.astype(">i4"), types=0 * IDS, label=3)
    save("ordered.npz", IDS, 0 * IDS, mask)
    for file in ("ordered.npz", "named.npz"):
        ran = command("run", "encoder.onnx", "--input", file, "-o", "out.npz")
        assert "made-up" not in ran.err and "mask is converted from float64 to float32" in ran.err
        assert close("out.npz", encoder(IDS, mask))
    assert "no input for the arrays 'label'" in ran.err


def test_any_names_and_values_pass_through(command, save_model):
    nodes = [("Log", ["a=b"], "file"), ("Neg", ["a=b"], "/x/[red]\x1b")]
    save_model("odd name.ONNX", nodes, {"a=b": ("float32", [None])}, ["file", "/x/[red]\x1b"])
    np.save("lr=3.npy", np.array([1, 0, -1], "f4"))
    ran = command("run", "odd name.ONNX", "--input", "a=b=lr=3.npy", "-o", "out.npz")
    assert "[red]\\x1b" in ran.out and np.load("out.npz")["/x/[red]\x1b"].tolist() == [-1, 0, 1]
    row = command("run", "odd name.ONNX", "lr=3.npy", "--json").json["outputs"][0]
    assert (row["name"], row["max"], row["not_finite"]) == ("file", 0, 2)
    assert "Add --input a=b=SHAPE" in command("run", "odd name.ONNX").err


def test_an_input_that_decides_a_shape_is_never_made_up(command, save_model):
    inputs = {"x": ("float32", [6]), "to": ("int64", [2])}
    save_model("m.onnx", [("Reshape", ["x", "to"], "y")], inputs, ["y"])
    ran = command("export", "m.onnx", "-o", "out")
    assert ran.status == 1 and "Add --input to=FILE.npy" in ran.err
    np.save("to.npy", [3, 2])
    assert command("run", "m.onnx", "to=to.npy", "--json").json["outputs"][0]["shape"] == [3, 2]


def test_show_gives_the_kernels_and_each_source(command, encoder):
    graph = ts.from_onnx("encoder.onnx").graph(IDS, IDS, np.ones((1, 4, 1), "f4"))
    listed = command("show", *MODEL, "--json").json["kernels"]
    assert [tuple(row["operators"]) for row in listed] == graph.kernels
    assert "('/hidden')" in command("show", *MODEL).out
    for form in ("traced", "graph", "svg", "stablehlo"):
        assert command("show", *MODEL, "--as", form).out.strip() == graph.source(form).strip()
    assert "define" in command("show", *MODEL, "--as", "llvm", "--json").json["text"]


def test_passes_are_switched_on_and_off(command, encoder):
    def shown(*options):
        return command("show", *MODEL, *options, "--json").json

    assert len(shown("--no-pass", "fusion")["kernels"]) > len(shown()["kernels"])
    assert "bfloat16" in shown("--as", "graph", "--pass", "mixed_precision")["text"]
    assert "bfloat16" not in shown("--as", "graph")["text"]


def test_profile_times_each_kernel_and_writes_a_trace(command, encoder):
    found = command("profile", *MODEL, "--output", "trace.json", "--json").json
    listed = command("show", *MODEL, "--json").json["kernels"]
    assert [row["operators"] for row in found["kernels"]] == [row["operators"] for row in listed]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event.get("dur", 0) for event in events) == pytest.approx(found["seconds"] * 1e6)


def test_bench_compares_with_onnx_runtime(command, encoder, needs):
    needs("onnxruntime")
    timed = command("bench", *MODEL, "--seconds", 0.01, "--json").json
    assert timed["untuned_seconds"] > 0 and timed["onnxruntime_seconds"] > 0
    assert timed["difference"] < 1e-5 and (timed["tuned_seconds"], timed["recorded"]) == (None, 0)


def test_bench_goes_on_when_onnx_runtime_refuses_the_model(command, save_model, needs):
    needs("onnxruntime")
    save_model("m.onnx", [("Sqrt", ["x"], "y")], {"x": ("int32", [4])}, ["y"])
    ran = command("bench", "m.onnx", "--seconds", 0.01)
    assert ran.status == 0 and "untuned" in ran.out
    assert "ONNX Runtime did not run this model" in ran.err and "Traceback" not in ran.err


def hide(monkeypatch, module):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == module else find(n, *a)
    )


def test_a_missing_extra_gives_its_install_command(command, monkeypatch):
    hide(monkeypatch, "onnx")
    Path("m.onnx").touch()
    ran = command("run", "m.onnx")
    assert ran.status == 1 and "pip install 'tensorsched[onnx]'" in ran.err


def test_tuning_ends_with_records_that_the_other_commands_use(command, encoder, monkeypatch):
    hide(monkeypatch, "onnxruntime")
    ran = command("tune", *MODEL, "--seconds", 1, "--log", "new/my log.jsonl")
    assert ran.status == 0 and "1 trial, best" in ran.err and "pip install onnxruntime" in ran.err
    rows = [line.split()[0] for line in ran.out.splitlines() if "/s " in line]
    assert rows == ["tuned", "untuned"] and "Records serve" in ran.out

    (hint,) = [line for line in ran.out.splitlines() if "By kernel" in line]
    _, _, _, verb, *words = shlex.split(hint)
    assert verb == "profile" and "roofline" in command(verb, *words).out
    listed = command("show", *words, "--json").json["kernels"]
    tuned = {row["key"] for row in listed if row["logged_seconds"]}
    assert tuned == {record.key for record in records.read("new/my log.jsonl")}


def test_ctrl_c_keeps_a_models_trials(command, encoder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Meter, "update", interrupt)
    ran = command("tune", *MODEL)
    assert ran.status == 130 and "run again to go on" in ran.err and records.read("usual.jsonl")


def test_an_exported_model_runs_as_the_model_does(command, encoder):
    made = command("export", *MODEL, "--output", "out", "--name", "net", "--json").json
    assert {"net.h", "net.o", "net.weights"} <= set(made["files"])
    assert [each["name"] for each in made["inputs"]] == ["ids", "types", "mask"]
    np.savez("in.npz", ids=IDS)
    assert command("run", "out", "in.npz", "-o", "out.npz").status == 0
    (result,) = np.load("out.npz").values()
    assert np.allclose(result, encoder(IDS), atol=1e-5)


def test_a_model_that_is_exported_for_ranges_runs_at_any_size_in_them(command, encoder):
    ranges = "--dim", "batch=1:", "--dim", "length=1:6"
    made = command("export", "encoder.onnx", *ranges, "--output", "out", "--json").json
    assert made["sizes"][1] == {"name": "length", "least": 1, "most": 6}
    for ids in IDS, np.tile(IDS[:, :3], (5, 1)):
        np.savez("in.npz", ids=ids)
        assert command("run", "out", "in.npz", "-o", "out.npz").status == 0
        (result,) = np.load("out.npz").values()
        assert np.allclose(result, encoder(ids), atol=1e-5)
    made_up = command("run", "out", "--dim", "batch=3", "--json").json
    assert made_up["outputs"][0]["shape"][0] == 3
    for too_long in ("--dim", "length=7"), ("ids=1x7",):
        ran = command("run", "out", *too_long)
        assert ran.status == 1 and re.search(r"length.* 7.*(1:6|1 to 6)", ran.err)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run encodr.onnx", 1, "there is no file"),
        ("run cut.onnx", 1, "truncated"),
        ("run encoder.onnx", 1, "Add --dim batch=SIZE --dim length=SIZE, or give real inputs"),
        ("run encoder.onnx --dim batch=1", 1, "mask: float32[1,length,1]. Add --dim length=SIZE,"),
        ("run encoder.onnx --dim bach=1", 2, "The names are: batch, length"),
        ("run encoder.onnx --dim batch=-1", 2, "not NAME=SIZE"),
        ("run encoder.onnx --dim batch=9999999999 --dim length=9999999999", 1, "ids"),
        ("run encoder.onnx --dim batch=2 ids.npy", 1, "with --dim, the input is ids: int64[2,"),
        ("run encoder.onnx --input mask=1x4x2", 1, "gives the shape [1, 4, 2]"),
        ("run encoder.onnx --input ids=1x4:int8", 1, "is int64"),
        ("run encoder.onnx --input id=1x4", 2, "there is no input 'id'"),
        ("run encoder.onnx ids=1x4 ids=ids.npy", 2, "given twice"),
        ("run encoder.onnx 1x4 1x4 1x4x1 1x4", 2, "too many"),
        ("run encoder.onnx absent.npy", 1, "there is no file 'absent.npy'"),
        ("run encoder.onnx halves.npy", 1, "cannot hold the float64 values"),
        ("run encoder.onnx large.npy", 1, "Give valid indices with --input"),
        ("profile encoder.onnx large.npy", 1, "Give valid indices with --input"),
        ("tune encoder.onnx large.npy", 1, "Give valid indices with --input"),
        ("run encoder.onnx misspelt.npz", 1, "no input for the arrays 'masc'"),
        ("run encoder.onnx ids=misspelt.npz", 2, "names its own arrays"),
        ("run encoder.onnx misspelt.npz -o misspelt.npz", 1, "which is an input"),
        ("run encoder.onnx ids.npy -o encoder.onnx", 2, "name a .npz file"),
        ("run encoder.onnx ids.npy -o absent/out.npz", 1, "no folder 'absent'"),
        ("run encoder.onnx ids.npy --log absent.jsonl", 1, "no tuning log at"),
        ("run encoder.onnx ids.npy --set batch=1", 2, "takes --dim and --input"),
        ("run encoder.onnx ids.npy --no-pass fuse", 2, "constant_folding, simplify"),
        ("run encoder.onnx ids.npy --pass layout --no-pass layout", 2, "--no-pass too"),
        ("show encoder.onnx ids.npy --as python", 2, "a model is shown as: kernels"),
        ("tune encoder.onnx ids.npy --trials 5", 2, "tuned for --seconds"),
        ("tune encoder.onnx ids.npy --target cuda-sim", 1, "the simulator's time"),
    ],
)
def test_mistakes_are_explained(line, status, message, command, encoder):
    Path("cut.onnx").write_bytes(Path("encoder.onnx").read_bytes()[:500])
    for name, array in {"ids": IDS, "halves": IDS / 2, "large": IDS + 1}.items():
        np.save(name, array)
    np.savez("misspelt.npz", ids=IDS, masc=IDS)
    ran = command(*line.split(), "--json")
    assert (ran.status, ran.out) == (status, "") and message in ran.err


def test_an_inexact_pass_comes_with_its_error(command, save_model):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((3, 64), "f4"), rng.standard_normal((64, 64), "f4")
    save_model("m.onnx", [("MatMul", ["x", "w"], "y")], {"x": ("float32", [3, 64])}, ["y"], w=w)
    np.save("x.npy", x)
    asked = "m.onnx", "--pass", "int4_weights"
    (error,) = command("run", *asked, "x.npy", "-o", "out.npz", "--json").json["errors"]
    difference = np.load("out.npz")["y"] - x @ w
    relative = np.linalg.norm(difference) / np.linalg.norm(x @ w)
    assert 0.02 < relative < 0.2 and error["relative"] == pytest.approx(relative, 1e-3)
    assert error["largest"] == pytest.approx(abs(difference).max(), 1e-3)
    assert f"{relative:.1%}"[:-2] in command("export", *asked, "x.npy", "-o", "out").out
    assert "give every input" in command("export", *asked, "-o", "out").err
    assert "errors" not in command("run", "m.onnx", "--json").json
    assert "exclude each other" in command("run", *asked, "--pass", "int8_weights").err
