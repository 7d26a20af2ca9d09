"""Scatters, histograms, sorts and other writes beside their peers, at two sizes.

python -m benchmarks.writes [CASE ...]

The calls take turns in one process. NumPy's functions here use one thread, and so does ONNX
Runtime, which is given no pool that could spin beside ours. Its scatter and its top-k of one row
would not use one. Numba's loops use one thread too.
"""

import argparse
import math

import numpy as np

import tensorsched as ts
from benchmarks.programs import PROGRAMS
from benchmarks.worker import median_seconds

ROUNDS = 5
VOCABULARY = 50_257  # GPT-2's
RNG = np.random.default_rng(0)


def _beside_numpy(function, *args):
    """Each side has its own copy of the arguments, since the function may change them."""
    ours, jitted = [np.copy(x) if isinstance(x, np.ndarray) else x for x in args], ts.jit(function)
    np.testing.assert_allclose(jitted(*ours), function(*args), rtol=1e-4, atol=1e-4)
    return lambda: jitted(*ours), "NumPy", lambda: function(*args)


def cache_row(scale):
    def write(cache, position, row):
        cache[:, position] = row
        return cache[0, position, 0]

    cache = np.ones((8, 6554 * scale, 128), "f4")
    return _beside_numpy(write, cache, 77, RNG.random((8, 128), "f4"))


def add_at(scale):
    def added(x, at, values):
        np.add.at(total := np.zeros_like(x), at, values)
        return total

    count = 100_000 * scale
    return _beside_numpy(added, np.ones(1000, "f4"), RNG.integers(1000, size=count), _floats(count))


def histogram(scale):
    return _beside_numpy(lambda x: np.histogram(x, 100, (0, 1))[0], _floats(100_000 * scale))


def _equalised(image):
    below = np.cumsum(np.bincount(image.ravel(), minlength=256))
    return (below * 255 // below[-1]).astype("u1")[image]


def _image(scale):
    return RNG.integers(256, size=(1536, 256 * scale), dtype="u1")


def equalise(scale):
    return _beside_numpy(_equalised, _image(scale))


def equalise_loops(scale):
    import numba

    @numba.njit
    def theirs(image):
        pixels, counts = image.ravel(), np.zeros(256, np.int64)
        for pixel in pixels:
            counts[pixel] += 1
        below = np.cumsum(counts)
        table, result = (below * 255 // below[-1]).astype(np.uint8), np.empty_like(pixels)
        for i in range(pixels.size):
            result[i] = table[pixels[i]]
        return result.reshape(image.shape)

    image, ours = _image(scale), ts.jit(_equalised)
    np.testing.assert_array_equal(ours(image), theirs(image))
    return lambda: ours(image), "Numba", lambda: theirs(image)


def concatenate(scale):
    return _beside_numpy(np.concatenate, [_floats((64, 64)) for _ in range(100 * scale)])


def csr(scale):
    """As a loop over the rows."""
    import scipy.sparse

    starts, columns, values, x = PROGRAMS["csr_product"].arguments(RNG, 200_000 * scale)
    args = starts.astype("i4"), columns.astype("i4"), values.astype("f4"), x.astype("f4")
    matrix, ours = scipy.sparse.csr_array(args[2::-1]), ts.jit(PROGRAMS["csr_product"].function)
    np.testing.assert_allclose(ours(*args), matrix @ args[3], rtol=1e-4)
    return lambda: ours(*args), "SciPy", lambda: matrix @ args[3]


def select(scale):
    return _beside_numpy(lambda x: x[x > 0.5], _floats(100_000 * scale))


def sort(scale):
    return _beside_numpy(np.sort, _floats(100_000 * scale))


def argsort(scale):
    return _beside_numpy(np.argsort, RNG.permutation(100_000 * scale).astype("f4"))


def sort_rows(scale):
    return _beside_numpy(np.sort, _floats((1000 * scale, 32)))


def median(scale):
    return _beside_numpy(np.median, _floats(100_000 * scale))


def onnx_scatter(scale):
    count = 100_000 * scale
    graph = f"""(float[{count}] x, int64[{count}] at, float[{count}] values) => (float[{count}] y)
        {{ y = ScatterElements(x, at, values) }}"""
    return _beside_runtime(
        graph, x=_floats(count), at=RNG.permutation(count), values=_floats(count)
    )


def onnx_top_50(scale):
    return _onnx_top_k(VOCABULARY * scale, 50)


def onnx_top_all(scale):
    return _onnx_top_k(VOCABULARY * scale, VOCABULARY * scale)


def _onnx_top_k(count, k):
    graph = f"""(float[1, {count}] x) => (float[1, {k}] values, int64[1, {k}] indices)
        <int64[1] k = {{{k}}}> {{ values, indices = TopK(x, k) }}"""
    return _beside_runtime(graph, x=RNG.standard_normal((1, count), "f4"))


def _beside_runtime(graph, **given):
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> case {graph}')
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours = ts.from_onnx(model)
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), options)
    wanted = theirs.run(None, given)
    np.testing.assert_equal(ours(**given), wanted[0] if len(wanted) == 1 else tuple(wanted))
    return lambda: ours(**given), "ONNX Runtime", lambda: theirs.run(None, given)


def _floats(shape):
    return RNG.random(shape, "f4")


CASES = {
    x.__name__: x
    for x in (
        *(cache_row, add_at, histogram, equalise, equalise_loops, concatenate, onnx_scatter),
        *(csr, select, sort, argsort, sort_rows, median, onnx_top_50, onnx_top_all),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    print("| Case | Size | Peer | Its µs | Ours | Speed-up |\n|---|--:|---|--:|--:|--:|")
    for name in parser.parse_args().cases or CASES:
        for scale in 1, 10:
            ours, peer, theirs = CASES[name](scale)
            best = [math.inf] * 2
            for _ in range(ROUNDS):
                best = [*map(min, best, map(median_seconds, (theirs, ours)))]
            times = " | ".join(f"{each * 1e6:,.1f}" for each in best)
            print(f"| {name} | {scale} | {peer} | {times} | {best[0] / best[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
