"""A small plot in SVG. Its looks come from the page's style sheet."""

import html
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

PlotPoint = tuple[float, float]

_WIDTH, _HEIGHT = 400, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 380, 12, 244
_MOST_TICKS = 7
# Further dots would only make the page slow.
_MOST_DOTS = 600


@dataclass(frozen=True)
class PlotAxis:
    label: str
    low: float
    high: float
    format: Callable[[float], str]
    logarithmic: bool = True

    @classmethod
    def around(
        cls, label: str, values: Sequence[float], format: Callable[[float], str]
    ) -> "PlotAxis":
        low, high = min(values), max(values)
        margin = max((high / low) ** 0.06, math.sqrt(1.5 * low / high))
        return cls(label, low / margin, high * margin, format)

    def share(self, value: float) -> float:
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        if self.logarithmic and self.high > 4 * self.low:
            first, last = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
            for digits in ((1, 2, 5), (1, 3), (1,)):
                values = [d * 10.0**power for power in range(first, last + 1) for d in digits]
                found = [value for value in values if self.low <= value <= self.high]
                if len(found) <= _MOST_TICKS:
                    break
            return found[:: math.ceil(len(found) / _MOST_TICKS)]
        least = (self.high - self.low) / (_MOST_TICKS - 1)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * digit for digit in (1, 2, 5, 10) if unit * digit >= least)
        steps = (n * step for n in itertools.count(math.ceil(self.low / step)))
        return list(itertools.takewhile(lambda value: value <= self.high, steps))


class Plot:
    def __init__(self, x: PlotAxis, y: PlotAxis) -> None:
        self._x, self._y = x, y
        self._parts: list[str] = []
        for value in x.ticks():
            self.line([(value, y.low), (value, y.high)], "grid")
            self._text(self._place((value, y.low))[0], _BOTTOM + 16, x.format(value), "middle")
        for value in y.ticks():
            self.line([(x.low, value), (x.high, value)], "grid")
            self._text(_LEFT - 6, self._place((x.low, value))[1] + 4, y.format(value), "end")
        self.line([(x.low, y.high), (x.low, y.low), (x.high, y.low)], "axis")
        self._text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, x.label, "middle")
        self._parts.append('<g transform="rotate(-90)">')
        self._text(-(_TOP + _BOTTOM) / 2, 12, y.label, "middle")
        self._parts.append("</g>")

    def _place(self, point: PlotPoint) -> PlotPoint:
        across, up = self._x.share(point[0]), self._y.share(point[1])
        return round(_LEFT + across * (_RIGHT - _LEFT), 1), round(
            _BOTTOM - up * (_BOTTOM - _TOP), 1
        )

    def _text(self, x: float, y: float, text: str, anchor: str) -> None:
        self._parts.append(
            f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(text)}</text>'
        )

    def line(self, points: Iterable[PlotPoint], style: str) -> None:
        listed = " ".join(f"{x},{y}" for x, y in map(self._place, points))
        self._parts.append(f'<polyline class="{style}" points="{listed}"/>')

    def dots(self, points: Sequence[PlotPoint], style: str, radius: float = 2.5) -> None:
        for x, y in map(self._place, points[:: len(points) // _MOST_DOTS + 1]):
            self._parts.append(f'<circle class="{style}" cx="{x}" cy="{y}" r="{radius}"/>')

    def svg(self) -> str:
        label = html.escape(f"{self._y.label} against {self._x.label}")
        opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">'
        return "".join([opening, *self._parts, "</svg>"])
