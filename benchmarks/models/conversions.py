"""Quantised and 16-bit files of the zoo's models, as ONNX Runtime's own tools write them."""

import logging
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models import zoo
from benchmarks.models.processes import model_file

CALIBRATION_INPUTS = 8
SIDE = 224
IMAGENET_MEAN, IMAGENET_DEVIATION = (
    np.float32([0.485, 0.456, 0.406]),
    np.float32([0.229, 0.224, 0.225]),
)


def real_inputs(model: str, seed: int = 0) -> dict[str, np.ndarray]:
    """A piece of a photograph, or the Zen of Python. On noise, rounding costs a model far more."""
    if "pixel_values" in (inputs := zoo.inputs_of(model)):
        from sklearn.datasets import load_sample_images

        photo = load_sample_images().images[seed % 2]
        top, left = np.random.default_rng(seed).integers(np.subtract(photo.shape[:2], SIDE))
        piece = photo[top : top + SIDE, left : left + SIDE] / np.float32(255)
        pixels = (piece - IMAGENET_MEAN) / IMAGENET_DEVIATION
        return {"pixel_values": pixels.transpose(2, 0, 1)[None].copy()}
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(zoo.MODELS[model].repository, "tokenizer.json"))
    tokenizer.enable_truncation(zoo.TOKENS)
    text = subprocess.check_output([sys.executable, "-m", "this"], text=True)
    return inputs | {"input_ids": np.array([tokenizer.encode(text).ids])}


def published(source: Path, path: Path) -> None:
    """The publisher's own file, whose activations are quantised in each call."""
    from huggingface_hub import hf_hub_download

    repository = zoo.MODELS[source.stem].onnx_repository
    shutil.copyfile(hf_hub_download(repository, "onnx/model_quantized.onnx"), path)


def four_bits(source: Path, path: Path, accuracy_level: int | None = None) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        str(source), block_size=32, is_symmetric=True, accuracy_level=accuracy_level
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def float16(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))


def qdq(source: Path, path: Path, reduce_range: bool) -> None:
    """uint8 activations, and int8 weights with a scale for each channel."""
    from onnxruntime import quantization

    class Inputs(quantization.CalibrationDataReader):
        seeds = iter(range(1, 1 + CALIBRATION_INPUTS))

        def get_next(self):
            return (seed := next(self.seeds, None)) and real_inputs(source.stem, seed)

    quantization.quantize_static(
        source,
        path,
        Inputs(),
        per_channel=True,
        reduce_range=reduce_range,
        activation_type=quantization.QuantType.QUInt8,
    )


# Each name is that of a model in the zoo, a hyphen, and the format.
CONVERSIONS: dict[str, Callable[[Path, Path], None]] = {
    "minilm-int8": published,
    "minilm-int4": four_bits,
    "minilm-float16": float16,
    "resnet50-int8": partial(qdq, reduce_range=True),
    "mobilenet-int8": partial(qdq, reduce_range=True),
    "minilm-int4-level4": partial(four_bits, accuracy_level=4),
    "resnet50-int8-full": partial(qdq, reduce_range=False),
    "mobilenet-int8-full": partial(qdq, reduce_range=False),
}


def source_of(name: str, folder: Path) -> Path:
    """The float32 file."""
    return model_file(name.partition("-")[0], folder)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name in sys.argv[2:]:
        source, path = source_of(name, Path(sys.argv[1])), Path(sys.argv[1], f"{name}.onnx")
        CONVERSIONS[name](source, path)
        np.savez(path.with_suffix(".npz"), **real_inputs(source.stem))
