"""Time kernels with one symbolic extent beside the same kernels built for each fixed size.

Each family is built once for each of its extents, untuned and with no `typical`. A figure is the
fixed kernel's time over the symbolic one's, after allowing the latter 2 µs a call.
"""

import argparse
import dataclasses
import re
import statistics
import time
from collections.abc import Iterator

import numpy as np

import tensorsched as ts
from benchmarks.families.base import Case, mismatch
from benchmarks.families.contractions import Attention, DenseGelu, Matmul, MinPlus, Scores
from benchmarks.families.convolutions import ConvBiasRelu, Depthwise
from benchmarks.families.memory_bound import AddLayerNorm, Blur, FrobeniusNorm, Softmax, Transpose
from benchmarks.worker import median_seconds

SIZES = 1, 7, 61, 300, 1025
ALLOWANCE = 2e-6
FAMILIES: dict[str, Case] = {
    "matmul": Matmul(128, 768, 512),
    "dense_gelu": DenseGelu(128, 768, 512),
    "minplus": MinPlus(384, 384, 384),
    "scores": Scores(tokens=128, heads=12, width=64),
    "attention": Attention(heads=12, tokens=128, width=64),
    "conv": ConvBiasRelu(size=56, channels=32, filters=32, kernel=3),
    "depthwise": Depthwise(size=112, channels=32, kernel=3),
    "softmax": Softmax(1024, 1024),
    "add_layernorm": AddLayerNorm(1024, 768),
    "norm": FrobeniusNorm(4096, 1024),
    "transpose": Transpose(2048, 2048),
    "blur": Blur(2048, 2048),
}
# The other fields are extents of constants, which cannot be symbolic, or are no extents.
EXTENTS = "m", "n", "k", "tokens", "heads", "width", "size", "rows", "columns"


def extents() -> Iterator[tuple[str, Case, str]]:
    for name, case in FAMILIES.items():
        for field in dataclasses.fields(case):
            if field.name in EXTENTS:
                yield f"{name}.{field.name}", case, field.name


def ratio_at(kernel: object, case: Case, rounds: int) -> tuple[float, float] | None:
    """The figure and the fixed kernel's seconds, or None if the case has no such size."""
    if min(case.result_shape, default=1) < 1:
        return None
    operands = case.operands()
    fixed, arrays = ts.build(*case.declare(operands), log=False), case.arrays(operands)
    expected = fixed(*arrays)
    if not np.array_equal(found := kernel(*arrays), expected) and (
        problem := mismatch(found, expected.astype(np.float64))
    ):
        raise SystemExit(f"{case} {problem}")
    out = np.empty_like(expected) if expected.ndim == 0 else expected
    best = [
        [median_seconds(lambda each=each: each(*arrays, out=out)) for each in (fixed, kernel)]
        for _ in range(rounds)
    ]
    own, general = np.min(best, axis=0)
    return own / max(general - ALLOWANCE, min(own, general)), own


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="such as 'matmul.m'")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"| Extent | {' | '.join(map(str, arguments.sizes))} | Mean | Build, s |")
    print(f"|---|{'--:|' * (len(arguments.sizes) + 2)}")
    means = []
    for name, case, field in extents():
        if not re.search(arguments.only, name):
            continue
        constants = {x: case.operands()[x] for x in case.constant_names}
        general = dataclasses.replace(case, **{field: ts.size("n")})
        start = time.perf_counter()
        kernel = ts.build(*general.declare(constants), log=False)
        seconds, cells, ratios = time.perf_counter() - start, [], []
        for size in arguments.sizes:
            fixed = with_constants(dataclasses.replace(case, **{field: size}), constants)
            found = ratio_at(kernel, fixed, arguments.rounds)
            cells.append(f"{found[0]:.2f}" if found else "")
            ratios += [found[0]] if found else []
        means.append(statistics.geometric_mean(ratios))
        row = [name, *cells, f"{means[-1]:.2f}", f"{seconds:.1f}"]
        print(f"| {' | '.join(row)} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(means):.2f}, lowest mean {min(means):.2f}.")


def with_constants(case: Case, constants: dict[str, np.ndarray]) -> Case:
    operands = case.operands() | constants
    object.__setattr__(case, "operands", lambda: operands)
    return case


if __name__ == "__main__":
    main()
