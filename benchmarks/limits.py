"""`python -m benchmarks.limits [TARGET]` prints the machine's limits."""

import sys

from autotune.measure.machine import bandwidth, multiply_add_peak


def main(target: str = "cpu") -> None:
    peak = max(multiply_add_peak(target) for _ in range(10))
    print(f"multiply-add peak of {target}: {peak / 1e9:.1f} GFLOP/s")
    for kibibytes in (2**power for power in range(5, 20, 2)):
        size = kibibytes * 1024
        read, copy = bandwidth(size, 0), bandwidth(size // 2, size // 2)
        print(f"{kibibytes:>7} KiB: read {read / 1e9:6.1f} GB/s, copy {copy / 1e9:6.1f} GB/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
