"""The run as an Optuna study. A trial's parameters are positions among the knobs' options."""

import math
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from autotune.measure import TraceText
from autotune.search.guide import Guide
from autotune.search.scoreboard import Entry, Scoreboard
from autotune.search.space import Candidate, Space
from tensorsched.errors import Error

# Samplers repeat themselves in a discrete space. After this many repeats, the point is random.
MOST_REPEATS = 8


class GuidedSampler(RandomSampler):
    """Ranks many candidates with the cost model, and gives a trial the most promising one."""

    def __init__(self, guide: Guide) -> None:
        super().__init__()
        self._guide = guide
        self._positions: dict[str, int] = {}

    def plan(self) -> Candidate | None:
        """Choose for the next trial. None if nothing is left to try."""
        candidate = self._guide.propose()
        self._positions = _positions(candidate) if candidate else {}
        return candidate

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        if param_name in self._positions:
            return self._positions[param_name]
        return super().sample_independent(study, trial, param_name, param_distribution)


class Trials:
    """Asks a study for candidates that are new, and tells it how they did."""

    def __init__(
        self,
        name: str,
        space: Space,
        board: Scoreboard,
        guide: Guide,
        sampler: BaseSampler | None,
        storage: str | BaseStorage | None,
    ) -> None:
        if not isinstance(sampler, BaseSampler | None):
            raise Error(
                f"sampler is {sampler!r}. Give an Optuna sampler, such as "
                "optuna.samplers.TPESampler(), or None for the cost model."
            )
        self._space, self._board, self._guide = space, board, guide
        self._sampler = sampler or GuidedSampler(guide)
        self._open: dict[TraceText, optuna.Trial] = {}
        self._sampler_done = False
        self.study = _open_study(name, self._sampler, storage)

    def ask(self) -> Candidate | None:
        if isinstance(self._sampler, GuidedSampler):
            if candidate := self._sampler.plan():
                self._open[candidate.trace] = self.study.ask(_ranges(candidate))
            return candidate
        for _ in range(MOST_REPEATS):
            if self._sampler_done:
                return None
            trial = self.study.ask()
            candidate = self._draw(trial)
            if candidate and candidate.trace not in self._board:
                self._open[candidate.trace] = trial
                return candidate
            trial.set_user_attr("status", "repeat" if candidate else "refused")
            self._finish(trial, self._board.cost_of(candidate.trace) if candidate else math.inf)
        return self._guide.anything_untried()

    def tell(self, entry: Entry) -> None:
        candidate = entry.candidate
        facts = {"knobs": candidate.values, "status": entry.outcome.status}
        if trial := self._open.pop(candidate.trace, None):
            for name, fact in facts.items():
                trial.set_user_attr(name, fact)
            self._finish(trial, entry.cost)
            return
        if not candidate.knobs and not isinstance(self._sampler, GuidedSampler):
            return  # It is not in the space, and some samplers refuse such a trial.
        state, value = _result(entry.cost)
        self.study.add_trial(
            optuna.trial.create_trial(
                state=state,
                value=value,
                params=_positions(candidate),
                distributions=_ranges(candidate),
                user_attrs=facts,
            )
        )

    def abandon(self) -> None:
        """Leave no trial running in the storage."""
        while self._open:
            self._finish(self._open.popitem()[1], None)

    def _draw(self, trial: optuna.Trial) -> Candidate | None:
        return self._space.choosing(lambda k: trial.suggest_int(k.name, 0, len(k.options) - 1))

    def _finish(self, trial: optuna.Trial, cost: float | None) -> None:
        state, value = _result(cost)
        try:
            self.study.tell(trial, value, state)
        except RuntimeError as error:
            # An exhaustive sampler calls `Study.stop` when it is done, which raises this error
            # outside `Study.optimize`.
            if "Study.stop" not in str(error):
                raise
            self._sampler_done = True


def _result(cost: float | None) -> tuple[TrialState, float | None]:
    """A failed candidate is reported as pruned, since samplers learn nothing from FAIL."""
    if cost is None:
        return TrialState.FAIL, None
    return (TrialState.COMPLETE, cost) if math.isfinite(cost) else (TrialState.PRUNED, None)


def _positions(candidate: Candidate) -> dict[str, int]:
    return {knob.name: knob.options.index(knob.value) for knob in candidate.knobs}


def _ranges(candidate: Candidate) -> dict[str, BaseDistribution]:
    return {knob.name: IntDistribution(0, len(knob.options) - 1) for knob in candidate.knobs}


def _open_study(name: str, sampler: BaseSampler, storage: str | BaseStorage | None) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        return optuna.create_study(
            study_name=name, sampler=sampler, storage=storage, load_if_exists=True
        )
    except Exception as error:  # Each kind of storage has errors of its own.
        raise Error(
            f"cannot open a study in the storage: {error}. Give an Optuna storage, or a "
            'database URL such as "sqlite:///study.db".'
        ) from error
    finally:
        optuna.logging.set_verbosity(verbosity)
