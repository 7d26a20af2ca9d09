"""The models, with their real weights from Hugging Face, as PyTorch modules and ONNX files."""

import shutil
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

TOKENS = 128


class Model(NamedTuple):
    repository: str | None  # Without one, the weights are random.
    inputs: tuple[str, ...]
    onnx_repository: str | None = None  # Without one, the file is exported from PyTorch.


MODELS = {
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        ("input_ids", "attention_mask", "token_type_ids"),
        "Xenova/all-MiniLM-L6-v2",
    ),
    "resnet50": Model("microsoft/resnet-50", ("pixel_values",)),
    "distilgpt2": Model("distilbert/distilgpt2", ("input_ids",)),
    "vit": Model("google/vit-base-patch16-224", ("pixel_values",)),
    "mobilenet": Model(None, ("pixel_values",)),
}

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE_HEADS, HEAD_WIDTH = 3, 64
CACHE_NAMES = [f"past_key_values.{n}.{part}" for n in range(30) for part in ("key", "value")]
# A question about the colour of the sky, in the model's chat format.
PROMPT = [
    1, 4093, 198, 36971, 281, 253, 1443, 9079, 8545, 1701, 260, 6376, 314, 4461, 411,
    1194, 284, 2382, 418, 21822, 28, 347, 585, 288, 253, 7436, 811, 30, 2, 198,
    1, 520, 9531, 198,
]  # fmt: skip


def inputs_of(name: str) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    choices = {
        "input_ids": random.integers(1000, 30000, (1, TOKENS)),
        "attention_mask": np.ones((1, TOKENS), np.int64),
        "token_type_ids": np.zeros((1, TOKENS), np.int64),
        "pixel_values": random.standard_normal((1, 3, 224, 224), np.float32),
    }
    return {each: choices[each] for each in MODELS[name].inputs}


def random_mobilenet():
    """MobileNetV2. Its batch norms have seen a batch, so each layer's values have a usual range."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(tf_padding=False))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.2, 0.6)
            torch.nn.init.uniform_(module.bias, 0.0, 0.8)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def torch_module(name: str):
    """With no head and no key-value cache. It takes the inputs in order, and gives one output."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            repository, load = MODELS[name].repository, transformers.AutoModel.from_pretrained
            self.model = load(repository) if repository else random_mobilenet()
            self.model.config.use_cache = False

        def forward(self, *arrays):
            return self.model(**dict(zip(MODELS[name].inputs, arrays, strict=True)))[0]

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return FirstOutput().eval()


def write(name: str, folder: Path) -> None:
    """NAME.onnx, and then its inputs as NAME.npz."""
    folder.mkdir(parents=True, exist_ok=True)
    path, inputs = folder / f"{name}.onnx", inputs_of(name)
    if repository := MODELS[name].onnx_repository:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), path)
    else:
        import torch

        example = tuple(map(torch.from_numpy, inputs.values()))
        torch.onnx.export(torch_module(name), example, path, input_names=[*inputs], verbose=False)
    np.savez(path.with_suffix(".npz"), **inputs)


def write_any_resolution(folder: Path) -> None:
    """ResNet-50 for any batch and any image, as resnet50-any.onnx."""
    import torch

    open_axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        torch_module("resnet50"),
        (torch.zeros(2, 3, 224, 256),),
        folder / "resnet50-any.onnx",
        input_names=["pixel_values"],
        dynamic_shapes=((open_axes,),),
        verbose=False,
    )


def write_language_model(folder: Path) -> None:
    """With a key-value cache that grows, among its inputs and its outputs, as smollm2.onnx."""
    import torch
    import transformers

    class WithCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            load = transformers.AutoModelForCausalLM.from_pretrained
            self.model = load(LANGUAGE_MODEL, dtype=torch.float32)

        def forward(self, ids, mask, positions, past):
            cache = transformers.DynamicCache()
            for n in range(len(past) // 2):
                cache.update(past[2 * n], past[2 * n + 1], n)
            found = self.model(ids, mask, positions, past_key_values=cache, use_cache=True)
            return found.logits, *(x for each in cache.layers for x in (each.keys, each.values))

    batch, new, old, total = map(torch.export.Dim, ("batch", "tokens", "past", "total"))
    ids = torch.ones(2, 3, dtype=torch.int64)
    past = [torch.zeros(2, CACHE_HEADS, 5, HEAD_WIDTH) for _ in CACHE_NAMES]
    names = "input_ids", "attention_mask", "position_ids"
    torch.onnx.export(
        WithCache().eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), ids.clone(), past),
        folder / "smollm2.onnx",
        input_names=[*names, *CACHE_NAMES],
        dynamic_shapes=(
            *({0: batch, 1: each} for each in (new, total, new)),
            [{0: batch, 2: old}] * len(past),
        ),
        verbose=False,
    )


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:]:
        writers = {"resnet50-any": write_any_resolution, "smollm2": write_language_model}
        writers.get(each, partial(write, each))(Path(sys.argv[1]))
