"""Online softmax on tensor cores, as in FlashAttention. For each batch of keys:

    scores = those of the batch, and -inf where a test of indices masks one
    peak = max(peak, the row's scores)          # four lanes share a row, so that takes two shuffles
    sum, weighted sum *= exp(old peak - peak)
    weights = exp(scores - peak);  sum += weights
    weighted sum += weights, rounded to 16 bits, times the values

The peak is subtracted before anything is scaled. One fused operation could do both, but its
rounding error grows with the scores, and a large one would overflow the weights.
"""

import math
from collections.abc import Sequence

from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Const, Expr, Read, Var, is_op
from tensorsched.ir.stmt import Stmt, Store, block, loop, when
from tensorsched.ir.types import FLOAT32
from tensorsched.ir.walk import substitute
from tensorsched.lowering.formula import Term, apply
from tensorsched.lowering.gpu.tensor_cores import CORE_LOOPS, Batch
from tensorsched.schedule.plan import Loop
from tensorsched.schedule.rescaling import finite

_LOWEST, _ZERO = Const(-math.inf, FLOAT32), Const(0, FLOAT32)
# The lanes whose numbers differ in these bits have the same rows.
_SAME_ROW = (1, 2)


class Softmax:
    """`tile` has the loops that index the totals, which are the peak and the two sums."""

    def __init__(self, batch: Batch, tile: Sequence[Loop], totals: tuple[Read, ...]) -> None:
        stage, core = batch.stage, batch.core
        self._batch, self._stage, self._tile, self._totals = batch, stage, tile, totals
        self._score, self._scale = _unscaled(batch.a)
        variables, used = stage.geometry.variables, self._score.vars | batch.guard.vars
        inside = [*batch.loops, *stage.plan.loops[-CORE_LOOPS:]]
        self._keys = [each for each in batch.loops if each.is_reduction]
        self._columns = [x for x in tile if x in inside and variables[x] not in used]
        self._all_rows = [each for each in tile if each not in self._columns]
        self._rows = [each for each in self._all_rows if each in inside]
        # A lane has four of an instruction's 16 keys. A word of weights holds two of them.
        self._own = Var("key", 4)
        self._peak, self._sum = (self._for_rows(x, self._all_rows) for x in ("peak", "sum"))
        self._new_peak = self._for_rows("new_peak", self._rows)
        self._scores = self._for_rows("scores", [*self._rows, *self._keys], self._own)
        word, side = index.floordiv(self._own, 2), index.mod(self._own, 2)
        self._key = {core.term: index.weighted_sum([(word, 8), (core.pair, 2), (side, 1)])}

    def _for_rows(self, role: str, loops: Sequence[Loop], *more: Var) -> Read:
        at = (*(self._stage.geometry.variables[each] for each in loops), *more)
        shape = tuple(var.extent for var in at)
        buffer = Buffer(f"{self._stage.plan.name}.{role}", shape, FLOAT32)
        return Read(buffer, tuple(map(index.add, at, [0] * len(at))))

    def around(self, batches: Stmt) -> Stmt:
        """Starts each row's state before the loops over `batches`, and hands it on after them."""
        stage, state = self._stage, (self._peak, self._sum)
        start = stage.plain_loops(self._all_rows, Store(state, (_LOWEST, _ZERO)))
        sums = stage.plain_loops(self._all_rows, _across_lanes("add", self._sum))
        peak = self._peak if self._scale == 1 else (Term(self._peak) * self._scale).expr
        results = stage.plain_loops(self._tile, Store(self._totals[:2], (peak, self._sum)))
        return block([start, batches, sums, results], (self._peak.buffer, self._sum.buffer))

    def step(self) -> Stmt:
        batch, stage, scores, new = self._batch, self._stage, self._scores, self._new_peak
        score, guard = substitute([self._score, make.all_of(batch.tests)], self._key)
        masked = self._for_each_score(Store((scores,), (make.select(guard, scores, _LOWEST),)))
        greatest = self._for_keys(Store((new,), (make.op("max", new, scores),)))
        shrink, part = self._weight(finite(self._peak)), self._totals[2]
        rescaled = [
            stage.plain_loops(self._columns, Store((part,), (make.op("mul", part, shrink),))),
            Store((self._sum, self._peak), (make.op("mul", self._sum, shrink), new)),
        ]
        weigh = [
            Store((scores,), (self._weight(scores),)),
            Store((self._sum,), (make.op("add", self._sum, scores),)),
        ]
        row = [Store((new,), (self._peak,)), greatest, _across_lanes("max", new), *rescaled]
        steps = [
            self._for_each_score(Store((scores,), (score,))),
            when(make.op("not", batch.holds_throughout(batch.tests)), masked),
            stage.plain_loops(self._rows, block([*row, self._for_keys(block(weigh))])),
            self._weighted_sum(),
        ]
        return block(steps, (scores.buffer, new.buffer))

    def _weight(self, score: Expr) -> Expr:
        gap = Term(score) - Term(finite(self._new_peak))
        return apply("ex2", gap * (self._scale * math.log2(math.e))).expr

    def _weighted_sum(self) -> Stmt:
        batch, core = self._batch, self._batch.core
        own = index.weighted_sum([(index.floordiv(core.term, 8), 2), (index.mod(core.term, 2), 1)])
        weight = make.cast(substitute([self._scores], {self._own: own})[0], batch.b.dtype)
        rows = {
            core.warp,
            core.half,
            core.group,
            *(self._stage.geometry.variables[x] for x in self._rows),
        }
        tests = [x for x in batch.masks_for(batch.product.b, batch.b) if x.vars.isdisjoint(rows)]
        return batch.multiply(weight, [], tests)[0]

    def _for_keys(self, body: Stmt) -> Stmt:
        own = loop(self._own, index.as_index(0), index.as_index(4), "unrolled", body)
        return self._stage.plain_loops(self._keys, own)

    def _for_each_score(self, body: Stmt) -> Stmt:
        return self._stage.plain_loops(self._rows, self._for_keys(body))


def _unscaled(score: Expr) -> tuple[Expr, float]:
    """Takes off a constant factor that keeps the scores' order and cannot make one overflow."""
    for x, scale in (score.args, score.args[::-1]) if is_op(score, "mul") else ():
        if isinstance(scale, Const) and 2**-20 < scale.value <= 1:
            return x, float(scale.value)
    return score, 1.0


def _across_lanes(name: str, value: Read) -> Stmt:
    others = (make.op("shuffle", value, index.as_index(bit)) for bit in _SAME_ROW)
    return block(Store((value,), (make.op(name, value, each),)) for each in others)
