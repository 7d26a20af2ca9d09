"""The one place that reads the environment. Each setting is read anew whenever it is used."""

import os
from collections.abc import Collection
from pathlib import Path

from tensorsched.errors import Error


def num_threads() -> int | None:
    """The user's upper limit on threads, if there is one."""
    text = os.environ.get("TENSORSCHED_NUM_THREADS", "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise Error(
            f"TENSORSCHED_NUM_THREADS is {text!r}, but must be a whole number of at least 1. "
            "Unset it to use every core that this process may run on."
        )
    return int(text)


def cuda_binding(known: Collection[str]) -> str | None:
    """The package through which the user wants NVIDIA's driver reached, if any is named."""
    text = os.environ.get("TENSORSCHED_CUDA_BINDING", "").strip()
    if text and text not in known:
        raise Error(
            f"TENSORSCHED_CUDA_BINDING is {text!r}, but must be {' or '.join(known)}. "
            "Unset it to use the first of those that is installed."
        )
    return text or None


def cache_dir() -> Path:
    """The folder of compiled code."""
    return _folder("TENSORSCHED_CACHE_DIR") or _xdg("XDG_CACHE_HOME", ".cache")


def dump_dir() -> Path | None:
    """The folder that gets the IR after every pass, if the user asked for that."""
    return _folder("TENSORSCHED_DUMP")


def log_override() -> Path | None:
    """The tuning log to use in place of the user's own and the shipped ones."""
    path = _path("TENSORSCHED_LOG")
    if path is not None and os.path.isdir(path):
        raise Error(f"TENSORSCHED_LOG is {str(path)!r}, which is a folder. Set it to a file.")
    return path


def user_log() -> Path:
    """The user's own tuning log."""
    return _xdg("XDG_DATA_HOME", ".local/share") / "tuning.jsonl"


def _path(variable: str) -> Path | None:
    text = os.environ.get(variable, "")
    return Path(os.path.expanduser(text)).absolute() if text.strip() else None


def _folder(variable: str) -> Path | None:
    path = _path(variable)
    if path is not None and os.path.isfile(path):
        raise Error(f"{variable} is {str(path)!r}, which is a file. Set it to a folder.")
    return path


def _xdg(variable: str, under_home: str) -> Path:
    base = os.environ.get(variable, "")
    if not os.path.isabs(base):  # The XDG specification says to ignore relative paths.
        home = os.path.expanduser("~")
        # A container's user may have no home, and the working directory must play no part.
        base = os.path.join(home if os.path.isabs(home) else "/nonexistent", under_home)
    return Path(base, "tensorsched")
