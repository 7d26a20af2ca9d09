"""The error that passes such as `int8_weights` cost a model, on one call's inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autotune.cli import terminal
from autotune.cli.model import OpenedModel
from autotune.measure.inputs import Values
from autotune.report.summary import printable


class OutputError(NamedTuple):
    """`relative` is the norm of the difference over that of the exact output.

    Both figures are None if the shapes differ, or the elements that are not finite.
    """

    name: str
    relative: float | None
    largest: float | None


@dataclass(frozen=True)
class Loss:
    passes: Sequence[str] = ()
    errors: Sequence[OutputError] = ()

    @staticmethod
    def of(opened: OpenedModel, outputs: Mapping[str, Values]) -> "Loss":
        """It compiles and runs the model once more, without those passes."""
        if not opened.inexact_passes:
            return Loss()
        exact = opened.outputs_here(is_exact=True)
        errors = [_error(name, outputs[name], exact[name]) for name in outputs if name in exact]
        return Loss(opened.inexact_passes, errors)

    def as_data(self) -> dict[str, Any]:
        return {"errors": [each._asdict() for each in self.errors]} if self.passes else {}

    def print(self) -> None:
        if not self.passes:
            return
        terminal.say(f"The error of {' and '.join(self.passes)}, on these inputs:")
        rows = [
            [
                printable(name),
                *(["no match", ""] if share is None else [f"{share:.3%}", f"{most:.3g}"]),
            ]
            for name, share, most in self.errors
        ]
        terminal.print_table(["output", ">relative", ">largest"], rows)


def _error(name: str, found: Values, exact: Values) -> OutputError:
    found, exact = (np.asarray(each).astype(np.float64) for each in (found, exact))
    if found.shape != exact.shape:
        return OutputError(name, None, None)
    finite = np.isfinite(found) & np.isfinite(exact)
    if not np.array_equal(found[~finite], exact[~finite], equal_nan=True):
        return OutputError(name, None, None)
    difference = found[finite] - exact[finite]
    distance, norm = (float(np.linalg.norm(x)) for x in (difference, exact[finite]))
    relative = distance / norm if norm else float(distance > 0)
    largest = float(abs(difference).max(initial=0))
    return OutputError(name, *((relative, largest) if math.isfinite(relative) else (None, None)))
