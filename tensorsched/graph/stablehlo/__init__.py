"""A graph as StableHLO text, for MLIR's tools and for XLA."""

from tensorsched.graph.stablehlo.stages import stablehlo

__all__ = ["stablehlo"]
