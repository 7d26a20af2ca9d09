"""Reductions whose lanes run along the terms, as in a row's sum or a dot product."""

from tensorsched import limits
from tensorsched.sketch import costs
from tensorsched.sketch.work import Dim, Work, moves, size_of, stride

_FOLD_CYCLES = 8


def lane_term(work: Work) -> Dim:
    """The reduction loop to vectorize."""
    return min(reversed(work.terms), key=lambda dim: _cycles_per_term(work, dim))


def row_cycles(work: Work) -> float:
    """An estimate for one result."""
    return size_of(work.terms) * _cycles_per_term(work, lane_term(work)) + _FOLD_CYCLES


def _cycles_per_term(work: Work, dim: Dim) -> float:
    loads = sum(1 if stride(read, dim) in (0, 1) else work.lanes for read in work.reads)
    each = max(loads, costs.operations_per_term(work.definition)) / costs.PER_CYCLE
    return each * costs.ceil_div(dim.extent, work.lanes) / dim.extent


def schedule_rows(work: Work) -> None:
    threads, along = work.threads(), lane_term(work)
    terms = [dim for dim in work.terms if dim is not along]
    while terms and along.extent % work.lanes and work.is_one_run(terms[-1], along):
        along = work.join([terms.pop(), along])
    dims, tile, states = list(work.dims), [], len(work.exprs)
    totals = max(min(work.target.vector_registers // 2 // states, work.most_copies, 8), 1)
    # Several rows at once share the reads that they have in common.
    shared = [d for d in dims if any(moves(r, along) and not moves(r, d) for r in work.reads)]
    if shared and totals >= 4:
        at, rows = dims.index(shared[-1]), work.knob("rows", [1, 2, 4], 4)
        dims[at], row = work.split(dims[at], rows)
        tile, totals = [row], totals // row.extent
    vectors = costs.ceil_div(along.extent, work.lanes)
    if vectors > totals:
        default = costs.even_part(vectors, totals if vectors > 8 * totals else min(totals, 4))
        vectors = work.knob("vectors", [n for n in (1, 2, 4, 8) if n <= totals], default)
    turns, vector = work.split(along, vectors * work.lanes)
    passes, terms = work.carve([*terms, turns], limits.TERMS_IN_A_TOTAL)
    if threads > 1:
        work.share(dims, threads)
    work.arrange([*(dims if threads == 1 else ()), *passes, *terms, *tile, vector])
    for each in tile:
        work.stage.unroll(each.axis)
    work.stage.vectorize(vector.axis)
