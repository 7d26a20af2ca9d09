"""Records gathered by what was tuned and where."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from autotune.measure.roofline import FlopsAndBytes, flops_and_bytes
from tensorsched import limits
from tensorsched.caching import cached_property
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.printer import quote
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.records import Record
from tensorsched.records.choose import by_merit, contest_of

_MOST_LISTED = 4


def title(computation: Computation) -> str:
    """Such as `matmul(float32[8,4], const float32[4,2])`, and any declared ranges of sizes."""
    operands = [serial.type_text(array) for array in computation.inputs]
    operands += [f"const {serial.type_text(array)}" for array in computation.constants]
    call = f"{_listed([quote(array.name) for array in computation.outputs])}({_listed(operands)})"
    ranges = [text for size in computation.distinct_sizes if (text := _range_text(size))]
    return f"{call} for {_listed(ranges)}" if ranges else call


def _range_text(size: SizeVar) -> str:
    """In the form that --dim takes. It is empty if nothing was declared."""
    most = size.hi if size.hi < limits.TENSOR_ELEMENTS else ""
    ends = [size.lo, size.typical, most] if size.typical else [size.lo, most]
    return f"{quote(size.name)}={':'.join(map(str, ends))}" if any(ends) else ""


def _listed(items: Sequence[str]) -> str:
    return ", ".join([*items[:_MOST_LISTED], *["..."] * (len(items) > _MOST_LISTED)])


def printable(text: str) -> str:
    """Text from a log, with line ends and terminal controls spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@dataclass
class Summary:
    """The records of one computation and range of sizes on one machine, in the log's order."""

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
        return flops_and_bytes(self.computation, self.sample.probes)

    @property
    def trials(self) -> list[Record]:
        return [record for record in self.records if not record.final]


def summarise(records: Iterable[Record]) -> list[Summary]:
    records = list(records)
    summaries: dict[object, Summary] = {}
    for record in records:
        summaries.setdefault(contest_of(record), Summary([])).records.append(record)
    for record in reversed(by_merit(records)):
        summaries[contest_of(record)].best = record
    return list(summaries.values())
