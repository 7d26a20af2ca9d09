"""Models with loops, or with lengths from data, beside ONNX Runtime.

python -m benchmarks.models.speech [CASE ...]

The LSTMs have two bidirectional layers and take 2,000 steps. Their names give the hidden size and
the batch. The two voices are downloaded from Hugging Face, and speak made-up phonemes.
"""

import argparse
import functools
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.models.worker import onnxruntime_call, our_call
from benchmarks.process import Worker
from benchmarks.replies import serve
from benchmarks.worker import median_seconds

ROUNDS, STEPS, FEATURES = 9, 2000, 80
SYSTEMS = {"ONNX Runtime": onnxruntime_call, "tensorsched": our_call}


def lstm(hidden, batch, folder):
    import onnx.parser

    layer = f'LSTM<hidden_size = {hidden}, direction = "bidirectional">'
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[{STEPS}, {batch}, {FEATURES}] x) => (y) <int64[3] shape = {{0, 0, -1}}> {{
            first = {layer}(x, w0, r0, b0)
            turned = Transpose<perm = [0, 2, 1, 3]>(first)
            joined = Reshape(turned, shape)
            y = {layer}(joined, w1, r1, b1)
        }}""")
    rng = np.random.default_rng(0)
    for n, width in enumerate((FEATURES, 2 * hidden)):
        for name, shape in {
            "w": (4 * hidden, width),
            "r": (4 * hidden, hidden),
            "b": [8 * hidden],
        }.items():
            weights = rng.standard_normal((2, *shape), "f4") / math.sqrt(shape[-1])
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"{name}{n}"))
    onnx.save(model, path := folder / "lstm.onnx")
    return path, {"x": rng.standard_normal((STEPS, batch, FEATURES), "f4")}


def _downloaded(repository, file):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def piper(_):
    """Its noise is at zero."""
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ids = np.random.default_rng(0).integers(1, 120, (1, 100))
    inputs = {"input": ids, "input_lengths": np.array([100]), "scales": np.float32([0, 1, 0])}
    return _downloaded("rhasspy/piper-voices", file), inputs


def kokoro(_):
    ids = np.random.default_rng(0).integers(43, 69, (1, 30))
    inputs = {"input_ids": ids, "style": np.zeros((1, 256), "f4"), "speed": np.ones(1, "f4")}
    return _downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), inputs


CASES = {
    **{
        f"lstm_{h}_{b}": functools.partial(lstm, h, b)
        for h, b in ((128, 1), (256, 1), (512, 1), (128, 8))
    },
    "piper": piper,
    "kokoro": kokoro,
}


class Runner:
    def prepare(self, path, folder):
        with np.load(Path(folder, "inputs.npz")) as file:
            inputs = dict(file)
        start = time.perf_counter()
        self._call = SYSTEMS[sys.argv[1]](Path(path), inputs)
        np.save(Path(folder, sys.argv[1]), self._call())
        return {"seconds": time.perf_counter() - start}

    def time(self):
        return {"seconds": median_seconds(self._call)}


def row(name, folder):
    """Each case has new processes and an empty cache, so its first answer includes the imports."""
    path, inputs = CASES[name](folder)
    np.savez(folder / "inputs.npz", **inputs)
    workers = [Worker(system, folder, module="benchmarks.models.speech") for system in SYSTEMS]
    try:
        firsts = [x.ask("prepare", path=os.fspath(path), folder=os.fspath(folder)) for x in workers]
        assert not any("error" in each for each in firsts), firsts
        rounds = [[x.ask("time")["seconds"] for x in workers] for _ in range(ROUNDS)]
    finally:
        for worker in workers:
            worker.close()
    (theirs, ours), (wanted, found) = (
        np.min(rounds, 0),
        (np.load(folder / f"{x}.npy") for x in SYSTEMS),
    )
    difference = np.abs(found - wanted).max() / np.abs(wanted).max()
    times = f"{theirs * 1e3:.1f} | {ours * 1e3:.1f} | {theirs / ours:.2f}"
    return f"| {name} | {times} | {firsts[1]['seconds']:.1f} | {difference:.0e} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    print("| Model | ONNX Runtime, ms | Ours | Speed-up | First answer, s | Largest difference |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in parser.parse_args().cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            print(row(name, Path(folder)), flush=True)


if __name__ == "__main__":
    serve(Runner()) if SYSTEMS.keys() & sys.argv[1:] else main()
