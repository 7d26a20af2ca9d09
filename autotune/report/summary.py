"""Records gathered by what was tuned and where."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from autotune.measure.roofline import FlopsAndBytes, flops_and_bytes
from tensorsched.caching import cached_property
from tensorsched.ir.printer import quote
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.records import Record
from tensorsched.records.choose import by_merit

_MOST_LISTED = 4


def title(computation: Computation) -> str:
    """Such as `matmul(float32[8,4], const float32[4,2])`."""
    operands = [serial.type_text(array) for array in computation.inputs]
    operands += [f"const {serial.type_text(array)}" for array in computation.constants]
    return f"{_listed([quote(array.name) for array in computation.outputs])}({_listed(operands)})"


def _listed(items: Sequence[str]) -> str:
    return ", ".join([*items[:_MOST_LISTED], *["..."] * (len(items) > _MOST_LISTED)])


def printable(text: str) -> str:
    """Text from a log, with line ends and terminal controls spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@dataclass
class Summary:
    """The records of one computation on one chip with one thread count, in the log's order."""

    records: list[Record]
    best: Record | None = None

    @property
    def sample(self) -> Record:
        return self.best or self.records[-1]

    @cached_property
    def computation(self) -> Computation:
        return serial.outline(self.sample.computation)

    @cached_property
    def work(self) -> FlopsAndBytes:
        return flops_and_bytes(self.computation)

    @property
    def trials(self) -> list[Record]:
        return [record for record in self.records if not record.final]


def summarise(records: Iterable[Record]) -> list[Summary]:
    records = list(records)
    summaries: dict[object, Summary] = {}
    for record in records:
        summaries.setdefault(_group(record), Summary([])).records.append(record)
    for record in reversed(by_merit(records)):
        summaries[_group(record)].best = record
    return list(summaries.values())


def _group(record: Record) -> object:
    return record.key, record.chip, record.isa, record.threads
