"""A log with the records of a whole graph. Every later release must read it, so it stays as is."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import records
from tensorsched.records.log import load

SAMPLE = Path(__file__).with_name("version_2.jsonl")


def test_every_field_is_read():
    assert [each.to_line() for each in load(SAMPLE).graphs] == SAMPLE.read_bytes().splitlines()


@pytest.mark.parametrize(("target", "kernels"), [("cpu:haswell", 2), ("cpu:armv8-a", 1)])
def test_a_function_traced_today_takes_the_latest_choices_for_its_chip(
    target, kernels, monkeypatch
):
    monkeypatch.setenv("TENSORSCHED_NUM_THREADS", "2")
    function = ts.jit(lambda x: np.exp(x).sum(axis=1), target=target, log=SAMPLE)
    assert len(function.graph(np.ones((64, 64), "float32")).kernels) == kernels


def test_pruning_keeps_the_latest_and_drops_a_damaged_one(tmp_path):
    log = shutil.copy(SAMPLE, tmp_path / "log.jsonl")
    with log.open("ab") as file:
        file.write(SAMPLE.read_bytes().splitlines()[1].replace(b"[0]", b'["0"]'))
    assert records.prune(log) == (1, 1, 1)
    assert [each.choices for each in load(log).graphs] == [{"stored": [0]}]
