"""The rewrite alone: PyTorch runs the graph that it leaves, and counts its multiplications."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from tensorsched.frontends.torch.unused_rows import skip_unused_rows
from tests.frontends.pytorch.helpers import assert_same


def encoder(x, w):
    q, k = (F.linear(x, each).view(len(x), -1, 2, 3).transpose(1, 2) for each in (w, w.T))
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(-1)
    y = F.scaled_dot_product_attention(q, k, k, attn_mask=mask).transpose(1, 2).reshape(x.shape)
    y = F.layer_norm(x + F.dropout(F.linear(y, w, w[0]), 0.0), (6,))
    return F.gelu(y @ w) * torch.rsqrt(y.pow(2).mean(-1, keepdim=True)) + x[0] + w[0]


def written(x, w):
    y = x * 2
    z = F.relu(y, inplace=True)
    return F.linear(z, w)[:, 0] + y.sum()


def causal(x, w):
    return F.scaled_dot_product_attention(x @ w, x, x, is_causal=True)[:, -1].sin()


# Each has the least share of the multiplications that it saves, or 0 if it must save none.
CASES = {
    "first token": (lambda x, w: encoder(x, w)[:, 0].sin(), 0.5),
    "last tokens": (lambda x, w: encoder(x, w)[:, -2:, 1:].sin(), 0.4),
    "one operand twice": (lambda x, w: ((y := x @ w) @ y)[:, 2].sin(), 0.3),
    "written to": (written, 0),
    "causal": (causal, 0),
    "across rows": (lambda x, w: (x @ w).softmax(1)[:, 0].sin(), 0),
    "rows regrouped": (lambda x, w: (x @ w).view(6, 2, 6)[:, 0].sin(), 0),
    "two rows": (lambda x, w: (y := x @ w)[:, 0] * y[:, 1], 0),
    "strides seen": (lambda x, w: (x @ w)[:, 0], 0),
}


@pytest.mark.parametrize(("name", "dynamic"), [*((x, False) for x in CASES), ("first token", True)])
def test_results_stay_and_products_shrink(name, dynamic):
    (function, saving), counts = CASES[name], []

    def backend(module, _):
        skip_unused_rows(module)

        def counted(*values):
            with FlopCounterMode(display=False) as counter:
                results = module(*values)
            counts.append(counter.get_total_flops())
            return results

        return counted

    x, w = (torch.randn(each, dtype=torch.float64).requires_grad_() for each in ((2, 6, 6), (6, 6)))
    with torch.enable_grad():
        found = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(x, w)
        with FlopCounterMode(display=False) as counter:
            wanted = function(x, w)
        assert_same(*([y, torch.autograd.grad(y.sin().sum(), (x, w))] for y in (found, wanted)))
    saved = 1 - counts[0] / counter.get_total_flops()
    assert saved > saving if saving else saved == 0
