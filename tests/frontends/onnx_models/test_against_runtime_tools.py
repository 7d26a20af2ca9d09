"""Files that ONNX Runtime's own quantisers write, against ONNX Runtime on the same file."""

from functools import partial

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import tensorsched as ts
from tests.frontends.onnx_models.helpers import Const, floats, parsed, single

NETWORK = """g (float[batch, 8, 6, 6] x) => (float[batch, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)
    b = Relu(a)
    c = Conv<pads = [1, 1, 1, 1], group = 8>(b, depthwise)
    gate = Sigmoid(c)
    d = Mul(c, gate)
    e = Add(d, x)
    f = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(e)
    flat = Flatten(f)
    h = MatMul(flat, dense)
    y = Gemm<transB = 1>(h, last)
}"""
SHAPES = {"first": (8, 8, 3, 3), "bias": (8,), "depthwise": (8, 1, 3, 3)}
SHAPES |= {"dense": (72, 40), "last": (10, 40)}
IMAGES = floats(9, 8, 6, 6)


def static(source, path, **options):
    class Inputs(quantization.CalibrationDataReader):
        batches = iter([{"x": IMAGES}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(source, path, Inputs(), reduce_range=True, **options)


def in_blocks(source, path, **options):
    quantizer = MatMulNBitsQuantizer(str(source), block_size=16, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


UNSIGNED = {"activation_type": QuantType.QUInt8}
TOOLS = {
    "dynamic": partial(quantization.quantize_dynamic, weight_type=QuantType.QUInt8),
    "qdq": partial(static, per_channel=True),
    "qdq, unsigned weights": partial(static, weight_type=QuantType.QUInt8, **UNSIGNED),
    "qoperator": partial(static, quant_format=QuantFormat.QOperator, **UNSIGNED),
    "4 bits": in_blocks,
    "4 bits, qdq": partial(in_blocks, quant_format=QuantFormat.QDQ, is_symmetric=True),
}


def runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return partial(onnxruntime.InferenceSession(model, options).run, None)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_quantised_network(tool, tmp_path):
    source, path = tmp_path / "float.onnx", tmp_path / "quantised.onnx"
    proto = parsed(NETWORK, 21, **{name: floats(*shape) / 5 for name, shape in SHAPES.items()})
    del proto.opset_import[1:]
    onnx.save(proto, source)
    TOOLS[tool](source, path)
    model = ts.from_onnx(path, dynamic=tool == "qdq")
    (exact,), (theirs,), ours = (
        runtime(source)({"x": IMAGES}),
        runtime(path)({"x": IMAGES}),
        model(IMAGES),
    )
    cost = np.linalg.norm(theirs - exact)
    assert np.linalg.norm(ours - theirs) < 0.3 * cost
    is_integer = " int32[" in model.graph(IMAGES).source("graph")
    assert is_integer == ("4 bits" not in tool)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("shape", [(3, 5), (9, 33), (8, 32)])
def test_a_file_of_4_bit_weights(dtype, shape):
    rng, blocks = np.random.default_rng(0), (shape[0], -(-shape[1] // 4))
    codes, zeros = (rng.integers(0, 16, each).astype(dtype) for each in (shape, blocks))
    given = [Const(codes), abs(floats(*blocks)), Const(zeros)]
    proto, inputs = single("DequantizeLinear", 21, given, block_size=4)
    assert np.array_equal(
        ts.from_onnx(proto)(**inputs), runtime(proto.SerializeToString())(inputs)[0]
    )


def test_a_decoder_with_a_growing_cache_compiles_once():
    proto = parsed(
        """g (float[1, new, 64] x, float[1, 1, old, 16] k, float[1, 1, old, 16] v, int32[1, all] m)
            => (float[1, new, 32] y, float[1, 1, all, 16] keys, float[1, 1, all, 16] values) {
        count = ReduceSum<keepdims = 0>(m, axis)
        last = Sub(count, one)
        shape = Shape<start = 1>(m)
        total = Cast<to = 6>(shape)
        y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1>(x, "", "", k, v, last, total, cos, sin)
    }""",
        axis=np.array([1]),
        one=np.int32(1),
        cos=np.cos(floats(20, 8)),
        sin=np.sin(floats(20, 8)),
    )
    proto.opset_import[1].domain = "com.microsoft"
    model, theirs = ts.from_onnx(proto, dynamic=True), runtime(proto.SerializeToString())
    k = v = np.zeros((1, 1, 0, 16), "float32")
    for new in 5, 1, 3, 1:
        mask = np.ones((1, k.shape[2] + new), "int32")
        inputs = {"x": floats(1, new, 64), "k": k, "v": v, "m": mask}
        _, k, v = found = model(**inputs)
        for ours, wanted in zip(found, theirs(inputs), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=1e-5)
    assert len({id(entry) for entry in model._entries.recent.values()}) == 1


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        ("MatMulNBits", [(2, 32), (4, 2, 8), (8,)], {"bits": 3}, "bits=3 is not supported"),
        ("MatMulNBits", [(2, 32), (4, 2, 7), (8,)], {}, r"weights of the shape \(4, 16\)"),
        ("MatMulNBits", [(2, 32), (4, 2, 8), (9,)], {}, r"scales of the shape \(4, 2\)"),
        ("MatMulNBits", [(2, 30), (4, 2, 8), (8,)], {}, "last size of its input must be 32"),
        ("Attention", [(1, 2, 8), (8, 24)], {"do_rotary": 1}, "do_rotary is not supported"),
        ("Attention", [(1, 2, 8), (8, 25)], {}, "25 columns do not make"),
    ],
)
def test_a_misfit_is_named(operator, operands, attributes, message):
    usual = {"num_heads": 2} if operator == "Attention" else {"K": 32, "N": 4, "block_size": 16}
    arrays = [np.ones(shape, "float32") for shape in operands]
    if operator == "MatMulNBits":
        arrays[1] = arrays[1].astype("uint8")
    proto, inputs = single(f"com.microsoft.{operator}", 21, arrays, **usual, **attributes)
    with pytest.raises(ts.Error, match=f"{operator} node .*{message}"):
        ts.from_onnx(proto)(**inputs)


@pytest.mark.parametrize("axis", [1, 3])
def test_a_softmax_from_the_version_converter_is_one_again(axis):
    proto = parsed(
        f"""g (float[2, 3, 4, 5] x) => (float[2, 3, 4, 5] y) {{
        shape = Shape(x)
        flat = Flatten<axis = {axis}>(x)
        rows = Softmax<axis = -1>(flat)
        y = Reshape(rows, shape)
    }}"""
    )
    model, x = ts.from_onnx(proto), floats(2, 3, 4, 5)
    np.testing.assert_allclose(model(x), runtime(proto.SerializeToString())({"x": x})[0], 1e-5)
    assert ("reshape" in model.graph(x).source("traced")) == (axis == 1)
