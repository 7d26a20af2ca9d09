"""The results so far, as Markdown."""

import statistics
from collections import Counter
from collections.abc import Mapping
from typing import Any

from benchmarks.gpu.cases import AIMS, CASES
from benchmarks.gpu.results import FAILED, PASSED, SKIPPED

Fields = Mapping[str, Any]
_HEAD = "| Case | Untuned µs | Tuned µs | Our kernels alone, µs | PyTorch µs | Speed-up | Aim | |"


def speed_up(fields: Fields) -> float | None:
    ours, theirs = fields.get("tuned") or fields.get("untuned"), fields.get("pytorch")
    return theirs / ours if ours and theirs else None


def row(name: str, fields: Fields) -> str:
    times = [1e6 * fields.get(key, 0) for key in ("untuned", "tuned", "kernels", "pytorch")]
    ratio, aim = speed_up(fields), AIMS.get(name)
    verdict = "" if not (ratio and aim) else "met" if ratio >= aim else "missed"
    verdict = {PASSED: verdict, FAILED: "failed"}.get(fields["state"], "unfinished")
    cells = [f"{x:,.2f}" if x else "" for x in (*times, ratio, aim)]
    return f"| {' | '.join([name, *cells, verdict])} |"


def text(steps: Mapping[str, Fields]) -> str:
    cases = {name: steps[name] for name in CASES if name in steps}
    machine, tests = steps["machine"], [each for each in steps.values() if "run" in each]
    chips = sorted({each["chip"] for each in (machine, *cases.values()) if "chip" in each})
    lines = [f"On {' and '.join(chips)}, with {machine['software']}."]
    if tests:
        counts = Counter(each["state"] for each in tests)
        repeated = sum(each.get("repeated", 0) for each in tests)
        lines.append(
            f"\nTests: {counts[PASSED]} passed, {counts[FAILED]} failed and {counts[SKIPPED]} were "
            f"skipped. The GPU repeated {repeated} of their calls on the simulator."
        )
    if cases:
        lines += ["", _HEAD, "|---|" + "--:|" * 6 + "---|", *map(row, cases, cases.values())]
    scored = [x for name, x in cases.items() if CASES[name].scored and x["state"] == PASSED]
    if ratios := list(filter(None, map(speed_up, scored))):
        lines.append(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}")
    for step, fields in steps.items():
        if fields["state"] == FAILED:
            last = fields["message"].strip().splitlines()[-6:]
            lines += [f"\nFailed: {step}\n", *(f"    {line}" for line in last)]
    return "\n".join(lines) + "\n"
