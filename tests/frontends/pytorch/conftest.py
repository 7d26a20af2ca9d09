import importlib.util
import os

import pytest

if importlib.util.find_spec("torch") is None and not os.environ.get("TENSORSCHED_REQUIRE_TOOLS"):
    collect_ignore_glob = ["test_*.py"]
elif not importlib.util.find_spec("expecttest") and not os.environ.get("TENSORSCHED_REQUIRE_TOOLS"):
    collect_ignore = ["test_opinfo.py"]  # PyTorch's samples import it.


@pytest.fixture(autouse=True)
def inference():
    """Each test captures afresh, and needs no gradients unless it says so."""
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
