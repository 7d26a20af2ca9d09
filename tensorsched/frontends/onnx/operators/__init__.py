"""ONNX's operators as functions of arrays and traced tensors. Each module registers its own."""

from tensorsched.frontends.onnx.operators import (  # noqa: F401
    attention,
    control,
    elementwise,
    indexing,
    microsoft,
    normalization,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selecting,
    sequences,
    shapes,
    signals,
    windows,
)
from tensorsched.frontends.onnx.operators.registry import (
    REFUSED,
    TRANSLATIONS,
    Translation,
    translation,
)

__all__ = ["REFUSED", "TRANSLATIONS", "Translation", "translation"]
