"""ONNX's operators as functions of arrays and traced tensors. Each module registers its own."""

from tensorsched.frontends.onnx.operators import (  # noqa: F401
    elementwise,
    indexing,
    normalization,
    products,
    reductions,
    shapes,
    windows,
)
from tensorsched.frontends.onnx.operators.registry import REFUSED, TRANSLATIONS, translation

__all__ = ["REFUSED", "TRANSLATIONS", "translation"]
