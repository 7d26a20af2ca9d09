"""Small networks of many kinds compile whole."""

import importlib
import os

import pytest
import torch
from torch import nn

import autotune
from tensorsched.frontends.torch import calls_of
from tests.frontends.pytorch.helpers import assert_same, check, compiled, ours


def convolutional():
    block = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    depthwise = nn.Conv2d(8, 8, 3, groups=8), nn.Hardswish(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*block, *depthwise, nn.Flatten(), nn.Dropout(), nn.Linear(8, 4))
    model(torch.randn(2, 3, 12, 12))  # gives the batch norm statistics
    return model.eval()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTMCell(4, 8), nn.GRUCell(8, 8)

    def forward(self, steps):
        state, hidden = None, None
        for x in steps:
            state = self.first(x, state)
            hidden = self.second(state[0], hidden)
        return hidden


MODELS = {
    "convolutional": lambda: (convolutional(), torch.randn(2, 3, 12, 12)),
    "channels last": lambda: (
        convolutional().to(memory_format=torch.channels_last),
        torch.randn(2, 12, 12, 3).permute(0, 3, 1, 2),
    ),
    "encoder": lambda: (
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(),
        torch.randn(2, 5, 16),
    ),
    "decoder": lambda: (
        nn.TransformerDecoderLayer(16, 2, 32).eval(),
        torch.randn(5, 2, 16),
        torch.randn(3, 2, 16),
    ),
    "recurrent": lambda: (Recurrent(), torch.randn(2, 3, 4)),
    "weight norm": lambda: (
        nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(2, 3, 4, 2)),
        torch.randn(1, 2, 9),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_agree_with_eager(name):
    check(*MODELS[name]())


def test_the_fused_layers_of_torch_nn_with_masks():
    options = {"batch_first": True, "norm_first": True, "activation": "gelu"}
    layer = nn.TransformerEncoderLayer(8, 2, 16, **options).eval()
    attention = layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias.normal_()
    attention += layer.self_attn.out_proj.weight, layer.self_attn.out_proj.bias.normal_()

    def function(x, padding, order):
        fused = torch._native_multi_head_attention(x, x, x, 8, 2, *attention, order, True, True, 0)
        return fused, layer(x, src_key_padding_mask=padding), layer(x, order, padding)

    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    check(function, torch.randn(2, 4, 8), padding, torch.ones(4, 4).triu(1).bool())


def test_tuning_a_compiled_model(tmp_path):
    layer, x, log = nn.Linear(64, 64), torch.randn(32, 64), tmp_path / "log.jsonl"
    model = compiled(layer)
    assert autotune.tune_model(model, x, seconds=1, log=log).kernels
    layer.weight.neg_()
    assert [jitted._options.log for jitted, _ in calls_of(model, [x], {})] == [log]
    assert_same(model(x), layer(x))


def test_a_batch_norm_in_training_updates_its_statistics():
    mine, theirs, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(5, 3)
    model = compiled(mine)
    assert_same([ours(model, x), model(x)], [theirs(x), theirs(x)])
    assert_same(mine.state_dict(), theirs.state_dict())


def test_autocast():
    with torch.autocast("cpu"):
        check(nn.Linear(8, 4), torch.randn(2, 3, 8), atol=0.02, rtol=0.02)


def test_the_passes_know_the_layers():
    def graph_of(model, x):
        ((jitted, arguments),) = calls_of(compiled(model), [x], {})
        return jitted.graph(*arguments)

    assert ".scaled" in graph_of(convolutional(), torch.randn(2, 3, 12, 12)).source("graph")
    layer = nn.Sequential(nn.Linear(64, 64), nn.GELU())
    assert "reshape" not in graph_of(layer, torch.randn(2, 32, 64)).source("traced")


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_transformers(kind):
    is_required = os.environ.get("TENSORSCHED_REQUIRE_TOOLS")
    transformers = (importlib.import_module if is_required else pytest.importorskip)("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=32, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    tokens, mask = torch.randint(9, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    check(lambda tokens, mask: model(tokens, attention_mask=mask)[0], tokens, mask)
