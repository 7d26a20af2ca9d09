"""The `tensorsched` command."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0; 1 if the work failed; 2 if the command line is wrong; 130 on Ctrl-C."""
    from autotune.cli.app import app
    from tensorsched.errors import Error

    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # names may be in any script
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            app(arguments, prog_name="tensorsched")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (Error, OSError) as error:
        sys.exit(f"error: {_explained(error)}")
    except MemoryError:
        sys.exit("error: out of memory. Use smaller shapes.")
    sys.exit(0)


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{os.fsdecode(error.filename)!r}: {error.strerror}."
    return str(error)
