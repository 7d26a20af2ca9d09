"""Seeded cases, and the tally of what they tried."""

import functools
from collections import Counter

from tests.fuzz.cases import ALL_KINDS, make_case
from tests.fuzz.dice import Dice
from tests.fuzz.script import HEADER
from tests.fuzz.worker import Worker

worker = functools.cache(Worker)


def run_case(seed, kinds, percent_optimized, shrink, number):
    """What the case adds to the tally, and a report if it failed."""
    dice = Dice.seeded(f"{seed}/{number}")
    kind = dice.weighted({each: ALL_KINDS[each] for each in kinds})
    case = make_case(dice, kind, percent_optimized)
    outcome = worker().run(case.script)
    steps = case.steps
    tally = Counter(["cases", *(f"tried {name}" for name, _ in steps)])
    tally.update(f"accepted {name}" for name, accepted in steps if accepted)
    if kind == "huge":
        tally["lowered"] = int(not outcome.failed)
    elif not outcome.failed and not case.is_run:
        tally[f"compiled {case.target}"] = 1
    elif not outcome.failed:
        tally.update(["run", f"on {case.target}", *(f"with {x}" for x in outcome.constructs)])
        tally["optimized"] = int(case.optimized)
        tally["whole"] = int(all(accepted for _, accepted in steps))
    if not outcome.failed:
        return tally, None
    name = f"case {number} of seed {seed}"
    tally.update(["failed", f"failed {name}"])
    return tally, report(name, case.script, outcome, shrink)


def report(name, script, outcome, shrink):
    """A script that shows the failure, under a comment that describes it."""
    if shrink:
        script, outcome = _shrunk(script, outcome)
    notes = f"Failed {name}: {outcome.kind}\n{outcome.detail}".splitlines()
    return "".join(f"# {line}\n" for line in notes) + script


def _shrunk(script, outcome):
    """Leave out each line that the failure does not need."""
    lines = script.removeprefix(HEADER).splitlines(keepends=True)
    for at in reversed(range(len(lines) - 1)):
        shorter = lines[:at] + lines[at + 1 :]
        found = worker().run(HEADER + "".join(shorter))
        if found.kind == outcome.kind:
            lines, outcome = shorter, found
    return HEADER + "".join(lines), outcome


def counts_of(tally, word):
    """The counts under names that start with `word`, by the rest of the name."""
    parts = ((name.partition(" "), count) for name, count in sorted(tally.items()))
    return Counter({rest: count for (first, _, rest), count in parts if first == word and rest})


def summary(tally):
    tried, accepted = counts_of(tally, "tried"), counts_of(tally, "accepted")
    tried["all steps"], accepted["all steps"] = tried.total(), accepted.total()
    cases = max(tally["cases"], 1)

    def listed(word, preposition):
        counts = counts_of(tally, word).items()
        return ", ".join(f"{n:,} {preposition} {name}" for name, n in counts) or "none"

    return "\n".join(
        [
            "| Step | Tried | Accepted |\n|---|---|---|",
            *(
                f"| {name} | {n:,} | {accepted[name] / max(n, 1):.0%} |"
                for name, n in tried.items()
            ),
            f"\n{tally['cases']:,} cases, {tally['failed']:,} failed.",
            f"{tally['run'] / cases:.0%} were run and compared: {listed('on', 'on')}.",
            f"Of those, {tally['optimized']:,} were optimised by LLVM; {listed('with', 'with')}.",
            f"Only compiled: {listed('compiled', 'for')}. Only lowered: {tally['lowered']:,}.",
            f"{tally['whole'] / cases:.0%} were run with no step refused.",
            *(f"Failed: {name}" for name in counts_of(tally, "failed")),
        ]
    )
