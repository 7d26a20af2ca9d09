"""Lets kernels and jitted functions pass between processes that run the same release.

A pickle names internal functions, so it is no stored format. Each starts with the release that
wrote it, which is checked before anything else in it is looked up. `restore` and `check_release`
must keep their names, so that every release can refuse every other's pickles clearly.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorsched.errors import Error

# What `__reduce__` gives: a function, and the arguments with which it makes the object again.
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]


def recipe(function: Callable[..., Any], *arguments: object) -> Recipe:
    """Unpickles as `function(*arguments)`, in this release only."""
    return restore, (_Release(), function, *arguments)


def restore(checked: None, function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


def check_release(writer: str) -> None:
    if writer != _release():
        raise Error(
            f"this was pickled by another release of tensorsched ({writer}; here: {_release()}). "
            "A pickle passes only between processes with the same one. Build it again from its "
            "source, or store it with .export(folder) and open that with ts.load."
        )


class _Release:
    def __reduce__(self) -> Recipe:
        return check_release, (_release(),)


@functools.cache
def _release() -> str:
    """The version, and a digest of the source, since a checkout changes between versions."""
    from importlib import metadata

    digest, package = hashlib.sha256(), Path(__file__).parent
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.ll")]):
        digest.update(path.read_bytes())
    version = next((each.version for each in metadata.distributions(name="tensorsched")), "")
    return f"{version}+{digest.hexdigest()[:12]}"
