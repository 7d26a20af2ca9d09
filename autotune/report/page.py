"""One HTML page about some records, which needs no script and no network."""

import html
from collections import Counter
from collections.abc import Sequence
from importlib import resources

from autotune.report import charts
from autotune.report.script import schedule_of, script_of
from autotune.report.summary import Summary, printable, title
from autotune.report.units import counted, duration, rate
from tensorsched.errors import Error

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tuning report</title>"""


def page(summaries: Sequence[Summary]) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    records = counted(sum(len(summary.records) for summary in summaries), "record")
    workloads = counted(len({summary.sample.key for summary in summaries}), "computation")
    parts = [_HEAD, f"<style>\n{style}</style>", "<h1>Tuning report</h1>"]
    parts.append(_element("p", f"{records} of {workloads}"))
    if len(summaries) > 1:
        parts.append(_overview(summaries))
    return "\n".join(
        [*parts, *(_section(n, each) for n, each in enumerate(summaries)), "</html>\n"]
    )


def _element(tag: str, text: str, attributes: str = "") -> str:
    """The one way by which text enters the page."""
    lines = "\n".join(map(printable, text.split("\n")))
    return f"<{tag}{attributes}>{html.escape(lines)}</{tag}>"


def _machine(summary: Summary) -> str:
    return f"{summary.sample.chip}, {counted(summary.sample.threads, 'thread')}"


def _speed(summary: Summary) -> tuple[str, str]:
    if summary.best is None:
        return "none", ""
    seconds = summary.best.seconds
    return duration(seconds), rate(summary.work.flops, summary.work.bytes, seconds)


def _overview(summaries: Sequence[Summary]) -> str:
    rows = [
        "".join(_element("th", h) for h in ("Computation", "Machine", "Records", "Best", "Rate"))
    ]
    for number, summary in enumerate(summaries):
        link = _element("a", title(summary.computation), f' href="#s{number}"')
        cells = _machine(summary), f"{len(summary.records):,}", *_speed(summary)
        rows.append(f"<td>{link}</td>" + "".join(_element("td", cell) for cell in cells))
    return f"<nav><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></nav>"


def _section(number: int, summary: Summary) -> str:
    outcomes = Counter(record.status for record in summary.records)
    listed = ", ".join(f"{count:,} {status}" for status, count in outcomes.most_common())
    facts = [_machine(summary), f"records: {listed}", f"key {summary.sample.key[:8]}"]
    best = " a call, ".join(_speed(summary)) if summary.best else "No schedule ran correctly"
    parts = [_element("h2", title(summary.computation)), _element("p", " · ".join([best, *facts]))]
    if summary.best:
        drawn = [draw(summary) for draw in (charts.progress, charts.predictions, charts.roofline)]
        parts.append(_row([(c.heading, c.svg + _element("figcaption", c.caption)) for c in drawn]))
        parts.append(_schedule(summary))
    return "\n".join([f'<section id="s{number}">', *parts, "</section>"])


def _row(figures: Sequence[tuple[str, str]]) -> str:
    inside = "".join(f"<figure>{_element('h3', head)}{body}</figure>" for head, body in figures)
    return f'<div class="row">{inside}</div>'


def _schedule(summary: Summary) -> str:
    try:
        nest = str(schedule_of(summary.sample, summary.computation))
        script = script_of(summary.sample, summary.computation)
    except Error as error:
        return _element("pre", f"The best record's schedule is refused: {error}")
    listings = {"The winning schedule": nest, "As a script": script}
    return _row([(heading, _element("pre", text)) for heading, text in listings.items()])
