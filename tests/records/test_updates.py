"""Records with updates. Later releases must read the sample, so it never changes."""

from pathlib import Path

import numpy as np

import tensorsched as ts
from tensorsched import records
from tensorsched.language import serial
from tensorsched.language.tensor import computation_of
from tensorsched.records.record import to_line
from tests.records.test_sizes import scripted

SAMPLE = Path(__file__).with_name("computation_version_3.jsonl")


def test_every_field_is_read():
    assert [*map(to_line, records.read(SAMPLE))] == SAMPLE.read_bytes().splitlines()


def test_a_program_declared_today_matches_its_record():
    x, zeros = ts.placeholder(100_000, "uint8"), ts.compute(256, lambda n: 0)
    counts = ts.update(zeros, x.shape, lambda i: (x[i], 1), combine="add")
    assert serial.key_of(computation_of([x], counts)) == records.read(SAMPLE)[0].key


def test_the_records_replay_as_scripts_and_give_the_right_answer():
    histogram, scatter = (
        scripted(each, serial.from_json(each.computation))["kernel"]
        for each in records.read(SAMPLE)
    )
    values = np.random.default_rng(0).integers(256, size=100_000, dtype="u1")
    np.testing.assert_array_equal(histogram(values), np.bincount(values))
    rows = np.float32([[1], [2], [3]]).repeat(16, 1)
    found = scatter(np.zeros((4, 16), "f4"), np.int32([2, -1, 2]), rows)
    assert found.sum(1).tolist() == [0, 0, 48, 32]
