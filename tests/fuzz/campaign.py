"""Many seeded cases on several cores, and the tally of what they tried."""

import functools
from collections import Counter

from tests.fuzz.cases import KINDS, RUNNING, make_case
from tests.fuzz.dice import Dice
from tests.fuzz.script import HEADER
from tests.fuzz.worker import Worker

_worker = functools.cache(Worker)


def run_case(seed, kinds, shrink, number):
    """What the case adds to the tally, and a report if it failed."""
    dice = Dice.seeded(f"{seed}/{number}")
    kind = dice.weighted({each: KINDS[each] for each in kinds})
    script, tried = make_case(dice, kind)
    outcome = _worker().run(script)
    accepted = outcome.kind != "refused"
    tally = Counter([*tried, *[("sketch point", accepted)] * (kind == "sketch")])
    runs = any(f"target={name!r}" in script for name in RUNNING)
    tally["cases"], tally["failed"] = 1, outcome.failed
    tally["run"] = runs and outcome.kind == "passed"
    tally["whole"] = tally["run"] and all(accepted for _, accepted in tried)
    if not outcome.failed:
        return tally, None
    if shrink:
        script, outcome = _shrunk(script, outcome)
    notes = f"Case {number} of seed {seed}: {outcome.kind}\n{outcome.detail}".splitlines()
    return tally, "".join(f"# {line}\n" for line in notes) + script


def _shrunk(script, outcome):
    """Leave out each line that the failure does not need."""
    lines = script.removeprefix(HEADER).splitlines(keepends=True)
    for at in reversed(range(len(lines) - 1)):
        shorter = lines[:at] + lines[at + 1 :]
        found = _worker().run(HEADER + "".join(shorter))
        if found.kind == outcome.kind:
            lines, outcome = shorter, found
    return HEADER + "".join(lines), outcome


def summary(tally):
    names = sorted({key[0] for key in tally if isinstance(key, tuple)})
    rows = {name: (tally[name, True], tally[name, True] + tally[name, False]) for name in names}
    rows["all steps"] = tuple(map(sum, zip((0, 0), *rows.values(), strict=True)))
    lines = ["| Step | Tried | Accepted |", "|---|---|---|"]
    lines += [f"| {name} | {n:,} | {good / max(n, 1):.0%} |" for name, (good, n) in rows.items()]
    cases = max(tally["cases"], 1)
    return "\n".join(lines) + (
        f"\n\n{tally['cases']:,} cases, {tally['failed']:,} failed. {tally['run'] / cases:.0%} were "
        f"run and compared, and {tally['whole'] / cases:.0%} with no step refused."
    )
