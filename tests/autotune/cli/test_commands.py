import dataclasses
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorsched import records
from tensorsched.runtime.fallback import Fallback
from tensorsched.target import resolve_target

MATMUL = "matmul", "32x48", "48x64"


def test_tuning_ends_beside_numpy_with_a_record_that_the_other_commands_find(command):
    ran = command("tune", *MATMUL, "--trials", 3)
    assert ran.status == 0 and "1 trial, best" in ran.err
    rows = [line.split()[0] for line in ran.out.splitlines() if "GFLOP/s" in line]
    assert rows == ["tuned", "untuned", "NumPy"] and "usual.jsonl" in ran.out

    (row,) = command("best", "--json").json["best"]
    assert (row["used"], row["flops"]) == (True, 2 * 32 * 48 * 64)
    timed = command("bench", row["key"][:6], "--seconds", 0.01, "--json").json
    assert timed["logged_seconds"] == row["seconds"] and timed["tuned_seconds"] > 0

    script = {}
    exec(command("show", *MATMUL).out, script)
    assert script["s"].trace == command("show", "--json").json["record"]["trace"]
    assert (script["kernel"](np.ones((32, 48), "f4"), np.ones((48, 64), "f4")) == 48).all()
    for form in ("loops", "llvm", "asm"):
        assert command("show", "--as", form).out.strip() == script["kernel"].source(form).strip()


def test_bench_times_the_native_call(command, monkeypatch):
    monkeypatch.setattr(Fallback, "__call__", lambda *_, **__: pytest.fail("a slow call"))
    assert command("bench", "relu", 64, "--seconds", 0.01, "--json").json["untuned_seconds"] > 0


def test_tuning_a_function_prints_only_json(command, tmp_path):
    source = "import tensorsched as ts\ndef f():\n    print('noise')\n"
    source += (
        "    x = ts.placeholder((8, 8))\n    return [x], [ts.ops.relu(x), ts.ops.softmax(x)]\n"
    )
    (tmp_path / "work.py").write_text(source)
    result = command("tune", "work.py:f", "--trials", 1, "--log", "new/my.jsonl", "--json").json
    assert (result["trials"], result["numpy_seconds"]) == (1, None)
    assert result["trace"] == records.read(result["log"])[-1].trace


def test_a_terminal_shows_progress_and_ctrl_c_keeps_the_trials(tmp_path):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "autotune", "tune", *MATMUL, "--log", tmp_path / "log.jsonl"]
    environment = {"PYTHONPATH": str(Path(__file__).parents[3]), "TERM": "xterm"}
    with open(ours, "rb", 0) as screen:
        process = subprocess.Popen(
            line,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | environment,
            # A test run in the background would hand on an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(theirs)
        seen = b""
        while b", best" not in seen:
            seen += screen.read(4096)
        process.send_signal(signal.SIGINT)
        while b"run again to go on" not in seen:
            seen += screen.read(4096)
        assert process.wait() == 130
    assert b"Traceback" not in seen and records.read(tmp_path / "log.jsonl")


def test_best_says_which_machines_record_is_used(command, sample):
    first, target = records.read(sample)[0], resolve_target("cpu")
    here = {"isa": records.isa_of(target), "threads": target.threads}

    def add(**fields):
        records.append("usual.jsonl", [dataclasses.replace(first, **here | fields)])
        return command("best").out

    assert "no: other instructions" in add(chip="[red]\x1b", isa="other")
    assert "yes, from another chip" in add(chip="faster", times=[1e-9])
    listed = add(chip=target.chip)
    assert "no: outranked" in listed and "[red]\\x1b" in listed


def test_merging_and_pruning_keep_the_best_and_leave_the_sources(command, sample):
    before, text = command("best", sample, "--json").json["best"], sample.read_bytes()
    after = command("best", sample, sample, "--merge", "all.jsonl", "--prune", "--json").json
    assert after["merged"] == text.count(b"\n") and after["pruned"][0]["kept"] == len(before)
    assert {r["key"]: r["seconds"] for r in after["best"]} == {
        r["key"]: r["seconds"] for r in before
    }
    assert sample.read_bytes() == text


def test_a_damaged_log_gives_one_warning(command, sample):
    sample.write_bytes(sample.read_bytes()[:-30])
    ran = command("best", sample)
    assert ran.status == 0 and ran.err.count("warning:") == 1 and "cut short" in ran.err


@pytest.mark.parametrize("form", ["python", "loops"])
def test_a_tampered_trace_is_refused(form, command, sample):
    first = records.read(sample)[0]
    records.append("usual.jsonl", [dataclasses.replace(first, trace=[["parallel", [0, 2]]])])
    ran = command("show", "--as", form)
    assert ran.status == 1 and "step 1 of the trace" in ran.err


def test_a_report_never_replaces_a_log(command, sample):
    text = sample.read_bytes()
    assert command("report", sample, "--output", sample).status == 1
    assert sample.read_bytes() == text
    written = command("report", "--log", sample, "--json").json
    assert written["records"] == text.count(b"\n") and Path(written["output"]).is_file()
