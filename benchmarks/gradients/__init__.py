"""Steps of training and of fitting: a loss, its gradient, and the change of the parameters."""

from benchmarks.gradients import held_out, models  # noqa: F401
from benchmarks.gradients.catalog import STEPS

__all__ = ["STEPS"]
