import codecs
import dataclasses
import gzip
import json
import subprocess
import sys
import threading

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import limits, records
from tensorsched.language.serial import family_of, key_of

pytestmark = pytest.mark.filterwarnings("error")

NEWER = b'{"record":3,"anything":"float32[8,8]"}\n'


def seconds_in(path):
    return [record.seconds for record in records.read(path)]


def read_with_one_warning(path, message):
    with pytest.warns(records.LogWarning, match=message) as caught:
        found = seconds_in(path)
    assert len(caught) == 1
    return found


def test_every_field_comes_back(record, matmul, tmp_path):
    full = record(
        times=[3.0, 1.0, 2.0],
        final=True,
        knobs={"record": 4, "computation": 'a\n\u2028"b'},
        message="名",
        run="r",
        elapsed=1.5,
        predicted=0.5,
        limits={"flops": 1e9, "bytes": 1e8},
    )
    written = [full, record(status="crashed", times=[], trace=[])]
    records.append(path := tmp_path / "new" / "log.jsonl", written)
    assert records.read(path) == written
    assert (full.seconds, full.key, full.family) == (2, key_of(matmul()), family_of(matmul()))


def test_numpy_scalars_are_written_as_numbers(record, log):
    records.append(log, [record(times=[np.float32(2)], knobs={"tile": np.int64(4)})])
    assert records.read(log)[0].knobs == {"tile": 4}


def reformatted(text):
    lines = [
        json.dumps(json.loads(line) | {"key": 1}, sort_keys=True) for line in text.splitlines()
    ]
    return "\n".join(lines).encode()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\n" + codecs.BOM_UTF8),
        lambda text: b"\n" + text.replace(b"\n", b" \n\n \t\n"),
        lambda text: text.replace(b"\n", b""),
        lambda text: text.replace(b"\n", codecs.BOM_UTF8),
        lambda text: text + bytes(100),
        reformatted,
    ],
)
def test_untidy_logs_read_like_clean_ones(change, record, matmul, target, log):
    written = [record(1.0, isa="x"), record(2.0, isa="x")]
    records.append(log, written)
    log.write_bytes(change(log.read_bytes()))
    assert records.read(log) == written
    log.write_bytes(log.read_bytes().replace(b'"x"', json.dumps(records.isa_of(target)).encode()))
    assert len(records.find(matmul(), target, log)) == 2


def test_a_cut_line_then_two_processes_appending(record, log):
    records.append(log, [record(1.0), record(2.0)])
    code = "import sys; from tensorsched import records\n"
    code += "found = records.read(sys.argv[1])[:1]\n"
    code += "for _ in range(200): records.append(sys.argv[1], found)"
    log.write_bytes(log.read_bytes()[:-40])
    command = [sys.executable, "-W", "ignore", "-c", code, log]
    assert [p.wait() for p in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert read_with_one_warning(log, "1 line .*line 2: it is cut short") == [1.0] * 401


def test_a_cut_log_joined_to_another_loses_only_the_cut_record(record, log):
    records.append(log, [record(1.0), record(2.0)])
    log.write_bytes(log.read_bytes()[:-40] + log.read_bytes())
    assert read_with_one_warning(log, "1 line") == [1, 1, 2]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"[1.0]", b"[-1.0]"),
        (b"[1.0]", b"[NaN]"),
        (b'"step",1.0', b'"step",1e999'),
        (b'"ok"', b'["ok"]'),
        (b'"threads":4', b'"threads":0'),
        (b'"threads":4,', b""),
        (b'"mul"', b'"eval"'),
        (b'"trace":', b'"trace":' + b"[" * 100_000),
        (b'"chip":"', b'"chip":"\xff'),
    ],
    ids=range(9),
)
def test_tampered_records_are_skipped(old, new, record, log):
    records.append(log, [record(1.0), record(2.0)])
    log.write_bytes(log.read_bytes().replace(old, new, 1) + b"[]\n7\n")
    assert read_with_one_warning(log, "3 lines .*line 1") == [2]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_log_saved_as_one_json_array_is_explained(indent, record, log):
    records.append(log, [record()])
    log.write_text(json.dumps([json.loads(log.read_text())], indent=indent))
    assert read_with_one_warning(log, r"line 1: a log has one JSON object a line.*\)\.$") == []


def test_newer_lines_are_skipped_but_survive_merging_and_pruning(record, log, tmp_path):
    records.append(log, [record(1.0), record(2.0), record(3.0)])
    log.write_bytes(NEWER + log.read_bytes().replace(b'"version":1', b'"version":99', 1))
    assert read_with_one_warning(log, "2 lines in a newer format") == [2, 3]
    with pytest.warns(records.LogWarning):
        assert records.merge([log], merged := tmp_path / "merged.jsonl") == 4
    assert records.prune(merged) == (3, 1, 0)
    assert read_with_one_warning(merged, "2 lines in a newer format") == [2]


def test_the_length_of_a_line_is_limited(record, log, monkeypatch):
    long = record(message="x" * 600_000)
    records.append(log, [long, record(2.0)])
    monkeypatch.setattr(limits, "LOG_LINE_BYTES", 10_000)
    with pytest.raises(ts.Error, match="longer than the limit"):
        records.append(log, [long, record(3.0)])
    assert read_with_one_warning(log, "longer than the limit") == [2, 3]


def test_a_full_disk_leaves_whole_records(record, log):
    records.append(log, [record()])
    size = log.stat().st_size
    code = f"""if True:
        import resource, sys, tensorsched as ts
        from tensorsched import records
        found = records.read(sys.argv[1])
        for limit, action in (
            ({size * 5 // 2}, lambda: records.append(sys.argv[1], found * 3)),
            (10, lambda: records.prune(sys.argv[1])),
        ):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            try: action()
            except ts.Error as error: print(error)
    """
    said = subprocess.run([sys.executable, "-c", code, log], capture_output=True, text=True).stdout
    assert said.count("cannot write the tuning log") == 2
    assert seconds_in(log) == [1, 1] and list(log.parent.iterdir()) == [log]


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda text: text.decode().encode("utf-16"), "UTF-16"), (gzip.compress, "compressed")],
)
def test_other_encodings_are_named_and_left_alone(change, message, record, log):
    records.append(log, [record()])
    log.write_bytes(before := change(log.read_bytes()))
    for action in (records.read, records.prune, lambda path: records.append(path, [record()])):
        with pytest.raises(ts.Error, match=message):
            action(log)
    assert log.read_bytes() == before


def test_merging_twice_adds_nothing(record, log, tmp_path):
    records.append(log, [record(1.0)])
    records.append(other := tmp_path / "other.jsonl", [*records.read(log), record(2.0)])
    assert [records.merge([log, other], log) for _ in range(2)] == [1, 0]
    assert seconds_in(log) == [1, 2]


def test_pruning_keeps_each_machines_best_and_wrong_answers(record, log, tmp_path):
    kept = [record(0.5, status="wrong"), record(3.0, final=True), record(9.0, chip="other")]
    records.append(log, [record(0.5), record(1.0), record(status="timeout"), *kept, kept[1]])
    log.write_bytes(log.read_bytes() + b"{cut")
    log.chmod(0o640)
    (link := tmp_path / "link").symlink_to(log)
    assert records.prune(link) == (3, 4, 1)
    assert records.read(log) == kept and link.is_symlink() and log.stat().st_mode & 0o777 == 0o640


def test_pruning_refuses_a_file_that_is_no_log(log):
    log.write_text("my notes\n")
    with pytest.raises(ts.Error, match="holds no tuning record"):
        records.prune(log)
    assert log.read_text() == "my notes\n"


def test_pruning_loses_no_concurrent_append(record, log):
    records.append(log, [first := record()])
    batches = [[dataclasses.replace(first, chip=str(n))] for n in range(150)]
    writer = threading.Thread(target=lambda: [records.append(log, batch) for batch in batches])
    writer.start()
    while writer.is_alive():
        records.prune(log)
    assert len(records.read(log)) == 151
