import pytest

import tensorsched as ts
from tensorsched import records, settings
from tensorsched.language.serial import to_json
from tensorsched.records import places


@pytest.fixture
def best(matmul, target):
    return lambda log: [record.seconds for record in records.find(matmul(), target, log)]


def test_only_this_computations_records_are_found_whatever_its_names(record, matmul, best, log):
    scaled = to_json(matmul())
    scaled["stages"][0]["nodes"][2][0] = "add"
    others = [to_json(matmul(9)), scaled, to_json(matmul(name="renamed"))]
    records.append(log, [record(n + 1.0, computation=each) for n, each in enumerate(others)])
    assert best(log) == [3]
    records.append(log, [record(0.5)])
    assert best(log) == [0.5, 3]


def test_this_chip_and_thread_count_win(record, best, log):
    unsuited = [record(0.1, isa="aarch64 32x128"), record(0.2, threads=2)]
    records.append(log, [*unsuited, record(1.0, chip="other"), record(2.0, threads=8), record(3.0)])
    assert best(log) == [3, 2, 1]


def test_finalists_outrank_lucky_timings(record, best, log):
    records.append(log, [record(1.0), record(3.0, final=True), record(2.0, final=True)])
    assert best(log) == [2, 3, 1]


def test_a_final_that_times_the_holder_again_outranks_a_quieter_earlier_one(record, best, log):
    def final(run, **times):
        return [record(t, final=True, run=run, trace=[[name]]) for name, t in times.items()]

    records.append(log, final("first", holder=1.0, second=1.1))
    records.append(log, final("elsewhere", other=1.4))
    assert best(log)[0] == 1.0
    records.append(log, final("later", holder=1.5, better=1.2))
    assert best(log) == [1.2, 1.4, 1.5, 1.0, 1.1]


def test_failures_and_traces_that_were_ever_wrong_are_never_best(record, best, log):
    failed = [record(0.1, status=status) for status in ("crashed", "timeout", "refused")]
    wrong = record(1.0, status="wrong", chip="other")
    records.append(log, [*failed, record(times=[]), record(1.0, final=True), wrong, record(2.0)])
    assert best(log) == [2]


@pytest.mark.parametrize("folder", ["tensorsched/tuning_logs", "tuning_logs"])
def test_where_records_come_from(folder, record, best, log, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(places, "_PACKAGE", tmp_path / "tensorsched")
    (tmp_path / "pyproject.toml").touch()
    assert best(None) == []
    records.append(tmp_path / folder / "shipped.jsonl", [record(1.0)])
    records.append(settings.user_log(), [record(2.0)])
    assert (best(None), best(False), records.destination(None)) == ([1, 2], [], settings.user_log())
    monkeypatch.setenv("TENSORSCHED_LOG", str(log))
    assert (best(None), records.destination(None)) == ([], log)
    records.append(log, [record(3.0)])
    assert (best(None), best(settings.user_log())) == ([3], [2])


def test_a_bad_log_argument_is_explained(best, log, tmp_path):
    for given, message in ((log, "no tuning log at"), (True, "Give a file"), (tmp_path, "direct")):
        with pytest.raises(ts.Error, match=message):
            best(given)


def test_an_unreadable_usual_log_does_not_stop_a_build(best, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    settings.user_log().mkdir(parents=True)
    with pytest.warns(records.LogWarning, match="Going on without it"):
        assert best(None) == []
