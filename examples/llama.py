"""A decoder of the Llama family, in NumPy under `ts.jit`. docs/llama-tutorial.md walks through it.

pip install huggingface_hub safetensors tokenizers
python examples/llama.py "The capital of France is" --weights q4_0
"""

import argparse
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

import tensorsched as ts

Array = Any  # NumPy's array, or the traced one that stands for it
WEIGHT_TYPES = "f16", "q8_0", "q4_0"
FAMILY = "llama", "mistral", "qwen2"
TYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
BLOCK = 32  # This many neighbouring weights share a scale.
CHUNK = 256  # A long prompt is read in pieces, which bounds the memory for attention's scores.


def widened(x: Array) -> Array:
    """As float32. NumPy has no bfloat16, so those come as the upper halves of float32s."""
    return (x.astype(np.uint32) << 16).view(np.float32) if x.dtype == "uint16" else x.astype("f")


def inverse(x: Array) -> Array:
    return np.where(x == 0, 0, 1 / x)


def signed_peak(x: Array) -> Array:
    return np.take_along_axis(x, abs(x).argmax(-1, keepdims=True), -1)


def f16(x: Array) -> tuple[Array, None]:
    return widened(x).astype(np.float16), None


def q8_0(x: Array) -> tuple[Array, Array]:
    """Rows as blocks of integers from -127 to 127, and a scale for each block."""
    blocks = widened(x).reshape(len(x), -1, BLOCK)
    scales = abs(blocks).max(-1, keepdims=True) / 127
    return np.rint(blocks * inverse(scales)).astype(np.int8), scales[..., 0]


def q4_0(x: Array) -> tuple[Array, Array]:
    """The integers run from -8 to 7. The compiler sees that, and packs two in a byte."""
    blocks = widened(x).reshape(len(x), -1, BLOCK)
    scales = signed_peak(blocks) / -8
    values = np.minimum(np.trunc(blocks * inverse(scales) + 8.5), 15) - 8
    return values.astype(np.int8), scales[..., 0]


def q6_k(x: Array) -> tuple[Array, Array]:
    """Blocks of 16 integers from -32 to 31. The scales of 16 blocks are rounded to 8 bits too."""
    blocks = widened(x).reshape(len(x), -1, 16, 16)
    ideal = signed_peak(blocks)[..., 0] / -32
    step = (signed_peak(ideal) / -128).astype(np.float16).astype(np.float32)
    scales = step * np.minimum(np.rint(ideal * inverse(step)), 127)
    values = np.clip(np.rint(blocks * inverse(scales)[..., None]), -32, 31).astype(np.int8)
    return values.reshape(len(x), -1, 16), scales.reshape(len(x), -1)


ANY_ROWS = {"x": {0: ts.size("rows")}}
QUANTIZERS = {each.__name__: ts.jit(each, dynamic=ANY_ROWS) for each in (f16, q8_0, q4_0, q6_k)}


class Matrices:
    """One matrix for each layer, with a row for each output, and perhaps a bias."""

    def __init__(self, weights: Array, kind: str, bias: Array = None) -> None:
        self.bias = None if bias is None else widened(bias)
        kind = "f16" if weights.shape[-1] % BLOCK else kind
        row = 256 if kind == "q6_k" else math.gcd(weights.shape[-1], BLOCK)
        values, self.scales = QUANTIZERS[kind](weights.reshape(-1, row))
        self.values = values.reshape(weights.shape)
        if self.scales is not None:
            self.scales = self.scales.reshape(*weights.shape[:-1], -1)
            self.scales = self.scales if kind == "q6_k" else self.scales.astype(np.float16)
            self.values = values.reshape(*self.scales.shape, -1)

    def __call__(self, x: Array, layer: int) -> Array:
        y = self.times(x, layer)
        return y if self.bias is None else y + self.bias[layer]

    def times(self, x: Array, layer: int = 0) -> Array:
        if self.scales is None:
            return x @ self.values[layer].T
        # The activations are rounded to 8 bits too, so that each block is an integer product.
        values, scales = q8_0(x)
        blocks, size = self.values.shape[-2:]
        values, scales = values.reshape(-1, blocks, size), np.repeat(scales, BLOCK // size, -1)
        dots = np.einsum("tbk,nbk->tnb", values, self.values[layer], dtype=np.int32)
        return (dots.astype(np.float32) * scales[:, None] * self.scales[layer]).sum(-1)

    def rows(self, ids: Array) -> Array:
        found = self.values[0, ids].astype(np.float32)
        if self.scales is None:
            return found
        return (found * self.scales[0, ids][..., None]).reshape(len(ids), -1)


def rotary_frequencies(config: dict[str, Any], width: int) -> Array:
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    frequencies = float(rope.get("rope_theta", 10_000)) ** -(np.arange(0, width, 2) / width)
    match kind := rope.get("rope_type", rope.get("type", "default")):
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":  # It stretches the long waves, and leaves the short ones.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            ends = rope["low_freq_factor"], rope["high_freq_factor"]
            frequencies *= np.interp(turns, ends, (1 / rope["factor"], 1))
        case _ if kind != "default":
            raise ValueError(f"the rope_type {kind!r} is not one of default, linear and llama3.")
    return frequencies.astype(np.float32)


class Decoder:
    def __init__(self, config: dict[str, Any], tensors: dict[str, Array], kind: str) -> None:
        self.heads, self.epsilon = config["num_attention_heads"], config["rms_norm_eps"]
        self.depth, self.vocabulary = config["num_hidden_layers"], config["vocab_size"]
        self.groups = config.get("num_key_value_heads") or self.heads
        self.width = config.get("head_dim") or config["hidden_size"] // self.heads
        self.frequencies = rotary_frequencies(config, self.width)
        window = config.get("use_sliding_window", True) and config.get("sliding_window")
        sees_all = np.arange(self.depth) < config.get("max_window_layers", 0)
        self.windows = np.where(sees_all, 2**31, window) if window else None

        def stacked(name: str, *parts: str) -> Array:
            """A tensor of every layer. Several `parts` are joined, so that one product does all."""
            names = (f"model.layers.{n}.{name}" for n in range(self.depth))
            whole = np.concatenate([tensors[x.format(p)] for x in names for p in parts or [""]])
            return whole.reshape(self.depth, -1, *whole.shape[1:])

        def linear(name: str, *parts: str) -> Matrices:
            has_bias = f"model.layers.0.{name}_proj.bias".format(*parts) in tensors
            bias = stacked(f"{name}_proj.bias", *parts) if has_bias else None
            return Matrices(stacked(f"{name}_proj.weight", *parts), kind, bias)

        self.attention_norm = widened(stacked("input_layernorm.weight"))
        self.query_key_value, self.output = linear("self_attn.{}", *"qkv"), linear("self_attn.o")
        self.mlp_norm = widened(stacked("post_attention_layernorm.weight"))
        self.gate_up, self.down = linear("mlp.{}", "gate", "up"), linear("mlp.down")
        self.final_norm = widened(tensors["model.norm.weight"])
        # As in llama.cpp, the matrix that gives the logits keeps more than 4 bits.
        table, is_tied = tensors["model.embed_tokens.weight"], config.get("tie_word_embeddings")
        finer = kind if kind != "q4_0" else "q8_0" if table.shape[1] % 256 else "q6_k"
        self.head = Matrices((table if is_tied else tensors["lm_head.weight"])[None], finer)
        self.embedding = self.head if is_tied else Matrices(table[None], kind)

    def empty_cache(self, length: int) -> Array:
        return np.zeros((self.depth, 2, self.groups, length, self.width), np.float16)

    def norm(self, x: Array, weight: Array) -> Array:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * weight

    def hidden(self, ids: Array, start: Array, cache: Array) -> Array:
        """The states of tokens from position `start` on. Their keys and values go into `cache`."""
        count, half, end = len(ids), self.width // 2, start + len(ids)
        positions = start + np.arange(count)
        angles = positions.astype(np.float32)[:, None, None] * self.frequencies
        cos, sin = np.cos(angles)[:, :, None], np.sin(angles)[:, :, None] * np.float32([[-1], [1]])
        age = positions[:, None] - np.arange(end)
        is_past, x = age >= 0, self.embedding.rows(ids)
        for n in range(self.depth):
            y = self.query_key_value(self.norm(x, self.attention_norm[n]), n)
            y = y.reshape(count, -1, 2, half)
            turned = (y * cos + y[:, :, ::-1] * sin).reshape(count, -1, self.width)
            cache[n, 0, :, start:end] = turned[:, self.heads : -self.groups].swapaxes(0, 1)
            cache[n, 1, :, start:end] = (
                y[:, -self.groups :].reshape(count, self.groups, -1).swapaxes(0, 1)
            )
            queries = turned[:, : self.heads].reshape(count, self.groups, -1, self.width)
            scores = np.einsum("tghd,gsd->ghts", queries, cache[n, 0, :, :end]) * self.width**-0.5
            is_seen = is_past if self.windows is None else is_past & (age < self.windows[n])
            scores = np.where(is_seen, scores, -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = np.einsum("ghts,gsd->ghtd", weights, cache[n, 1, :, :end])
            mixed = mixed / weights.sum(-1, keepdims=True)
            x = x + self.output(mixed.transpose(2, 0, 1, 3).reshape(count, -1), n)
            gate, up = np.split(self.gate_up(self.norm(x, self.mlp_norm[n]), n), 2, -1)
            x = x + self.down(gate / (1 + np.exp(-gate)) * up, n)
        return self.norm(x, self.final_norm)


def fetch(name_or_folder: str, file: str) -> Path:
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder, file).resolve(strict=True)
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(str(name_or_folder), file))
    except errors.EntryNotFoundError as error:
        raise FileNotFoundError(f"{name_or_folder} has no file {file}.") from error


def read_checkpoint(name_or_folder: str) -> tuple[dict[str, Any], dict[str, Array]]:
    config = json.loads(fetch(name_or_folder, "config.json").read_bytes())
    if (family := config.get("model_type")) not in FAMILY:
        raise ValueError(f"{name_or_folder} is a {family} model. Use one of: {', '.join(FAMILY)}.")
    if config.get("hidden_act", "silu") != "silu" or config.get("quantization_config"):
        raise ValueError(f"{name_or_folder} must have float weights, and silu as its hidden_act.")
    try:
        files = [fetch(name_or_folder, "model.safetensors")]
    except FileNotFoundError:  # A large checkpoint comes in several files.
        index = json.loads(fetch(name_or_folder, "model.safetensors.index.json").read_bytes())
        files = [fetch(name_or_folder, each) for each in set(index["weight_map"].values())]
    stored = (each for file in files for each in safetensors.deserialize(file.read_bytes()))
    return config, {k: np.ndarray(x["shape"], TYPES[x["dtype"]], x["data"]) for k, x in stored}


def load(
    name_or_folder: str, weights: str = "f16"
) -> Callable[[Sequence[int], int], Iterator[int]]:
    """Reads a Hugging Face checkpoint, and gives `generate(token_ids, count)`."""
    if weights not in WEIGHT_TYPES:
        raise ValueError(f"weights is {weights!r}. Use one of: {', '.join(WEIGHT_TYPES)}.")
    model = Decoder(*read_checkpoint(name_or_folder), weights)

    count, room = ts.size("count", typical=128), ts.size("room", typical=512)

    @ts.jit(dynamic={"ids": {0: count}, "cache": {3: room}})
    def next_token(ids: Array, start: Array, cache: Array) -> Array:
        return model.head.times(model.hidden(ids, start, cache)[-1:])[0].argmax()

    def generate(token_ids: Sequence[int], count: int) -> Iterator[int]:
        """Yields the `count` likeliest tokens after a prompt, one by one."""
        waiting, start = np.array(token_ids, np.int64), 0
        if not len(waiting) or not 0 <= waiting.min() <= waiting.max() < model.vocabulary:
            raise ValueError(f"a prompt needs one or more ids from 0 to {model.vocabulary - 1}.")
        cache = model.empty_cache(len(waiting) + count)
        for _ in range(count):
            for at in range(0, len(waiting), CHUNK):
                token = next_token(piece := waiting[at : at + CHUNK], start, cache)
                start += len(piece)
            yield int(token)
            waiting = np.array([token], np.int64)

    return generate


def main() -> None:
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(
        description="Continue a prompt, one likeliest token at a time."
    )
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--weights", default="q8_0", choices=WEIGHT_TYPES)
    parser.add_argument("--count", type=int, default=64, help="the most tokens to add")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(fetch(options.model, "tokenizer.json")))
    ends = json.loads(fetch(options.model, "config.json").read_bytes()).get("eos_token_id")
    ids = tokenizer.encode(options.prompt).ids
    tokens, text = load(options.model, options.weights)(ids, options.count), DecodeStream(ids, True)
    for token in itertools.takewhile(lambda token: token not in np.ravel(ends), tokens):
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
