"""`python -m benchmarks.pruned`: a layer with 90% zero weights, dense and with those skipped."""

import numpy as np

import tensorsched as ts
from autotune.measure.timing import benchmark

DENSITY, SECONDS = 0.1, 0.5
# Rows, inputs and outputs.
SHAPES = [(m, 768, 3072) for m in (1, 8, 32, 128, 512)] + [(128, 3072, 768), (256, 1024, 1024)]


def seconds(rows: int, inputs: int, outputs: int) -> list[float]:
    random = np.random.default_rng(0)
    x, w, bias = (
        random.standard_normal(shape, np.float32)
        for shape in ((rows, inputs), (inputs, outputs), outputs)
    )
    w *= random.random(w.shape) < DENSITY

    def layer(x):
        return np.maximum(x @ w + bias, 0)

    both = [ts.jit(layer, log=False, passes={"sparse_weights": on}) for on in (False, True)]
    for each in both:
        np.testing.assert_allclose(each(x), layer(x), atol=1e-3)
    return benchmark([lambda each=each: each(x) for each in both], SECONDS)


if __name__ == "__main__":
    print("| Rows | Weights | Dense, us | Sparse, us | Speed-up |\n|--:|--:|--:|--:|--:|")
    for rows, inputs, outputs in SHAPES:
        dense, sparse = seconds(rows, inputs, outputs)
        times = f"{dense * 1e6:,.0f} | {sparse * 1e6:,.0f} | {dense / sparse:.1f}"
        print(f"| {rows} | {inputs}x{outputs} | {times} |", flush=True)
