"""Programs in plain NumPy, with loops, branches and writes."""

from benchmarks.programs import algebra, discrete, grids, held_out  # noqa: F401
from benchmarks.programs.catalog import PROGRAMS

__all__ = ["PROGRAMS"]
