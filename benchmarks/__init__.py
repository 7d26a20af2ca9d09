"""The benchmark suite: `python -m benchmarks.suite --help`."""
