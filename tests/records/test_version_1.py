"""A log that the first release wrote. Every later one must read it, so it is never rewritten."""

from pathlib import Path

import numpy as np

import tensorsched as ts
from tensorsched import records
from tensorsched.language import serial
from tensorsched.language.tensor import computation_of
from tensorsched.records.record import to_line

SAMPLE = Path(__file__).with_name("version_1.jsonl")


def test_every_field_is_read():
    assert [*map(to_line, records.read(SAMPLE))] == SAMPLE.read_bytes().splitlines()


def test_a_program_declared_today_matches_its_records():
    a, b = ts.placeholder((96, 80)), ts.placeholder((80, 128))
    computation = computation_of([a, b], ts.ops.matmul(a, b))
    assert serial.key_of(computation) == records.read(SAMPLE)[0].key


def test_the_finalists_replay_and_give_the_right_answer():
    rng = np.random.default_rng(0)
    finalists = [record for record in records.read(SAMPLE) if record.final and record.trace]
    assert len({record.key for record in finalists}) == 2
    for record in finalists:
        computation = serial.from_json(record.computation)
        inputs, outputs = ([*map(ts.Tensor, a)] for a in (computation.inputs, computation.outputs))
        arrays = [rng.integers(-3, 4, each.shape).astype(each.dtype) for each in inputs]
        kernel = ts.build(inputs, outputs, schedule=ts.Schedule(outputs, trace=record.trace))
        for got, wanted in zip(kernel(*arrays), ts.evaluate(inputs, outputs)(*arrays), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5)
