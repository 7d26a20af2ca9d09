"""The search of a graph's layouts and fusion, and finding its result again."""

import numpy as np
import pytest

import tensorsched as ts
from autotune.models import structure
from autotune.search.budget import Budget
from tensorsched import records
from tensorsched.frontends.inspection import calls_of, with_choices
from tensorsched.graph.choices import Choices

X = np.random.default_rng(0).standard_normal((1, 8, 6, 6), "float32")
W = np.random.default_rng(1).standard_normal((8, 8, 3, 3), "float32") / 8


def network(x):
    return ts.ops.conv(np.tanh(ts.ops.conv(x, ts.constant(W))), ts.constant(W)).sum(axis=1)


def call_of(log=False):
    return calls_of(ts.jit(network, log=log), [X], {})[0]


@pytest.fixture(scope="module")
def usual():
    return call_of()


def test_any_choices_give_the_same_results(usual):
    other = with_choices(usual, Choices((0, 7), (0, 1, 99), (3, 99)))
    assert other.graph.kernels != usual.graph.kernels
    np.testing.assert_allclose(other.run()[0], usual.run()[0], atol=1e-4)


def test_a_winner_is_found_again_through_the_log(usual, tmp_path, monkeypatch):
    ratios, log = iter([0.5]), tmp_path / "log.jsonl"
    monkeypatch.setattr(structure.timing, "race", lambda *_: ([1e-3], next(ratios, 1)))
    monkeypatch.setattr(structure, "_like_convolutions", lambda graph: [[0, 1]])
    monkeypatch.setattr(structure, "MOST_ESTIMATED", 0)
    best = structure.search_structure(usual, log, Budget(60, None))
    assert best.choices == call_of(log).choices == Choices(kept_layouts=(0, 1))
    assert call_of(log).graph.source("graph") != usual.graph.source("graph")
    assert records.read(log) == []


def test_a_change_of_fusion_undoes_its_opposite():
    assert Choices(stored=(1, 2)).toggled("joined", [2, 3]) == Choices(stored=(1,), joined=(3,))
