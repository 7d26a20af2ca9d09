"""Commands that are given a range of sizes with --dim."""

from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from autotune.cli.dimensions import Range, ranges_in
from autotune.cli.model import OpenedModel
from autotune.cli.workload import Spec, declare, shape_in
from tensorsched import limits, records
from tensorsched.frontends.inspection import computations_of
from tensorsched.language.serial import key_of

MODEL = "encoder.onnx", "--dim", "batch=1", "--dim", "length=1:4:9"
MATMUL = "matmul", "nx16", "16x8", "--constant", 1, "--dim", "n=1:20"


def test_the_forms_of_a_range():
    assert ranges_in(["a=3", "b=1:512", "c=2:8:16", "d=0:", "e=1:8:", "f=g=4:4"]) == {
        **{"a": Range(3, 3), "b": Range(1, 512), "c": Range(2, 16, 8), "f=g": Range(4, 4)},
        **{"d": Range(0, limits.TENSOR_ELEMENTS), "e": Range(1, limits.TENSOR_ELEMENTS, 8)},
    }


def test_a_shape_may_have_names():
    assert shape_in("maxx3xm:int8", ["m", "max"]) == (("max", 3, "m"), "int8")
    assert shape_in("nx3") is None
    computation = declare(Spec(["matmul", "nxk", "kx8"], dims=["n=2:8:64", "k=5"]))
    (size,) = computation.sizes
    assert (size.lo, size.typical, size.hi) == (2, 8, 64) and computation.inputs[1].shape == (5, 8)


def test_ranges_become_placeholders(command, encoder):
    opened = OpenedModel(Spec(MODEL[:1], dims=MODEL[2::2]), "cpu", False)
    assert [str(each.shape) for each in opened.stand_ins] == ["(1, length)"] * 2 + [
        "(1, length, 1)"
    ]
    assert [each.shape[1] for each in opened.arguments] == [4, 4, 4]


def test_a_model_runs_the_code_for_its_range(command, encoder):
    np.save("ids.npy", ids := np.arange(7)[None])
    command("run", *MODEL, "ids.npy", "--output", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["hidden"], encoder(ids), atol=1e-5)
    assert command("show", *MODEL, "--json").json["kernels"][-1]["outputs"] == [
        "float32[1,length,24]"
    ]
    profile = command("profile", *MODEL, "--json").json
    assert sum(each["flops"] for each in profile["kernels"]) == 4 * (2 * 16 + 24 * (2 * 16 + 1))


def test_a_model_is_tuned_for_its_range(command, encoder):
    tuned = command("tune", *MODEL, "--seconds", 1, "--log", "my.jsonl", "--json").json
    assert tuned["recorded"] > 0 and tuned["difference"] < 1e-5
    assert [[*probe.values()] for probe in records.read("my.jsonl")[0].probes] == [[4], [1], [9]]
    recorded = {record.key for record in records.read("my.jsonl")}
    model = ts.from_onnx("encoder.onnx", log="my.jsonl")
    for length in 3, 5:
        model(*[np.zeros((1, length), "int64")] * 2, np.ones((1, length, 1), "float32"))
    (general,) = model._entries.loaded()
    assert recorded <= set(map(key_of, computations_of(general.compiled)))


def test_an_operator_is_tuned_shown_and_timed_for_its_range(command):
    tuned = command("tune", *MATMUL, "--trials", 2, "--json").json
    assert [probe["n"] for probe in tuned["probes"]] == [4, 1, 20]
    (row,) = command("best", "--json").json["best"]
    assert row["workload"] == "matmul(float32[n,16], const float32[16,8]) for n=1:20"
    assert row["used"] and row["flops"] == tuned["flops"]
    assert "geometric means over n=4; n=1; n=20" in command("bench", "--seconds", 0).out
    exec(command("show", "--json").json["text"], script := {})
    assert script["kernel"](np.ones((3, 16), "f4")).shape == (3, 8)
    assert command("run", "--input", "13x16", "--json").json["outputs"][0]["shape"] == [13, 8]
    assert command("profile", "--json").json["kernels"][0]["flops"] == 2 * 4 * 16 * 8


def test_ranges_from_data_are_not_made_up(command):
    sample = Path(__file__).parents[2] / "records" / "computation_version_2.jsonl"
    ran = command("bench", sample)
    assert ran.status == 1 and "Add --input starts=FILE.npy --input columns=FILE.npy" in ran.err
    given = {"x": [1.0, 10], "values": [2.0, 3, 4], "starts": [0, 1, 3], "columns": [1, 0, 1]}
    np.savez("given.npz", **given)
    assert command("run", sample, "--input", "given.npz", "--json").json["outputs"][0]["max"] == 43


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run relu n --dim n=9:1", 2, "in rising order"),
        ("run relu n --dim n=1:9:4", 2, "in rising order"),
        ("run relu n --dim n=:4", 2, "not NAME=SIZE or NAME=LEAST:MOST"),
        ("run relu n --dim n=1:99999999999999999999", 2, "MOST up to"),
        ("run relu n", 2, "or nx64 with --dim"),
        ("run relu n --dim n=1:4 --constant 0", 2, "can have no range"),
        ("run relu n --dim n=1:4 --input 5", 1, "outside its range of 1:4"),
        ("run encoder.onnx 1x12 --dim length=1:9", 1, "outside its range of 1:9"),
    ],
)
def test_mistakes(command, encoder, line, status, message):
    ran = command(*line.split())
    assert ran.status == status and message in " ".join(ran.err.split())
