"""The command for a real GPU, rehearsed over the stand-in driver."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.gpu import cases, report, wheels
from benchmarks.gpu.results import Results
from tests.gpu.processes import python

SIMULATED_TESTS = """
import os
import numpy as np
import pytest
import tensorsched as ts

@pytest.mark.parametrize("trouble", ["none", "fail", "hang", "after"])
def test_it(trouble):
    if trouble in ("fail", "hang"):
        with open(os.path.join(os.environ["STAND_IN_FOLDER"], trouble), "w") as request:
            request.write("1")
    x = ts.placeholder(4)
    kernel = ts.build([x], ts.compute(4, lambda i: x[i] + 1), target=SIMULATOR)
    assert kernel(np.zeros(4, "float32")).tolist() == [1] * 4
""".replace("SIMULATOR", repr("cuda-sim"))
# Only the test that hangs has little time, so that a busy machine fails no other.
IMPATIENCE = """
def pytest_runtest_protocol(item):
    item.config.option.patience = 3 if "hang" in item.name else 600
"""


@pytest.mark.long
def test_it_goes_on_past_a_fault_and_a_hang_and_resumes(stand_in, tmp_path):
    (file := tmp_path / "test_it.py").write_text(SIMULATED_TESTS)
    (own := tmp_path / "twins").mkdir()  # Other tests must not meet the requests to misbehave.
    stand_in = stand_in | {"STAND_IN_FOLDER": str(own), "TENSORSCHED_CACHE_DIR": str(own / "cache")}
    (tmp_path / "conftest.py").write_text(IMPATIENCE)
    command = "-m", "benchmarks.gpu", "--output", tmp_path, "--seconds", "0", "--no-pytorch"
    done = python(*command, "--tests", file, "--cases", **stand_in)
    Path(stand_in["STAND_IN_FOLDER"], "hang").unlink(missing_ok=True)
    steps = Results(tmp_path / "results.jsonl").read()
    tests = {re.sub(r".*\[|\]", "", name): x for name, x in steps.items() if "run" in x}
    states = {name: each["state"] for name, each in tests.items()}
    assert states == {"none": "passed", "fail": "failed", "hang": "failed", "after": "passed"}
    assert "error 700" in tests["fail"]["message"] and tests["after"]["repeated"] == 1
    assert "Timeout" in (tmp_path / "output.txt").read_text() and done.returncode == 1

    # The first case faults. The tests, which are done, are not run again.
    Path(stand_in["STAND_IN_FOLDER"], "fail").write_text("1")
    done = python(*command, "--tests", file, "--cases", "scores", "matmul_128", **stand_in)
    assert re.search(r"\| scores \|.* failed \|\n\| matmul_128 \| \d", done.stdout), done.stdout
    assert Results(tmp_path / "results.jsonl").read().items() >= steps.items()
    assert "Tests: 2 passed, 2 failed" in (tmp_path / "report.md").read_text()


def test_results_outlive_a_writer_that_died_within_its_line(tmp_path):
    results = Results(tmp_path / "results.jsonl")
    results.add("machine", state="passed", chip="A", software="B")
    results.add("half_matmul_ffn", state="failed", tuned=9.0, message="earlier")
    results.add("half_matmul_ffn", state="started")
    with open(results.path, "a") as file:
        file.write('{"step": "half_matmul_ffn", "untu')
    results.add("half_matmul_ffn", untuned=4e-6, pytorch=3e-6)
    assert not results.is_finished("half_matmul_ffn")
    results.add("half_matmul_ffn", state="passed")
    row = "| half_matmul_ffn | 4.00 |  |  | 3.00 | 0.75 | 0.85 | missed |"
    assert row in report.text(results.read())


@pytest.mark.parametrize(
    "case", [cases.HalfMatmul(24, 16, 40), cases.HalfAttention(2, 33, 16, is_causal=True)], ids=str
)
def test_a_float16_case_agrees_with_its_reference_and_a_wrong_row_shows(case):
    result, reference = ts.evaluate(*case.declare())(*case.arrays()), case.reference()
    assert cases.problem_with(case, result, reference) is None
    result[..., -1, :] *= np.float16(1.02)
    assert "differs from float64" in cases.problem_with(case, result, reference)


@pytest.mark.long
def test_only_what_is_missing_is_taken_from_the_wheels(tmp_path, monkeypatch):
    for name in "absent", "numpy":
        with zipfile.ZipFile(wheel := tmp_path / f"{name}-99-py3-none-any.whl", "w") as archive:
            archive.writestr(f"{name}.py", "")
            about = f"{name}-99.dist-info"
            archive.writestr(
                f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 99"
            )
            archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            archive.writestr(f"{about}/RECORD", "")
        wheels.repack(wheel)
    monkeypatch.setattr(wheels, "requirements", lambda: ["absent", "numpy"])
    wheels.install_missing(tmp_path, str(tmp_path / "site"))
    assert [each.name for each in (tmp_path / "site").glob("*.py")] == ["absent.py"]
