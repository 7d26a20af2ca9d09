"""The loop that differentiates a segment a block at a time. `transforms/segments.py` says why."""

from collections.abc import Callable, Mapping, Sequence

from tensorsched.frontends.numpy import measuring
from tensorsched.frontends.numpy.cutting import placeholder_like
from tensorsched.frontends.numpy.notes import current_place
from tensorsched.frontends.transforms.bodies import new_body
from tensorsched.ir import index
from tensorsched.ir.control import Body, Loop
from tensorsched.ir.expr import ZERO, Read
from tensorsched.ir.extents import as_extent, ceil_div, is_fixed, larger, smaller
from tensorsched.language.definition import Array
from tensorsched.language.derivatives import held_constant
from tensorsched.language.sizes import for_users
from tensorsched.language.tensor import Tensor
from tensorsched.transforms.segments import Segment
from tensorsched.transforms.stages import axes_for, mapped

# From pairs of an array and its cotangent, and the running totals, to the new totals.
Gradients = Callable[[Sequence[tuple[Array, Array]], Sequence[Array]], Sequence[Array]]


def through_blocks(
    segment: Segment,
    cotangents: Mapping[Array, Array],
    idle: Sequence[Array],
    totals: Sequence[Array],
    gradients: Gradients,
) -> list[Array]:
    """The totals, after what all the blocks add. No gradient passes the `idle` arrays."""
    extent, height = segment.extent, segment.height
    trips, params = ceil_div(extent, height), [*map(placeholder_like, totals)]
    with new_body() as scope:
        block, _ = measuring.new_size("block", 0, for_users((trips,))[0] - 1, 0, False)
        start, count = index.mul(block, height), height
        if height > 1 and (not is_fixed(extent) or extent % height):
            count = larger(smaller(height, as_extent(index.sub(extent, start))), 0)
        copies, seeds = segment.block(start, count), []
        for array in idle:
            held_constant(Tensor(copies[array]))
        for array, whole in cotangents.items():
            axes, cut = axes_for(copies[array].shape), segment.rows[array]
            place = tuple(index.add(x, start) if n == cut else x for n, x in enumerate(axes))
            seeds.append((copies[array], mapped(whole.name, axes, Read(whole, place))))
        results = gradients(seeds, params)
        body = Body(tuple(params), tuple(scope.steps), tuple(results))
    outputs, bounds = tuple(map(placeholder_like, totals)), (ZERO, index.as_index(trips))
    measuring.add_step(
        Loop(tuple(totals), outputs, (body,), bounds, current_place(), block, 1, None)
    )
    return [*outputs]
