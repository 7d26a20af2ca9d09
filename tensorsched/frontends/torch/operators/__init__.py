"""What each ATen operator is in our terms. Importing a module enters its operators in the table."""

from tensorsched.frontends.torch.operators import (
    elementwise,
    gradients,
    interpolation,
    layers,
    movement,
    normalization,
    reductions,
    sorting,
)
from tensorsched.frontends.torch.operators.table import lowering_of

__all__ = [
    "elementwise",
    "gradients",
    "interpolation",
    "layers",
    "lowering_of",
    "movement",
    "normalization",
    "reductions",
    "sorting",
]
