"""Names of devices, as TensorFlow writes them, and the scopes that ask for one."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Any

from tensorsched.errors import Error

_WORD, _NUMBER = r"[A-Za-z][\w.-]*", r"\d{1,9}"
_PARTS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"job:(?P<job>{_WORD}|\*)",
        rf"replica:(?P<replica>{_NUMBER}|\*)",
        rf"task:(?P<task>{_NUMBER}|\*)",
        rf"device:(?P<device_type>{_WORD}|\*)(?::(?P<device_index>{_NUMBER}|\*))?",
        rf"(?P<device_type>(?i:cpu|gpu))(?::(?P<device_index>{_NUMBER}|\*))?",
    )
]


@dataclass(frozen=True)
class DeviceSpec:
    """Part or all of a device's name. A field that is None is left open."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    device_index: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            is_word = name in ("job", "device_type")
            kind, pattern = (str, _WORD) if is_word else (int, _NUMBER)
            if type(value) is not kind or not re.fullmatch(pattern, str(value), re.ASCII):
                wanted = "a word" if is_word else "a whole number from 0"
                raise Error(f"a device's {name} is {value!r}. Give {wanted}, or None.")
        if self.device_type and self.device_type.upper() in ("CPU", "GPU"):
            object.__setattr__(self, "device_type", self.device_type.upper())

    @classmethod
    def from_string(cls, spec: str) -> DeviceSpec:
        """Read a name such as "/job:worker/replica:0/task:0/device:GPU:0" or "/CPU:0"."""
        found: dict[str, Any] = {}
        for part in filter(None, spec.split("/")) if isinstance(spec, str) else ["?"]:
            match = next(filter(None, (pattern.fullmatch(part) for pattern in _PARTS)), None)
            if match is None or found.keys() & match.groupdict().keys():
                raise Error(
                    f"cannot read the device {spec!r}. Write each part at most once, as in "
                    '"/job:worker/replica:0/task:0/device:GPU:0" or "/CPU:0".'
                )
            found |= match.groupdict()
        found = {name: text for name, text in found.items() if text not in (None, "*")}
        found |= {name: int(text) for name, text in found.items() if text.isdigit()}
        return cls(**found)

    def to_string(self) -> str:
        """The full form, without the fields that are open."""
        given = self._given()
        parts = [f"/{name}:{given[name]}" for name in ("job", "replica", "task") if name in given]
        if "device_type" in given or "device_index" in given:
            parts.append(f"/device:{self.device_type or '*'}:{given.get('device_index', '*')}")
        return "".join(parts)

    def make_merged_spec(self, inner: DeviceSpec) -> DeviceSpec:
        """This one, with the fields that `inner` gives in place of its own."""
        return replace(self, **inner._given())

    def _given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


ANYWHERE = DeviceSpec()
requested: ContextVar[DeviceSpec] = ContextVar("requested", default=ANYWHERE)


@contextlib.contextmanager
def device(spec: str | DeviceSpec | None) -> Iterator[DeviceSpec]:
    """Place the operators that are traced inside. Scopes merge, and None clears the outer ones."""
    merged = ANYWHERE
    if spec is not None:
        inner = spec if isinstance(spec, DeviceSpec) else DeviceSpec.from_string(spec)
        merged = requested.get().make_merged_spec(inner)
    outer = requested.set(merged)
    try:
        yield merged
    finally:
        requested.reset(outer)
