"""NumPy's time for a library operator, taken in a process of its own: its idle threads spin."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
from typing import Any

import numpy as np

import tensorsched as ts
from autotune.cli.workload import OperatorCall, Spec, example_of
from autotune.inputs import aligned
from autotune.timing import benchmark

_PATIENCE_SECONDS = 20
# Either overrides OpenBLAS's own choice of kernels, and slows it.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_SERVE = (
    "import json, sys; sys.path, *request = json.load(sys.stdin); "
    "from autotune.cli.peer import serve; serve(*request)"
)


def numpy_seconds(spec: Spec, threads: int, seconds: float) -> float | None:
    """None if NumPy has no such operator, gives another shape or type, or takes too long."""
    if not spec.names_operator or not hasattr(np, spec.words[0]):
        return None
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
        answer = subprocess.run(
            [sys.executable, "-P", "-c", _SERVE],
            input=json.dumps([list(map(str, sys.path)), dataclasses.asdict(spec), seconds]),
            env=environment | dict.fromkeys(_THREADS, str(threads)),
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS + seconds,
        )
        return float(answer.stdout)
    return None


def serve(spec: dict[str, Any], seconds: float) -> None:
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
