"""Attention in one kernel, as in FlashAttention.

A block takes a tile of queries through the keys, a piece at a time, and rescales its totals
whenever a row's maximum grows. The matrix of scores is never stored. This needs the form that
`online_softmax` accepts, with the division after the weighted sum. With 16-bit operands:

    for each tile of 128 queries, in blockIdx.x:
      Q.shared[128, 64] = ...
      for each warp's 32 queries:
        for piece in range(keys / 64):
          K.shared[64, 64], V.shared[64, 64] = ...       # pipelined
          products[32, 64] = Q.shared @ K.shared.T       # in the warp's registers
          totals = rescaled totals + weights @ V.shared
"""

import math

from tensorsched.ir.walk import reads_in
from tensorsched.lowering import costs
from tensorsched.schedule.online import find_softmax
from tensorsched.schedule.products import product_in
from tensorsched.schedule.threads import WARP, threads_of
from tensorsched.sketch.gpu.block_tiles import cut_into_steps, divisor_near
from tensorsched.sketch.gpu.contractions import schedule_contraction
from tensorsched.sketch.gpu.fusion import attach_in_shared
from tensorsched.sketch.gpu.tensor_cores import (
    choose_hardware,
    instruction_for,
    pipeline,
    schedule_product,
    stage_operand,
    store_from_shared,
    tensorize_tile,
    through_shared,
)
from tensorsched.sketch.gpu.thread_mapping import (
    bind_blocks,
    can_stage,
    map_to_threads,
    multiprocessors,
    stage_in_shared,
)
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, varies_with

# These are hand-set estimates.
# With more shared memory than this, a piece in shared memory has 64 keys by default, and not 32.
# With more than the second, there is also room to copy the values one piece ahead.
_LARGE_SHARED_BYTES, _ROOMY_SHARED_BYTES = 128 << 10, 192 << 10
# The most columns of the values that one block computes, without tensor cores and with them.
_MAX_VALUE_COLUMNS, _MAX_COLUMNS_IN_REGISTERS = 128, 256
# A warp's scores and totals together should be at most this many, or 128 in each lane.
_TOTALS_OF_A_WARP = 4096
_USUAL_BUFFERS = 3


def _find_attention(loops: StageLoops) -> tuple[int, list[Dim]] | None:
    """If the stage is a softmax's weighted sum: the stage of the weights, and its own loops.

    Those come as the batch, the queries and the values' columns. A model may store them in any
    order, as with its heads inside its tokens.
    """
    context = loops.context
    sources = [n for n in context.producers(loops.number) if context.can_attach(n)]
    found = [(n, each) for n in sources if (each := find_softmax(context.state, n))]
    if not found or found[0][1].mixed != loops.number or len(loops.spatial) < 2:
        return None
    source, softmax = found[0]
    *_, queries, width = dims = sorted(
        loops.spatial,
        key=lambda x: (not varies_with(softmax.weight, x), softmax.factor.vars.isdisjoint(x.vars)),
    )
    fits = varies_with(softmax.weight, queries) and not varies_with(softmax.weight, width)
    return (source, dims) if fits else None


def schedule_attention_in_registers(loops: StageLoops, on_hopper: bool = False) -> bool:
    """Both products run on tensor cores, and each warp keeps its scores in its registers.

    That rounds the weights to 16 bits, so the rule leaves out a result that is more precise.
    """
    context = loops.context
    is_narrow = all(array.dtype.bytes <= 2 for array in loops.definition.outputs)
    if not is_narrow or not loops.target.has("wgmma" if on_hopper else "mma"):
        return False
    if not (found := _find_attention(loops)) or not (
        made := context.stage(found[0]).online_softmax()
    ):
        return False
    scoring, root = context.schedule[made[0]]._number, StageLoops(context, loops.number)
    instruction = instruction_for(root, on_hopper)
    if not instruction or not product_in(context.definition(scoring), instruction):
        return False
    if not (hardware := choose_hardware(root, instruction)):
        return False
    *batch, queries, width = found[1]
    width_tiles, width = root.split(width, _MAX_COLUMNS_IN_REGISTERS)
    keys = root.knob("keys", [32, 64, 128], 64 if width.extent <= 128 else 32)
    blocks = size_of([*batch, width_tiles]) * costs.ceil_div(queries.extent, 128)
    height = root.knob("queries", [64, 128], 128 if blocks >= multiprocessors(context) else 64)
    query_tiles, queries = root.split(queries, height)
    at_blocks = bind_blocks(root, [*batch, query_tiles, width_tiles])
    staged = through_shared(root, at_blocks)
    loops = staged or root
    rows, columns = queries, width
    if staged:
        own = {dim.vars: dim for dim in staged.spatial}
        rows, columns = own[queries.vars], own[width.vars]

    is_tall = height == 128 and 32 * (keys + width.extent) <= _TOTALS_OF_A_WARP and not on_hopper
    tiles = root.knob("warp_rows", [1, 2], 1 + is_tall)
    warps, rows = loops.split(rows, tiles * instruction.rows)
    passes, piece, (terms,) = cut_into_steps(loops, keys, instruction.group)
    tensorize_tile(loops, [warps, passes, piece], rows, columns, terms, instruction)
    loops.stage.bind(warps.axis, "threadIdx.x")
    threads = warps.extent * threads_of(instruction)

    context.stage(scoring).store_in("warp")
    context.stage(scoring).compute_at(loops.stage, piece.axis)
    scores = StageLoops(context, scoring)
    if len(scores.spatial) != 2 or len(scores.reducing) != 1:
        return False
    (score,) = (each for each in loops.reads if each.buffer is made[0]._array)
    pairs = zip(scores.definition.axes, score.indices, strict=True)
    of_keys = {axis for axis, position in pairs if terms.vars[0] in position.vars}
    query, key = sorted(scores.spatial, key=lambda dim: dim.vars[0] in of_keys)
    (term,) = scores.reducing
    tensorize_tile(scores, [], query, key, term, instruction)
    of_pieces, of_queries = [], []
    for read in (each for each in scores.reads if not any(x.reads for x in each.indices)):
        if varies_with(read, key):
            of_pieces.append(stage_operand(scores, read, piece.axis, threads, hardware, key.axis))
        elif varies_with(read, query):
            of_queries.append(stage_operand(scores, read, at_blocks, threads, hardware, query.axis))
    product = product_in(loops.definition, instruction)
    for read in (x for x in reads_in([product.b] if product else []) if can_stage(loops, x)):
        of_pieces.append(stage_operand(loops, read, piece.axis, threads, hardware))
    if piece.extent > 1:
        pipeline(root, of_pieces, _USUAL_BUFFERS, of_queries)
    if staged:
        store_from_shared(root, [queries, width], threads)
    return True


def schedule_attention(loops: StageLoops) -> bool:
    """Without tensor cores for the weighted sum, the scores and weights are in shared memory."""
    context, state = loops.context, loops.context.state
    if (found := _find_attention(loops)) is None:
        return False
    source, (*batch, queries, width) = found
    assert loops.target.gpu is not None
    default = 64 if loops.target.gpu.shared_bytes > _LARGE_SHARED_BYTES else 32
    is_roomy = loops.target.gpu.shared_bytes > _ROOMY_SHARED_BYTES
    keys = loops.knob("keys", [0, 16, 32, 64], default)  # 0 switches this rule off.
    if not keys:
        return False
    made = context.stage(source).online_softmax(keys)
    maxima, weights, sums, weighted_sums = (context.schedule[each]._number for each in made)

    height = min(loops.knob("queries", [16, 32, 64], 64), costs.floor_power_of_two(queries.extent))
    query_tiles, queries = loops.split(queries, height)
    width_tiles, width = loops.split(width, _MAX_VALUE_COLUMNS)
    bind_blocks(loops, [*batch, query_tiles, width_tiles])
    row_threads, rows = loops.split(queries, min(4, max(height // 8, 1)))
    column_threads, columns = loops.split(
        width, divisor_near(width.extent, 8 if width.extent > 64 else 4)
    )
    (piece,) = loops.stage.reduce_axes
    loops.placed.append(piece)
    loops.place_inner([row_threads, column_threads, rows, columns])
    loops.stage.bind(row_threads.axis, "threadIdx.y")
    loops.stage.bind(column_threads.axis, "threadIdx.x")
    loops.stage.unroll(rows.axis)
    loops.stage.unroll(columns.axis)
    threads = max(row_threads.extent * column_threads.extent, WARP)

    context.stage(weighted_sums).compute_at(loops.stage, column_threads.axis)
    weighting = StageLoops(context, weighted_sums)
    outer_terms, inner_terms = weighting.split(
        weighting.reducing[0], math.gcd(weighting.reducing[0].extent, 4)
    )
    weighting.place_inner([outer_terms, inner_terms, *weighting.spatial])
    for dim in (inner_terms, *weighting.spatial):
        weighting.stage.unroll(dim.axis)
    for read in weighting.reads:
        if read.buffer is not made[1]._array and can_stage(weighting, read):
            copying = stage_in_shared(weighting, read, piece, threads)
            if is_roomy and piece.extent > 1:
                copying.stage.double_buffer()
    for number in (sums, weights, maxima):
        map_to_threads(attach_in_shared(loops, number, piece), threads)
    for number in context.producers(maxima):
        if context.can_attach(number) and set(state.consumers(number)) == {maxima, weights}:
            scoring = attach_in_shared(loops, number, piece)
            if scoring.reducing and (schedule_product(scoring) or schedule_contraction(scoring)):
                # A warp writes to two rows at once, so they must start half the banks apart.
                scoring.stage.pad_rows(WARP // 2)
            else:
                map_to_threads(scoring, threads)
    return True
