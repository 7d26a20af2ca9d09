import shutil

import pytest

from tests.codegen import diff


@pytest.mark.long
def test_a_planted_change_is_found_in_the_cases_that_it_touches(tmp_path, capsys):
    for package in ("tensorsched", "benchmarks", "tests"):
        shutil.copytree(diff.ROOT / package, tmp_path / package)
    planted = 0
    for path in (tmp_path / "tensorsched/codegen").glob("*.py"):
        if "fadd" in (text := path.read_text()):
            planted += path.write_text(text.replace("fadd", "fsub"))
    assert planted

    assert diff.main([str(tmp_path), "--only", r"(blur|transpose)\.znver3"]) == 1
    report = capsys.readouterr().out
    assert "differs: operator.blur.znver3\n1 of 2 cases differ." in report
    assert "fsub" in report
