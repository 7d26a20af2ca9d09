"""A worker process that runs only while it is being asked something."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import peers

ROOT = Path(__file__).resolve().parent.parent


def source_tree(version: str, scratch: Path) -> Path:
    """The folder that `version` names, or else that commit's files, written to `scratch`."""
    if Path(version, "tensorsched").is_dir():
        return Path(version).resolve()
    archive = subprocess.run(["git", "archive", version], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        raise SystemExit(f"{version!r} is neither a commit nor a folder that holds tensorsched.")
    scratch.mkdir()
    subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
    return scratch


class Worker:
    """Stopped between requests, since an idle library's threads spin and would take a core."""

    def __init__(
        self,
        system: str,
        cache: Path,
        python: Path | None = None,
        module: str = "benchmarks.worker",
        root: Path = ROOT,
    ) -> None:
        environment = {key: value for key, value in os.environ.items() if key not in peers.UNSET}
        if system in peers.PEERS:
            environment |= peers.ENVIRONMENT
        environment["TENSORSCHED_CACHE_DIR"] = str(cache)
        # A group of its own lets one signal reach the worker's children. If we are killed, the
        # kernel also hangs up on the stopped group that we leave behind.
        self.process = subprocess.Popen(
            [python or sys.executable, "-m", module, system],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=root,
            env=environment,
            process_group=0,
        )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def send(self, request: str, **arguments: Any) -> None:
        assert self.process.stdin
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([request, arguments]), file=self.process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        """The reply, which holds "error" if the request failed or the process died."""
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            return {"error": f"its process ended with status {self.process.wait()}"}
        self._signal(signal.SIGSTOP)
        return dict(json.loads(line))

    def ask(self, request: str, **arguments: Any) -> dict[str, Any]:
        self.send(request, **arguments)
        return self.receive()

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self.process:
            pass

    def _signal(self, number: int) -> None:
        if self.process.returncode is None:
            os.killpg(self.process.pid, number)
