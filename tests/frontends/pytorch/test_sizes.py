"""A graph that Dynamo captures with symbolic sizes is compiled once for all of them."""

import importlib
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autotune
from tensorsched.frontends.torch import calls_of, programs
from tests.frontends.pytorch.helpers import assert_same, compiled, ours


@pytest.fixture
def traces(monkeypatch):
    """For each trace, whether it had sizes. Each trace that succeeds is compiled."""
    found, new_entry = [], programs._Function._new_entry

    def counted(self, signature, example=None):
        found.append(bool(example))
        return new_entry(self, signature, example)

    monkeypatch.setattr(programs._Function, "_new_entry", counted)
    return found


def check_calls(function, calls, **options):
    model = compiled(function, **options)
    for args in calls:
        assert_same(ours(model, *args), function(*args), atol=1e-5, rtol=1e-5)


def images(*shapes):
    return [(torch.randn(batch, 3, height, width),) for batch, height, width in shapes]


def test_the_first_shape_gets_fixed_code_and_the_others_share_one(traces):
    check_calls(nn.Linear(4, 3), [(torch.randn(rows, 4),) for rows in (5, 5, 7, 2, 300, 5)])
    assert traces == [False, True]


def test_the_first_shapes_code_is_unloaded_once_other_code_serves_it():
    model = compiled(nn.Linear(128, 128))
    one, five, seven = (calls_of(model, [torch.ones(n, 128)], {})[0][0] for n in (1, 5, 7))
    assert five is seven and one._entries.loaded()  # Dynamo keeps a batch of 1 apart.
    torch.compiler.reset()
    model = compiled(nn.Linear(128, 128))
    five, seven = (calls_of(model, [torch.ones(n, 128)], {})[0][0] for n in (5, 7))
    assert seven._entries.loaded() and not five._entries.loaded()


def test_one_row_reads_a_layers_weight_in_place():
    layer, x = nn.Linear(256, 256), torch.randn(1, 1, 256)
    ((jitted, arguments),) = calls_of(model := compiled(layer), [x], {})
    (part,) = jitted.graph(*arguments)._parts
    assert not part.module.derived
    assert_same(model(x), layer(x))


def test_without_dynamic_shapes_each_gets_fixed_code(traces):
    check_calls(torch.sin, [(torch.randn(n),) for n in (2, 3, 4)], dynamic=False)
    assert traces == [False] * 3


FUNCTIONS = {
    "views": lambda x: x.flatten(2).mT.reshape(x.shape[0], -1, 1, 3).expand(-1, -1, 2, -1) + 1,
    "slices": lambda x: torch.cat([x[:, :, 1:-1], x[:, :, ::2], x[:, :, -1:]], 2)[..., :-1] * 2,
    "new tensors": lambda x: torch.arange(0.0, x.shape[3]) + x.new_full(x.shape[2:], x.shape[0]),
    "sizes as values": lambda x: (x > 1 / x.shape[2]) * x.sum(3, True) / x.shape[3] ** 0.5,
    "size arithmetic": lambda x: x.sum() + torch.ones(
        torch.sym_max(x.shape[2], x.shape[3]) // 2, torch.sym_min(x.shape[0], 3), x.numel() % 2 + 2
    ),
    "padding": lambda x: F.pad(x, (1, x.shape[0], 0, 2)).roll(x.shape[0], 2).flip(3),
    "windows": lambda x: (x.unfold(2, 3, 2).sum(-1), x.diagonal(1, 2, 3) + 1, x.tril().cumsum(2)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True),
    "norms": lambda x: (F.group_norm(x, 3), F.layer_norm(x, x.shape[3:]), x.var((0, 2))),
    "nearest": lambda x: F.interpolate(x[:, :, 1:] * 2, scale_factor=(2, 1.3)),
    "bilinear": lambda x: F.interpolate(x[:, :, 1:] * 2, scale_factor=(2, 1.3), mode="bilinear"),
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_take_sizes(name, traces):
    calls = images((2, 8, 7), (4, 11, 9), (5, 9, 12))
    for axis in 0, 2, 3:
        torch._dynamo.mark_dynamic(calls[0][0], axis)
    check_calls(FUNCTIONS[name], calls)
    assert traces == [True]


def test_a_convolutional_network_at_any_batch_and_resolution(traces):
    block = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).eval()
    check_calls(model, images((2, 12, 14), (4, 17, 9), (7, 8, 30)), dynamic=True)
    assert traces == [True]


def test_an_integer_argument_may_decide_a_shape(traces):
    def function(x, n):
        return x[:n] * n, torch.arange(n, 2 * n + 1) + x[n].long()

    check_calls(function, [(torch.randn(9), n) for n in (2, 3, 8, 5)])
    assert traces == [False, True]


def test_integers_of_any_sign_and_size(traces):
    numbers = 2, 3, 0, 1, 77, -4, -1, 2**50, 2**60 + 1, -(2**55)
    x = torch.arange(-2, 3)
    check_calls(lambda x, n: (torch.add(x + n, x, alpha=n // 4), x < n), [(x, n) for n in numbers])
    assert len(traces) <= 5  # fixed, positive, negative, huge, and one more where n // 4 may be 1


@pytest.mark.filterwarnings("ignore:tensorsched leaves")
@pytest.mark.parametrize(
    ("function", "bad"),
    [(lambda x, n: x.clamp(max=n), 300), (lambda x, n: x**n, -2), (lambda x, n: x // (n - 9), 9)],
)
def test_a_number_that_pytorch_refuses_is_refused_after_others(function, bad):
    model, x = compiled(function, dynamic=True), torch.arange(4, dtype=torch.int8)
    assert_same(ours(model, x, 2), function(x, 2))
    with pytest.raises(RuntimeError):
        model(x, bad)
    assert_same(model(x, 3), function(x, 3))


def test_tuning_takes_the_code_with_sizes(tmp_path, traces):
    layer, log = nn.Linear(64, 64), tmp_path / "log.jsonl"
    model = compiled(layer, dynamic=True)
    assert autotune.tune_model(model, torch.randn(32, 64), seconds=1, log=log).kernels
    x = torch.randn(45, 64)
    assert_same(model(x), layer(x))
    assert traces == [True, True]  # before and after the log


def messages_of(function, calls):
    model = compiled(function, dynamic=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for args in calls:
            assert_same(model(*args), function(*args))
    return [str(each.message) for each in caught if "tensorsched" in str(each.message)]


def test_a_refused_operator_does_not_fix_the_others_sizes(traces):
    def function(x):
        return F.max_pool2d(x * 2, 2, return_indices=True)[1] + 1

    (message,) = messages_of(function, images(*[(2, n, n + 1) for n in range(4, 10)]))
    assert "leaves these to PyTorch" in message and "aten.max_pool2d" in message
    # Two shapes are refused, with and without sizes. The parts before and after are traced once.
    assert len(traces) == 6


def test_one_warning_names_the_line_that_needs_a_number():
    def function(x):
        return x + torch.arange(0.5, x.shape[0]).sum()

    (message,) = messages_of(function, [(torch.randn(n, 20),) for n in (2, 3, 4, 5)])
    assert f"test_sizes.py:{function.__code__.co_firstlineno + 1} needs the number" in message


def test_a_language_model_compiles_nothing_after_its_second_prompt(traces):
    is_required = os.environ.get("TENSORSCHED_REQUIRE_TOOLS")
    transformers = (importlib.import_module if is_required else pytest.importorskip)("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    prompts = [torch.randint(3, 50, (1, n)) for n in (5, 8, 3, 21)]

    def reply(prompt):
        count = 3 + prompt.shape[1] % 4
        return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)

    wanted = [*map(reply, prompts)]
    model.forward = compiled(model.forward)
    assert_same([ours(reply, each) for each in prompts[:2]], wanted[:2])
    traces.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same([ours(reply, each) for each in prompts], wanted)
    assert not traces


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
def test_adaptive_pools_serve_even_and_uneven_windows_alike(pool, traces):
    shapes = (2, 9, 11), (2, 14, 7), (3, 21, 40), (2, 3, 15), (2, 5, 2)
    check_calls(lambda x: pool(x, (7, 5)), images(*shapes), dynamic=True)
    assert traces == [True]
