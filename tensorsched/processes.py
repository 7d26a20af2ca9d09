"""Starts a function of this package in a fresh interpreter."""

import json
import os
import sys

# Unlike multiprocessing's "spawn", this never imports the user's script.
_BOOTSTRAP = (
    "import importlib, json, sys; "
    "sys.path[:], module, function, arguments = json.loads(sys.argv[1]); "
    "getattr(importlib.import_module(module), function)(*arguments)"
)


def python_command(module: str, function: str, *arguments: str | int) -> list[str]:
    """The command line that calls `module.function(*arguments)`, with this process's imports."""
    request = [*map(os.path.abspath, sys.path)], module, function, arguments
    return [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(request)]
