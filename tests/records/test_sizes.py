"""Records of computations with sizes. Later releases must read the sample, so it never changes."""

import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from autotune.report.page import page
from autotune.report.script import script_of
from autotune.report.summary import summarise
from tensorsched import records
from tensorsched.language import serial
from tensorsched.language.tensor import computation_of
from tensorsched.records.record import from_line, to_line

SAMPLE = Path(__file__).with_name("computation_version_2.jsonl")
LINES = SAMPLE.read_bytes().splitlines()
RNG = np.random.default_rng(0)


def product(size):
    a, b = ts.placeholder((size, 256)), ts.placeholder((256, 128))
    return computation_of([a, b], ts.ops.matmul(a, b))


def scripted(record, computation):
    exec(script_of(record, computation), script := {})
    return script


def test_every_field_is_read():
    assert [*map(to_line, records.read(SAMPLE))] == LINES


def test_a_program_declared_today_matches_its_records():
    assert serial.key_of(product(ts.size("rows"))) == records.read(SAMPLE)[0].key


def test_the_records_replay_as_scripts_and_give_the_right_answer():
    dense, *_, sparse = records.read(SAMPLE)
    first, second = (scripted(x, serial.from_json(x.computation)) for x in (dense, sparse))
    assert (first["s"].trace, second["s"].trace) == (dense.trace, sparse.trace)
    b = RNG.integers(-3, 4, (256, 128)).astype("f4")
    for rows in 0, 1, 9, 200:
        a = RNG.integers(-3, 4, (rows, 256)).astype("f4")
        np.testing.assert_array_equal(first["kernel"](a, b), a @ b)
    given = np.float32([1, 10]), np.float32([2, 3, 4]), np.int32([0, 1, 3]), np.int32([1, 0, 1])
    assert second["kernel"](*given).tolist() == [20, 43]


@pytest.mark.parametrize("most", [4, 12, 64])
def test_a_script_has_versions_that_inherit_loops_or_serve_all_sizes_or_none(most):
    computation = product(n := ts.size("n"))
    s = ts.Schedule(c := ts.Tensor(computation.outputs[0]))
    s[c].split(s[c].axes[1], 8)
    for version in s.specialize(n >= 20), s.specialize(n <= 8):
        version[c].vectorize(version[c].loops[2])
    record = dataclasses.replace(records.read(SAMPLE)[0], trace=s.trace)
    steps = [step[0] for step in scripted(record, product(ts.size("n", most=most)))["s"].trace]
    assert steps[1:] == {4: ["vectorize"], 12: ["specialize"], 64: ["specialize"] * 2}[most]


def test_the_record_for_the_nearest_range_wins_and_pruning_keeps_each(record, target, log):
    few, many = ts.size("n", typical=2, most=8), ts.size("n", typical=512)
    timed = (1.0, few), (2.0, few), (30.0, many), (40.0, many)
    records.append(log, [record(t, computation=serial.to_json(product(n))) for t, n in timed])

    def best(size):
        return [each.seconds for each in records.find(product(size), target, log)]

    assert best(ts.size("m", typical=4)) == [1, 2, 30, 40] and best(7) == []
    assert best(ts.size("m")) == [30, 40, 1, 2]
    assert records.prune(log).kept == 2 and best(many) == [30, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'["n",0,256,32]', b'["n",300,256,32]', "impossible range"),
        (b'["n",0,256,32]', b'["n",-1,256,32]', "impossible range"),
        (b'["n",0,256,32]', b'["n",0,256]', "a name and three numbers"),
        (b'["n",0,256,32]', b'["n",0,"256",32]', "is str, not int"),
        (b'"results":["n0"]', b'"results":["n1"]', "no variable 'n1'"),
        (b'"results":["n0"]', b'"results":[]', "an extent is str"),
        (b'"nodes":[],"results":["n0"]', b'"nodes":[["const","bool",true]],"results":[0]', "index"),
        (b'"nodes":[],"results":["n0"]', b'"nodes":[["read",0]],"results":[0]', "does not exist"),
        (b'"extents":', b'"other":', '"extents" is NoneType'),
        (b'{"n":32}', b'{"n":257}', '"probes" does not fit'),
        (b'{"n":32}', b'{"m":32}', '"probes" does not fit'),
        (b'{"n":32}', b"[32]", '"probes" does not fit'),
    ],
)
def test_forged_sizes_are_refused(old, new, message, log):
    assert old in LINES[0]
    log.write_bytes(LINES[0].replace(old, new))
    with pytest.warns(records.LogWarning, match=message):
        assert records.read(log) == []


@pytest.mark.parametrize("line", [LINES[0], LINES[-1]], ids=["dense", "sparse"])
def test_any_damage_is_refused_or_can_be_reported(line):
    junk = [None, True, -1, 0, 1, 2, 300, 2**40, 10**400, "", "n", "n0", "n1", "e0", "e1", "i0"]
    junk += ["rows", "floordiv", "float32[e0]", "int32[e1]", [], [[]], [0], {}]
    rng, reported = random.Random(0), 0
    for _ in range(400):
        data = json.loads(line)
        holders = [data["computation"], data["probes"], data["trace"][0][1]]
        for holder in holders:
            values = holder.values() if isinstance(holder, dict) else holder
            holders += [value for value in values if value and isinstance(value, list | dict)]
        holder = rng.choice(holders)
        place = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[place] = rng.choice(junk)
        try:
            record = from_line(json.dumps(data).encode())
        except (ValueError, ts.Error):
            continue
        reported += record.key[:8] in page(summarise([record]))
    assert reported > 10
