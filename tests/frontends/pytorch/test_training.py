import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsched as ts
from tensorsched.frontends.torch import programs
from tests.frontends.pytorch.helpers import assert_same, compiled, ours

CLOSE = {"rtol": 1e-3, "atol": 1e-5}


@pytest.fixture(autouse=True)
def gradients(inference):
    with torch.enable_grad():
        yield


def train(model, forward, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    for x, y in batches:
        optimizer.zero_grad()
        losses.append(loss := F.cross_entropy(ours(forward, x), y))
        ours(loss.backward)
        optimizer.step()
    return losses, model.state_dict()


def check_training(model, batches, **options):
    twin = copy.deepcopy(model)
    assert_same(
        train(model, compiled(model, **options), batches), train(twin, twin, batches), **CLOSE
    )


def test_a_convolutional_network_follows_eager_and_is_compiled_once(monkeypatch):
    made, make = [], programs.Program.__init__
    monkeypatch.setattr(programs.Program, "__init__", lambda *x: made.append(make(*x)))
    model = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, 2, 1, groups=2, bias=False), nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.ConvTranspose2d(8, 4, 2, 2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
    )
    images = torch.randn(4, 3, 2, 12, 12).relu().floor()  # so that pools have ties
    check_training(model, [(x, torch.randint(16, (3,))) for x in images])
    assert len(made) == 2


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)

    def forward(self, tokens):
        return self.layer(self.table(tokens), src_key_padding_mask=tokens == 1).mean(1)


def test_a_transformer_follows_eager_at_any_size():
    batches = [
        (torch.randint(11, shape), torch.randint(8, shape[:1])) for shape in ((3, 5), (4, 7))
    ]
    check_training(Encoder(), batches, dynamic=True)


def test_a_frozen_batch_norm_and_a_frozen_layer():
    model = nn.Sequential(nn.Linear(4, 6).requires_grad_(False), nn.Linear(6, 6), nn.BatchNorm1d(6))
    check_training(model.eval(), [(torch.randn(5, 4), torch.randint(6, (5,)))] * 2)


@pytest.mark.parametrize("dropout", [F.dropout, F.dropout1d])
def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask(dropout):
    model = compiled(lambda x: (dropout(x, 0.25), dropout(x, 0.25)))
    x = torch.ones(40, 100, 2, requires_grad=True)
    torch.manual_seed(1)
    (first, second), (later, _) = ours(model, x), ours(model, x)
    torch.manual_seed(1)
    assert_same(model(x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(first, later)
    assert abs(first.mean().item() - 1) < 0.04 and first.max().item() == pytest.approx(4 / 3)
    ours(first.sum().backward)
    assert_same(x.grad, first.detach())


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)), torch.randn(4, 8)
    found = []
    for forward in compiled(model), model:
        with torch.autocast("cpu", torch.bfloat16):
            loss = ours(forward, x).square().sum()
        found.append(ours(torch.autograd.grad, loss, model[0].weight))
    assert_same(*found, rtol=0.05, atol=0.05)


def distances(x, centres, power=2):
    k = ts.reduce_axis(x.shape[1])
    found = ts.compute(
        (len(x), len(centres)), lambda i, j: ts.sum(abs(x[i, k] - centres[j, k]) ** power, k)
    )
    return {"found": found, "nearest": np.argmin(found, 1)}


def test_a_kernel_of_the_user_s_own_has_derivatives_of_two_orders():
    function = ts.to_torch(ts.jit(distances, static="power"))
    x, centres = (torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (3, 2))
    result = function(x, centres, power=3)
    assert_same(result["found"], torch.cdist(x, centres, 3) ** 3)
    assert_same(result["nearest"], result["found"].argmin(1))
    assert torch.autograd.gradcheck(lambda *given: function(*given, 3)["found"], (x, centres))
    assert torch.autograd.gradgradcheck(lambda a: function(a, centres.detach(), 3)["found"], x)


def test_such_a_kernel_runs_inside_a_compiled_model_and_refuses_bad_tensors():
    function, x = ts.to_torch(lambda x: np.cumsum(x) ** 2), torch.ones(3, requires_grad=True)
    compiled(lambda x: function(x * 2).sum(), fullgraph=False)(x).backward()
    assert x.grad.tolist() == [48, 40, 24]
    with pytest.raises(TypeError, match="on the CPU"):
        function(torch.ones(3, device="meta"))
    with pytest.raises(ValueError, match="read-only"):
        ts.to_torch(lambda x: x.__iadd__(1))(x)
    with pytest.raises(ts.ComputeError, match="Pass it as an argument"):
        ts.to_torch(lambda y: y * x)(x)


def test_such_a_kernel_keeps_numpy_s_arrays_as_they_were():
    x, factors = torch.ones(2, requires_grad=True), np.float32([2, 3])
    y = ts.to_torch(np.multiply)(x, factors)
    factors[:] = 0
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 3]


def test_a_pool_s_padding_takes_no_gradient():
    def pooled(x):
        return F.max_pool1d(F.pad(x, (1, 0), "replicate"), 3, 1, 1)

    x, g = torch.tensor([[[-torch.inf, 1, 1]]], requires_grad=True), torch.rand(1, 1, 4)
    found = ours(torch.autograd.grad, ours(compiled(pooled), x), x, g)
    assert_same(found, torch.autograd.grad(pooled(x), x, g))
