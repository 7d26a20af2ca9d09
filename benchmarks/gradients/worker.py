"""One system's process, which compiles a step and times it."""

import functools
import statistics
import sys
import time
import types

import numpy as np

from benchmarks.gradients import STEPS
from benchmarks.peers import start_xla
from benchmarks.replies import serve

ROUND_SECONDS = 0.15
# Small, so that thousands of timed steps leave the parameters much as they were.
RATE = 1e-6


def leaves(value):
    """In the order in which JAX has them."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return (
        [x for each in value for x in leaves(each)] if isinstance(value, tuple | list) else [value]
    )


def our_library():
    import tensorsched as ts

    def conv(x, weight):
        return ts.ops.conv(x, weight, padding="same", layout="NHWC")

    def blur(image, kernel):
        return conv(image[None, :, :, None], kernel[:, :, None, None])[0, :, :, 0]

    own = {"softmax": ts.ops.softmax, "sigmoid": ts.ops.sigmoid, "fori_loop": ts.fori_loop}
    return types.SimpleNamespace(np=np, conv=conv, blur=blur, stop_gradient=ts.stop_gradient, **own)


def _by_tensorsched(loss, parameters, data):
    import tensorsched as ts

    both = ts.value_and_grad(functools.partial(loss, our_library()))

    def train(rate, parameters, *data):
        value, gradients = both(parameters, *data)
        for each, gradient in zip(leaves(parameters), leaves(gradients), strict=True):
            each -= rate * gradient
        return value

    step = ts.jit(train, log=False)
    return lambda rate: (step(rate, parameters, *data), parameters)


def _by_jax(loss, parameters, data):
    import jax

    start_xla()

    def conv(x, weight):
        axes = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=axes)

    def blur(image, kernel):
        """In XLA this is five times as fast as a convolution with one channel, and beats an FFT."""
        padded, (height, width) = jax.numpy.pad(image, len(kernel) // 2), image.shape
        taps = np.ndindex(kernel.shape)
        return sum(padded[i : i + height, j : j + width] * kernel[i, j] for i, j in taps)

    own = {name: getattr(jax.lax, name) for name in ("stop_gradient", "fori_loop")}
    own |= {name: getattr(jax.nn, name) for name in ("softmax", "sigmoid")}
    library = types.SimpleNamespace(np=jax.numpy, conv=conv, blur=blur, **own)
    both = jax.value_and_grad(functools.partial(loss, library))

    def train(rate, parameters, *data):
        value, gradients = both(parameters, *data)
        return value, jax.tree.map(lambda p, g: p - rate * g, parameters, gradients)

    step = jax.jit(train, donate_argnums=1)
    state, data = jax.tree.map(jax.numpy.array, (parameters, data))
    on_device = functools.cache(jax.numpy.float32)

    def run(rate):
        nonlocal state
        value, state = step(on_device(rate), state, *data)
        return value.block_until_ready(), state

    return run


SYSTEMS = {"xla": _by_jax, "tensorsched": _by_tensorsched}


class Runner:
    def __init__(self, system):
        self._compiled = SYSTEMS[system]

    def prepare(self, name, reference):
        """The first system writes its loss and its gradients to the file `reference`."""
        step = STEPS[name]
        parameters, *data = step.arguments(np.random.default_rng(0), step.large)
        before, start = [x.copy() for x in leaves(parameters)], time.perf_counter()
        self._run = self._compiled(step.function, parameters, data)
        # A long step shows the gradients in the parameters. The timed steps then start afresh.
        value, after = self._run(1024.0)
        seconds = time.perf_counter() - start
        moves = [(x - np.array(y)) / 1024 for x, y in zip(before, leaves(after), strict=True)]
        try:
            with open(reference, "xb") as file:
                np.savez(file, value, *moves)
        except FileExistsError:
            with np.load(reference) as expected:
                wanted, *others = expected.values()
            np.testing.assert_allclose(value, wanted, rtol=1e-4)
            scale = max(np.abs(each).max() for each in others)
            for ours, theirs in zip(moves, others, strict=True):
                slack = 2e-3 * np.abs(theirs).max() + 1e-6 * scale
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=slack)
        parameters, *data = step.arguments(np.random.default_rng(0), step.large)
        self._run = self._compiled(step.function, parameters, data)
        self._run(RATE)
        return {"seconds": seconds}

    def time(self):
        times, deadline = [], time.perf_counter() + ROUND_SECONDS
        while len(times) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            self._run(RATE)
            times.append(time.perf_counter() - start)
        return {"seconds": statistics.median(times)}


if __name__ == "__main__":
    serve(Runner(sys.argv[1]))
