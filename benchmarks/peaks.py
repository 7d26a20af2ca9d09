"""Large products against the multiply-add peak, and the memory that long attention takes."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import tensorsched as ts
from autotune.measure import machine
from benchmarks import report
from benchmarks.cases import PRODUCTS
from benchmarks.families.base import mismatch
from benchmarks.families.contractions import Attention
from benchmarks.runner import Options, Runner
from tensorsched.target import resolve_target

AVX2 = "cpu:x86-64-v3"
BASELINE = "matmul_1024"
PARTS = [*PRODUCTS, "avx2", "attention"]


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def attention_bytes(case: Attention) -> int:
    """The most that the process ever held, less what it held before the call: an upper bound."""
    kernel = ts.build(*case.declare(), log=False)
    q, k, v = case.operands().values()
    out = np.ones(case.result_shape, np.float32)
    before = _status_bytes("VmRSS")
    kernel(q, k, v, out=out)
    extra = _status_bytes("VmHWM") - before
    rows = slice(None, None, max(1, case.tokens // 7))
    if problem := mismatch(out[:, :, rows], case.reference({"q": q[:, :, rows], "k": k, "v": v})):
        raise ValueError(f"attention {problem}")
    return extra


def product_rows(names: Sequence[str], options: Options) -> list[dict[str, str]]:
    """A share is of the best peak seen, and also of the peak just beside the product's rounds."""
    peak = max(machine.multiply_add_peak(options.target) for _ in range(50))
    with Runner(options) as runner:
        cases = {name: runner.measure(name) for name in names}
    peak = max([peak, *(case["peak_flops"] for case in cases.values())])
    rows = []
    for name, case in cases.items():
        for system, facts in case["systems"].items():
            if "error" in facts:
                raise ValueError(f"{name} failed: {facts.get('trace', facts['error'])}")
            rate = case["flops"] / facts["us"] * 1e6
            same_work = BASELINE in cases and case["flops"] == cases[BASELINE]["flops"]
            gain = cases[BASELINE]["systems"][system]["us"] / facts["us"] if same_work else None
            rows.append(
                {
                    "Case": name,
                    "Target": options.target,
                    "Schedule": system,
                    "ms": f"{facts['us'] / 1e3:.2f}",
                    "G operations/s": f"{rate / 1e9:.0f}",
                    "float32 peak": f"{peak / 1e9:.0f}",
                    "Of peak": f"{rate / peak:.0%}",
                    "Of peak beside it": f"{rate / case['peak_flops']:.0%}",
                    "Times float32": f"{gain:.2f}" if gain else "",
                }
            )
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peaks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)} (default: all)")
    add("--tune", type=float, metavar="SECONDS", help="also tune each product, from no records")
    add("--rounds", type=int, default=4, help="steady rounds for each product (default: 4)")
    add("--tokens", type=int, default=8192, help="attention's length (default: 8192)")
    arguments = parser.parse_args(argv)
    parts = arguments.parts or PARTS
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"no {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if min(arguments.rounds, arguments.tokens) < 1:
        parser.error("--rounds and --tokens must be at least 1")

    # First, while the most that this process has held is still what it holds.
    if "attention" in parts:
        case = Attention(heads=12, tokens=arguments.tokens, width=64)
        print(f"{case} needs at most {attention_bytes(case) / 1e6:.1f} MB beyond its arrays.\n")
    wanted = {"cpu": [name for name in PRODUCTS if name in parts]}
    if "avx2" in parts and resolve_target(AVX2).runs_here:
        wanted[AVX2] = [BASELINE]
    elif "avx2" in parts:
        print("Skipping avx2: this machine cannot run it.", file=sys.stderr)
    rows = [
        row
        for target, names in wanted.items()
        for row in product_rows(names, Options((), arguments.rounds, target, arguments.tune))
    ]
    if rows:
        print(report.table(rows), end="\n\n")
    print(f"{report.hardware()}.")


if __name__ == "__main__":
    main()
