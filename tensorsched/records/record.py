"""One measured schedule of one computation, and its line in a log."""

import contextlib
import dataclasses
import datetime
import functools
import json
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

from tensorsched import limits
from tensorsched.caching import cached_property
from tensorsched.errors import Error
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.extents import as_extent, typical
from tensorsched.language import serial
from tensorsched.target import Target

VERSION = 1
LINE_START = b'{"record":'
_LAST_FIELD = b',"computation":'

Status = Literal["ok", "wrong", "crashed", "timeout", "refused"]
# For each of a computation's sizes, its least, its most and its typical value.
Ranges = tuple[tuple[int, int, int], ...]


class NewerVersion(Error):
    """A line of a later version than a kernel's record has. `fields` are those of its JSON."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__()
        self.fields = fields


class _Workload(NamedTuple):
    computation: dict[str, Any]
    key: str
    family: str
    sizes: tuple[SizeVar, ...]


def ranges_of(sizes: Iterable[SizeVar]) -> Ranges:
    return tuple((size.lo, size.hi, typical(as_extent(size))) for size in sizes)


def isa_of(target: Target) -> str:
    """What a schedule is shaped to: the architecture, and the vector registers' count and bits."""
    if target.gpu:
        return f"{target.arch} {target.cpu}"
    return f"{target.arch} {target.vector_registers}x{target.vector_bytes * 8}"


def now() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """docs/records.md says what each field means. Records of one computation share its JSON."""

    status: Status = "ok"
    final: bool = False
    times: Sequence[float] = dataclasses.field(default_factory=list)
    probes: Sequence[Mapping[str, int]] = ()
    """With sizes, their values in the calls whose times were combined into each of `times`."""
    chip: str
    target: str
    isa: str
    threads: int
    message: str = ""
    run: str = ""
    date: str = dataclasses.field(default_factory=now)
    elapsed: float = 0.0
    predicted: float | None = None
    limits: dict[str, float] | None = None
    """The machine's measured peaks per second, as "flops" and "bytes"."""
    knobs: dict[str, Any] = dataclasses.field(default_factory=dict)
    trace: list[list[Any]]
    computation: dict[str, Any] = dataclasses.field(repr=False)

    @classmethod
    def on(cls, target: Target, /, **fields: Any) -> Self:
        """A record whose `chip`, `target`, `isa` and `threads` describe `target`."""
        where = {"chip": target.chip, "target": target.name, "isa": isa_of(target)}
        return cls(**{**where, "threads": target.threads, **fields})

    @property
    def key(self) -> str:
        return self._workload.key

    @property
    def family(self) -> str:
        return self._workload.family

    @property
    def ranges(self) -> Ranges:
        """What it was tuned for. Times for other ranges cannot be compared with its own."""
        return ranges_of(self._workload.sizes)

    @property
    def seconds(self) -> float:
        """The median time of a call; infinite if there is none."""
        return statistics.median(self.times) if self.times else math.inf

    @cached_property
    def steps(self) -> str:
        """The trace in a form that can be hashed."""
        return _text(self.trace)

    @cached_property
    def _workload(self) -> _Workload:
        return _workload_of(_text(self.computation).encode())


def _plain(value: Any) -> Any:
    """NumPy's scalars and arrays, which `json` does not know."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return value.tolist()


_text = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_plain).encode


@functools.lru_cache(maxsize=1024)
def _workload_of(text: bytes) -> _Workload:
    data = json.loads(text)
    if isinstance(data, dict):
        _refuse_newer(data.get("version"), serial.VERSION, {})
    computation = serial.outline(data)
    key, family = serial.key_of(computation), serial.family_of(computation)
    return _Workload(data, key, family, computation.distinct_sizes)


def _refuse_newer(version: object, known: int, fields: Mapping[str, Any]) -> None:
    if type(version) is int and version > known:
        raise NewerVersion(fields)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30


def _is_step(step: Any) -> bool:
    return type(step) is list and bool(step) and type(step[0]) is str


def _is_probe(probe: Any, sizes: Sequence[SizeVar]) -> bool:
    has_each = type(probe) is dict and probe.keys() == {size.name for size in sizes}
    return has_each and all(
        type(probe[x.name]) is int and x.lo <= probe[x.name] <= x.hi for x in sizes
    )


VALID_FIELDS: dict[str, Callable[[Any], bool]] = {
    "status": get_args(Status).__contains__,
    "final": lambda final: type(final) is bool,
    "times": lambda times: type(times) is list and all(map(_is_positive, times)),
    **dict.fromkeys(["chip", "target", "isa", "message", "run", "date"], lambda s: type(s) is str),
    "threads": lambda threads: type(threads) is int and 0 < threads < 2**31,
    "elapsed": _is_amount,
    "predicted": lambda seconds: seconds is None or _is_positive(seconds),
    "limits": lambda peaks: (
        peaks is None or (type(peaks) is dict and all(map(_is_positive, peaks.values())))
    ),
    "probes": lambda probes: type(probes) is list,
    "knobs": lambda knobs: type(knobs) is dict,
    "trace": lambda trace: type(trace) is list and all(map(_is_step, trace)),
}
_REQUIRED = frozenset({"status", "chip", "target", "isa", "threads", "trace"})


def to_line(record: Record) -> bytes:
    """The record's line, without its end. One that would not load again is refused."""
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    # Optional fields that are empty are left out.
    said = {name: value for name, value in fields.items() if value or name in _REQUIRED}
    try:
        line = _text({"record": VERSION, **said}).encode()
        if len(line) > limits.LOG_LINE_BYTES:
            raise ValueError(f"it is longer than the limit of {limits.LOG_LINE_BYTES:,} bytes")
        from_line(line)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"this record cannot be logged: {error}.") from None
    return line


def from_line(line: bytes) -> Record:
    """Raises `NewerVersion`, or for a damaged line ValueError, RecursionError or ComputeError."""
    fields, workload = _parse(line)
    known = {name: value for name, value in fields.items() if name in VALID_FIELDS}
    if not known.keys() >= _REQUIRED:
        raise ValueError(f'"{min(_REQUIRED - known.keys())}" is missing')
    for name, value in known.items():
        if not VALID_FIELDS[name](value):
            raise ValueError(f'"{name}" is not valid')
    if not all(_is_probe(probe, workload.sizes) for probe in known.get("probes", ())):
        raise ValueError('"probes" does not fit the computation\'s sizes')
    known.setdefault("date", "")
    record = Record(computation=workload.computation, **known)
    record.__dict__["_workload"] = workload
    return record


def _parse(line: bytes) -> tuple[dict[str, Any], _Workload]:
    # The computation is written last, so one that was seen before need not be parsed again.
    head, _, tail = line.rpartition(_LAST_FIELD)
    if head.startswith(b"%s%d," % (LINE_START, VERSION)) and tail.endswith(b"}"):
        with contextlib.suppress(json.JSONDecodeError):
            return _loads(head + b"}"), _workload_of(tail[:-1])
    fields = _loads(line)
    version = fields.get("record") if isinstance(fields, dict) else None
    _refuse_newer(version, VERSION, fields)
    if version != VERSION:
        raise ValueError("it is not a record")
    return fields, _workload_of(_text(fields.get("computation")).encode())


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode


def _loads(text: bytes) -> Any:
    return _decode(text.decode())
