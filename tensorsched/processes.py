"""Starts a function of this package in a fresh interpreter."""

import json
import os
import subprocess
import sys
from typing import IO

from tensorsched.forks import NO_FORK

# Unlike multiprocessing's "spawn", this never imports the user's script.
_BOOTSTRAP = (
    "import importlib, json, sys; "
    "sys.path[:], module, function, arguments = json.loads(sys.argv[1]); "
    "getattr(importlib.import_module(module), function)(*arguments)"
)


def start_python(
    module: str, function: str, *arguments: str | int, stdin: IO[bytes] | int, stderr: int
) -> "subprocess.Popen[bytes]":
    """Calls `module.function(*arguments)` with this process's imports. Its output is a pipe."""
    request = json.dumps([[*map(os.path.abspath, sys.path)], module, function, arguments])
    with NO_FORK:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, request],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )
