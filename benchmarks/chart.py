"""`python -m benchmarks.chart` draws docs/speed.svg from the manual's tables of speed-ups."""

import math
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parent.parent / "docs"
TIMES = "\N{MULTIPLICATION SIGN}"
# What to call each page's tables of speed-ups, in order.
TITLES = {
    "performance.md": [
        "Common kernels, over the fastest library",
        "Awkward shapes, over the fastest library",
        "Models, over ONNX Runtime",
    ],
}
# The page shows through, so these are mid-tones that stand out from both white and black.
INK, ACCENT = "#777f89", "#2f81f7"
PANEL_WIDTH, LABEL_WIDTH, MARGIN, LINE = 390, 130, 48, 17


class Row(NamedTuple):
    name: str
    untuned: float
    tuned: float


Group = tuple[str, list[Row]]


def speed_ups(page: str) -> list[list[Row]]:
    """The rows of each table that has speed-ups."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        head, _, *body = (
            [cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        if head[0] == "Model":
            columns, figure = ("Untuned", "Tuned"), rf"\(([\d.]+){TIMES}"
        else:
            columns, figure = ("Speed-up, untuned", "Speed-up, tuned"), r"([\d.]+)"
        if set(columns) <= set(head):
            rows = []
            for cells in body:
                untuned, tuned = (re.search(figure, cells[head.index(x)]) for x in columns)
                if untuned and tuned:  # A row of means has no figures in this form.
                    rows.append(Row(cells[0], float(untuned[1]), float(tuned[1])))
            found += [rows] if rows else []
    return found


def groups() -> list[Group]:
    return [
        group
        for page, titles in TITLES.items()
        for group in zip(titles, speed_ups((DOCS / page).read_text("utf-8")), strict=False)
    ]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" dy="4"{style and " " + style}>{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" {style}/>'


def ring(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="4.5" fill="none" stroke="{INK}" stroke-width="1.3"/>'


def dot(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="3.3" fill="{ACCENT}"/>'


def panel(group: Group, left: int, top: int, low: float, high: float) -> Iterator[str]:
    """A title, a line for each row and one for the ticks. The scale is logarithmic."""

    def x_of(value: float) -> float:
        width = PANEL_WIDTH - LABEL_WIDTH - MARGIN
        return left + LABEL_WIDTH + width * math.log(value / low) / math.log(high / low)

    title, rows = group
    bottom = top + LINE * (len(rows) + 1)
    yield text(left + 4, top, title, 'font-weight="bold"')
    for tick in (2.0**n for n in range(math.ceil(math.log2(low)), int(math.log2(high)) + 1)):
        style = f'stroke="{INK}" opacity="{1 if tick == 1 else 0.3}"'
        yield line(x_of(tick), top + 9, x_of(tick), bottom - 9, style)
        yield text(x_of(tick), bottom, f"{tick:g}{TIMES}", 'text-anchor="middle"')
    for n, row in enumerate(rows, 1):
        y, before, after = top + LINE * n, x_of(row.untuned), x_of(row.tuned)
        yield text(left + LABEL_WIDTH - 10, y, row.name, 'text-anchor="end"')
        yield line(x_of(1), y, after, y, f'stroke="{ACCENT}" stroke-width="2" opacity="0.5"')
        yield ring(before, y)
        yield dot(after, y)
        yield text(max(before, after, x_of(1)) + 9, y, f"{row.tuned:.2f}", f'fill="{ACCENT}"')


def drawn(groups: list[Group]) -> str:
    """The first group is on the left, and the others are stacked on the right."""
    values = [value for _, rows in groups for row in rows for value in row[1:]]
    low, high = min(0.8, *values), max(2, *values)
    marks, tops = [], [LINE, LINE]
    for n, group in enumerate(groups):
        column = min(n, 1)
        marks += panel(group, column * PANEL_WIDTH, tops[column], low, high)
        tops[column] += LINE * (len(group[1]) + 3)
    width, y = 2 * PANEL_WIDTH, max(tops) - LINE // 2
    marks += [ring(10, y), text(20, y, "untuned"), dot(90, y), text(100, y, "tuned")]
    marks.append(text(160, y, "Our speed over the peer's; further right is faster."))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {y + LINE}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([head, "<title>Speed-ups, untuned and tuned</title>", *marks, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(drawn(groups()), "utf-8")
