"""examples/llama.py agrees with transformers, on small random checkpoints of the family."""

import importlib.util
import os

import numpy as np
import pytest
import torch

if not importlib.util.find_spec("transformers") and not os.environ.get("TENSORSCHED_REQUIRE_TOOLS"):
    pytest.skip("needs transformers", allow_module_level=True)

from transformers import AutoConfig, AutoModelForCausalLM

from examples import llama

STRETCHED = {
    **{"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
}
LATER_WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
PROMPT = [3, 14, 15, 92, 65, 35, 89, 79, 32, 38, 46]


def checkpoint(folder, family, dtype, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 101}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = AutoConfig.for_model(family, **sizes | heads | options)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter) * 0.2 * ("bias" in name or "norm" in name))
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB" if family == "qwen2" else "1GB")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_parameters": STRETCHED, "head_dim": 32}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"tie_word_embeddings": True, "num_hidden_layers": 2, **LATER_WINDOWS}),
        ("mistral", {"sliding_window": 4, "num_hidden_layers": 2}),
    ],
)
def test_the_logits_are_those_of_transformers(tmp_path, family, options):
    """As plain NumPy, which the next test compares with the compiled code."""
    theirs = checkpoint(tmp_path, family, torch.float16, **options)(torch.tensor([PROMPT])).logits[
        0
    ]
    model = llama.Decoder(*llama.read_checkpoint(tmp_path), "f16")
    ours = model.head.times(model.hidden(np.array(PROMPT), 0, model.empty_cache(len(PROMPT))))
    np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_another_activation_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_act": "gelu"}')
    with pytest.raises(ValueError, match="silu as its hidden_act"):
        llama.load(tmp_path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_compiled_tokens_are_the_likeliest(tmp_path, monkeypatch):
    monkeypatch.setattr(llama, "CHUNK", 8)
    checkpoint(tmp_path, "llama", torch.bfloat16, hidden_size=256)
    generate = llama.load(tmp_path, "q4_0")
    tokens = list(generate(PROMPT, 6))
    model, ids = llama.Decoder(*llama.read_checkpoint(tmp_path), "q4_0"), PROMPT + tokens[:-1]
    states = model.hidden(np.array(ids), 0, model.empty_cache(len(ids)))
    logits = model.head.times(states)[-len(tokens) :]
    assert model.head.values.shape[-1] == 16, "the head is q6_k"
    assert (logits[np.arange(len(tokens)), tokens] > logits.max(-1) - 0.1).all()
    with pytest.raises(ValueError, match="ids from 0 to 100"):
        next(generate([101], 1))
    with pytest.raises(ValueError, match="Use one of: f16, q8_0, q4_0"):
        llama.load(tmp_path, "q5")
