"""What the benchmarks share that run one list of Python functions on several systems."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.process import Worker


class Entry(NamedTuple):
    """`arguments` takes a generator and a size. Tests use `small`, and the benchmark `large`."""

    function: Callable
    arguments: Callable
    small: int
    large: int


class Catalog(dict[str, Entry]):
    """Entries by the names of their functions."""

    def add(self, arguments, small, large):
        """A decorator."""

        def register(function):
            self[function.__name__] = Entry(function, arguments, small, large)
            return function

        return register


@contextlib.contextmanager
def started(systems, module, cache=None):
    """A worker for each system, and a folder for their files, which is also the default cache."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        workers = (contextlib.closing(Worker(x, cache or folder, module=module)) for x in systems)
        yield dict(zip(systems, map(stack.enter_context, workers), strict=True)), folder


def score_of(gains):
    """A sentence with the geometric mean of the speed-ups, and the worst of them."""
    score, worst = statistics.geometric_mean(gains.values()), min(gains, key=gains.get)
    return f"Score {score:.2f}; the worst is {worst}, at {gains[worst]:.2f}."
