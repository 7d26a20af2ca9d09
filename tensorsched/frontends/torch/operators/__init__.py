"""What each ATen operator is in our terms. Importing a module enters its operators in the table."""

from tensorsched.frontends.torch.operators import (
    elementwise,
    layers,
    movement,
    normalization,
    reductions,
)
from tensorsched.frontends.torch.operators.table import lowering_of

__all__ = ["elementwise", "layers", "lowering_of", "movement", "normalization", "reductions"]
