"""An SVG picture of a graph: as it was traced, and beside that the kernels that it became."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

from tensorsched.graph.flow import Flow, as_flow
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.placement import Segment
from tensorsched.ir.printer import format_buffer
from tensorsched.language.definition import Array

# In pixels.
_LETTER, _LINE, _PADDING, _GAP, _TITLE = 7.3, 16, 8, 28, 48
_MOST_LETTERS = 60
_GIVEN, _OPERATOR, _FUSED, _AT_LOAD = "#f1f3f5", "#ffffff", "#d0ebff", "#fff3bf"


@dataclass(eq=False)
class _Box:
    lines: list[str]
    colour: str
    sources: list["_Box"] = field(default_factory=list)
    x: float = 0  # of the middle
    y: float = 0  # of the top

    def __post_init__(self) -> None:
        self.lines = [line[:_MOST_LETTERS] for line in self.lines]
        self.width = max(map(len, self.lines)) * _LETTER + 2 * _PADDING
        self.height = len(self.lines) * _LINE + _PADDING


def picture(
    traced: Graph | Flow,
    final: Graph | Flow,
    steps: Sequence[tuple[Segment, Sequence[FusedKernel]]],
) -> str:
    """The graphs of a flow stand apart, each with its own inputs."""
    before = _given(traced.inputs)
    for graph in as_flow(traced).graphs:
        for stage in graph.definitions:
            lines = [*map(format_buffer, stage.outputs), graph.origins[stage].line]
            _add(before, stage.inputs, stage.outputs, _Box([*filter(None, lines)], _OPERATOR))
    after = _given(final.inputs)
    for segment, kernels in steps:
        after |= dict(zip(segment.graph.inputs, map(after.__getitem__, segment.reads), strict=True))
        where = [segment.device.spec.to_string()] if len(steps) > 1 else []
        for kernel in kernels:
            heading = ["once, when loaded"] if kernel.runs_at_load else where
            results = [f"→ {format_buffer(array)}" for array in kernel.outputs]
            colour = (
                _AT_LOAD if kernel.runs_at_load else _FUSED if kernel.operators[1:] else _OPERATOR
            )
            box = _Box([*heading, *kernel.labels, *results], colour)
            _add(after, kernel.reads, kernel.outputs, box)
        pairs = zip(segment.writes, segment.graph.outputs, strict=True)
        after |= {write: after[output] for write, output in pairs if output in after}
    shapes, left, bottom = list[str](), float(_GAP), 0.0
    for title, producers in (("As traced", before), ("Kernels, after the passes", after)):
        boxes = list(dict.fromkeys(producers.values()))
        width, height = _lay_out(boxes, left)
        shapes += [f'<text x="{left:.0f}" y="28" font-weight="bold">{title}</text>', *_drawn(boxes)]
        left, bottom = left + max(width, len(title) * _LETTER) + 3 * _GAP, max(bottom, height)
    size = f'width="{left - 2 * _GAP:.0f}" height="{bottom:.0f}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _given(arrays: Iterable[Array]) -> dict[Array, _Box]:
    return {array: _Box([format_buffer(array)], _GIVEN) for array in arrays}


def _add(
    producers: dict[Array, _Box], reads: Sequence[Array], writes: Sequence[Array], box: _Box
) -> None:
    producers |= _given(array for array in reads if array not in producers)
    box.sources = list(dict.fromkeys(producers[array] for array in reads))
    producers |= dict.fromkeys(writes, box)


def _rows(boxes: Sequence[_Box]) -> Mapping[int, list[_Box]]:
    """The boxes by their height above the last row. Each is just above its first reader."""
    heights: defaultdict[_Box, int] = defaultdict(int)
    rows: defaultdict[int, list[_Box]] = defaultdict(list)
    for box in reversed(boxes):
        rows[heights[box]].insert(0, box)
        for source in box.sources:
            heights[source] = max(heights[source], heights[box] + 1)
    return rows


def _lay_out(boxes: Sequence[_Box], left: float) -> tuple[float, float]:
    """Set each box's position, and give the width and the bottom edge of the whole."""
    rows = [row for _, row in sorted(_rows(boxes).items(), reverse=True)]
    spans = [sum(box.width + _GAP for box in row) - _GAP for row in rows]
    top = float(_TITLE)
    for row, span in zip(rows, spans, strict=True):
        x = left + (max(spans) - span) / 2
        for box in row:
            box.x, box.y, x = x + box.width / 2, top, x + box.width + _GAP
        top += max(box.height for box in row) + _GAP
    return max(spans), top


def _drawn(boxes: Sequence[_Box]) -> list[str]:
    edges, shapes = [], []
    for box in boxes:
        for source in box.sources:
            start = source.y + source.height
            # An edge that passes other rows swings out, so that it is not hidden behind them.
            swing = 0.75 * max(source.width, box.width) * (box.y - start > 3 * _GAP)
            edges.append(
                f'<path d="M{source.x:.0f},{start:.0f} C{source.x - swing:.0f},{start + _GAP:.0f} '
                f'{box.x - swing:.0f},{box.y - _GAP:.0f} {box.x:.0f},{box.y:.0f}" '
                'fill="none" stroke="#868e96"/>'
            )
        x = box.x - box.width / 2
        shapes.append(
            f'<rect x="{x:.0f}" y="{box.y:.0f}" width="{box.width:.0f}" height="{box.height}" '
            f'rx="4" fill="{box.colour}" stroke="#495057"/>'
        )
        shapes += [
            f'<text x="{x + _PADDING:.0f}" y="{box.y + n * _LINE:.0f}">{escape(line)}</text>'
            for n, line in enumerate(box.lines, 1)
        ]
    return edges + shapes
