import dataclasses

import pytest

import tensorsched as ts
from tensorsched import records
from tensorsched.language.serial import to_json
from tensorsched.language.tensor import computation_of
from tensorsched.target import resolve_target


@pytest.fixture
def matmul():
    def declare(n=8, name="C"):
        a, b, k = ts.placeholder((n, n)), ts.placeholder((n, n)), ts.reduce_axis(n)
        c = ts.compute((n, n), lambda i, j: ts.sum(a[i, k] * b[k, j], axis=k), name=name)
        return computation_of([a, b], c)

    return declare


@pytest.fixture
def target():
    return dataclasses.replace(resolve_target("cpu:x86-64-v3"), threads=4)


@pytest.fixture
def record(matmul, target):
    def make(seconds=1.0, **fields):
        usual = {"computation": to_json(matmul()), "trace": [["step", seconds]], "times": [seconds]}
        return records.Record.on(target, **usual | fields)

    return make


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"
