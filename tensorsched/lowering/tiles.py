"""What loop partitioning asks of a tile: the unrolled and vectorized loops around some stores."""

from dataclasses import replace

from tensorsched.ir import index
from tensorsched.ir.borders import is_choice
from tensorsched.ir.expr import Expr, Linear, Var
from tensorsched.ir.stmt import Accumulator, For, Stmt, Store, expressions, statements_in
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder
from tensorsched.lowering.costs import is_guard


def _stores_in(tile: Stmt) -> list[Store]:
    return [part for part in statements_in(tile) if isinstance(part, Store)]


def _loops_in(tile: Stmt, kind: str) -> set[Var]:
    return {part.var for part in statements_in(tile) if isinstance(part, For) and part.kind == kind}


def nodes_of(tile: Stmt) -> list[Expr]:
    return postorder([expr for store in _stores_in(tile) for expr in expressions(store)])


def lanes_in(tile: Stmt) -> set[Var]:
    return _loops_in(tile, "vectorized")


def costly_clamps(tile: Stmt) -> list[Expr]:
    """The minima and maxima of indices that the interior is better off without.

    A clamp of the lanes makes a load a permute. A clamp of another clamp hides that unrolled rows
    read the same elements. Any other is scalar, and is not worth a copy.
    """
    clamps = [node for node in nodes_of(tile) if is_choice(node) and node.dtype is INDEX]
    if not clamps:
        return []
    shifted = [arg for each in clamps for arg in each.args if isinstance(arg, Linear)]
    nested = {var for each in shifted for arg in each.args if is_choice(arg) for var in arg.vars}
    costly = lanes_in(tile) | (nested & _loops_in(tile, "unrolled"))
    return [each for each in clamps if not costly.isdisjoint(each.vars)]


def has_padding(tile: Stmt) -> bool:
    """Whether a test of the lanes' indices chooses between a read and something else."""
    lanes = lanes_in(tile)
    guards = (node for node in nodes_of(tile) if is_guard(node) and node.reads)
    return any(not lanes.isdisjoint(guard.args[0].vars) for guard in guards)


def can_roll_up(tile: Stmt) -> bool:
    """Only constants may index a reduction's totals, so their loops must stay unrolled."""
    buffers = [place.buffer for store in _stores_in(tile) for place in store.places]
    return len(lanes_in(tile)) == 1 and not any(isinstance(x, Accumulator) for x in buffers)


def rolled_up(tile: Stmt, keeps_vectors: bool) -> Stmt:
    """The tile with serial loops in the place of its unrolled ones.

    A loop over the channels of a pixel stays unrolled, so that its stores can be interleaved. With
    `keeps_vectors`, so does the loop over a row's vectors, whose masks then stay constant.
    """
    if not isinstance(tile, For) or tile.kind != "unrolled" or not (stores := _stores_in(tile)):
        return tile
    place, (lane,) = stores[0].places[0], lanes_in(tile)
    flat = index.flatten(place.indices, place.buffer.strides)
    is_channel = 0 < (index.stride(flat, tile.var) or 0) < (index.stride(flat, lane) or 0)
    is_vectors = isinstance(tile.body, For) and tile.body.kind == "vectorized"
    if is_channel or (keeps_vectors and is_vectors):
        return tile
    return replace(tile, kind="serial", body=rolled_up(tile.body, keeps_vectors))
