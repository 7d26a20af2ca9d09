"""Models under requests of changing shapes, beside ONNX Runtime and OpenVINO.

Each system answers the same requests in a process of its own, ours from an empty cache. The first
pass includes loading and compiling. Then the systems take turns, and each one's best pass counts.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.models import zoo
from benchmarks.models.worker import CORES

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], list[np.ndarray]]
SYSTEMS = "tensorsched", "onnxruntime", "openvino"
REPLY_TOKENS = 64


def loaded(system: str, path: Path) -> Run:
    if system == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES
        session = onnxruntime.InferenceSession(path, options)
        return lambda feed: session.run(None, feed)
    if system == "openvino":
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda feed: list(request.infer(feed).values())
    import tensorsched as ts

    model = ts.from_onnx(path, log=False)
    return lambda feed: list(y) if isinstance(y := model(**feed), tuple) else [y]


def sentences(run: Run) -> list[float]:
    """30 requests, of batch 1 to 16 and 6 to 128 tokens."""
    random, sums = np.random.default_rng(0), []
    for _ in range(30):
        ids = random.integers(1000, 30000, (random.integers(1, 17), random.integers(6, 129)))
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        sums.append(float(np.abs(run(feed)[0]).mean()))
    return sums


def images(run: Run) -> list[float]:
    """12 requests, of batch 1 to 4 and sides from 128 to 320."""
    random, sums = np.random.default_rng(0), []
    for _ in range(12):
        shape = random.integers(1, 5), 3, *random.integers(128, 321, 2)
        sums.append(float(run({"pixel_values": random.random(shape, np.float32)})[0].mean()))
    return sums


def reply(run: Run) -> list[float]:
    """A prompt of 34 tokens, and then the likeliest next token, so many times."""
    ids, tokens = np.array([zoo.PROMPT]), []
    past = [np.zeros((1, zoo.CACHE_HEADS, 0, zoo.HEAD_WIDTH), np.float32) for _ in zoo.CACHE_NAMES]
    for _ in range(REPLY_TOKENS):
        total = past[0].shape[2] + ids.shape[1]
        feed = {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - ids.shape[1], total)[None],
        }
        logits, *past = run(feed | dict(zip(zoo.CACHE_NAMES, past, strict=True)))
        tokens.append(int(logits[0, -1].argmax()))
        ids = np.array([tokens[-1:]])
    return tokens


TRAFFIC = {"minilm": sentences, "resnet50-any": images, "smollm2": reply}


def serve(system: str, path: Path) -> None:
    """Runs one pass for each line of input."""
    run = None
    for _ in sys.stdin:
        start = time.perf_counter()
        run = run or loaded(system, path)
        answers = TRAFFIC[path.stem](run)
        seconds, megabytes = time.perf_counter() - start, peak_megabytes()
        print(json.dumps([seconds, megabytes, answers]), flush=True)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(path: Path, systems: list[str], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        workers = {
            system: subprocess.Popen(
                [sys.executable, "-m", __spec__.name, str(path), "--serve", system],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"TENSORSCHED_CACHE_DIR": cache},
            )
            for system in systems
        }
        passes: dict[str, list] = {system: [] for system in systems}
        for _ in range(rounds + 1):
            for system, worker in workers.items():
                print(file=worker.stdin, flush=True)
                passes[system].append(json.loads(worker.stdout.readline()))
                time.sleep(0.3)  # Idle threads spin for a while.
        for worker in workers.values():
            worker.communicate()
    best = {system: min(each[0] for each in found[1:]) for system, found in passes.items()}
    for system, (first, *_, last) in passes.items():
        if not np.allclose(last[2], passes[systems[0]][0][2], rtol=1e-4, atol=0):
            raise SystemExit(f"{system} and {systems[0]} give different answers on {path.stem}")
        speed = best.get("onnxruntime", np.nan) / best[system]
        cells = f"{first[0]:.1f} | {best[system]:.2f} | {speed:.2f} | {last[1]:.0f}"
        print(f"| {path.stem} | {system} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.models.traffic", description=__doc__
    )
    parser.add_argument("folder", type=Path, help="where the models are, or are to be written")
    parser.add_argument("--only", nargs="+", default=TRAFFIC, choices=TRAFFIC)
    parser.add_argument("--systems", nargs="+", default=SYSTEMS, choices=SYSTEMS)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve, arguments.folder)
    print("| Model | System | First pass, s | Best pass, s | Speed | Peak, MB |")
    print("|---|---|--:|--:|--:|--:|")
    for name in arguments.only:
        if not (path := arguments.folder / f"{name}.onnx").exists():
            subprocess.run([sys.executable, "-m", zoo.__name__, arguments.folder, name], check=True)
        measure(path, list(arguments.systems), arguments.rounds)


if __name__ == "__main__":
    main()
