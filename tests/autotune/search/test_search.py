import optuna
import pytest

import tensorsched as ts
from autotune.cost_model.correction import Correction


def trials_to(run, goal):
    return run.measured.index(goal) + 1 if goal in run.measured else len(run.measured) + 1


def test_it_starts_from_the_defaults_repeats_nothing_and_finds_the_best(simulate):
    run = simulate(trials=60)
    assert run.measured[:2] == [None, (2, 2, 2)]
    assert len(set(run.measured)) == len(run.measured) == 60
    assert run.winner == run.built == simulate.best
    assert [trial.state.is_finished() for trial in run.study.trials] == [True] * 60
    assert run.study.best_trial.user_attrs["knobs"] == dict(zip("abc", simulate.best, strict=True))
    assert any(record.predicted for record in run.records)
    last = run.reports[-1]
    assert (last.trials, last.best_seconds, last.default_seconds) == (60, 0.001, 0.004)


@pytest.mark.long
def test_the_model_needs_fewer_trials_than_chance(simulate):
    def total(sampler):
        runs = [simulate(trials=60, log=False, seed=n, sampler=sampler(n)) for n in range(3)]
        return sum(trials_to(run, simulate.best) for run in runs)

    assert total(lambda seed: None) < 0.7 * total(optuna.samplers.RandomSampler)


def test_a_budget_of_seconds_is_kept_and_used(simulate):
    assert 4 < simulate(seconds=5).elapsed <= 5


def test_the_untuned_schedule_is_measured_however_short_the_time(simulate):
    run = simulate(seconds=1e-6)
    assert (run.measured, run.winner, run.built) == ([None], None, None)


def test_five_trials_are_never_slower_than_untuned(simulate):
    run = simulate(lambda factors: 0.002 if factors else 0.001, trials=5)
    assert (len(run.measured), run.winner, run.built) == (5, None, None)


@pytest.mark.parametrize("in_final", [0.0011, 0.000995])
def test_a_lucky_trial_does_not_displace_the_untuned_schedule(simulate, in_final):
    def timed(seconds):
        return lambda factors: seconds if factors else 0.001

    run = simulate(timed(0.0005), final=timed(in_final), trials=5)
    assert (run.winner, run.built) == (None, None)


def test_it_stops_early_once_no_step_from_the_best_helps(simulate):
    run = simulate(seconds=24)
    assert run.winner == simulate.best and run.elapsed < 16
    for axis in range(3):
        for step in (0.5, 2):
            moved = [size * (step if n == axis else 1) for n, size in enumerate(simulate.best)]
            assert tuple(moved) in run.measured


def test_it_stops_sooner_at_the_machines_limit(simulate):
    run = simulate(seconds=24, peaks={"bytes": 2 * 4 * 256**3 / 0.001})
    assert run.winner == simulate.best
    assert len(run.measured) - trials_to(run, simulate.best) < 30


def test_a_limit_that_the_kernel_passes_is_not_believed(simulate):
    run = simulate(seconds=24, peaks={"bytes": 2 * 4 * 256**3 / 0.002})
    assert len(run.measured) - trials_to(run, simulate.best) >= 64


def test_a_small_space_ends_when_it_is_exhausted(simulate):
    def sketch(s, knob):
        stage = s.stages[0]
        stage.split(stage.axes[0], knob("a", (0, 2, 4), default=2))  # 0 is refused

    run = simulate(lambda factors: 0.001, sketch=sketch, seconds=1000)
    assert run.measured == [None, (2,), (4,)]


def test_failures_are_logged_and_never_win(simulate):
    statuses = {4: "wrong", 8: "crashed", 16: "timeout"}
    run = simulate(lambda f: statuses.get(f and f[0]) or simulate.bowl(f), trials=40)
    assert {record.status for record in run.records} == {"ok", *statuses.values()}
    assert run.winner == run.built and run.winner[0] not in statuses


def test_when_nothing_passes_the_cause_is_given(simulate):
    with pytest.raises(ts.Error, match=r"no schedule passed.*wrong: simulated"):
        simulate(lambda factors: "wrong", trials=5)


def test_a_second_run_goes_on_from_the_first_even_on_a_slower_day(simulate):
    first = simulate(trials=6)
    second = simulate(lambda factors: 10 * simulate.bowl(factors), trials=50)
    again = set(first.measured) & set(second.measured)
    assert {None, first.winner} <= again and len(again) <= 5
    assert len(second.measured) == 50 + len(again)
    assert second.winner == second.built == simulate.best != first.winner


def test_a_near_shape_seeds_the_search(simulate):
    simulate(trials=60)
    assert simulate(size=300, trials=3).winner == simulate.best


def test_an_earlier_run_teaches_the_model(simulate, monkeypatch):
    taught = []
    monkeypatch.setattr(Correction, "learn_earlier_run", lambda _, trials: taught.append(trials))
    first = simulate(size=300, trials=8)
    simulate(size=280, trials=12)
    (trials,) = taught
    assert sorted(x for *_, x in trials) == sorted(r.seconds for r in first.records if not r.final)


@pytest.mark.parametrize("sampler", ["TPESampler", "BruteForceSampler"])
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_any_sampler_gets_the_whole_budget_and_repeats_nothing(simulate, sampler):
    run = simulate(trials=25, sampler=getattr(optuna.samplers, sampler)(seed=0))
    assert len(set(run.measured)) == len(run.measured) == 25


def test_a_storage_keeps_the_study_across_runs(simulate):
    storage = optuna.storages.InMemoryStorage()
    assert [len(simulate(trials=4, log=False, storage=storage).study.trials) for _ in "12"] == [
        4,
        8,
    ]


def test_a_bad_sampler_storage_or_sketch_is_explained(simulate):
    def sketch(s, knob):
        s.stages[0].split(s.stages[0].axes[0], 0)

    cases = {
        "Give an Optuna sampler": {"sampler": "tpe"},
        "Give an Optuna storage": {"storage": "study.db"},
        "a size or a distance": {"sketch": sketch},
    }
    for message, options in cases.items():
        with pytest.raises(ts.Error, match=message):
            simulate(trials=3, **options)
