"""A Dask worker's `--preload`: notes when it times kernels, and may plant faulty candidates."""

import os
import time
from pathlib import Path

from autotune.measure import local, process


def dask_setup(worker):
    ask = process.Worker.ask

    def noted(self, request, limit, **arguments):
        start = time.monotonic()
        try:
            return ask(self, request, limit, **arguments)
        finally:
            if request in ("race", "compare", "limits"):
                with Path("timings").open("a") as file:
                    print(start, time.monotonic(), request, worker.name, file=file)

    process.Worker.ask = noted
    if os.environ.get("FAULTY"):
        planted = "import tests.autotune.faults as f; f.plant(); from autotune.measure.worker"
        process.BOOTSTRAP = process.BOOTSTRAP.replace("from autotune.measure.worker", planted)
        local.GRACE_SECONDS, local.GRACE_FACTOR = 1.0, 1
