"""The operators that ONNX Runtime's quantisers and optimisers write, in its own domain."""

from tensorsched.frontends.onnx.operators.microsoft import (  # noqa: F401
    attention,
    blocks,
    fused,
    normalization,
    quantized,
)
