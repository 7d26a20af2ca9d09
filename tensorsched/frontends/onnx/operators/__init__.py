"""ONNX's operators as functions of arrays and traced tensors. Each module registers its own."""

from tensorsched.frontends.onnx.operators import (  # noqa: F401
    attention,
    control,
    elementwise,
    indexing,
    normalization,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)
from tensorsched.frontends.onnx.operators.registry import (
    DATA_DEPENDENT,
    REFUSED,
    TRANSLATIONS,
    Translation,
    translation,
)

__all__ = ["DATA_DEPENDENT", "REFUSED", "TRANSLATIONS", "Translation", "translation"]
