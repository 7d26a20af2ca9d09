"""The processes that write a model's file and that run it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.process import ROOT

FOLDER = Path.home() / ".cache/tensorsched-models"
WORKER = "benchmarks.models.worker"


def model_file(name: str, folder: Path, writer: str = "benchmarks.models.zoo") -> Path:
    if not (folder / f"{name}.npz").exists():
        command = [sys.executable, "-m", writer, str(folder), name]
        subprocess.run(command, cwd=ROOT, check=True)
    return folder / f"{name}.onnx"


def answered(reply: dict[str, Any]) -> dict[str, Any]:
    if "error" in reply:
        raise SystemExit(reply.get("trace") or reply["error"])
    return reply


def start(system: str, path: Path, cache: str) -> tuple[float, int]:
    """Seconds from starting a process to its first answer, and its peak memory."""
    began = time.time()
    command = [sys.executable, "-m", WORKER, system, str(path)]
    environment = os.environ | {"TENSORSCHED_CACHE_DIR": cache}
    facts = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    return facts["answered"] - began, facts["peak_bytes"]
