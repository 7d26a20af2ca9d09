"""The cases by name.

case = CASES["conv_56"]
inputs, output = case.declare()
result = ts.build(inputs, output)(*case.arrays())    # close to case.reference()
"""

from benchmarks.families.base import Case
from benchmarks.families.contractions import (
    Attention,
    DenseGelu,
    Matmul,
    MinPlus,
    NarrowMatmul,
    Scores,
)
from benchmarks.families.convolutions import ConvBiasRelu, Depthwise
from benchmarks.families.memory_bound import AddLayerNorm, Blur, FrobeniusNorm, Softmax, Transpose

SUITE: dict[str, Case] = {
    "matmul_128": Matmul(128, 128, 128),
    "matmul_1024": Matmul(1024, 1024, 1024),
    "matmul_ffn": Matmul(128, 3072, 768),
    "matmul_prime": Matmul(509, 1021, 257),
    "matvec": Matmul(1, 4096, 4096),
    "scores": Scores(tokens=128, heads=12, width=64),
    "conv_stem": ConvBiasRelu(size=224, channels=3, filters=64, kernel=7, stride=2),
    "conv_56": ConvBiasRelu(size=56, channels=64, filters=64, kernel=3),
    "conv_14": ConvBiasRelu(size=14, channels=256, filters=256, kernel=3),
    "conv_1x1": ConvBiasRelu(size=56, channels=64, filters=256, kernel=1),
    "depthwise": Depthwise(size=112, channels=32, kernel=3),
    "dense_gelu": DenseGelu(128, 3072, 768),
    "softmax": Softmax(1024, 1024),
    "add_layernorm": AddLayerNorm(1024, 768),
    "attention": Attention(heads=12, tokens=512, width=64),
    "norm": FrobeniusNorm(4096, 1024),
    "transpose": Transpose(2048, 2048),
    "blur": Blur(2048, 2048),
    "minplus": MinPlus(384, 384, 384),
}

AWKWARD: dict[str, Case] = {
    "matmul_odd": Matmul(97, 131, 67),
    "matmul_skinny": Matmul(7, 2000, 1000),
    "matmul_tall": Matmul(8191, 20, 96),
    "dense_gelu_197": DenseGelu(197, 1000, 333),
    "attention_197": Attention(heads=12, tokens=197, width=64),
    "conv_5x5_s2": ConvBiasRelu(size=57, channels=24, filters=40, kernel=5, stride=2),
    "conv_7": ConvBiasRelu(size=7, channels=512, filters=512, kernel=3),
    "depthwise_5x5_s2": Depthwise(size=57, channels=72, kernel=5, stride=2),
    "softmax_short": Softmax(20000, 21),
    "add_layernorm_odd": AddLayerNorm(197, 1001),
    "transpose_odd": Transpose(1001, 1531),
    "blur_odd": Blur(719, 1279),
}

# Measured against the machine's peak, by `benchmarks.peaks`.
PRODUCTS: dict[str, Case] = {
    **{f"matmul_{n}": Matmul(n, n, n) for n in (512, 1024, 2048, 4096)},
    "matmul_int8": NarrowMatmul(1024, 1024, 1024, ("int8", "int8")),
    "matmul_uint8_int8": NarrowMatmul(1024, 1024, 1024, ("uint8", "int8")),
    "matmul_bfloat16": NarrowMatmul(1024, 1024, 1024, ("bfloat16", "bfloat16")),
}

GPU_SUITE = SUITE | {"matmul_float16": NarrowMatmul(1024, 1024, 1024, ("float16", "float16"))}

LISTS = {"suite": SUITE, "awkward": AWKWARD}
CASES = SUITE | AWKWARD
EVERY_CASE = CASES | PRODUCTS
