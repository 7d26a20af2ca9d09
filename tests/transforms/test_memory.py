import numpy as np
import pytest

import tensorsched as ts
from tensorsched.transforms import segments
from tests.transforms import pieces, programs
from tests.transforms.test_gradients import RNG

ATTENTIONS = {
    "by NumPy": lambda q, k, v: pieces.softmax(q @ k.mT / 8, -1) @ v,
    "causal": lambda q, k, v: pieces.op("attention", q, k, v, is_causal=True),
    "in a loop": lambda q, k, v: ts.fori_loop(0, 2, lambda _, x: ATTENTIONS["causal"](x, k, v), q),
}


def loss_of(attention):
    return lambda *operands: np.sin(attention(*operands)).sum()


@pytest.mark.long
@pytest.mark.parametrize("name", ["by NumPy", "in a loop"])
def test_attention_never_holds_its_scores(name):
    q = np.zeros((2, 2048, 32), "float32")
    graph = ts.value_and_grad(loss_of(ATTENTIONS[name]), (0, 1, 2)).graph(q, q, q)
    assert graph.arena_bytes < 2048 * 2048 * 4 * 0.6  # of one head


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "shape", "mode"),
    [
        ("by NumPy", (13, 2), "plain"),
        ("causal", (2, 12, 2), "plain"),
        ("causal", (11, 2), "sizes"),
        ("by NumPy", (12, 2), "twice"),
        ("in a loop", (12, 2), "plain"),
    ],
)
def test_blocks_give_the_same_gradients(monkeypatch, name, shape, mode):
    for limit, value in ("_LEAST_BYTES", 800), ("_BLOCK_BYTES", 100), ("_LEAST_ROWS", 4):
        monkeypatch.setattr(segments, limit, value)
    loss, operands = loss_of(ATTENTIONS[name]), [*RNG.standard_normal((3, *shape))]
    assert "for block" in ts.grad(loss).graph(*operands).source("graph").replace("'", "")
    programs.compare(loss, operands, mode, RNG, is_compiled=True)


def test_a_step_of_descent_is_made_in_the_weights_own_memory():
    def step(first, second, x):
        gradients = ts.grad(lambda a, b: np.tanh(np.tanh(x @ a) @ b).sum(), (0, 1))(first, second)
        first -= 0.5 * gradients[0]
        second -= 0.5 * gradients[1]

    # So many terms are summed in several passes, which must not save their totals in the weights.
    a, b, x = (RNG.standard_normal(each) / 9 for each in ((8, 16), (16, 8), (1800, 8)))
    h = np.tanh(x @ a)
    g = 1 - np.tanh(h @ b) ** 2
    wanted = a - 0.5 * x.T @ (g @ b.T * (1 - h * h)), b - 0.5 * h.T @ g
    step = ts.jit(step, log=False)
    assert step.graph(a, b, x)._parts[0].module.donors == (0, 1)
    step(a, b, x)
    np.testing.assert_allclose(a, wanted[0], atol=1e-9)
    np.testing.assert_allclose(b, wanted[1], atol=1e-9)


def test_a_bad_label_raises_before_any_weight_changes():
    def step(w, x, y):
        w -= ts.grad(lambda w: np.take_along_axis(np.tanh(x @ w), y, 1).sum())(w)

    step, w, x, y = (
        ts.jit(step, log=False),
        np.ones((8, 4)),
        np.ones((6, 8)) / 8,
        np.full((6, 1), 4),
    )
    assert step.graph(w, x, y)._parts[0].module.donors == (0,)
    with pytest.raises(IndexError):
        step(w, x, y)
    assert (w == 1).all()


def test_a_step_on_a_table_visits_only_the_rows_that_were_read():
    def step(table, rate, first, second):
        table -= rate * ts.grad(lambda t: (t[first] * t[second]).sum())(table) / 2

    table, first, second = RNG.standard_normal((500, 8)), np.int32([3, 7, 3]), np.int32([7, 1, -1])
    wanted, step = table.copy(), ts.jit(step, log=False)
    np.add.at(wanted, first, -0.25 * table[second])
    np.add.at(wanted, second, -0.25 * table[first])
    assert step.graph(table, 0.5, first, second).arena_bytes < table.nbytes / 4
    step(table, 0.5, first, second)
    np.testing.assert_allclose(table, wanted)
    step(table, np.nan, first, second)
    assert np.isnan(table).all()
