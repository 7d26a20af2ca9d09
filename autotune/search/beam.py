"""A beam search over schedules, led by the cost model. It compiles and measures nothing.

Each step takes one of the best schedules known, measured or not, and draws a few dozen moves from
it. A regression on the knobs picks the most promising move in each nest, since deriving and
lowering a schedule costs far more than drawing a move. All those moves are made at once. The cost
model estimates each nest apart, so one lowering tells which of the moves were gains, and the next
step makes only those.
"""

import dataclasses
import math
import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from autotune.cost_model.correction import Correction
from autotune.cost_model.knob_features import KnobName, knob_row
from autotune.cost_model.model import Estimate
from autotune.cost_model.regression import Regression, Row, difference
from autotune.measure import TraceText
from autotune.search.moves import Moves
from autotune.search.space import Candidate, Point, Space
from tensorsched.sketch import Option

# All of these are set by hand. Scores are logarithms of times, so 0.01 is about 1%.
# How many schedules are kept, and how many of the best of those are moved from.
KEPT, WIDTH = 96, 8
# The odds that a schedule is moved from fall with its rank, to this power.
PARENT_RANK_EXPONENT = 1.5
MOVES_PER_STEP = 32
# A move counts as better than expected by a random multiple of its deviation, up to this one.
EXPLORATION = 2.0
# The rules' defaults are good, and a search finds the model's errors as readily as real gains.
# So each knob that leaves its default adds this to the score, times its stage's weight.
CHANGE_PENALTY = 0.01
# What the regression on the knobs is told of a move that is illegal, or worse than this.
WORST_CHANGE = 0.4
# How closely that regression can follow the cost model, at best, and as a share of the change.
CHANGE_NOISE, CHANGE_NOISE_SHARE = 0.01, 0.2
# Every stage has at least this weight, since the model may be wrong about where the time goes.
LEAST_WEIGHT = 0.03


@dataclass(eq=False)
class Node:
    """A schedule that the beam knows. `cost` is its measured time, once there is one."""

    candidate: Candidate
    estimate: Estimate
    knobs: Row
    score: float = 0.0
    cost: float | None = None


class Beam:
    def __init__(self, space: Space, untuned: Estimate, rng: random.Random) -> None:
        self._space, self._rng = space, rng
        self.correction = Correction(untuned)
        self.nodes: dict[TraceText, Node] = {}
        self._changes = Regression()  # from a change of knobs to that of the estimate
        self._derived: set[int] = set()
        self._gains: list[tuple[Node, Point]] = []
        self._weights = _weights(untuned)

    def weight_of(self, stage: int | None) -> float:
        """About how much of the time the knobs of a stage can change."""
        return 1 if stage is None else self._weights.get(stage, 1 / max(len(self._weights), 1))

    def add(self, candidate: Candidate, estimate: Estimate | None = None) -> Node | None:
        """None if the candidate cannot be lowered."""
        if candidate.trace not in self.nodes:
            if (estimate := estimate or self._space.estimate(candidate.trace)) is None:
                return None
            node = Node(candidate, estimate, knob_row(candidate.knobs, self.weight_of))
            node.score = self._score(node)
            self.nodes[candidate.trace] = node
        return self.nodes[candidate.trace]

    def rescore(self, spared: Iterable[TraceText]) -> None:
        """Take in what the correction has learnt, and forget the worst schedules."""
        for node in self.nodes.values():
            node.score = self._score(node)
        kept = {*sorted(self.nodes, key=lambda trace: self.nodes[trace].score)[:KEPT], *spared}
        self.nodes = {trace: node for trace, node in self.nodes.items() if trace in kept}

    def step(self, lowers: bool) -> Node | None:
        """Make one move, if a new one turns up. Unless it `lowers`, its estimate is a guess."""
        if self._gains:
            return self.moved(*self._gains.pop(), lowers)
        nodes = (node for node in self.nodes.values() if node.candidate.knobs)
        if not (best := sorted(nodes, key=lambda node: node.score)[:WIDTH]):
            return None
        odds = [1 / rank**PARENT_RANK_EXPONENT for rank in range(1, len(best) + 1)]
        (parent,) = self._rng.choices(best, odds)
        moves = Moves(parent.candidate, [x.candidate for x in best], self.weight_of, self._rng)
        drawn = {_identity(move := moves.draw()): move for _ in range(MOVES_PER_STEP)}
        new = [x for x in drawn.values() if _identity(_after(parent, x)) not in self._derived]
        hopes = [(self.hope(parent, move), move) for move in new if move]
        joint, taken = dict[str, Option](), set[int | None]()
        for hope, move in sorted(hopes, key=lambda pair: pair[0]):
            stages = (KnobName.of(name).stage for name in move)
            nests = {parent.estimate.nests.get(stage) for stage in stages if stage is not None}
            if not joint or (hope < 0 and lowers and nests and taken.isdisjoint(nests)):
                joint, taken = joint | dict(move), taken | nests
        return self.moved(parent, joint, lowers) if joint else None

    def hope(self, parent: Node, move: Point) -> float:
        """What a move would add to the score if it went well."""
        unseen, doubt = self.correction.of_knobs(change := self._change(parent, move))
        doubt = math.hypot(doubt, self._changes.deviation(change))
        return self._changes.mean(change) + unseen - self._rng.uniform(0, EXPLORATION) * doubt

    def moved(self, parent: Node, move: Point, lowers: bool) -> Node | None:
        self._derived.add(_identity(point := _after(parent, move)))
        candidate, change = self._space.at(point), self._change(parent, move)
        if candidate and not lowers:
            seconds = parent.estimate.seconds * math.exp(self._changes.mean(change))
            return self.add(candidate, dataclasses.replace(parent.estimate, seconds=seconds))
        if candidate is None or (child := self.add(candidate)) is None:
            self._changes.learn(change, WORST_CHANGE, WORST_CHANGE)
            return None
        gains: dict[str, Option] = {}
        for part, share in effects(move, parent.estimate, child.estimate):
            label = min(math.log(max(1 + share, 1e-3)), WORST_CHANGE)
            noise = CHANGE_NOISE + CHANGE_NOISE_SHARE * abs(label)
            self._changes.learn(change := self._change(parent, part), label, noise)
            if label + self.correction.of_knobs(change)[0] < -self._penalty(part):
                gains |= part
        if gains and len(gains) < len(move):
            self._gains.append((parent, gains))
        return child

    def _change(self, parent: Node, move: Point) -> Row:
        """What the move does to the row of knobs. Those that it brings about are not known yet."""
        stages = {KnobName.of(name).stage for name in move}
        before = [x for x in parent.candidate.knobs if KnobName.of(x.name).stage in stages]
        after = [
            dataclasses.replace(x, value=move[x.name]) if x.name in move else x for x in before
        ]
        return difference(knob_row(after, self.weight_of), knob_row(before, self.weight_of))

    def _score(self, node: Node) -> float:
        if node.cost is not None:
            return math.log(node.cost)
        score = self.correction.score(node.estimate, node.knobs)
        return score + self._penalty(node.candidate.overrides)

    def _penalty(self, changes: Point) -> float:
        return CHANGE_PENALTY * sum(self.weight_of(KnobName.of(name).stage) for name in changes)


def _weights(estimate: Estimate) -> dict[int, float]:
    """Halfway between a stage's share of the time and its nest's, since it affects the others."""
    of_nest: dict[int, float] = defaultdict(float)
    for stage, share in estimate.shares.items():
        of_nest[estimate.nests[stage]] += share
    return {
        stage: max((estimate.shares.get(stage, 0) + of_nest[nest]) / 2, LEAST_WEIGHT)
        for stage, nest in estimate.nests.items()
    }


def effects(move: Point, before: Estimate, after: Estimate) -> list[tuple[Point, float]]:
    """The independent parts of a move, each with the share of the time that it has added.

    Parts are independent if their stages share no nest, either before the move or after it.
    """
    groups: list[set[int]] = []
    for nests in before.nests, after.nests:
        for root in dict.fromkeys(nests.values()):
            members = {stage for stage, nest in nests.items() if nest == root}
            joined = [group for group in groups if group & members]
            groups = [*(x for x in groups if x not in joined), members.union(*joined)]
    growth, found = after.seconds / before.seconds, list[tuple[Point, float]]()
    for group in groups:
        if part := {x: option for x, option in move.items() if KnobName.of(x).stage in group}:
            added = (after.shares.get(n, 0) * growth - before.shares.get(n, 0) for n in group)
            found.append((part, sum(added)))
    is_whole = len(found) > 1 and sum(len(part) for part, _ in found) == len(move)
    return found if is_whole else [(move, growth - 1)]


def _after(parent: Node, move: Point) -> Point:
    return {**parent.candidate.overrides, **move}


def _identity(point: Point) -> int:
    return hash(frozenset(point.items()))
