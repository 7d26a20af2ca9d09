"""Schedules contractions on tensor cores. For a large float16 matmul on sm_80:

    for each tile of 128 x 128, in blockIdx.x:
      for each of 2 x 2 warps:
        for step in range(k / 32):
          A.shared[128, 32], B.shared[32, 128] = ...     # swizzled, in a pipeline of 4
          update the warp's 64 x 64 totals, 16 x 8 x 16 at a time
        C.shared[64, 64 of its 128, 128] = the totals    # in the operands' room
      C = C.shared, 16 bytes at a time

Hopper's own instructions have not been tried on a real chip. So they are settings of a knob, for
the tuner, which checks each answer on the device. They are never the default.
"""

from collections.abc import Sequence
from enum import Enum, auto

from tensorsched.ir.expr import Read
from tensorsched.lowering.gpu.shared_memory import ALIGNMENT
from tensorsched.schedule import Axis, Instruction
from tensorsched.schedule.custom_instruction import runs_on
from tensorsched.schedule.gpu import copied_strides
from tensorsched.schedule.instruction_set import tensor_cores
from tensorsched.schedule.products import product_in
from tensorsched.schedule.threads import WARP_ROWS, threads_of
from tensorsched.sketch.gpu.block_tiles import (
    batch_of,
    bind_block_tiles,
    buffer_bytes,
    cut_into_steps,
    divisor_near,
    find_sides,
    row_bytes,
)
from tensorsched.sketch.gpu.repacking import repack_operands
from tensorsched.sketch.gpu.thread_mapping import (
    can_stage,
    map_to_threads,
    root_knob,
    stage_in_shared,
)
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride

# These are hand-set estimates.
# The sizes to consider for a side of a block's tile, with `mma` and with `wgmma`.
_SIDES, _HOPPER_SIDES = (32, 64, 128, 256), (64, 128, 256)
# The longest side of a warp's tile, whose totals then take half of its registers.
_MAX_WARP_SIDE = 64
# A step has this many bytes of each line if three steps fit, and otherwise half as many.
_STEP_BYTES = 128
_USUAL_BUFFERS = 4
# This many blocks should fit on a multiprocessor, so that one works while another waits.
_RESIDENT_BLOCKS = 2
# Loading one element of a tile's row or column costs as much as this many multiply-adds.
_LOAD_COST = 64
# With this padding, four rows of 32-bit elements start a quarter of the banks apart.
_QUARTER_OF_BANKS = 8
_LINE_BYTES = 128  # All the banks once.


class Hardware(Enum):
    MMA = auto()
    WGMMA = auto()
    WGMMA_AND_BULK_COPIES = auto()


def instruction_for(loops: StageLoops, on_hopper: bool = False) -> Instruction | None:
    for each in tensor_cores().values():
        is_wanted = (each.rows > WARP_ROWS) == on_hopper and runs_on(each, loops.target)
        is_deep = any(dim.extent >= each.group // 2 for dim in loops.reducing)
        if is_wanted and is_deep and product_in(loops.definition, each):
            return each
    return None


def choose_hardware(loops: StageLoops, instruction: Instruction) -> Hardware | None:
    """Asks the knob that switches this use of tensor cores on."""
    if instruction.rows == WARP_ROWS:
        return Hardware.MMA if root_knob(loops, "tensor_cores", [0, 1], 1) else None
    settings = None, Hardware.WGMMA, Hardware.WGMMA_AND_BULK_COPIES
    return settings[root_knob(loops, "hopper", range(len(settings)), 0)]


def schedule_product(loops: StageLoops, on_hopper: bool = False) -> bool:
    """Leaves the stage as it was if it gives False and is attached."""
    if not (instruction := instruction_for(loops, on_hopper)) or not (sides := find_sides(loops)):
        return False
    product = product_in(loops.definition, instruction)
    rows, columns = ({var for dim in side.dims for var in dim.vars} for side in sides)
    if not product or product.is_softmax or not product.guard.vars.isdisjoint(rows | columns):
        return False
    if not (hardware := choose_hardware(loops, instruction)):
        return False
    _put_deep_terms_last(loops, instruction)
    root, staged, parts = loops, None, [side.dims for side in sides]
    batch = batch_of(loops, sides)
    if loops.is_root:
        is_plain = all(dim.vars[0] in loops.definition.axes for dim in loops.spatial)
        if is_plain and repack_operands(loops, sides):
            root = loops = StageLoops(loops.context, loops.number)
            sides = find_sides(loops) or sides
        sizes = _HOPPER_SIDES if on_hopper else _SIDES
        blocks, parts = bind_block_tiles(loops, sides, sizes, _LOAD_COST)
        batch, staged = [], through_shared(loops, blocks) if is_plain else None
    own_parts = parts
    if staged:
        loops = staged
        own_parts = [[x for x in staged.spatial if x.vars[0] in axes] for axes in (rows, columns)]

    _put_deep_terms_last(loops, instruction)
    warps, tile = _warp_tile(root, loops, [*map(loops.fuse, own_parts)], instruction)
    size = max(side.read.dtype.bytes for side in sides)
    lines = sum(map(size_of, parts))
    depth = _STEP_BYTES // size
    depth //= 1 if 3 * lines * _STEP_BYTES <= _shared_budget(root) else 2
    depth = root_knob(root, "depth", [depth // 2, depth, 2 * depth], depth)
    passes, step, (*rolled, terms) = cut_into_steps(loops, depth, instruction.group)
    tensorize_tile(loops, [*batch, *warps, passes, step, *rolled], *tile, terms, instruction)
    for dim, name in zip(warps, ("threadIdx.y", "threadIdx.x"), strict=True):
        loops.stage.bind(dim.axis, name)

    threads = size_of(warps) * threads_of(instruction)
    reads = [side.read for side in sides if can_stage(loops, side.read)]
    copies = [stage_operand(loops, read, step.axis, threads, hardware) for read in reads]
    if step.extent > 1:
        pipeline(root, copies, _USUAL_BUFFERS)
    if staged:
        store_from_shared(root, [dim for each in parts for dim in each], threads)
    return True


def _put_deep_terms_last(loops: StageLoops, instruction: Instruction) -> None:
    """An instruction takes a convolution's channels, and not the few taps of its window."""
    loops.reducing.sort(key=lambda dim: min(dim.extent, instruction.group))


def _warp_tile(
    root: StageLoops, loops: StageLoops, tile: Sequence[Dim], instruction: Instruction
) -> tuple[list[Dim], tuple[Dim, Dim]]:
    """Cuts a block's tile into the loops over warps, and a warp's rows and columns."""
    cuts = []
    for name, dim, unit in zip(("rows", "columns"), tile, (instruction.rows, 8), strict=True):
        pieces, most = -(-dim.extent // unit), _MAX_WARP_SIDE // unit
        wanted, options = min(max(pieces // 2, 1), most), [n for n in (2, 4, 8) if n <= most]
        if instruction.rows > WARP_ROWS:  # Four warps take whole rows of the block's tile.
            wanted, options = (1, [2]) if name == "rows" else (pieces, [])
        own = {divisor_near(pieces, n) for n in options}
        cuts.append(
            loops.split(
                dim, unit * root_knob(root, f"warp_{name}", own, divisor_near(pieces, wanted))
            )
        )
    return [warps for warps, _ in cuts], (cuts[0][1], cuts[1][1])


def tensorize_tile(
    loops: StageLoops,
    outer: Sequence[Dim],
    rows: Dim,
    columns: Dim,
    terms: Dim,
    instruction: Instruction,
) -> None:
    """Places `outer`, and inside those a warp's tile, as unrolled instructions."""
    sizes = instruction.group, instruction.rows, instruction.lanes
    unrolled, (term, row, column) = zip(
        *map(loops.split, (terms, rows, columns), sizes), strict=True
    )
    loops.place_inner([*outer, *unrolled, row, column, term])
    for dim in unrolled:
        loops.stage.unroll(dim.axis)
    loops.stage.tensorize(row.axis, instruction)


def _shared_budget(loops: StageLoops) -> int:
    assert loops.target.gpu is not None
    return loops.target.gpu.shared_bytes // _RESIDENT_BLOCKS


def pipeline(
    root: StageLoops, copies: Sequence[StageLoops], usual: int, others: Sequence[StageLoops] = ()
) -> None:
    """Gives `copies` the `usual` number of buffers, if there is room beside the `others`."""
    step, taken = (sum(map(buffer_bytes, each)) for each in (copies, others))
    budget = _shared_budget(root)
    if step and (most := (_RESIDENT_BLOCKS * budget - taken) // step) > 1:
        default = min(max((budget - taken) // step, 2), usual)
        depth = root_knob(root, "buffers", range(2, min(most, usual + 2) + 1), default)
        for copying in copies:
            copying.stage.pipeline(depth)


def stage_operand(
    loops: StageLoops,
    read: Read,
    at: Axis,
    threads: int,
    hardware: Hardware,
    along: Axis | None = None,
) -> StageLoops:
    """Copies an operand into shared memory, laid out so that reading it has no bank conflicts."""
    copying = stage_in_shared(loops, read, at, threads, along)
    is_by_words = read.dtype.bytes == 4 and stride(read, loops.reducing[-1]) != 1
    _avoid_conflicts(copying, is_by_words, must_swizzle=hardware is not Hardware.MMA)
    is_bulk = hardware is Hardware.WGMMA_AND_BULK_COPIES and copying.stage._plan.is_swizzled
    if is_bulk and copied_strides(copying.definition):
        copying.stage.bulk_copy()
    return copying


def _avoid_conflicts(shared: StageLoops, is_by_words: bool, must_swizzle: bool = False) -> None:
    """Rows that are an odd multiple of 16 bytes long start in different banks as they are.

    A row that spans several narrow panels would have conflicts between those, so it is padded.
    """
    row, size = row_bytes(shared), shared.definition.outputs[0].dtype.bytes
    if len(shared.stage.axes) < 2 or row % (2 * ALIGNMENT):
        return
    if is_by_words:
        shared.stage.pad_rows(_QUARTER_OF_BANKS)
    elif must_swizzle or row % _LINE_BYTES == 0 or _LINE_BYTES % row == 0:
        shared.stage.swizzle()
    else:
        shared.stage.pad_rows(ALIGNMENT // size)


def through_shared(root: StageLoops, blocks: Axis) -> StageLoops | None:
    """Moves the work to a stage that leaves a block's results in shared memory, if that pays.

    A lane's own results are pairs, so four lanes would write 16-bit ones to only half a sector.
    """
    (array, *others), context = root.definition.outputs, root.context
    if others or not root.knob("wide_stores", [0, 1], int(array.dtype.bytes < 4)):
        return None
    stage = context.schedule[context.schedule.cache_write(root.stage, scope="shared")]
    stage.compute_at(root.stage, blocks)
    staged = StageLoops(context, stage._number)
    _avoid_conflicts(staged, is_by_words=array.dtype.bytes >= 4)
    return staged


def store_from_shared(root: StageLoops, tile: Sequence[Dim], threads: int) -> None:
    """Lets the block's threads copy its `tile` of results out, with wide stores along the rows."""
    copying = StageLoops(root.context, root.number)
    in_order = sorted(tile, key=lambda dim: copying.definition.axes.index(dim.vars[0]))
    copying.placed, copying.spatial, copying.is_root = root.placed, in_order, False
    map_to_threads(copying, threads)
