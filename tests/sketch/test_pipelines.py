"""Chains and pyramids of stencils are fused, and right under every setting of their knobs."""

import random
import re

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.pipelines import PIPELINES, catalog
from tests.fuzz.cases import RUNNING
from tests.fuzz.check import check, sketch_point
from tests.lowering.test_borders import BORDERS


def bordered(rng, source):
    """A reader of `source` at any row and column."""
    name = rng.choice(["clamp", "clamp", "mirror", "symmetric", "zero", "wrap"])

    def read(at, axis):
        i, n = at[axis], source.shape[axis]
        if name == "zero":
            return ts.where((i >= 0) & (i < n), source[tuple(at)], 0)
        i = i % n if name == "wrap" else catalog.clamp(BORDERS[name](ts, i, n), 0, n - 1)
        return source[(*at[:axis], i, *at[axis + 1 :])]

    return read


def random_stage(rng, sources, spatial, channel):
    source, axis = sources[-1], rng.choice(spatial)
    read, shape, dtype = bordered(rng, source), list(source.shape), source.dtype
    kind = rng.choice(["taps", "taps", "window", "down", "up", "both", "mix"])
    taps = rng.sample(range(-3, 4), rng.randint(2, 4))

    def at(i, position):
        return read([*i[:axis], position, *i[axis + 1 :]], axis)

    if kind == "window":
        k, total = ts.reduce_axis(rng.choice([3, 5])), rng.choice([ts.max, ts.sum])
        return ts.compute(shape, lambda *i: total(at(i, i[axis] + k - 2), axis=k))
    if kind in ("down", "up"):
        shape[axis] = (shape[axis] + 1) // 2 if kind == "down" else shape[axis] * 2
        moved = (lambda i, d: 2 * i + d) if kind == "down" else (lambda i, d: (i + d) // 2)
        return ts.compute(shape, lambda *i: sum(at(i, moved(i[axis], d)) for d in taps))
    if kind == "both" and (like := [x for x in sources[:-1] if str(x.shape) == str(source.shape)]):
        other = rng.choice(like)
        return ts.compute(shape, lambda *i: at(i, i[axis] + taps[0]) - other[i])
    if kind == "mix" and channel is not None:
        return ts.compute(
            shape,
            lambda *i: ts.where(
                i[channel] == 1, source[i], source[*i[:channel], 0, *i[channel + 1 :]] + 1
            ),
        )
    wide = "int32" if "int" in str(dtype) else dtype
    return ts.compute(
        shape, lambda *i: (sum(at(i, i[axis] + d).astype(wide) for d in taps) // 2).astype(dtype)
    )


def random_pipeline(seed):
    rng = random.Random(seed)
    shape = [rng.choice([9, 37, 64]), rng.choice([21, 64, 131, 200])]
    shape[:0] = [7] * (rng.random() < 0.15)
    channel = rng.choice([None, None, 0, len(shape)])
    if channel is not None:
        shape.insert(channel, rng.choice([2, 3, 4]))
    spatial = [n for n in range(len(shape)) if n != channel]
    for n in spatial[-2:] if rng.random() < 0.2 else ():
        shape[n] = ts.size("hw"[n == spatial[-1]]) if rng.random() < 0.7 else shape[n]
    stages = [ts.placeholder(shape, rng.choice(["uint8", "int16", "int32", "float32", "float64"]))]
    for _ in range(rng.randint(1, 5)):
        stages.append(random_stage(rng, stages, spatial, channel))
    return stages[0], stages[-1]


def check_random_pipeline(seed):
    (image, result), rng = random_pipeline(seed), random.Random(-seed)
    target, options = rng.choice(RUNNING), {"threads": 2, "seed": seed}
    options |= {"cache_divisor": rng.choice([1, 16, 256]), "percent": rng.choice([0, 30, 100])}
    s = sketch_point([result], target, **options)
    calls = [{"h": rng.randint(1, 70), "w": rng.randint(1, 150)} for _ in range(2)]
    check([(image, 255)], [result], s, target=target, checked=rng.random() < 0.2, calls=calls)


@pytest.mark.parametrize("seed", range(16))
def test_random_pipelines(seed):
    check_random_pipeline(seed)


@pytest.mark.parametrize("name", ["unsharp", "resize", "rgb_to_ycbcr", "bilateral_grid"])
def test_pipelines_of_the_benchmark(name):
    inputs, output = PIPELINES[name].declare(48, 80)
    arrays = catalog.arguments(inputs)
    found = ts.build(inputs, output, log=False)(*arrays)
    catalog.check(found, ts.evaluate(inputs, output)(*arrays))


def derived(name, target="cpu:x86-64-v3"):
    _, output = PIPELINES[name].declare(*PIPELINES[name].size)
    return str(sketch_point([output], target, cache_divisor=1, threads=4, seed=0, percent=0))


def test_a_chain_is_one_parallel_loop_of_sliding_windows():
    nest = derived("opening")
    assert nest.count("in parallel(") == 1 and nest.count("slides by") == 3


def test_a_pyramid_slides_at_the_pace_of_each_level():
    assert len(set(re.findall(r"slides by (\d+)", derived("pyramid_blend")))) > 1


def test_interleaved_channels_are_unrolled_and_shuffled():
    assert "for c in unrolled(3)" in derived("rgb_to_ycbcr")
    inputs, output = PIPELINES["rgb_to_ycbcr"].declare(64, 128)
    code = ts.build(inputs, output, target="cpu:x86-64-v3", log=False).source("llvm")
    assert "shufflevector" in code and "scatter" not in code and "gather" not in code


def test_channels_that_are_treated_alike_need_no_shuffles():
    image = ts.placeholder((64, 128, 3))
    smooth = ts.compute((64, 127, 3), lambda y, x, c: image[y, x, c] + image[y, x + 1, c])
    assert "x_c" in ts.lower([image], smooth, log=False)


def shifted(a, axis, d, border):
    n = a.shape[axis]
    at = np.arange(n) + d
    places = {"clip": np.clip(at, 0, n - 1), "mirror": n - 1 - abs(n - 1 - abs(at)), "wrap": at % n}
    return a.take(places.get(border, at * at % n), axis)


@pytest.mark.parametrize("border", ["clip", "mirror", "wrap", "no progression"])
def test_lists_of_indices_that_are_shifts_become_expressions(border):
    def blur(a):
        across = sum(shifted(a, 1, d, border) for d in range(-2, 3))
        return sum(shifted(across, 0, d, border) for d in range(-2, 3))

    image, compiled = np.arange(40 * 70, dtype="int32").reshape(40, 70), ts.jit(blur, log=False)
    assert np.array_equal(compiled(image), blur(image))
    is_gathered = "clamp(" in compiled.graph(image).source("graph")
    assert is_gathered == (border == "no progression")


def test_only_a_reduction_of_a_fixed_length_expands():
    x, k = ts.placeholder(n := ts.size("n")), ts.reduce_axis(n)
    total = ts.compute((), lambda: ts.sum(x[k], axis=k))
    twice = ts.compute((), lambda: total[()] * 2)
    s = ts.Schedule([total, twice])
    for stage, why in (total, "a fixed number of terms"), (twice, "no reduction"):
        with pytest.raises(ts.ScheduleError, match=why):
            s[stage].expand()
