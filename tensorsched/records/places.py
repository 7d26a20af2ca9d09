"""Which files a `log=` argument stands for."""

import os
from pathlib import Path
from typing import Literal

from tensorsched import settings
from tensorsched.errors import Error

Log = str | os.PathLike[str] | Literal[False] | None

_PACKAGE = Path(__file__).resolve().parent.parent


def shipped_logs() -> list[Path]:
    """The logs that come with the package: inside it in a wheel, and beside it in a checkout."""
    inside, checkout = _PACKAGE / "tuning_logs", _PACKAGE.parent
    in_checkout = not inside.is_dir() and (checkout / "pyproject.toml").is_file()
    return sorted((checkout / "tuning_logs" if in_checkout else inside).glob("*.jsonl"))


def destination(log: Log) -> Path | None:
    """The file that tuning adds to, which need not exist yet."""
    if log is False:
        return None
    if log is None:
        return settings.log_override() or settings.user_log()
    if not isinstance(log, str | os.PathLike) or not os.fspath(log):
        raise Error(
            f"log is {log!r}. Give a file's path, None for the usual logs, or False for none."
        )
    return Path(os.path.expanduser(log))


def log_paths(log: Log) -> list[Path]:
    """The files to read records from. Only one that the caller named has to exist."""
    own = destination(log)
    if own is None:
        return []
    if log is None:
        shipped = [] if settings.log_override() else shipped_logs()
        return [own] * os.path.exists(own) + shipped
    if not os.path.exists(own):
        raise Error(
            f"there is no tuning log at {str(own.absolute())!r}. Mend the path, or tune with this "
            "log first."
        )
    return [own]
