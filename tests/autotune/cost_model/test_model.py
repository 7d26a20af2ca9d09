"""Fitting the model, keeping it in a file, and correcting it."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tensorsched as ts
from autotune.cost_model import model
from autotune.cost_model.correction import Correction
from autotune.cost_model.features import COSTS, TRAITS, Features
from autotune.cost_model.model import CostModel, cost_model
from autotune.training.fitting import fit

LOADS, GATHERS = map([*COSTS].index, ["loads", "gathers"])


def two_stages(rng):
    counts, traits = np.zeros((2, len(COSTS))), np.ones((2, len(TRAITS)))
    counts[:, [LOADS, GATHERS]] = 1e6 * rng.uniform(0, 1, (2, 2)) ** 2
    traits[:, 0] = rng.choice([4, 16], 2)
    return Features(np.arange(2), np.arange(2), counts, traits)


def true_seconds(features):
    """On this chip a stage with four lanes takes twice as long as its counts say."""
    cycles = features.counts[:, LOADS] + 3 * features.counts[:, GATHERS]
    return (cycles * np.where(features.traits[:, 0] == 4, 2, 1)).sum() / 4e9


def spread(guesses, schedules):
    return np.std([math.log(x / true_seconds(y)) for x, y in zip(guesses, schedules, strict=True)])


def test_the_stages_times_are_learnt_from_their_sums_and_survive_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.training.fitting.TREES", 80)
    rng = np.random.default_rng(0)
    *seen, unseen = ([two_stages(rng) for _ in range(20)] for _ in range(7))
    fit([(each, [*map(true_seconds, each)]) for each in seen]).save(tmp_path / "m.npz")
    fitted = CostModel.load(tmp_path / "m.npz")
    assert spread([fitted.estimate([(each, 1)]).seconds for each in unseen], unseen) < 0.15


def test_a_model_of_another_version_is_refused(monkeypatch):
    assert len(cost_model(False).leaves)
    monkeypatch.setattr(model, "VERSION", 2)
    with pytest.raises(ts.Error, match="Train it again"):
        CostModel.load(model.SHIPPED)


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:900] + bytes(99) + x[999:]]
)
def test_a_damaged_file_is_refused(tmp_path, damage):
    (tmp_path / "m.npz").write_bytes(damage(model.SHIPPED.read_bytes()))
    with pytest.raises(ts.Error, match=r"m\.npz' is damaged.*reinstall"):
        CostModel.load(tmp_path / "m.npz")


@pytest.mark.parametrize("name", ["costs", "columns", "thresholds", "leaves"])
def test_arrays_that_do_not_fit_each_other_are_refused(tmp_path, name):
    shipped = cost_model(False)
    replace(shipped, **{name: getattr(shipped, name)[1:]}).save(tmp_path / "m.npz")
    with pytest.raises(ts.Error, match="do not describe costs and trees"):
        CostModel.load(tmp_path / "m.npz")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ts.Error, match="cannot be read: No such file"):
        CostModel.load(tmp_path / "m.npz")


@pytest.mark.parametrize("is_earlier", [False, True])
def test_measurements_correct_the_model_for_the_chip(is_earlier):
    rng, guess = np.random.default_rng(0), CostModel.without_trees(COSTS.values())
    schedules = [two_stages(rng) for _ in range(60)]
    for each in schedules:
        each.traits[:, 0] = 16
    estimates = [guess.estimate([(each, 1)]) for each in schedules]
    correction = Correction(estimates[0])
    trials = [(estimates[n], {}, true_seconds(schedules[n])) for n in range(40)]
    if is_earlier:
        correction.learn_earlier_run(trials)
    else:
        for trial in trials:
            correction.learn(*trial)
    corrected = [math.exp(correction.score(each, {})) for each in estimates[40:]]
    before = spread([each.seconds for each in estimates[40:]], schedules[40:])
    assert spread(corrected, schedules[40:]) < 0.9 * before
