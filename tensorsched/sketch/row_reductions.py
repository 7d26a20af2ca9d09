"""Schedules reductions that are vectorized along their terms, such as row sums and dot products.

Each lane keeps a partial total, and the lanes are combined at the end of the row. Several vectors
of totals hide the latency of the addition. With 8 lanes:

    for i in range(1024):              for i in parallel(1024):
      for k in range(512):               for ko in range(16):
        y[i] += x[i, k]                    for ki in vectorized(32):
                                             y[i] += x[i, k]

If several results share a read, as the rows of a matrix-vector product share the vector, a few of
them are unrolled together. Nothing is packed or blocked for the caches here, so large products
get a worse estimate and usually go to `tiled_reductions.py`.
"""

from tensorsched import limits
from tensorsched.lowering import costs
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride, varies_with

# These are hand-set estimates.
# Cycles to combine the lanes of the totals into one result.
_HORIZONTAL_CYCLES = 8
# The slowdown of a product whose smaller operand does not fit in the L1 cache, and so is fetched
# again for every few rows of the larger one.
_UNBLOCKED_SLOWDOWN = 1.4
# The loads for each lane of a gather.
_GATHER_LOADS = 2
# This many independent totals keep the arithmetic units busy.
_TOTALS = costs.LATENCY * costs.PER_CYCLE
# A row that takes no more than `_SHORT_ROW_STEPS` steps gets fewer totals, which combine faster.
_SHORT_ROW_STEPS, _SHORT_ROW_TOTALS = 8, 4
# How far the shorter and the longer of the loops that share reads are unrolled, at most.
_MAX_UNROLL = (4, 6)


def row_cycles(loops: StageLoops) -> float:
    """The estimated cycles for one result, to compare with `Tiling.cycles`."""
    along = _vector_loop(loops)
    is_product = len(_reusing_loops(loops, along)) > 1
    spills = is_product and min(read.buffer.bytes for read in loops.reads) > loops.target.l1_bytes
    slowdown = _UNBLOCKED_SLOWDOWN if spills else 1
    return size_of(loops.reducing) * _cycles_per_term(loops, along) * slowdown + _HORIZONTAL_CYCLES


def _vector_loop(loops: StageLoops) -> Dim:
    """The reduction loop that is cheapest to vectorize. A tie goes to the innermost."""
    return min(reversed(loops.reducing), key=lambda dim: _cycles_per_term(loops, dim))


def _cycles_per_term(loops: StageLoops, dim: Dim) -> float:
    contiguous, gathered = 1 / (1 + len(_reusing_loops(loops, dim))), _GATHER_LOADS * loops.lanes
    loads = sum(contiguous if stride(read, dim) in (0, 1) else gathered for read in loops.reads)
    per_vector = max(loads, costs.operations_per_term(loops.definition)) / costs.PER_CYCLE
    return per_vector * costs.ceil_div(dim.extent, loops.lanes) / dim.extent


def _reusing_loops(loops: StageLoops, along: Dim) -> list[Dim]:
    """Up to two spatial loops, shortest first, in each of which some vector read is invariant."""
    found: dict[Dim, None] = {}
    for read in loops.reads:
        if varies_with(read, along):
            invariant_in = [dim for dim in loops.spatial if not varies_with(read, dim)]
            found.update(dict.fromkeys(invariant_in[-1:]))
    return sorted(found, key=lambda dim: dim.extent)[:2]


def schedule_rows(loops: StageLoops) -> None:
    threads, along = loops.choose_threads(), _vector_loop(loops)
    terms = [dim for dim in loops.reducing if dim is not along]
    while terms and loops.gains_by_fusing(along) and loops.is_contiguous(terms[-1], along):
        along = loops.fuse([terms.pop(), along])
    dims, tile, reusing = list(loops.spatial), list[Dim](), _reusing_loops(loops, along)
    # A tile with two sides may fill the registers, except for a quarter that holds the operands.
    totals = loops.target.vector_registers * 3 // 4 if len(reusing) > 1 else _TOTALS
    totals = max(min(totals, loops.max_unroll) // len(loops.exprs), 1)
    for n, dim in enumerate(reusing):
        most = min(totals, _MAX_UNROLL[n], dim.extent)
        rows = loops.knob(f"rows{n}", range(1, most + 1), costs.even_part(dim.extent, most))
        dims[dims.index(dim)], row = loops.split(dim, rows)
        tile, totals = [row, *tile], totals // rows
    if len(reusing) > 1:  # The larger operand's loops go outside, so that it is read only once.
        largest = max(loops.reads, key=lambda read: read.buffer.size)
        dims.sort(key=lambda dim: not varies_with(largest, dim))
    vectors = costs.ceil_div(along.extent, loops.lanes)
    if vectors > totals:
        is_long = vectors > _SHORT_ROW_STEPS * totals
        default = costs.even_part(vectors, totals if is_long else min(totals, _SHORT_ROW_TOTALS))
        vectors = loops.knob("vectors", [n for n in (1, 2, 4, 8) if n <= totals], default)
    steps, vector = loops.split(along, vectors * loops.lanes)
    term_blocks, terms = loops.strip_mine([*terms, steps], limits.TERMS_IN_A_TOTAL)
    if threads > 1:
        loops.place_tasks(dims, threads)
    loops.place_inner([*(dims if threads == 1 else ()), *term_blocks, *terms, *tile, vector])
    for each in tile:
        loops.stage.unroll(each.axis)
    loops.stage.vectorize(vector.axis)
