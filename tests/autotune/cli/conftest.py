import importlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from autotune.cli import main

SAMPLE = Path(__file__).parents[2] / "records" / "version_1.jsonl"


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder with no usual logs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORSCHED_LOG", str(tmp_path / "usual.jsonl"))
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*words):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, words)))
        out, err = capsys.readouterr()
        code = stopped.value.code
        return Ran(1, out, err + code) if isinstance(code, str) else Ran(code, out, err)

    return run


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copy(SAMPLE, tmp_path / "sample.jsonl"))


@pytest.fixture
def needs():
    """Imports an extra. Without it a test is skipped, unless the tools are required."""
    required = os.environ.get("TENSORSCHED_REQUIRE_TOOLS")
    return importlib.import_module if required else pytest.importorskip


@pytest.fixture
def save_model(needs, tmp_path):
    """Takes nodes as (operator, inputs, output), and each input as (type, shape)."""
    onnx = needs("onnx")
    helper = onnx.helper

    def save(file, nodes, inputs, outputs, **weights):
        graph = helper.make_graph(
            [helper.make_node(op, reads, [out], name=f"/{out}") for op, reads, out in nodes],
            "tiny",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
                )
                for name, (dtype, shape) in inputs.items()
            ],
            list(map(helper.make_empty_tensor_value_info, outputs)),
            [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
        )
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
        onnx.save(model, tmp_path / file)

    return save


@pytest.fixture
def encoder(save_model):
    """Writes encoder.onnx, which takes tokens, a type with only one value, and a mask.

    Gives the same in NumPy.
    """
    rng = np.random.default_rng(0)
    shapes = {"words": (11, 16), "kinds": (1, 16), "dense": (16, 24)}
    weights = {name: rng.standard_normal(shape, "f4") for name, shape in shapes.items()}
    nodes = [
        ("Gather", ["words", "ids"], "word"),
        ("Gather", ["kinds", "types"], "kind"),
        ("Add", ["word", "kind"], "both"),
        ("Mul", ["both", "mask"], "kept"),
        ("MatMul", ["kept", "dense"], "product"),
        ("Relu", ["product"], "hidden"),
    ]
    tokens = "int64", ["batch", "length"]
    inputs = {"ids": tokens, "types": tokens, "mask": ("float32", ["batch", "length", 1])}
    save_model("encoder.onnx", nodes, inputs, ["hidden"], **weights)
    words, kinds, dense = weights.values()
    return lambda ids, mask=1: np.maximum((words[ids] + kinds[0]) * mask @ dense, 0)
