"""The tests and the benchmarks for a real GPU. docs/gpu-runtime.md says how to run them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
