import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from autotune.cli import main

SAMPLE = Path(__file__).parents[2] / "records" / "version_1.jsonl"


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder with no usual logs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORSCHED_LOG", str(tmp_path / "usual.jsonl"))
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*words):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, words)))
        out, err = capsys.readouterr()
        code = stopped.value.code
        return Ran(1, out, err + code) if isinstance(code, str) else Ran(code, out, err)

    return run


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copy(SAMPLE, tmp_path / "sample.jsonl"))
