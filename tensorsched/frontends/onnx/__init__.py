"""ONNX models, interpreted on traced tensors. Importing this does not import `onnx`."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

from tensorsched import records
from tensorsched.errors import Error
from tensorsched.forks import NO_FORK
from tensorsched.frontends.jit import checked_dynamic
from tensorsched.graph.compiled import Options
from tensorsched.graph.passes import Switches, chosen

if TYPE_CHECKING:
    from onnx import ModelProto

    from tensorsched.frontends.onnx.model import Model


def from_onnx(
    model: str | os.PathLike[str] | ModelProto,
    /,
    *,
    target: str = "cpu",
    log: records.Log = None,
    passes: Switches | None = None,
    debug: bool = False,
    dynamic: bool | None = None,
) -> Model:
    """An ONNX model as a function of its inputs, compiled when it is called.

    Call it by position or by name. It gives one array, or a tuple of several. The options are
    those of `ts.jit`.
    """
    if importlib.util.find_spec("onnx") is None:
        raise Error("ONNX models need the onnx package: pip install 'tensorsched[onnx]'")
    with NO_FORK:
        from tensorsched.frontends.onnx.model import Model

    return Model(
        model, Options(target, log, chosen(passes), False, debug, checked_dynamic(dynamic))
    )
