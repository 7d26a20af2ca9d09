"""One run: the opening, rounds of proposing and measuring, and the final."""

import contextlib
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.budget import Budget
from autotune.cost_model import Objective, near_best
from autotune.guide import Guide
from autotune.history import History, recall
from autotune.journal import Journal
from autotune.measure import Measurer, Outcome, Trace
from autotune.scoreboard import Entry, Scoreboard, standings
from autotune.space import Candidate, Space, trace_text
from autotune.stopping import Patience
from tensorsched.errors import Error
from tensorsched.language import serial

if TYPE_CHECKING:
    import optuna

    from autotune.study import Trials

RESTORED = 3
FINALISTS, FINALIST_RATIO = 4, 1.15
OPENING_PER_SLOT, BATCH_PER_SLOT = 4, 2.5
# With less than this left, importing scikit-learn or probing the machine would not pay.
LEARNING_SECONDS, LEARNING_TRIALS = 6.0, 12
# Shares of the budget.
LESSONS_SHARE, DESCENT_FROM, FINAL_SHARE = 0.05, 0.75, 0.15
LONGEST_LESSONS_SECONDS = 3.0
# The final wants this many calls of each kernel, and this long for each however fast it is.
FINAL_CALLS, FINAL_SECONDS_EACH = 12, 0.12
# Ranking gets this share of a build's time for each candidate that it puts forward.
RANKING_SHARE, LEAST_RANKING_SECONDS = 0.2, 0.015
CLOSING_SECONDS = 0.15
# The peak is measured again whenever the trials have grown by this factor.
PROBE_GROWTH = 1.4


@dataclass(frozen=True)
class Progress:
    """A run so far. `best_seconds` and `default_seconds` are times of one call."""

    elapsed: float
    trials: int
    best_seconds: float
    default_seconds: float


class Search:
    def __init__(
        self,
        space: Space,
        measurer: Measurer,
        budget: Budget,
        journal: Journal,
        *,
        seed: int,
        progress: Callable[[Progress], object] | None = None,
        objective: Objective = near_best,
    ) -> None:
        self._space, self._measurer, self._budget, self._journal = space, measurer, budget, journal
        self._seed, self._progress = seed, progress
        self._board = Scoreboard()
        self._guide = Guide(space, self._board, seed, objective)
        self._patience = Patience(budget, space.computation)
        self._pending: dict[Trace, Candidate] = {}
        self._restored: set[Trace] = set()  # in the log already, so no trials of this run
        self._trials = 0
        self._baseline: Entry | None = None
        self._holder: Entry | None = None  # the log's best, which a new winner has to beat
        self._held: Trace | None = None
        self._failure: Outcome | None = None
        self._limits: dict[str, float] | None = None
        self._probed_at = 0

    def run(
        self,
        history: History,
        sampler: "optuna.samplers.BaseSampler | None" = None,
        storage: "str | optuna.storages.BaseStorage | None" = None,
    ) -> tuple[Outcome, "optuna.Study"]:
        """The winner, as the final timed it."""
        self._open(history)
        if sampler is None:
            self._fill(self._guide.propose, OPENING_PER_SLOT)
        # The workers start and compile while this process imports.
        from autotune.study import Trials

        target = self._space.target
        name = f"{serial.key_of(self._space.computation)} on {target.chip} x{target.threads}"
        trials = Trials(name, self._space, self._board, self._guide, sampler, storage)
        worthwhile = self._seconds_left() >= LEARNING_SECONDS
        worthwhile &= self._budget.trials >= LEARNING_TRIALS
        if sampler is None and worthwhile:
            seconds = min(self._budget.seconds * LESSONS_SHARE, LONGEST_LESSONS_SECONDS)
            self._guide.start_learning(history.lessons(seconds, self._seed))
        try:
            self._measure(trials)
            if worthwhile and self._seconds_left() > 1:
                self._probe()
            self._rounds(trials, guided=sampler is None)
        finally:
            trials.abandon()
        return self._final(), trials.study

    def _open(self, history: History) -> None:
        """Start from the untuned schedule, the log's best and those of near shapes."""
        space = self._space
        for record in history.tried():
            self._board.claim(trace_text(record.trace), record.seconds)
        self._submit(space.untuned())
        own_default = space.at({})
        if own_default is None and space.refusal:
            raise space.refusal
        remembered = [recall(space, record) for record in history.best(RESTORED)]
        self._held = remembered[0].trace if remembered else None
        for candidate in filter(None, [*remembered, own_default]):
            cost = self._board.cost_of(candidate.trace)
            if cost != math.inf and (cost is not None or self._room()):
                self._submit(candidate)
        points = [record.knobs for record in (*history.best(1), *history.near())]
        for candidate in filter(None, map(space.at, points)):
            if candidate.trace not in self._board and self._room():
                self._submit(candidate)

    def _rounds(self, trials: "Trials", guided: bool) -> None:
        while self._seconds_left() > 0 or (self._pending and not self._board.best):
            best, count = self._board.best, self._trials
            # A sampler that the caller chose gets all of the budget.
            stalled = guided and best and self._patience.stalled(count, best.outcome)
            self._guide.descending = bool(stalled) or self._budget.share_used(count) >= DESCENT_FROM
            if best and (not stalled or self._guide.untried_neighbours()):
                self._fill(trials.ask, BATCH_PER_SLOT)
            if not self._pending:
                return
            self._measure(trials)
            if self._limits is not None and self._trials >= PROBE_GROWTH * self._probed_at:
                self._probe()

    def _probe(self) -> None:
        self._limits, self._probed_at = self._measurer.limits(), self._trials
        self._patience.note_limits(self._limits)

    def _fill(self, propose: Callable[[], Candidate | None], per_slot: float) -> None:
        while len(self._pending) < per_slot * self._measurer.slots and self._room():
            # One that cannot be built in time would only slow those that can.
            build = self._baseline.outcome.build_seconds if self._baseline else 0
            if self._seconds_left() < build * (1 + len(self._pending) / self._measurer.slots):
                return
            self._guide.hurried = self._measurer.hungry
            if (candidate := propose()) is None:
                return
            self._submit(candidate)

    def _room(self) -> bool:
        return self._trials + len(self._pending.keys() - self._restored) < self._budget.trials

    def _submit(self, candidate: Candidate) -> None:
        trace = candidate.trace
        if trace not in self._pending:
            if trace in self._board:
                self._restored.add(trace)
            self._board.claim(trace)
            self._pending[trace] = candidate
            self._measurer.submit(trace)

    def _measure(self, trials: "Trials") -> None:
        def rival() -> Outcome | None:
            return self._board.best.outcome if self._board.best else None

        entries = []
        with contextlib.closing(self._measurer.results(rival, self._seconds_left())) as outcomes:
            for outcome in outcomes:
                entries.append(self._enter(self._pending.pop(outcome.trace), outcome))
        # These wait until the builders are running again.
        for entry in entries:
            self._guide.hurried = self._measurer.hungry
            self._guide.observe(entry.candidate, entry.cost)
            trials.tell(entry)

    def _enter(self, candidate: Candidate, outcome: Outcome) -> Entry:
        entry = self._board.enter(candidate, outcome)
        predicted = self._guide.predicted.pop(candidate.trace, None)
        is_trial = candidate.trace not in self._restored
        if is_trial or outcome.status == "wrong":
            self._trials += is_trial
            self._write(candidate, outcome, predicted=predicted)
        if outcome.status != "ok":
            self._failure = self._failure or outcome
        elif self._baseline is None:
            self._baseline = entry
            share = RANKING_SHARE * min(2 / self._measurer.slots, 1)
            seconds = max(outcome.build_seconds * share, LEAST_RANKING_SECONDS)
            self._guide.seconds_per_proposal = seconds
        if outcome.status == "ok" and candidate.trace == self._held:
            self._holder = entry
        if entry is self._board.best:
            self._patience.note_gain(self._trials)
        if self._baseline and self._board.best:
            self._report(self._board.best.cost, self._baseline.cost)
        return entry

    def _final(self) -> Outcome:
        finalists = self._finalists()
        if not finalists:
            why = f"{self._failure.status}: {self._failure.message}" if self._failure else ""
            raise Error(f"no schedule passed the check; the untuned one's outcome was {why}")
        seconds = min(self._final_seconds(), self._budget.remaining - CLOSING_SECONDS)
        outcomes = self._measurer.compare([entry.outcome for entry in finalists], seconds)
        # If the final broke down, nothing has been shown to beat the baseline.
        baseline, *others = outcomes or [finalists[0].outcome]
        placed = standings(baseline, others)
        candidates = {entry.candidate.trace: entry.candidate for entry in finalists}
        for outcome in placed:
            self._write(candidates[outcome.trace], outcome, final=True)
        medians = {outcome.trace: statistics.median(outcome.times) for outcome in placed}
        self._report(medians[placed[0].trace], medians[baseline.trace])
        return placed[0]

    def _finalists(self) -> list[Entry]:
        """The untuned schedule, the log's best, and the leaders that might yet win."""
        leaders = self._board.leaders[:FINALISTS]
        close = [entry for entry in leaders if entry.cost <= FINALIST_RATIO * leaders[0].cost]
        entries = filter(None, [self._baseline, self._holder, *close])
        return list({entry.candidate.trace: entry for entry in entries}.values())

    def _final_seconds(self) -> float:
        costs = [entry.cost for entry in self._finalists()]
        wanted = sum(max(cost * FINAL_CALLS, FINAL_SECONDS_EACH) for cost in costs)
        return max(min(wanted, self._budget.seconds * FINAL_SHARE), sum(costs))

    def _seconds_left(self) -> float:
        """For trials. The last race may start just before that time is up."""
        race = FINAL_CALLS * self._board.best.cost if self._board.best else 0
        return self._budget.remaining - self._final_seconds() - race - CLOSING_SECONDS

    def _write(self, candidate: Candidate, outcome: Outcome, **fields: object) -> None:
        elapsed = round(self._budget.elapsed, 3)
        self._journal.write(candidate, outcome, elapsed=elapsed, limits=self._limits, **fields)

    def _report(self, best: float, default: float) -> None:
        if self._progress:
            self._progress(Progress(self._budget.elapsed, self._trials, best, default))
