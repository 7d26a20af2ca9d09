"""One tuning run, in three phases.

The *opening* measures the untuned schedule, the log's best and the winners of similar shapes. Then
*rounds* of proposing and measuring use up most of the budget. In the *final*, the leaders and the
untuned schedule are timed again side by side, so that a lucky measurement cannot win.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.measure import Measurer, Outcome, TraceText
from autotune.search.budget import Budget
from autotune.search.guide import Guide
from autotune.search.history import History, recall
from autotune.search.journal import Journal
from autotune.search.scoreboard import Entry, Scoreboard, standings
from autotune.search.space import Candidate, Space, trace_text
from autotune.search.stopping import Patience
from tensorsched.errors import Error
from tensorsched.language import serial

if TYPE_CHECKING:
    import optuna

    from autotune.search.study import Trials

# All of these are set by hand.
# How many of the log's best schedules are measured again in the opening.
RESTORED = 3
# The final has at most this many leaders, each within this factor of the best.
FINALISTS, FINALIST_RATIO = 4, 1.15
# How many candidates are submitted for each builder. If a build takes longer than `SLOW_SECONDS`
# they are fewer, so that each is chosen with as many results known as can be.
BATCH_PER_SLOT, SLOW_BATCH_PER_SLOT, SLOW_SECONDS = 2.5, 1.5, 0.4
# Until one has been built, that is taken to last this many times as long as to derive and lower it.
BUILD_PER_ESTIMATE = 4
# With less than this left, reading earlier runs or probing the machine would not pay.
LEARNING_SECONDS, LEARNING_TRIALS = 6.0, 12
# Reading earlier runs for the cost model gets this share of the budget, up to this many seconds.
TRAINING_SHARE, LONGEST_TRAINING_SECONDS = 0.05, 3.0
# The final aims for this many calls of each kernel, and for this long however fast it is. It gets
# at most `FINAL_SHARE` of the budget.
FINAL_CALLS, FINAL_SECONDS_EACH, FINAL_SHARE = 12, 0.12, 0.15
# Choosing a candidate may take this share of the time that building it takes, but at least so long.
RANKING_SHARE, LEAST_RANKING_SECONDS = 0.25, 0.015
# Nor may it take more than this share of the budget.
LONGEST_RANKING_SHARE = 0.03
# Kept back for stopping the workers and loading the winner.
CLOSING_SECONDS = 0.15
# The machine's peak is measured again whenever the number of trials has grown by this factor.
PROBE_GROWTH = 3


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
    ) -> None:
        self._space, self._measurer, self._budget, self._journal = space, measurer, budget, journal
        self._seed, self._progress = seed, progress
        self._board = Scoreboard()
        self._guide = Guide(space, self._board, seed)
        self._patience = Patience(budget, space.computation, space.probes)
        self._pending: dict[TraceText, Candidate] = {}
        self._restored: set[TraceText] = set()  # already in the log, so not counted as trials
        self._trials = 0
        self._baseline: Entry | None = None
        self._incumbent: Entry | None = None  # the log's best, which a winner must beat
        self._incumbent_trace: TraceText | None = None
        self._failure: Outcome | None = None
        self._limits: dict[str, float] | None = None
        self._probed_at = 0
        self._build_seconds = 0.0

    def run(
        self,
        history: History,
        sampler: "optuna.samplers.BaseSampler | None" = None,
        storage: "str | optuna.storages.BaseStorage | None" = None,
    ) -> tuple[Outcome, "optuna.Study"]:
        """Search, and give the winner with its times from the final, and the Optuna study."""
        start = time.thread_time()
        self._open(history)
        if sampler is None and self._has_trials_left():
            self._guide.start(self._pending.values())
            self._expect_builds_of(
                BUILD_PER_ESTIMATE * (time.thread_time() - start) / len(self._pending)
            )
        # The workers start and compile while this process imports.
        from autotune.search.study import Trials

        target = self._space.target
        name = f"{serial.key_of(self._space.computation)} on {target.chip} x{target.threads}"
        name += "".join(f" at {[*probe.values()]}" for probe in self._space.probes if probe)
        trials = Trials(name, self._space, self._board, self._guide, sampler, storage)
        worthwhile = self._seconds_left() >= LEARNING_SECONDS
        worthwhile &= self._budget.trials >= LEARNING_TRIALS
        if sampler is None and worthwhile:
            seconds = min(self._budget.seconds * TRAINING_SHARE, LONGEST_TRAINING_SECONDS)
            self._guide.learn(history.training_records(seconds, self._seed))
        try:
            if sampler is None:
                self._fill(trials.ask)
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
        for record in history.tried(space.probes):
            self._board.claim(trace_text(record.trace), record.seconds)
        self._submit(untuned := space.untuned())
        own_default = untuned if untuned.knobs else space.at({})
        if own_default is None and space.refusal:
            raise space.refusal
        remembered = [recall(space, record) for record in history.best(RESTORED)]
        self._incumbent_trace = remembered[0].trace if remembered else None
        for candidate in filter(None, [*remembered, own_default]):
            cost = self._board.cost_of(candidate.trace)
            if cost != math.inf and (cost is not None or self._has_trials_left()):
                self._submit(candidate)
        points = [record.knobs for record in (*history.best(1), *history.near())]
        for candidate in filter(None, map(space.at, points)):
            if candidate.trace not in self._board and self._has_trials_left():
                self._submit(candidate)

    def _rounds(self, trials: "Trials", guided: bool) -> None:
        while self._seconds_left() > 0 or (self._pending and not self._board.best):
            best, count = self._board.best, self._trials
            # A sampler that the caller chose gets all of the budget.
            stalled = guided and best and self._patience.stalled(count, best.outcome)
            self._guide.local_search = bool(stalled)
            if best:
                self._fill(trials.ask)
            if not self._pending:
                return
            self._measure(trials)
            if self._limits is not None and self._trials >= PROBE_GROWTH * self._probed_at:
                self._probe()

    def _probe(self) -> None:
        self._limits, self._probed_at = self._measurer.limits(), self._trials
        self._patience.note_limits(self._limits)

    def _fill(self, propose: Callable[[], Candidate | None]) -> None:
        per_slot = SLOW_BATCH_PER_SLOT if self._build_seconds > SLOW_SECONDS else BATCH_PER_SLOT
        while len(self._pending) < per_slot * self._measurer.slots and self._has_trials_left():
            # A candidate that cannot be built in time would only slow down those that can.
            builds = 1 + len(self._pending) / self._measurer.slots
            if self._seconds_left() < self._build_seconds * builds:
                return
            self._guide.has_idle_workers = self._measurer.has_idle_workers
            if (candidate := propose()) is None:
                return
            self._submit(candidate)

    def _expect_builds_of(self, seconds: float) -> None:
        share = RANKING_SHARE * min(2 / self._measurer.slots, 1)
        self._build_seconds = seconds
        allowed = min(seconds * share, self._budget.seconds * LONGEST_RANKING_SHARE)
        self._guide.seconds_per_proposal = max(allowed, LEAST_RANKING_SECONDS)

    def _has_trials_left(self) -> bool:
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
        # The builders are stopped during timing, so the models are updated only afterwards.
        for entry in entries:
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
            self._expect_builds_of(outcome.build_seconds)
        if outcome.status == "ok" and candidate.trace == self._incumbent_trace:
            self._incumbent = entry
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
        entries = filter(None, [self._baseline, self._incumbent, *close])
        return list({entry.candidate.trace: entry for entry in entries}.values())

    def _final_seconds(self) -> float:
        costs = [entry.cost for entry in self._finalists()]
        each = (max(cost * FINAL_CALLS, FINAL_SECONDS_EACH) for cost in costs)
        wanted = sum(each) * len(self._space.probes)
        return max(min(wanted, self._budget.seconds * FINAL_SHARE), sum(costs))

    def _seconds_left(self) -> float:
        """The time left for trials, after reserving the final and one last measurement."""
        race = FINAL_CALLS * self._board.best.cost if self._board.best else 0
        return self._budget.remaining - self._final_seconds() - race - CLOSING_SECONDS

    def _write(self, candidate: Candidate, outcome: Outcome, **fields: object) -> None:
        elapsed = round(self._budget.elapsed, 3)
        fields["probes"] = [dict(probe) for probe in self._space.probes if probe]
        self._journal.write(candidate, outcome, elapsed=elapsed, limits=self._limits, **fields)

    def _report(self, best: float, default: float) -> None:
        if self._progress:
            self._progress(Progress(self._budget.elapsed, self._trials, best, default))
