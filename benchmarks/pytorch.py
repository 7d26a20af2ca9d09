"""What a call through torch.compile costs beyond the compiled code: python -m benchmarks.pytorch"""

import statistics
import time

import numpy as np
import torch

from tensorsched.frontends.torch import calls_of

LAYERS, WIDTH, ROUNDS = 100, 32, 200


def medians(functions, between):
    times = [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, own in zip(functions, times, strict=True):
            between()
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1e6 for own in times]


def main():
    layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model, x = torch.compile(layers, backend="tensorsched"), torch.ones(1, WIDTH)
    ((jitted, arguments),) = calls_of(model, [x], {})
    # A real model leaves nothing of Python's in the caches.
    ballast = np.ones(64 << 20, np.uint8)
    for caches, between in ("warm", lambda: None), ("cold", ballast.max):
        with torch.no_grad():
            whole, code = medians([lambda: model(x), lambda: jitted(*arguments)], between)
        print(f"{2 * LAYERS} parameters, {caches} caches: {whole - code:.0f} µs beyond {code:.0f}")


if __name__ == "__main__":
    main()
