"""The models, with their real weights from Hugging Face, as PyTorch modules and ONNX files."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

TOKENS = 128


class Model(NamedTuple):
    repository: str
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
}


def inputs_of(name: str) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    choices = {
        "input_ids": random.integers(1000, 30000, (1, TOKENS)),
        "attention_mask": np.ones((1, TOKENS), np.int64),
        "token_type_ids": np.zeros((1, TOKENS), np.int64),
        "pixel_values": random.standard_normal((1, 3, 224, 224), np.float32),
    }
    return {each: choices[each] for each in MODELS[name].inputs}


def torch_module(name: str):
    """With no head and no key-value cache. It takes the inputs in order, and gives one output."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(MODELS[name].repository)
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


if __name__ == "__main__":
    for each in sys.argv[2:]:
        write(each, Path(sys.argv[1]))
