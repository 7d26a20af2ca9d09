"""The charts of one summary. Each gives its SVG, or nothing, and a caption."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.report.plot import Plot, PlotAxis, PlotPoint
from autotune.report.summary import Summary
from autotune.report.units import counted, duration, figure
from tensorsched.records import Record


class Chart(NamedTuple):
    heading: str
    svg: str
    caption: str


def _plain(text: str) -> str:
    """Drop the trailing zeros from an axis label."""
    return re.sub(r"\.0+\b|(\.\d*[1-9])0+\b", r"\1", text)


def _number(value: float) -> str:
    return _plain(figure(value))


def _time_axis(label: str, seconds: Sequence[float]) -> PlotAxis:
    return PlotAxis.around(label, seconds, lambda value: _plain(duration(value)))


def _timed(records: Sequence[Record]) -> list[Record]:
    wrong = {record.steps for record in records if record.status == "wrong"}
    return [r for r in records if r.status == "ok" and r.times and r.steps not in wrong]


def progress(summary: Summary) -> Chart:
    lengths: dict[str, float] = {}
    for record in summary.records:
        lengths[record.run] = max(lengths.get(record.run, 0), record.elapsed)
    starts, total = {}, 0.0
    for run, length in lengths.items():
        starts[run], total = total, total + length
    points = sorted((starts[r.run] + r.elapsed, r.seconds) for r in _timed(summary.records))
    steps: list[PlotPoint] = points[:1]
    for at, seconds in points:
        if seconds < steps[-1][1]:
            steps += [(at, steps[-1][1]), (at, seconds)]
    across = PlotAxis("seconds of tuning", 0, max(total * 1.02, 0.1), _number, logarithmic=False)
    plot = Plot(across, _time_axis("time of a call", [seconds for _, seconds in points]))
    plot.dots(points, "trial")
    plot.line([*steps, (total, steps[-1][1])], "best")
    winner = summary.sample
    plot.dots([(starts[winner.run] + winner.elapsed, winner.seconds)], "best", radius=5)
    near = next(at for at, seconds in steps if seconds <= 1.05 * steps[-1][1])
    caption = (
        "The large dot is the winner. The line is the quickest timing so far, luck included, "
        f"within 5% of its end at {near:.1f} s."
    )
    runs = f" {counted(len(lengths), 'run')} stand end to end." * (len(lengths) > 1)
    return Chart("Best time against tuning time", plot.svg(), caption + runs)


def predictions(summary: Summary) -> Chart:
    heading = "Predicted against measured"
    points = [(r.predicted, r.seconds) for r in _timed(summary.trials) if r.predicted]
    if not points:
        return Chart(heading, "", "No record here has a prediction from the cost model.")
    both = [seconds for point in points for seconds in point]
    across = _time_axis("predicted time", both)
    plot = Plot(across, _time_axis("measured time", both))
    plot.line([(across.low, across.low), (across.high, across.high)], "guide")
    plot.dots(points, "trial")
    error = np.median([max(point) / min(point) for point in points])
    caption = f"{counted(len(points), 'prediction')}, off by a factor of {error:.2f} at the median."
    return Chart(heading, plot.svg(), f"{caption} An exact one lies on the dashed line.")


def roofline(summary: Summary) -> Chart:
    work, known = summary.work, [r.limits for r in summary.records if r.limits]
    peak, bandwidth = (
        max((k.get(n, 0) for k in known), default=0) / 1e9 for n in ("flops", "bytes")
    )
    if not (peak and bandwidth):
        return Chart("Roofline", "", "No record here has the machine's measured limits.")
    if not (work.flops and work.bytes):
        moved, most = figure(work.bytes / summary.sample.seconds / 1e9), figure(bandwidth)
        return Chart("Roofline", "", f"There is no arithmetic. It moves {moved} of {most} GB/s.")
    intensity, ridge = work.flops / work.bytes, peak / bandwidth
    rates = [work.flops / record.seconds / 1e9 for record in _timed(summary.records)]
    best = work.flops / summary.sample.seconds / 1e9
    low, high = min(intensity, ridge) / 5, max(intensity, ridge) * 5
    plot = Plot(
        PlotAxis("operations a byte", low, high, _number),
        PlotAxis.around("GFLOP/s", [*rates, low * bandwidth, peak], _number),
    )
    plot.line([(low, low * bandwidth), (ridge, peak), (high, peak)], "roof")
    plot.dots([(intensity, each) for each in rates], "trial")
    plot.dots([(intensity, best)], "best", radius=5)
    caption = (
        f"The best is at {best / min(peak, intensity * bandwidth):.0%} of the roof, measured as "
        f"{figure(peak)} GFLOP/s in float32 and {figure(bandwidth)} GB/s."
    )
    return Chart("Roofline", plot.svg(), caption)
