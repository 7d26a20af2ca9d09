"""ONNX's protobuf messages, without importing the rest of its package.

That import takes most of a second, nearly all in ml_dtypes, and few models have any use for it.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


def _generated_module() -> ModuleType:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    path = package and package.origin and Path(package.origin).with_name("onnx_ml_pb2.py")
    spec = path and path.is_file() and importlib.util.spec_from_file_location(__name__, path)
    if not spec or not spec.loader:
        return importlib.import_module("onnx")
    # Protobuf takes the same definitions twice, so the package can still be imported afterwards.
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if TYPE_CHECKING:
    import onnx as pb
else:
    pb = _generated_module()

__all__ = ["pb"]
