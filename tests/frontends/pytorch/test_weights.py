"""Every ordinary way to change a weight is seen, and nothing else makes calls slower."""

import copy
import hashlib
import io
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from tensorsched.frontends.torch import calls_of, tripwires, weights
from tests.frontends.pytorch.helpers import assert_same, compiled

# The weight of the first is compared whole, and that of the second has a tripwire.
SMALL, LARGE = 8, 96
assert 4 * SMALL**2 <= weights.SMALL_BYTES < 4 * LARGE**2


@pytest.fixture
def digests(monkeypatch):
    """One item for each time that a large weight is read."""
    found, sha256 = [], hashlib.sha256

    class Counting:
        def sha256(memory):
            found.append(len(memory))
            return sha256(memory)

    monkeypatch.setattr(weights, "hashlib", Counting)
    return found


def program_of(model, *args):
    ((jitted, _),) = calls_of(model, args, {})
    return jitted


def step(optimiser, **options):
    def change(layer):
        layer.weight.grad = torch.zeros_like(layer.weight)
        layer.weight.grad[2, 1] = 1
        optimiser([layer.weight], lr=1, **options).step()

    return change


def under_inference_mode(layer):
    with torch.inference_mode():
        layer.weight.data[2] += 1


def through_a_kept_array(layer):
    layer.kept[2, 1] += 1


CHANGES = {
    "fused Adam": step(torch.optim.Adam, fused=True),
    "fused AdamW": step(torch.optim.AdamW, fused=True),
    "fused SGD": step(torch.optim.SGD, fused=True),
    "fused Adagrad": step(torch.optim.Adagrad, fused=True),
    "foreach RMSprop": step(torch.optim.RMSprop, foreach=True),
    "a moving average": lambda layer: torch._foreach_lerp_([layer.weight.data], [layer.bias], 0.1),
    "loaded": lambda layer: layer.load_state_dict({"weight": -layer.weight}, strict=False),
    "in place": lambda layer: layer.weight[2, 1].add_(1),
    "through data": lambda layer: layer.weight.data[2, 1].add_(1),
    "through a state dict": lambda layer: layer.state_dict()["weight"].T[1, 2].add_(1),
    "as a result": lambda layer: torch.neg(layer.bias, out=layer.weight.data[2]),
    "through NumPy": lambda layer: np.put(layer.weight.detach().numpy(), 9, 5),
    "under inference mode": under_inference_mode,
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight),
    "moved": lambda layer: layer.share_memory().weight.data[2, 1].add_(1),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
}


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_every_change_is_seen(width):
    model, x = compiled(lambda layer, x: layer(x)), torch.randn(3, width)
    for name, change in CHANGES.items():
        layer = nn.Linear(width, width)
        before = model(layer, x)
        change(layer)
        assert not torch.allclose(before, layer(x)), name
        assert_same(model(layer, x), layer(x), msg=name)
        assert program_of(model, layer, x) is program_of(model, layer, x), name


@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize("has_break", [False, True])
def test_a_row_of_a_buffer_made_under_inference_mode(width, has_break):
    class Bank(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Buffer(torch.zeros(width, width))

        def forward(self, x):
            if has_break:
                self.rows[2] = x[0]
                torch._dynamo.graph_break()
            return x @ self.rows.T

    with torch.inference_mode():
        bank = Bank()
        model = compiled(bank, fullgraph=False)
        for x in torch.randn(4, 3, width):
            if not has_break:
                bank.rows[2] = x[0]
            assert_same(model(x), x @ bank.rows.T)


def in_numpy(layer, path):
    layer.kept = layer.weight.detach().numpy().copy()
    layer.weight.data = torch.from_numpy(layer.kept)


def with_an_array(layer, path):
    layer.kept = layer.weight.detach().numpy()


def in_a_file(layer, path):
    torch.save(layer.state_dict(), path)
    layer.load_state_dict(torch.load(path, mmap=True, weights_only=True), assign=True)


def in_a_file_with_an_array(layer, path):
    in_a_file(layer, path)
    with_an_array(layer, path)


@pytest.mark.parametrize("place", [in_numpy, with_an_array, in_a_file_with_an_array])
def test_memory_that_numpy_shares_from_the_start(place, tmp_path):
    layer, x = nn.Linear(LARGE, LARGE), torch.randn(3, LARGE)
    place(layer, tmp_path / "weights")
    model = compiled(layer)
    before = model(x)
    through_a_kept_array(layer)
    assert not torch.allclose(before, layer(x))
    assert_same(model(x), layer(x))


def test_an_array_that_is_taken_later_is_feared_only_while_it_lives(monkeypatch):
    monkeypatch.setattr(weights, "_SLOW_BYTES", 0)
    layer, x = nn.Linear(LARGE, LARGE), torch.randn(3, LARGE)
    model = compiled(layer)
    first = program_of(model, x)
    with_an_array(layer, None)
    with pytest.warns(UserWarning, match="compares all of it"):
        assert program_of(model, x) is first
    through_a_kept_array(layer)
    assert_same(model(x), layer(x))
    del layer.kept
    model(x)
    assert tripwires.is_flagged(layer.weight)


def test_a_weight_that_was_mapped_from_a_file_is_read_once(tmp_path, digests):
    layer, x = nn.Linear(LARGE, LARGE), torch.randn(3, LARGE)
    in_a_file(layer, tmp_path / "weights")
    model, wanted = compiled(layer), layer(x)
    assert_same([model(x), model(x), layer(x)], [wanted] * 3)
    assert len(digests) == 1 and tripwires.is_flagged(layer.weight)
    CHANGES["through data"](layer)
    assert_same(model(x), layer(x))


def test_reading_a_weight_packs_nothing_again(digests):
    layer, x = nn.Linear(LARGE, LARGE), torch.randn(3, LARGE)
    model = compiled(layer)
    first = program_of(model, x)
    state = layer.state_dict()
    for _ in range(3):
        layer(x), copy.deepcopy(layer), compiled(torch.neg)(state["weight"])
        assert program_of(model, x) is first and len(digests) == 1
    for saves in range(1, 4):
        torch.save(state, io.BytesIO())
        assert program_of(model, x) is program_of(model, x) is first
        assert len(digests) == 1 + saves


def test_one_graph_does_not_hide_a_change_from_another():
    layer, x = nn.Linear(LARGE, LARGE), torch.randn(3, LARGE)
    first, second = compiled(layer), compiled(lambda x: -layer(x))
    for _ in range(2):
        assert_same([first(x), -second(x)], [layer(x)] * 2)
        CHANGES["through data"](layer)


def test_a_large_table_is_read_in_place():
    table, at = nn.Embedding(LARGE, LARGE), torch.tensor([2, 5])
    model = compiled(table)
    first = program_of(model, at)
    CHANGES["through data"](table)
    assert_same(model(at), table(at))
    assert program_of(model, at) is first


def test_a_table_at_a_misaligned_address_is_not_copied_in_each_call(tmp_path):
    table, at = nn.Embedding(LARGE, LARGE), torch.tensor([2, 5])
    (tmp_path / "weights").write_bytes(b"\0" + table.weight.detach().numpy().tobytes())
    mapped = np.memmap(tmp_path / "weights", np.uint8, "c")
    table.weight.data = torch.frombuffer(mapped, dtype=torch.float32, offset=1).view(LARGE, LARGE)
    model = compiled(table)
    ((_, arguments),) = calls_of(model, [at], {})
    assert all(np.size(each) < LARGE for each in arguments)
    assert_same(model(at), table(at))


def test_a_large_buffer_is_a_constant_only_if_it_is_packed():
    layer, x = nn.Module(), torch.randn(LARGE, LARGE)
    layer.shift, layer.basis = nn.Buffer(x.clone()), nn.Buffer(x.to(torch.int16))
    model = compiled(lambda x: x @ (layer.basis * 0.5).T + layer.shift[:LARGE])
    model(x)
    assert tripwires.is_flagged(layer.basis)
    layer.shift.resize_(2 * LARGE, LARGE).fill_(1)
    assert_same(model(x), x @ (layer.basis * 0.5).T + 1)


def test_threads_make_first_calls_while_the_process_forks():
    layer, x = nn.Linear(LARGE, LARGE), torch.randn(3, LARGE)
    model = compiled(lambda layer, x: layer(x))
    model(layer, x)  # Dynamo's own lock does not survive a fork, so it captures beforehand.
    layers = [copy.deepcopy(layer) for _ in range(4)]
    for n, each in enumerate(layers):
        each.weight[0, 0] = n
    wanted, start = [each(x) for each in layers], threading.Barrier(9)

    @torch.no_grad()
    def serve(_):
        start.wait()
        return [model(each, x) for each in layers], program_of(model, layers[0], x)

    def answers_in_a_child():
        if not (child := os.fork()):
            try:
                signal.alarm(120)
                pairs = zip(layers, wanted, strict=True)
                os._exit(not all(np.allclose(model(each, x), y, atol=1e-5) for each, y in pairs))
            finally:
                os._exit(2)
        return os.waitpid(child, 0)[1] == 0

    with ThreadPoolExecutor(8) as pool:
        served = pool.map(serve, range(8))
        start.wait()
        assert answers_in_a_child() and answers_in_a_child()
    results, programs = zip(*served, strict=True)
    assert_same(list(results), [wanted] * 8)
    assert len(set(programs)) == 1
