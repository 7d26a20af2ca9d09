"""Runs scripts in another process, so that a crash or a hang is a result like any other."""

import faulthandler
import gc
import json
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_SECONDS = 120


@dataclass(frozen=True)
class Outcome:
    kind: str  # "passed", or a failure's signature, which shrinking keeps
    detail: str = ""
    constructs: Sequence[str] = ()

    @property
    def failed(self):
        return self.kind != "passed"


class Worker:
    def __init__(self):
        self._process = None

    def run(self, script):
        if self._process is None:
            self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-m", __spec__.name],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                text=True,
            )
        print(json.dumps(script), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            outcome = Outcome(*json.loads(answer))
            if "check.py" in outcome.kind:  # the kernel ran, and may have damaged memory
                self.close()
            return outcome
        code = self._process.wait()
        self._errors.seek(0)
        ending = signal.Signals(-code).name if code < 0 else f"status {code}"
        outcome = Outcome(f"the process ended with {ending}", self._errors.read()[:3000])
        self.close()
        return outcome

    def close(self):
        if self._process is not None:
            self._process.communicate()
            self._errors.close()
            self._process = None


def _outcome(script):
    """Even a ScheduleError fails: refused steps are suppressed, and the rules may not raise."""
    names = {}
    try:
        exec(script, names)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {Path(place.filename).name}, {place.name}"
        return kind, "".join(traceback.format_exception(error, limit=-6))
    return "passed", "", names.get("constructs", ())


def _serve():
    faulthandler.enable()
    gc.set_threshold(50_000)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(_SECONDS, exit=True)
        print(json.dumps(_outcome(json.loads(line))), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve()
