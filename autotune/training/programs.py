"""Random programs of the kinds that people write, for training and for finding slow schedules."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorsched as ts
from autotune.measure.roofline import flops_and_bytes
from autotune.training import photo_steps, steps
from autotune.training.steps import Draft, Step, Value
from tensorsched.language.tensor import computation_of

# A program's time is estimated from these rates, which suit two cores of a recent x86 chip.
_FLOPS, _BYTES_PER_SECOND = 100e9, 60e9
_FIRST_ELEMENTS, _FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 << 18, 1 << 12, 1 << 24
# How many times the input is scaled towards the wanted time. Most programs need one.
_RESIZINGS = 2

# The odds of each step, in each family of programs.
_IMAGE: Mapping[Step, float] = {
    **{steps.stencil: 4, steps.separable: 4, steps.star: 1, steps.morphology: 1.5},
    **{steps.downsample: 1.5, steps.upsample: 1.5, steps.laplacian: 1, steps.gradients: 1.5},
    **{steps.pointwise: 3, steps.convert: 1.5, steps.lookup: 1.5, steps.combine: 4},
    **{steps.mix_channels: 3, steps.transpose: 1, steps.broadcast: 0.5, steps.scan: 0.7},
    **{steps.reduction: 0.4, steps.normalization: 0.4},
}
_PHOTO: Mapping[Step, float] = {
    **{photo_steps.rank_filter: 2, photo_steps.selective_blur: 1.5, photo_steps.envelope: 2},
    **{photo_steps.rescale: 1.5, photo_steps.rotate: 0.4, photo_steps.colour_space: 5},
    **{steps.stencil: 2, steps.separable: 4, steps.morphology: 3, steps.gradients: 2},
    **{steps.downsample: 1.5, steps.upsample: 1, steps.mix_channels: 3, steps.combine: 2},
    **{steps.pointwise: 1, steps.convert: 0.5},
}
_VOLUME: Mapping[Step, float] = {
    **{steps.star: 5, steps.separable: 2, steps.stencil: 1, steps.pointwise: 1, steps.combine: 3},
    **{steps.reduction: 0.5, steps.transpose: 0.5, steps.scan: 0.5},
}
_MATRIX: Mapping[Step, float] = {
    **{steps.contraction: 4, steps.normalization: 3, steps.reduction: 3, steps.broadcast: 2},
    **{steps.pointwise: 2, steps.transpose: 1.5, steps.combine: 2, steps.scan: 1.5},
}
_NETWORK: Mapping[Step, float] = {
    **{steps.convolution: 6, steps.pool: 2, steps.stencil: 1.5, steps.broadcast: 1},
    **{steps.pointwise: 1, steps.combine: 1.5, steps.upsample: 0.5, steps.normalization: 0.5},
}


class _Family(NamedTuple):
    odds: float
    steps: Mapping[Step, float]
    spatial_axes: int
    channels: tuple[int, ...]  # 0 stands for no axis of channels
    dtypes: tuple[str, ...]


_FAMILIES = (
    _Family(6, _IMAGE, 2, (0, 0, 0, 3, 3, 4), ("uint8", "uint8", "int16", *["float32"] * 3)),
    _Family(1, _VOLUME, 3, (0,), ("float32", "float32", "float64")),
    _Family(2.5, _MATRIX, 2, (0,), ("float32", "float32", "float32", "float64")),
    _Family(1.5, _NETWORK, 2, (3, 8, 16, 32, 64), ("float32",)),
)
_PHOTOS = (
    _Family(1, _PHOTO, 2, (0, 0, 3, 3, 4), ("uint8", "uint8", "uint16", "float32", "float32")),
)


class RandomProgram(NamedTuple):
    inputs: list[ts.Tensor]
    outputs: list[ts.Tensor]
    description: str


def random_program(
    seed: int,
    *,
    stages: tuple[int, int] = (1, 8),
    seconds: tuple[float, float] = (1e-4, 2e-3),
    is_photo: bool = False,
) -> RandomProgram:
    """The same program for the same arguments.

    It has about as many stages as `stages` allows, and a good schedule of it takes very roughly a
    time within `seconds`. A program for photos has non-linear filters and resampling too.
    """
    rng = random.Random(seed)
    count, wanted = rng.randint(*stages), math.exp(rng.uniform(*map(math.log, seconds)))
    elements, structure = float(_FIRST_ELEMENTS), rng.getrandbits(64)
    families = _PHOTOS if is_photo else _FAMILIES
    for _ in range(_RESIZINGS):
        elements *= wanted / _estimated_seconds(_drawn(families, structure, count, elements))
        elements = min(max(elements, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    return _drawn(families, structure, count, elements)


def _drawn(families: Sequence[_Family], seed: int, stages: int, elements: float) -> RandomProgram:
    draft = Draft(rng := random.Random(seed))
    (family,) = rng.choices(families, [each.odds for each in families])
    x = _first_value(draft, family, elements)
    words = [f"{x.dtype}{list(x.shape)}"]
    while draft.stages < stages and x.shape:
        draft.values.append(x)
        (step,) = rng.choices(list(family.steps), list(family.steps.values()))
        if made := step(draft, x):
            x = made[0]
            words.append(made[1])
    return RandomProgram(draft.inputs, [x.tensor], ", ".join(words))


def _first_value(draft: Draft, family: _Family, elements: float) -> Value:
    rng = draft.rng
    channels, is_interleaved = rng.choice(family.channels), rng.random() < 0.5
    side = (elements / max(channels, 1)) ** (1 / family.spatial_axes)
    aspect = 2 ** rng.uniform(-3, 3) if family.steps is _MATRIX else 2 ** rng.uniform(0, 0.5)
    sides = [side / aspect, *[side] * (family.spatial_axes - 2), side * aspect]
    unit = rng.choice((1, 1, 8, 32, 64))  # Sizes are awkward or round.
    shape = [max(round(each / unit) * unit if each > unit else round(each), 2) for each in sides]
    channel = None if not channels else len(shape) * is_interleaved
    if channel is not None:
        shape.insert(channel, channels)
    return Value(draft.argument(shape, rng.choice(family.dtypes)), channel)


def _estimated_seconds(program: RandomProgram) -> float:
    computation = computation_of(program.inputs, program.outputs)
    work = flops_and_bytes(computation)
    between = sum(array.bytes for each in computation.definitions for array in each.outputs)
    # A good schedule keeps intermediate stages in a cache, where they cost a fraction as much.
    return work.flops / _FLOPS + (work.bytes + between / 4) / _BYTES_PER_SECOND
