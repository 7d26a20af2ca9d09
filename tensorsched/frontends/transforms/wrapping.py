"""`ts.to_torch`. It stands apart from the front end, so that its name needs no PyTorch."""

from collections.abc import Callable
from typing import Any

from tensorsched.forks import NO_FORK


def to_torch(function: Callable[..., Any], /) -> Callable[..., Any]:
    """`function`, compiled as by `ts.jit`, for PyTorch's tensors and with a compiled gradient.

    Pass a jitted function to give it options. It must not change its arguments.
    """
    with NO_FORK:
        from tensorsched.frontends.torch.functions import for_tensors
    return for_tensors(function)
