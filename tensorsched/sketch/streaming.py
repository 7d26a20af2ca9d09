"""Decides which results are written with non-temporal stores, which bypass the caches.

That pays for a result so large that it would evict its own inputs.
"""

import math

from tensorsched.lowering import costs
from tensorsched.lowering.storage import MOST_CHANNELS
from tensorsched.sketch.stage_loops import StageLoops

# A core gathers such stores into whole cache lines. A Zen 3 was measured to be up to three times
# slower if a tile of vectors shorter than a line writes to more than this many rows or planes.
MOST_OPEN_LINES = 2


def maybe_stream(loops: StageLoops, default: bool) -> None:
    """`default` says whether the stage's tile suits streaming."""
    pays = default and streaming_pays(loops)
    if _may_stream(loops) and loops.knob("stream", [False, True], pays):
        loops.stage.stream()


def _may_stream(loops: StageLoops) -> bool:
    output, target = loops.definition.outputs[0], loops.target
    is_whole = loops.context.state.plans[loops.number].computed_at is None
    return target.arch == "x86_64" and is_whole and output.bytes >= 2 * target.l2_bytes


def streaming_pays(loops: StageLoops) -> bool:
    if not _may_stream(loops):
        return False
    output, target = loops.definition.outputs[0], loops.target
    row = -2 if output.shape[-1] <= MOST_CHANNELS else -1
    whole_lines = math.prod(output.shape[row:]) * output.dtype.bytes % costs.CACHE_LINE == 0
    state = loops.context.state
    nest = [state.plans[number].definition for number in state.inside(loops.number)]
    inputs = {array for each in nest for array in each.inputs} - loops.local
    is_evicted = output.bytes + sum(array.bytes for array in inputs) >= target.l3_bytes * 3 // 4
    # A pipeline writes in bursts, and would wait in each for the old contents of its cache lines.
    is_evicted = is_evicted and len(nest) > 1 and state.is_output(loops.number)
    is_large = output.bytes >= target.l3_bytes // (4 if is_evicted else 2)
    return whole_lines and is_large
