"""Times NumPy and ONNX Runtime, each in a process of its own because their idle threads spin."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tensorsched as ts
from autotune.cli import arrays, terminal
from autotune.cli.workload import OperatorCall, Spec
from autotune.measure.inputs import Values, aligned, example_of
from autotune.measure.timing import benchmark

_PATIENCE_SECONDS, _MODEL_PATIENCE = 20, 300
# Either overrides OpenBLAS's own choice of kernels, and slows it.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_SERVE = (
    "import json, sys; sys.path, server, *request = json.load(sys.stdin); "
    "from autotune.cli import peer; getattr(peer, server)(*request)"
)


class Rival(NamedTuple):
    """`difference` is the largest of the outputs' errors, each relative to its largest value."""

    seconds: float | None = None
    difference: float | None = None


def _answer(server: str, request: list[Any], threads: int, patience: float) -> str:
    """The last line that a function of this module prints in another process."""
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _SERVE],
            input=json.dumps([list(map(str, sys.path)), server, *request]),
            env=environment | dict.fromkeys(_THREADS, str(threads)),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=patience,
        )
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"it took over {patience:.0f} s") from None
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    if done.returncode or not lines:
        raise ChildProcessError(lines[-1] if lines else f"its exit status was {done.returncode}")
    return lines[-1]


def onnxruntime_rival(
    path: Path,
    inputs: Mapping[str, Values],
    outputs: Mapping[str, Values],
    threads: int,
    seconds: float,
) -> Rival:
    """Time ONNX Runtime and compare it with our `outputs`, or else print why that failed."""
    if importlib.util.find_spec("onnxruntime") is None:
        terminal.note("to compare with ONNX Runtime: pip install onnxruntime")
        return Rival()
    with tempfile.TemporaryDirectory() as folder:
        for name, saved in (("inputs", inputs), ("outputs", outputs)):
            arrays.write(Path(folder, f"{name}.npz"), saved)
        request = [str(path), folder, threads, seconds]
        try:
            answer = _answer("serve_onnxruntime", request, threads, _MODEL_PATIENCE + 2 * seconds)
        except ChildProcessError as error:
            terminal.note(f"ONNX Runtime did not run this model: {error}")
            return Rival()
    return Rival(*json.loads(answer))


def serve_onnxruntime(path: str, folder: str, threads: int, seconds: float) -> None:
    onnxruntime = importlib.import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs, ours = (dict(np.load(Path(folder, f"{name}.npz"))) for name in ("inputs", "outputs"))
    call = functools.partial(session.run, None, inputs)
    pairs = zip(session.get_outputs(), call(), strict=True)
    differences = [_difference(ours[port.name], x) for port, x in pairs if port.name in ours]
    print(json.dumps([*benchmark([call], seconds), max(differences, default=None)]))


def _difference(ours: Values, theirs: Values) -> float:
    """The largest relative error. It is 1 if the shapes or the non-finite values disagree."""
    ours, theirs = (np.asarray(each, np.float64) for each in (ours, theirs))
    if ours.shape != theirs.shape:
        return 1.0
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return 1.0
    ours, theirs = ours[finite], theirs[finite]
    scale = max(np.abs(ours).max(initial=0), np.abs(theirs).max(initial=0)) or 1
    return float(np.abs(ours / scale - theirs / scale).max(initial=0))


def numpy_seconds(spec: Spec, threads: int, seconds: float) -> float | None:
    """None if NumPy has no such operator, gives another shape or type, or takes too long."""
    if not spec.names_operator or not hasattr(np, spec.words[0]):
        return None
    request = [dataclasses.asdict(spec), seconds]
    with contextlib.suppress(ChildProcessError, ValueError):
        return float(_answer("serve_numpy", request, threads, _PATIENCE_SECONDS + seconds))
    return None


def serve_numpy(spec: dict[str, Any], seconds: float) -> None:
    """Print the time of NumPy's fastest way to a contiguous result."""
    call = OperatorCall.of(Spec(**spec))
    ours = call.function(*call.arguments, **call.options)

    def contents(value: Any) -> Any:
        return example_of(value, 0) if isinstance(value, ts.Tensor) else value

    options = {name: contents(value) for name, value in call.options.items() if name != "name"}
    function = getattr(np, spec["words"][0])
    plain = functools.partial(function, *map(contents, call.arguments), **options)
    out = aligned(np.zeros(ours.shape, ours.dtype))
    times: list[float] = []
    for extra in ({"optimize": True}, {"out": out}, {}):
        way = functools.partial(plain, **extra)
        try:
            result = way()
        except (TypeError, ValueError):  # it has no such option
            continue
        if (np.shape(result), result.dtype) != (out.shape, out.dtype):
            continue
        if any(np.may_share_memory(result, a) for a in plain.args if isinstance(a, np.ndarray)):
            way = functools.partial(lambda view: np.copyto(out, view()), way)
        times += benchmark([way], seconds / 2)
        if "optimize" in extra and times[-1] > 1e-3:
            break  # the other ways are then slower by far
    print(min(times, default=""))
