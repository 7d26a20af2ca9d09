"""Quantised and 16-bit files of the zoo's models, as ONNX Runtime's own tools write them."""

import logging
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.models import zoo
from benchmarks.models.processes import model_file

CALIBRATION_INPUTS = 8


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
            return (seed := next(self.seeds, None)) and zoo.inputs_of(source.stem, seed)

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
        shutil.copyfile(source.with_suffix(".npz"), path.with_suffix(".npz"))
