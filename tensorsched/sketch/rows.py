"""Reductions whose lanes run along the terms, as in a row's sum or a dot product."""

from tensorsched import limits
from tensorsched.sketch import costs
from tensorsched.sketch.work import Dim, Work, moves, size_of, stride

_FOLD_CYCLES = 8
_FROM_AFAR = 1.4


def lane_term(work: Work) -> Dim:
    """The reduction loop to vectorize."""
    return min(reversed(work.terms), key=lambda dim: _cycles_per_term(work, dim))


def row_cycles(work: Work) -> float:
    """An estimate for one result."""
    along = lane_term(work)
    # In a product, the smaller operand passes by again for every few rows of the larger.
    is_product = len(_sharing(work, along)) > 1
    is_far = is_product and min(read.buffer.bytes for read in work.reads) > work.target.l1_bytes
    slower = _FROM_AFAR if is_far else 1
    return size_of(work.terms) * _cycles_per_term(work, along) * slower + _FOLD_CYCLES


def _cycles_per_term(work: Work, dim: Dim) -> float:
    shared = 1 / (1 + len(_sharing(work, dim)))
    loads = sum(shared if stride(read, dim) in (0, 1) else 2 * work.lanes for read in work.reads)
    each = max(loads, costs.operations_per_term(work.definition)) / costs.PER_CYCLE
    return each * costs.ceil_div(dim.extent, work.lanes) / dim.extent


def _sharing(work: Work, along: Dim) -> list[Dim]:
    """Up to two loops, shortest first, over each of which another read stands still."""
    found: dict[Dim, None] = {}
    for read in work.reads:
        still = [dim for dim in work.dims if moves(read, along) and not moves(read, dim)]
        found.update(dict.fromkeys(still[-1:]))
    return sorted(found, key=lambda dim: dim.extent)[:2]


def schedule_rows(work: Work) -> None:
    threads, along = work.threads(), lane_term(work)
    terms = [dim for dim in work.terms if dim is not along]
    while terms and along.extent % work.lanes and work.is_one_run(terms[-1], along):
        along = work.join([terms.pop(), along])
    dims, tile, registers = list(work.dims), list[Dim](), work.target.vector_registers
    sharing = _sharing(work, along)
    totals = max(min(registers * 3 // 4 if len(sharing) > 1 else 8, work.most_copies), 1)
    totals = max(totals // len(work.exprs), 1)
    for n, dim in enumerate(sharing):
        most = min(totals, 4 if n == 0 else 6, dim.extent)
        rows = work.knob(f"rows{n}", range(1, most + 1), costs.even_part(dim.extent, most))
        dims[dims.index(dim)], row = work.split(dim, rows)
        tile, totals = [row, *tile], totals // rows
    if len(sharing) > 1:  # the larger operand passes by only once
        largest = max(work.reads, key=lambda read: read.buffer.size)
        dims.sort(key=lambda dim: not moves(largest, dim))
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
