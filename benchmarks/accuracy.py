"""The worst error of each math function, in ulp, measured through compiled kernels.

python -m benchmarks.accuracy [--stride N] [--samples N] [--targets cpu cpu:x86-64] [function ...]
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

import tensorsched as ts

FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow")
BOUND = 4.0
_BATCH = 2**14
_WIDER = {"float32": np.float64, "float64": np.longdouble}

Floats = NDArray[Any]
Arguments = tuple[Floats, ...]


def kernel(name: str, dtype: str, target: str) -> Callable[..., Floats]:
    """The vectorised function, for arrays of any length."""
    inputs = [ts.placeholder(_BATCH, dtype) for _ in range(2 if name == "pow" else 1)]
    output = ts.compute(_BATCH, lambda i: getattr(ts, name)(*(each[i] for each in inputs)))
    schedule = ts.Schedule(output)
    schedule[output].vectorize(schedule[output].split(schedule[output].axes[0], 8)[1])
    built = ts.build(inputs, output, schedule=schedule, target=target)

    def call(*args: Floats) -> Floats:
        starts = range(0, len(args[0]), _BATCH)
        parts = [built(*(np.resize(x[i : i + _BATCH], _BATCH) for x in args)) for i in starts]
        return np.concatenate(parts)[: len(args[0])]

    return call


def reference(name: str, *args: Floats) -> Floats:
    """The value in a wider type."""
    wide = [x.astype(_WIDER[x.dtype.name]) for x in args]
    if name != "erf":
        return getattr(np, name)(*wide)
    if args[0].dtype == np.float32:
        return scipy.special.erf(wide[0])
    # No library has erf for long double. In this series all terms have one sign.
    x = np.clip(wide[0], -7, 7)
    total = np.ones_like(x)
    for k in range(301, 1, -2):
        total = 1 + total * (2 * x * x) / k
    return total * x * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def errors(got: Floats, exact: Floats) -> Floats:
    """In ulp. Infinite where a NaN, an exact infinity or a sign, even of zero, is wrong."""
    info = np.finfo(got.dtype)
    # Infinity counts as the number after the largest, so an overflow may be off by a rounding.
    beyond = np.ldexp(exact.dtype.type(1), info.maxexp)
    held = np.clip(exact, -beyond, beyond)
    exponent = np.frexp(np.clip(np.abs(held), info.tiny, info.max))[1]
    distance = np.ldexp(np.abs(np.clip(got, -beyond, beyond) - held), info.nmant + 1 - exponent)
    wrong = (np.signbit(got) != np.signbit(exact)) | np.isnan(got)
    wrong |= np.isinf(exact) & (got != exact)
    return np.where(np.where(np.isnan(exact), ~np.isnan(got), wrong), np.inf, np.fmax(distance, 0))


def special_values(dtype: str) -> Floats:
    info = np.finfo(dtype)
    odd = 2.0 ** (info.nmant + 1) - 1
    ordinary = [0.5, 1, 1 - info.epsneg, 1 + info.eps, 1.5, 2, 3, odd / 2, odd, odd + 1]
    ends = [0, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    values = np.array([*ordinary, *ends], dtype)
    return np.concatenate([values, -values])


def near_quarter_turns(dtype: str) -> Floats:
    """For each exponent, floats very near a multiple of pi / 2, found by continued fractions."""
    info = np.finfo(dtype)
    # Euler's series for pi / 2.
    term, quarter = 1 << 1300, 0
    for k in range(1, 1300):
        term, quarter = term * k // (2 * k + 1), quarter + term
    found = []
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        turns = Fraction(2) ** (exponent + 1300) / quarter % 1
        significand = turns.limit_denominator(2 ** (info.nmant + 1) - 1).denominator
        found.append(math.ldexp(significand, exponent))
    return np.array(found, dtype)


def samples(name: str, dtype: str, count: int, seed: int = 0) -> Arguments:
    """Random bits, random numbers of the sizes at which the functions bend, and hard cases."""
    rng, info, special = np.random.default_rng(seed), np.finfo(dtype), special_values(dtype)
    part, largest_log = count // 4, math.log(info.max)
    any_bits = np.frombuffer(rng.bytes(part * info.bits // 8), dtype)
    signs = rng.choice([-1.0, 1.0], part)
    moderate = signs * 2 ** rng.uniform(-12, 3, part)
    wide = signs * 2 ** rng.uniform(-info.nmant - 10, info.nmant, part)
    spread = rng.uniform(-1.2 * largest_log, 1.02 * largest_log, part)
    if name != "pow":
        hard = near_quarter_turns(dtype) if name in ("sin", "cos") else special
        return (np.concatenate([any_bits, moderate, wide, spread, special, hard], dtype=dtype),)
    # Choose exponents that spread the results over the whole range.
    x = np.concatenate([np.abs(any_bits), 1 + moderate / 8, 1 + wide], dtype=dtype)
    y = np.tile(spread, 3) / np.log(np.abs(x))
    grid = [each.ravel() for each in np.meshgrid(special, special)]
    x = np.concatenate([x, moderate, grid[0]], dtype=dtype)
    return x, np.concatenate([y, np.rint(spread / 4), grid[1]], dtype=dtype)


def every_float32(stride: int) -> Iterator[Arguments]:
    for start in range(0, 2**32, _BATCH * stride):
        bits = np.arange(start, min(start + _BATCH * stride, 2**32), stride)
        yield (bits.astype(np.uint32).view(np.float32),)


def worst_errors(
    name: str, dtype: str, targets: Iterable[str], count: int, stride: int | None = None
) -> list[tuple[float, tuple[float, ...]]]:
    """For each target, the largest error and the arguments that give it."""
    kernels = [kernel(name, dtype, target) for target in targets]
    worst: list[tuple[float, tuple[float, ...]]] = [(0.0, ())] * len(kernels)
    swept = every_float32(stride) if stride and dtype == "float32" and name != "pow" else ()
    with np.errstate(all="ignore"):
        for args in itertools.chain([samples(name, dtype, count)], swept):
            exact = reference(name, *args)
            for n, function in enumerate(kernels):
                found = errors(function(*args), exact)
                at = np.argmax(found)
                worst[n] = max(worst[n], (float(found[at]), tuple(float(x[at]) for x in args)))
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=FUNCTIONS, help=", ".join(FUNCTIONS))
    parser.add_argument("--stride", type=int, default=1, help="try every Nth float32")
    parser.add_argument("--samples", type=int, default=10**6, help="random arguments of each type")
    parser.add_argument("--targets", nargs="+", default=["cpu", "cpu:x86-64"])
    options = parser.parse_args()
    if unknown := set(options.functions) - set(FUNCTIONS):
        parser.error(f"no function is called {', '.join(sorted(unknown))}")
    if min(options.stride, options.samples) < 1:
        parser.error("--stride and --samples must be at least 1")
    columns = [f"{dtype}, `{target}`" for dtype in _WIDER for target in options.targets]
    print(f"| Function | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    failures = []
    for name in options.functions:
        row = [
            each
            for dtype in _WIDER
            for each in worst_errors(name, dtype, options.targets, options.samples, options.stride)
        ]
        print(f"| `{name}` | {' | '.join(f'{error:.2f}' for error, _ in row)} |", flush=True)
        failures += [f"{name}{args} is off by {error} ulp" for error, args in row if error > BOUND]
    print(*failures, sep="\n", end="\n" * bool(failures))
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
