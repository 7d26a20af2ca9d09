"""Runs each step in a process of its own, since a fault spoils the GPU for a whole process."""

import argparse
import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu import ROOT, report
from benchmarks.gpu.results import FAILED, FINISHED, STARTED, Results

_LAST_WORDS = 1500
# A case takes about this long beside its tuning, to import PyTorch and compute the reference.
_CASE_SECONDS = 15


def test_files() -> list[str]:
    """Those for a device, and those that run kernels on the simulator, which the GPU repeats."""
    simulated = [*ROOT.glob("tests/gpu/test_*.py"), *ROOT.glob("tests/frontends/*/test_gpu.py")]
    texts = {file: file.read_text("utf-8") for file in sorted(simulated)}
    repeated = [
        x for x, text in texts.items() if "cuda-sim" in text and x.name != "test_command.py"
    ]
    files = [*sorted(ROOT.glob("tests/**/on_device*.py")), *repeated]
    return [str(file.relative_to(ROOT)) for file in files]


class Session:
    def __init__(self, options: argparse.Namespace, deadline: float) -> None:
        self._options, self._deadline, self._folder = options, deadline, options.output.absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._results = Results(self._folder / "results.jsonl")
        self._files = test_files() if options.files is None else options.files

    def run(self) -> int:
        options, results = self._options, self._results
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A step that is ended leaves no core.
        status, words = self._child(self._worker("machine"), options.patience)
        if status != 0:
            print(words.strip() or "There was no time to look at the GPU.", file=sys.stderr)
            return 2
        print(f"On {results.read()['machine']['chip']}", flush=True)
        for step, fields in results.read().items() if options.retry else ():
            if fields["state"] == FAILED:
                for each in step, fields.get("run", step):
                    results.add(each, state="to be retried")
        self._test("not long")
        for name in options.cases:
            self._time(name)
        self._test("long")
        runs = [_run_name(file, marks) for file in self._files for marks in ("not long", "long")]
        left = [step for step in (*runs, *options.cases) if not results.is_finished(step)]
        print(self._report())
        if left:
            print(f"{len(left)} steps are left. Run the same command again to go on.")
        has_failed = any(each["state"] == FAILED for each in results.read().values())
        return 1 if has_failed else 3 if left else 0

    def _report(self) -> str:
        text = report.text(self._results.read())
        (self._folder / "report.md").write_text(text, "utf-8")
        return text

    def _worker(self, *arguments: object) -> list[str]:
        flags = ["--no-pytorch"] * (not self._options.pytorch)
        return ["benchmarks.gpu.worker", *map(str, (self._results.path, *arguments, *flags))]

    def _time(self, name: str) -> None:
        options, results = self._options, self._results
        left = self._deadline - time.monotonic()
        if results.is_finished(name) or left < options.seconds + _CASE_SECONDS:
            return
        results.add(name, state=STARTED)
        log = (options.log or self._folder / "tuning.jsonl").absolute()
        command = self._worker(name, "--seconds", options.seconds, "--log", log)
        status, words = self._child(command, options.seconds + options.patience)
        if status is not None and not results.is_finished(name):
            results.add(name, state=FAILED, message=words)
        print(report.row(name, results.read()[name]), flush=True)
        self._report()

    def _test(self, marks: str) -> None:
        """Nothing is timed meanwhile, so the files share the GPU."""
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda file: self._test_file(file, marks), self._files))
        self._report()

    def _test_file(self, file: str, marks: str) -> None:
        """Starts pytest again after each test that ends it. It leaves out those that are done."""
        results, run = self._results, _run_name(file, marks)
        command = ["pytest", "-q", "-p", "tests.gpu.with_gpu", "-p", "no:cacheprovider", file]
        command += ["-m", marks, f"--results={results.path}", f"--run={run}"]
        command.append(f"--patience={self._options.patience}")

        def tests(*states: str) -> list[str]:
            found = results.read().items()
            return [step for step, x in found if x.get("run") == run and x["state"] in states]

        while not results.is_finished(run):
            done = tests(*FINISHED)
            status, words = self._child(command, float("inf"))
            if status is None:
                return
            for step in tests(STARTED):
                results.add(step, state=FAILED, message=words)
            if tests(*FINISHED) == done and not results.is_finished(run):
                results.add(run, state=FAILED, message=words)
            if results.is_finished(run) and tests(*FINISHED):
                print(
                    f"{run}: {len(tests(*FINISHED))} ran, {len(tests(FAILED))} failed", flush=True
                )

    def _child(self, command: Sequence[str], seconds: float) -> tuple[int | None, str]:
        """Its status, or None if our own time ran out first; and the end of what it printed."""
        if (left := self._deadline - time.monotonic()) <= 0:
            return None, ""
        status: int | None = None
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", *command],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
            try:
                status, ending = process.wait(min(seconds, left)), ""
            except subprocess.TimeoutExpired:
                status, ending = (
                    (1, f"It hung for {seconds:g} s.") if seconds < left else (None, "")
                )
                process.send_signal(signal.SIGABRT)  # at which it prints where its threads are
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            words = output.read().decode(errors="replace") + ending
        with open(self._folder / "output.txt", "a", encoding="utf-8") as log:
            log.write(f"== {' '.join(command)}\n{words}\n")
        return status, words[-_LAST_WORDS:]


def _run_name(file: str, marks: str) -> str:
    return f"{file} ({marks})"
