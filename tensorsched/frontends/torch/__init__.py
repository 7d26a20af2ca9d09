"""The back end of `torch.compile(model, backend="tensorsched")`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError('this front end needs PyTorch: pip install "tensorsched[torch]"')

from tensorsched.frontends.torch.capture import backend
from tensorsched.frontends.torch.segment import calls_of

__all__ = ["backend", "calls_of"]
