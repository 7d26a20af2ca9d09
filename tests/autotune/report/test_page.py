import dataclasses
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest

from autotune.report import charts
from autotune.report.page import page
from autotune.report.plot import PlotAxis
from autotune.report.summary import summarise
from autotune.report.units import duration, rate
from tensorsched import records


@pytest.fixture(scope="module")
def sample():
    return records.read(Path(__file__).parents[2] / "records" / "version_1.jsonl")


class Parsed(HTMLParser):
    def __init__(self, found):
        super().__init__()
        self.tags, self.links, self.text = Counter(), [], ""
        self.feed(page(summarise(found)))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, text):
        self.text += text


def test_the_page_stands_alone_with_three_charts_and_the_winner(sample):
    whole = Parsed(sample)
    assert whole.tags["section"] == len({record.key for record in sample}) == len(whole.links)
    assert all(link.startswith("#") for link in whole.links) and not whole.tags["script"]
    first = Parsed([record for record in sample if record.key == sample[0].key])
    assert first.tags["svg"] == 3 and "vectorize(" in first.text


def test_text_from_a_log_stays_text(sample):
    markup = "</pre><script>&"
    computation = sample[0].computation
    stages = [stage | {"name": markup} for stage in computation["stages"]]
    renamed = computation | {"stages": stages}
    parsed = Parsed([dataclasses.replace(sample[0], chip=markup, computation=renamed)])
    assert markup in parsed.text and not parsed.tags["script"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"status": "crashed", "times": []}, "No schedule ran correctly"),
        ({"trace": [["unheard of"]]}, "schedule is refused"),
        ({"limits": None, "elapsed": 0}, "measured limits"),
        ({"predicted": None}, "has a prediction"),
    ],
)
def test_what_cannot_be_drawn_is_explained(fields, said, sample):
    assert said in Parsed([dataclasses.replace(sample[0], **fields)]).text


def test_captions_give_the_charts_figures(sample):
    flops = summarise(sample[:1])[0].work.flops
    roof = {"flops": flops * 2.0, "bytes": 1e20}
    timings = [("a", 1, 4.0), ("a", 5, 3.0), ("b", 2, 1.0), ("b", 3, 2.0)]
    (summary,) = summarise(
        dataclasses.replace(sample[0], run=run, elapsed=at, times=[t], predicted=2 * t, limits=roof)
        for run, at, t in timings
    )
    assert "at 7.0 s. 2 runs" in charts.progress(summary).caption
    assert "factor of 2.00" in charts.predictions(summary).caption
    assert "at 50% of the roof" in charts.roofline(summary).caption


@pytest.mark.parametrize("values", [[1.0], [3e-6, 3.1e-6], [1, 4], [0.7, 90], [1e-29, 1e29]])
def test_an_axis_has_a_few_ticks_inside_it(values):
    axis = PlotAxis.around("", values, str)
    assert 2 <= len(axis.ticks()) <= 7
    assert all(0 <= axis.share(value) <= 1 for value in (*axis.ticks(), *values))


def test_units():
    assert [*map(duration, (0.99996e-3, 12.34e-6, 4e-8))] == ["1.00 ms", "12.3 µs", "40.0 ns"]
    assert (rate(1234, 10, 1e-9), rate(5, 10, 1e-9)) == ("1,230 GFLOP/s", "10.0 GB/s")
