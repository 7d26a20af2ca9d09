"""Speed-ups, shares of the limit and scores, and their Markdown."""

import os
import platform
import statistics
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from benchmarks.cases import LISTS
from benchmarks.peers import PEERS
from benchmarks.runner import STEADY_SHARE

Json = dict[str, Any]


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else platform.machine()
    return f"{model} ({llvm.get_host_cpu_name()}), {len(os.sched_getaffinity(0))} cores"


def summarise(cases: dict[str, Json]) -> Json:
    """The cases with their derived figures, and each list's score for each of our columns."""
    cases = {name: _derive(case) for name, case in cases.items()}
    scores: Json = {}
    for title, members in LISTS.items():
        scored = [case for name, case in cases.items() if name in members and case["scored"]]
        for system in _ours(scored[0]) if scored else ():
            speed_ups = [case["systems"][system].get("speed_up") for case in scored]
            # Leaving out a case that failed would raise the score.
            if None not in speed_ups:
                scores.setdefault(title, {})[system] = {
                    "score": statistics.geometric_mean(speed_ups),
                    "lowest": min(speed_ups),
                    "cases": len(scored),
                }
    peak = max(case["peak_flops"] for case in cases.values())
    return {"peak_flops": peak, "cases": cases, "scores": scores}


def _ours(case: Json) -> list[str]:
    return [system for system in case["systems"] if system not in PEERS]


def _derive(case: Json) -> Json:
    bounds = {
        "compute": case["flops"] / case["peak_flops"],
        "memory": case["bytes"] / case["bandwidth"],
    }
    limit = max(bounds.values()) * 1e6
    systems = {system: dict(facts) for system, facts in case["systems"].items()}
    times = {system: facts["us"] for system, facts in systems.items() if "us" in facts}
    fastest = min((s for s in times if s in PEERS), key=times.__getitem__, default=None)
    for system, time in times.items():
        systems[system]["share_of_limit"] = limit / time
        if fastest and system not in PEERS:
            systems[system]["speed_up"] = times[fastest] / time
    return case | {
        "systems": systems,
        "fastest_peer": fastest,
        "limit_us": limit,
        "bound_by": max(bounds, key=bounds.__getitem__),
    }


def progress(case: Json) -> str:
    """The fastest peer's time and ours in a line, and then whatever failed."""
    parts, failures = [], []
    for system, facts in case["systems"].items():
        if "error" in facts:
            detail = facts["error"] if system in PEERS else facts.get("trace", facts["error"])
            failures.append(f"{system} failed: {detail}")
        elif system == case["fastest_peer"] or system not in PEERS:
            gain = f" ({facts['speed_up']:.2f})" if "speed_up" in facts else ""
            parts.append(f"{system} {_microseconds(facts['us'])} µs{gain}")
    return "\n".join([", ".join(parts), *failures])


def markdown(run: Json) -> str:
    sections = []
    for title, members in LISTS.items():
        rows = [_row(name, case) for name, case in run["cases"].items() if name in members]
        if rows:
            sections.append(table(rows))
        sections += [
            f"Score of the {title} list, {system}: **{score['score']:.2f}** over "
            f"{score['cases']} cases, the lowest at {score['lowest']:.2f}."
            for system, score in run["scores"].get(title, {}).items()
        ]
    notes = [
        "Times are in µs, the fastest peer's in bold. A speed-up is that time over ours.",
        f"{run['hardware']}; multiply-add peak of {run['target']}: "
        f"{run['peak_flops'] / 1e9:.1f} GFLOP/s.",
    ]
    versions = [f"{PEERS[s].title} {v}" for s, v in run["versions"].items() if s in PEERS]
    if versions:
        notes.append(f"{', '.join(versions)}.")
    if run["tune_seconds"]:
        notes.append(f"Each case was given {run['tune_seconds']:g} s of tuning.")
    for name, case in run["cases"].items():
        for system, facts in case["systems"].items():
            if "trials" in facts:
                spent = f"{facts['build_seconds']:.0f} s for {facts['trials']} trials"
                notes.append(f"{PEERS[system].title} took {spent} on {name}.")
    if apart := [name for name, case in run["cases"].items() if not case["scored"]]:
        notes.append(f"Not part of a score: {', '.join(apart)}.")
    floor = STEADY_SHARE * run["peak_flops"]
    if sagged := [name for name, case in run["cases"].items() if case["peak_flops"] < floor]:
        notes.append(f"The peak sagged all through {', '.join(sagged)}; limits follow it.")
    return "\n\n".join([*sections, "\n".join(notes)])


def _row(name: str, case: Json) -> dict[str, str]:
    row = {"Case": name}
    for system, facts in case["systems"].items():
        time = _microseconds(facts["us"]) if "us" in facts else "failed"
        if system in PEERS:
            row[PEERS[system].title] = f"**{time}**" if system == case["fastest_peer"] else time
            continue
        row[system.capitalize()] = time
        if any(other in PEERS for other in case["systems"]):
            row[f"Speed-up, {system}"] = f"{facts['speed_up']:.2f}" if "speed_up" in facts else ""
        row[f"Of limit, {system}"] = f"{facts['share_of_limit']:.0%}" if "us" in facts else ""
    row["Limit"] = _microseconds(case["limit_us"])
    row["Bound by"] = case["bound_by"]
    return row


def _microseconds(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:.0f}"


def table(rows: list[dict[str, str]]) -> str:
    columns: list[list[str]] = []
    for heading in rows[0]:
        cells = [heading, *(row[heading] for row in rows)]
        width = max(map(len, cells))
        if columns:
            column, rule = [cell.rjust(width) for cell in cells], "-" * (width - 1) + ":"
        else:
            column, rule = [cell.ljust(width) for cell in cells], "-" * width
        columns.append([column[0], rule, *column[1:]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
