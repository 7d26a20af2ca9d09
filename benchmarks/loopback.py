"""A real Dask scheduler and `dask worker` processes, with every listener on 127.0.0.1."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOST = "127.0.0.1"


class Loopback:
    """The scheduler is a process too, so that it does not share the client's interpreter."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processes: list[subprocess.Popen[bytes]] = []
        file = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", str(file))
        end = time.monotonic() + 60
        while not (file.exists() and file.read_text().endswith("}")):
            if self.scheduler.poll() is not None or time.monotonic() > end:
                self.close()
                raise RuntimeError((folder / "dask.log").read_text())
            time.sleep(0.05)
        self.address: str = json.loads(file.read_text())["address"]

    def worker(self, *options: str, **settings: str) -> subprocess.Popen[bytes]:
        usual = "--nthreads", "1", "--no-nanny", "--local-directory", str(self.folder)
        return self._start("worker", self.address, *usual, *options, **settings)

    def close(self) -> None:
        for process in self._processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, role: str, *options: str, **settings: str) -> subprocess.Popen[bytes]:
        # Dask serves HTTP even with no dashboard, and by default on every interface.
        listeners = "--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with open(self.folder / "dask.log", "ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", role, *listeners, *options],
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": path, "TMPDIR": str(self.folder)} | settings,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._processes.append(process)
        return process
