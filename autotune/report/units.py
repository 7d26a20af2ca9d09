"""Quantities as people read them."""

import math


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(rounded))) if rounded else 0
    return f"{rounded:,.{decimals}f}"


def duration(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    units = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
    unit, size = next((each for each in units if rounded >= each[1]), ("ns", 1e-9))
    return f"{figure(seconds / size)} {unit}"


def rate(flops: int, moved_bytes: int, seconds: float) -> str:
    """Arithmetic per second; bytes per second for work with less than one operation a byte."""
    amount, unit = (flops, "GFLOP/s") if flops >= max(moved_bytes, 1) else (moved_bytes, "GB/s")
    return f"{figure(amount / seconds / 1e9)} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
