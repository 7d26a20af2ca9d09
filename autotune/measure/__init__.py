"""Builds, checks and times candidates, outside the tuner's own process."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tensorsched.records.record import Status

# A schedule's steps as JSON text, which names a candidate everywhere.
TraceText = str


@dataclass(frozen=True)
class Outcome:
    trace: TraceText
    status: Status
    times: Sequence[float] = ()
    ratio: float = 1.0
    """Its time over its rival's, with the two timed in turns."""
    module: bytes = field(default=b"", repr=False)
    """The compiled code, so that it can be timed again or loaded without another build."""
    build_seconds: float = 0.0
    message: str = ""
    rival: "Outcome | None" = field(default=None, repr=False, compare=False)
    """What it was timed against. Set only if the leader may have changed in the meantime."""


class Measurer(Protocol):
    """Measures one computation on one kind of machine. A candidate's failure is an outcome."""

    @property
    def slots(self) -> int:
        """How many candidates it can work on at once."""

    @property
    def has_idle_workers(self) -> bool:
        """Whether some workers are idle, or soon will be, because they lack candidates."""

    def submit(self, trace: TraceText) -> None:
        """Start on a candidate, and return at once."""

    def results(self, rival: Callable[[], Outcome | None], seconds: float) -> Generator[Outcome]:
        """Outcomes, until it would be better to submit more or `seconds` have passed.

        Each is timed against the earlier outcome that `rival` gives when its turn comes. While
        there is none, candidates come in the order of submission, however long they take.
        """

    def compare(self, finalists: Sequence[Outcome], seconds: float) -> list[Outcome]:
        """Cancel all pending work and time the finalists in interleaved rounds.

        Gives an empty list if that fails.
        """

    def limits(self) -> dict[str, float]:
        """The machine's "flops" and "bytes" a second, the latter for this computation's size.

        Only the first call takes long. A later one may find a quieter moment, and a higher peak.
        They may be missing at first, if waiting for them would keep other workers idle.
        """

    def close(self) -> None: ...
