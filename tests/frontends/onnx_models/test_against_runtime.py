"""Older opsets and combinations of attributes that ONNX's suite lacks, beside ONNX Runtime."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorsched as ts
from tests.frontends.onnx_models.helpers import Const, evaluated, floats, parsed, single

X, IMAGE = floats(2, 3, 4), floats(2, 4, 7, 6)
INTS = np.array([[-7, 7, -8, 0], [5, -1, 9, -128]], np.int32)
BYTES = (floats(2, 4, 5, 5) * 40 + 128).clip(0, 255).astype(np.uint8)
SIGNED = (floats(6, 4, 3, 3) * 20).astype(np.int8)
EDGES = np.array([-np.inf, -1e30, -2, -1, -0.9, -1e-20, 0, 0.3, 1, 1.001, 5, 1e30, np.nan], "f4")


def f32(value):
    return Const(value, "float32")


def grid(operator, opsets, operands, results=1, **choices):
    """A case for each opset and each combination of the attributes' values. None leaves one out."""
    for opset, *values in itertools.product(opsets, *choices.values()):
        attributes = {k: v for k, v in zip(choices, values, strict=True) if v is not None}
        yield operator, opset, operands, results, attributes


def old_opsets():
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield from grid(name, [9, 11, 13], [X], axis=[None, 0, 2])
    for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare"):
        yield from grid(f"Reduce{name}", [9], [X], axes=[None, [0, 2]], keepdims=[0, 1])
        yield from grid(f"Reduce{name}", [18], [INTS % 5, Const([-1])])
        yield from grid(f"Reduce{name}", [18], [X], noop_with_empty_axes=[1])
    yield from grid("Clip", [9], [EDGES[:-1]], min=[None, -1.0], max=[None, 0.5])
    yield from grid("Slice", [9], [X], starts=[[1, -3]], ends=[[99, -1]], axes=[None, [2, 1]])
    for start, end, step in itertools.product([-9, -1, 2, 9], [-(2**63), -1, 1, 2**62], [-2, 1]):
        yield from grid("Slice", [13], [X, *(Const([x]) for x in (start, end, -1, step))])
    yield from grid("Squeeze", [9, 11], [floats(1, 3, 1)], axes=[None, [2]])
    yield from grid("Unsqueeze", [11], [X], axes=[[3, 0], [-1, 1]])
    yield from grid("Split", [9, 11], [X], 2, axis=[2], split=[None, [1, 3]])
    yield from grid("TopK", [9], [X], 2, k=[2], axis=[1, -1])
    yield from grid("Dropout", [9, 10], [X], ratio=[0.3])
    yield from grid("Scatter", [9], [X[0], np.array([[1, 0, 2]]), X[1, :1, :3]])
    yield from grid("BatchNormalization", [7, 9, 15], [IMAGE, *map(Const, abs(floats(4, 4)))])
    modes = ["constant", "edge", "reflect"]
    yield from grid("Pad", [9], [X], pads=[[0, 1, 2, 0, 2, -1]], value=[1.5], mode=modes)
    yield from grid("Pad", [19], [X, Const([0, -1, 2, 0, 1, -1])], mode=[*modes, "wrap"])


def numbers():
    for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh", "Sign", "Softplus", "Round"):
        yield from grid(name, [11], [EDGES])
    divisors = np.array([2, -2, 3, -5], np.int32)
    yield from grid("Div", [14], [INTS, divisors])
    yield from grid("Mod", [13], [INTS, divisors], fmod=[0, 1])
    yield from grid("Mod", [13], [X, floats(4)], fmod=[1])
    for exponent in (1, 2, 3, 4, 0.5, -1, [[[[2]]]]):
        yield from grid("Pow", [15], [X, f32(exponent)])
    yield from grid("Pow", [15], [INTS, Const(3, "int32")])
    yield from grid("CumSum", [14], [INTS, Const(-1)], exclusive=[0, 1], reverse=[0, 1])
    yield from grid("Range", [11], [np.array(x) for x in (10, -70, -1)])
    yield from grid("Range", [11], [np.array(x, "f4") for x in (0, 1, 0.1)])
    yield from grid("LRN", [13], [IMAGE], size=[3, 5], beta=[None, 0.6], alpha=[0.5])
    yield from grid("Det", [11], [floats(3, 5, 5)])
    yield from grid("LayerNormalization", [17], [X, floats(4), floats(4)], 3, axis=[2, -2])
    for k, size in ((3, 200), (70, 90)):
        ties = (floats(2, size) * 3).round()
        yield from grid("TopK", [11], [ties, Const([k])], 2, largest=[0, 1])
        yield from grid("TopK", [11], [ties.astype("int64").T, Const([k])], 2, axis=[0])


def indices():
    rows, picks = np.array([[1, -1], [0, 0]]), np.array([[[2, -4]], [[0, 1]]])
    for given in (lambda x: x, Const):
        yield from grid("ScatterND", [11], [X, given(rows), floats(2, 4)])
        yield from grid("ScatterElements", [11], [X, given(picks), floats(2, 1, 2)], axis=[2])
        yield from grid("Gather", [13], [X, given(np.array(-2))], axis=[0, -1])
        yield from grid("GatherND", [13], [X, given(rows)], batch_dims=[0, 1])
    ways, twice = ["add", "mul", "max", "min"], np.array([[1], [-1], [0]])
    yield from grid("ScatterND", [18], [X, twice, floats(3, 3, 4)], reduction=ways)
    yield from grid("OneHot", [11], [rows * 3, Const(3), f32([2, 5])], axis=[0, 1, -1])
    yield from grid("NonZero", [13], [Const(INTS)])
    yield from grid("Compress", [11], [X, Const([True, False, True])], axis=[None, 1])


def windows():
    same = ["SAME_UPPER", "SAME_LOWER", "VALID"]
    weights, strides, pads = [floats(4, 2, 3, 2), floats(4)], [None, [2, 3]], [None, [1, 0, 2, 1]]
    for name in ("Conv", "ConvTranspose"):
        options = {"group": [2], "strides": strides}
        yield from grid(name, [11], [IMAGE, *weights], auto_pad=same, group=[2], strides=[[2, 2]])
        yield from grid(name, [9], [IMAGE, *weights], pads=pads, dilations=strides, **options)
    shapes = {"strides": [[2, 2]], "output_shape": [[14, 11], [12, 12]]}
    yield from grid(
        "ConvTranspose", [11], [IMAGE, weights[0]], auto_pad=[None, *same[:2]], **shapes
    )
    window = {"kernel_shape": [[3, 2]], "strides": strides, "ceil_mode": [0, 1]}
    for name, results in (("MaxPool", 2), ("AveragePool", 1), ("LpPool", 1)):
        yield from grid(name, [19], [IMAGE], results, auto_pad=same[:2], **window)
        yield from grid(name, [19], [IMAGE], results, pads=pads, dilations=[None, [2, 1]], **window)
    yield from grid("MaxPool", [12], [BYTES], 2, storage_order=[1], **window)
    yield from grid("AveragePool", [11, 19], [IMAGE], pads=pads, count_include_pad=[1], **window)


def images():
    transformations = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    roundings = [None, "round_prefer_ceil", "floor", "ceil"]
    for size in ([f32([1, 1, 2, 0.6])], [None, Const([2, 4, 3, 13])], [None, Const([2, 4, 1, 9])]):
        options = {"coordinate_transformation_mode": [*transformations, "half_pixel_symmetric"]}
        operands = [IMAGE, None, *size]
        yield from grid("Resize", [19], operands, nearest_mode=roundings, **options)
        yield from grid("Resize", [19], operands, mode=["linear", "cubic"], **options)
    yield from grid("Resize", [11], [IMAGE, f32([]), f32([]), Const([2, 4, 14, 6])])
    yield from grid("Resize", [10], [IMAGE, f32([1, 1, 1.5, 0.6])], mode=["nearest", "linear"])
    yield from grid("Upsample", [9], [IMAGE, f32([1, 1, 2, 2.5])], mode=["nearest", "linear"])
    yield from grid("Upsample", [7], [IMAGE], scales=[[1.0, 1.0, 2.0, 3.0]])
    yield from grid(
        "GridSample",
        [16],
        [IMAGE, floats(2, 3, 5, 2) * 1.5],
        mode=["bilinear", "nearest", "bicubic"],
        padding_mode=["zeros", "border", "reflection"],
        align_corners=[0, 1],
    )
    boxes = [IMAGE, np.array([[0, 1, 5, 6], [-4, 2, 2.5, 19]], "f4"), np.array([1, 0])]
    bins = {"sampling_ratio": [2], "output_height": [2], "output_width": [3]}
    yield from grid("RoiAlign", [10, 16], boxes, spatial_scale=[0.9], **bins)


def recurrent():
    lengths = np.array([4, 2], np.int32)
    for (name, gates, results), (direction, ways) in itertools.product(
        [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)], [("reverse", 1), ("bidirectional", 2)]
    ):
        weights = [floats(ways, gates * 5, 3), floats(ways, gates * 5, 5), floats(ways, gates * 10)]
        state = [floats(ways, 2, 5)] * (results - 1) + [floats(ways, 15)] * (name == "LSTM")
        options = {"hidden_size": [5], "direction": [direction], "clip": [None, 0.7]}
        options |= {
            "RNN": {"activations": [["LeakyRelu"] * ways], "activation_alpha": [[0.2] * ways]},
            "GRU": {"linear_before_reset": [0, 1]},
            "LSTM": {"input_forget": [0, 1]},
        }[name]
        operands = [floats(4, 2, 3), *map(Const, weights), lengths, *state]
        yield from grid(name, [9], operands, results, **options)


def quantized():
    scales, zeros = abs(floats(4)) / 50, np.array([3, -4, 0, 9], np.int8)
    yield from grid("QuantizeLinear", [10], [IMAGE, f32(0.01), Const(100, "uint8")])
    yield from grid("QuantizeLinear", [13], [IMAGE, scales, zeros])
    yield from grid("DequantizeLinear", [13], [Const(SIGNED), Const(scales), Const(zeros)])
    yield from grid("DynamicQuantizeLinear", [11], [IMAGE], 3)
    zero, weights = Const(120, "uint8"), Const(SIGNED.view(np.uint8))
    yield from grid("ConvInteger", [10], [BYTES, weights, zero, zero], pads=[[1, 1, 1, 1]])
    yield from grid("MatMulInteger", [10], [BYTES, BYTES[0, 0], zero, BYTES[0, 0, 0]])
    given = [BYTES, f32(0.02), zero, weights, f32(abs(floats(6)) / 99), zero, f32(0.3), zero]
    yield from grid("QLinearConv", [10], [*given, np.arange(6, dtype="i4") * 999], pads=[[1] * 4])


CASES = [
    case
    for family in (old_opsets, numbers, indices, windows, images, recurrent, quantized)
    for case in family()
]


def expected(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_same(found, wanted):
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "n", range(len(CASES)), ids=[f"{n}-{x[0]}-{x[1]}-{x[4]}" for n, x in enumerate(CASES)]
)
def test_operator(n):
    operator, opset, operands, results, attributes = CASES[n]
    proto, inputs = single(operator, opset, operands, results, **attributes)
    model, is_new = ts.from_onnx(proto), CASES[n - 1][0] != operator
    assert_same(model(**inputs) if is_new else evaluated(model, **inputs), expected(proto, inputs))


@pytest.mark.parametrize("limit", [-1, 3, 1e9])
def test_a_loop_that_data_ends(limit):
    proto = parsed("""g (float[100] x, float limit) => (float[100] y) {
        most = Constant<value = int64 {6}>()
        first = Constant<value = bool {1}>()
        y = Loop(most, first, x) <
        body = b (int64 i, bool on, float[100] a) => (bool go, float[100] z) {
            z = Add(a, a)
            top = ReduceMax<keepdims = 0>(z)
            go = Less(top, limit)
        }>
    }""")
    inputs = {"x": floats(100) / 4, "limit": np.array(limit, "f4")}
    assert_same(ts.from_onnx(proto)(**inputs), expected(proto, inputs))


def test_a_scan_along_other_axes_and_backwards():
    proto = parsed("""g (float[2, 4] s, float[2, 3, 4] x) => (float[2, 4] last, float[2, 4, 3] y) {
        last, y = Scan(s, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2, 4] old, float[2, 4] row) => (float[2, 4] new, float[2, 4] seen) {
                new = Sub(row, old)
                seen = Mul(new, s)
            }
        >
    }""")
    inputs = {"s": floats(2, 4), "x": X}
    assert_same(ts.from_onnx(proto)(**inputs), expected(proto, inputs))


@pytest.mark.parametrize("name", ["squeezenet", "inception_v1"])
def test_a_small_network_with_random_weights(name):
    """As they ship, all weights are equal, and so are all results."""
    proto = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, rng = proto.graph, np.random.default_rng(0)
    shapes = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    for node in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        weights = rng.random(shape, "float32") - 0.5 * (len(shape) > 1)
        weights *= 3 / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 1
        graph.initializer.append(onnx.numpy_helper.from_array(weights, node.output[0]))
        graph.node.remove(node)
    proto.ir_version = 4  # from which an initializer need not be an input
    model = ts.from_onnx(proto)
    inputs = {port.name: floats(*port.shape) for port in model.inputs}
    (wanted,) = expected(proto, inputs)
    assert wanted.std() > 1e-5
    np.testing.assert_allclose(model(**inputs), wanted, rtol=1e-3, atol=1e-9)
