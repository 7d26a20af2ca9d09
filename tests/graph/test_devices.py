"""Devices' names and scopes, and graphs that run partly on the simulated GPU."""

import json
import logging

import numpy as np
import pytest
from typer.testing import CliRunner

import autotune
import tensorsched as ts
from autotune.cli.app import app
from tests.frontends import programs

FULL = "/job:worker/replica:0/task:0/device:GPU:0"
CPU, GPU = (f"/job:localhost/replica:0/task:0/device:{kind}:0" for kind in ("CPU", "GPU"))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (FULL, FULL),
        ("/CPU:0", "/device:CPU:0"),
        ("gpu:1", "/device:GPU:1"),
        ("/device:GPU:*/task:2", "/task:2/device:GPU:*"),
        ("/job:ps/device:TPU", "/job:ps/device:TPU:*"),
        ("/device:*:3", "/device:*:3"),
        ("", ""),
    ],
)
def test_names_are_read_and_written(text, canonical):
    spec = ts.DeviceSpec.from_string(text)
    assert spec.to_string() == canonical and ts.DeviceSpec.from_string(canonical) == spec


def test_fields():
    spec = ts.DeviceSpec(job="worker", replica=0, task=0, device_type="gpu", device_index=0)
    assert spec == ts.DeviceSpec.from_string(FULL) and spec.device_type == "GPU"
    for bad in {"task": -1}, {"job": "a/b"}, {"device_index": "0"}:
        with pytest.raises(ts.Error, match=f"a device's {min(bad)}"):
            ts.DeviceSpec(**bad)


@pytest.mark.parametrize("text", ["/GPU:x", "/CPU:0/GPU:0", "/task:-1", "/rack:1", 0])
def test_bad_names_are_refused(text):
    with pytest.raises(ts.Error, match="cannot read the device"):
        ts.DeviceSpec.from_string(text)


def test_scopes_merge():
    with ts.device("/job:worker/device:GPU:1"), ts.device(ts.DeviceSpec(task=3)):
        with ts.device("/CPU:0") as inner:
            assert inner.to_string() == "/job:worker/task:3/device:CPU:0"
        with ts.device(None), ts.device("/GPU:0") as cleared:
            assert cleared.to_string() == "/device:GPU:0"


def mixed(x, w):
    with ts.device("/CPU:0"):
        scaled = np.tanh(x) * 2
    hidden = np.maximum(scaled @ w, 0)
    with ts.device("/CPU:0"):
        running = np.cumsum(hidden, 1) + scaled.sum()
    with ts.device("/GPU:0"):
        return running * hidden, scaled


def test_a_mixed_graph(compiled, names, normal, caplog):
    with caplog.at_level(logging.INFO, "tensorsched.placement"):
        graph = compiled(mixed, normal(9, 20), normal(20, 12), target="cuda-sim")
    assert [part.target.name for part in graph._parts] == ["cpu", "cuda-sim"] * 2
    assert names(graph)[:2] == [["tanh", "multiply"], ["matmul", "maximum"]]
    places = {line.split()[0]: line.rpartition(": ")[2] for line in caplog.messages}
    assert (places["tanh"], places["matmul"], places["cumsum"]) == (CPU, GPU, CPU)
    assert f"copy of maximum: float32[9, 12]: from {GPU} to {CPU}" in caplog.messages
    assert ".entry" in graph.source("asm") and GPU in graph.source("svg")


def test_a_scope_around_a_call_counts(normal):
    f, x = ts.jit(np.exp, target="cuda-sim"), normal(4)
    with ts.device("/CPU:0"):
        assert f.graph(x)._parts[0].target.name == "cpu"
    assert f.graph(x)._parts[0].target.name == "cuda-sim"


def test_a_mixed_graphs_profile(normal):
    found = autotune.profile(ts.jit(mixed, target="cuda-sim"), normal(9, 20), normal(20, 12))
    assert {(each.device, each.roofline is None) for each in found.kernels} == {
        (CPU, False),
        (GPU, True),
    }


def test_constants_are_worked_out_where_they_are_needed(compiled, normal):
    w = normal(300, 300) / 20

    def f(x):
        turned = ts.constant(w).T
        with ts.device("/CPU:0"):
            x = x @ turned
        return x + turned[0]

    graph = compiled(f, normal(2, 300), reference=lambda x: x @ w.T + w.T[0], target="cuda-sim")
    assert [len(part.graph.inputs) for part in graph._parts] == [1, 1]


@pytest.mark.parametrize("seed", range(15))
def test_random_programs_with_every_other_line_on_the_cpu(seed):
    case = programs.program(seed)
    head, *lines, last = case.source.split("\n")
    lines[::2] = [f"    with ts.device('/CPU:0'): {line}" for line in lines[::2]]
    scope = case.function.__globals__ | {"ts": ts}
    exec("\n".join([head, *lines, last]), scope)
    programs.assert_agree(ts.jit(scope["f"], target="cuda-sim")(*case.arguments), case)


@pytest.mark.parametrize("missing", ["/GPU:99", FULL])
def test_soft_placement_is_only_on_request(compiled, normal, missing):
    def f(x):
        with ts.device(missing):
            return x + 1

    with pytest.raises(ts.Error, match=r"add \(test_devices.py:\d+\) asks for .*soft_placement"):
        ts.jit(f)(normal(4))
    assert compiled(f, normal(4), soft_placement=True)._parts[0].target.name == "cpu"


def test_the_command_lists_devices():
    result = CliRunner().invoke(app, ["devices", "--target", "cuda-sim", "--json"])
    rows = [(row["device"], row["target"]) for row in json.loads(result.output)]
    assert rows == [(GPU, "cuda-sim"), (CPU, "cpu")]
    assert CPU in CliRunner().invoke(app, ["devices"]).output
