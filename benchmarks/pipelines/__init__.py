"""Image and stencil pipelines of the kinds that Halide's users write."""

from benchmarks.pipelines import filters, held_out, photography
from benchmarks.pipelines.catalog import PIPELINES

__all__ = ["PIPELINES", "filters", "held_out", "photography"]
