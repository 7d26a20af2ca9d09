"""The `--dim` option, which gives a named dimension one size or a range of them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import typer

from autotune.measure.probes import middle_size
from tensorsched import limits
from tensorsched.ir.expr import SizeVar
from tensorsched.language.sizes import Size

# A range with no end and no typical size is taken to end here, when one size is picked from it.
_USUAL_MOST = 512
_NUMBER = r"([0-9]{1,20})"
_SETTING = re.compile(rf"(.+)={_NUMBER}(:(?:{_NUMBER}:)?{_NUMBER}?)?", re.DOTALL)


class Range(NamedTuple):
    """The values that a dimension may have. A fixed one has just one."""

    least: int
    most: int
    typical: int | None = None

    @property
    def usual(self) -> int:
        """The size of a made-up input."""
        most = _USUAL_MOST if self.most == limits.TENSOR_ELEMENTS else self.most
        return self.typical or max(middle_size(most), self.least)

    def extent(self, name: str) -> Any:
        """What stands in a placeholder's shape: a number, or a size."""
        if self.least == self.most:
            return self.least
        return Size(SizeVar(name, self.least, self.most, self.typical))

    def __str__(self) -> str:
        most = "" if self.most == limits.TENSOR_ELEMENTS else self.most
        return str(self.least) if self.least == self.most else f"{self.least}:{most}"


def misuse(message: str) -> Exception:
    return typer.BadParameter(message, param_hint="--dim")


def ranges_in(words: Sequence[str]) -> dict[str, Range]:
    """Each word is NAME=SIZE, NAME=LEAST:MOST or NAME=LEAST:TYPICAL:MOST. MOST may be left out."""
    ranges = {}
    for word in words:
        if (found := _SETTING.fullmatch(word)) is None:
            raise misuse(
                f"{word!r} is not NAME=SIZE or NAME=LEAST:MOST, as in batch=1 or sequence=1:512."
            )
        name, least, is_range, typical, most = found.groups()
        if not is_range:
            ranges[name] = Range(int(least), int(least))
            continue
        aim = int(typical) if typical else None
        given = Range(int(least), int(most or limits.TENSOR_ELEMENTS), aim)
        middle = given.least if given.typical is None else given.typical
        if not given.least <= middle <= given.most <= limits.TENSOR_ELEMENTS or given.typical == 0:
            raise misuse(
                f"{word!r} is no range. Give LEAST:MOST or LEAST:TYPICAL:MOST in rising order, "
                f"with TYPICAL from 1 and MOST up to {limits.TENSOR_ELEMENTS:,}."
            )
        ranges[name] = given
    return ranges


def refuse_unknown(ranges: Mapping[str, Range], names: Sequence[str]) -> None:
    for name in ranges:
        if name not in names:
            listed = ", ".join(names) or "none"
            raise misuse(f"no dimension is named {name!r}. The names are: {listed}.")
