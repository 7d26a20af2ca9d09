"""The tuner's end of a worker process."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.measure import channel
from tensorsched.records.record import Status

# A fresh interpreter, which never imports the user's script.
BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from autotune.measure.worker import main; main(*map(int, sys.argv[2:]))"
)
# The reference must leave no threads spinning beside the kernel that is timed next.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_LAST_WORDS_BYTES = 400


class Failure(Exception):
    """A request that a worker could not meet."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status: Status = status


class Worker:
    """It dies with the thread that started it, and when a request crashes it or takes too long."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        self._connection, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - lives until `close`
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        arguments = [json.dumps(path), str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**environment, **_ONE_THREAD},
                process_group=0,  # Ctrl-C is for the tuner to handle.
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: str, limit: float, **arguments: object) -> Any:
        self._connection.settimeout(None if math.isinf(limit) else max(limit, 0.001))
        try:
            channel.send(self._connection, [request, arguments])
            status, reply = channel.receive(self._connection)
        except TimeoutError:
            self._end()
            raise Failure("timeout", f"no answer to {request} within {limit:.1f} s") from None
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # Python closes the socket before it has its exit status.
            raise self._cause_of_death(self._end()) from None
        if status != "ok":
            raise Failure(status, reply)
        return reply

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def close(self) -> None:
        self._end()
        self._connection.close()
        self._output.close()

    def _end(self) -> int:
        self._process.kill()
        return self._process.wait()

    def _cause_of_death(self, code: int) -> Failure:
        if code == -signal.SIGPROF:
            return Failure("timeout", "compiling took too long")
        size = self._output.seek(0, os.SEEK_END)
        self._output.seek(max(size - _LAST_WORDS_BYTES, 0))
        words = self._output.read().decode(errors="replace").strip()
        how = f"by a signal ({signal.strsignal(-code)})" if code < 0 else f"with status {code}"
        return Failure("crashed", f"the worker ended {how}" + (f": {words}" if words else ""))


class Supply:
    """Where a measurer gets its workers, and leaves those that are idle when it is done."""

    def take(self) -> Worker:
        return Worker()

    def leave(self, worker: Worker) -> None:
        worker.close()
