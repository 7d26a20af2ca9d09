"""Flat rows, large means and 16-bit floats, where the standard's own formulas go wrong."""

import numpy as np
import pytest

import tensorsched as ts
from tests.frontends.onnx_models.helpers import Const, floats, parsed, single

ONES, ZEROS = (Const(np.full(2, value), "float32") for value in (1, 0))
# Each of these normalises the 384 elements of each channel of the shape (1, 2, 384).
NORMALISATIONS = {
    "LayerNormalization": (17, [Const(np.ones(384), "float32")], {}),
    "InstanceNormalization": (18, [ONES, ZEROS], {}),
    "GroupNormalization": (21, [ONES, ZEROS], {"num_groups": 2}),
    "BatchNormalization": (15, [ONES, ZEROS, ZEROS, ONES], {"training_mode": 1}),
    "MeanVarianceNormalization": (29, [], {"axes": [0, 2]}),
}
WRITTEN_OUT = """g ({type}[rows, width] x) => ({type}[rows, width] y) {{
    mean = ReduceMean<axes = [-1]>(x)
    d = Sub(x, mean)
    again = Sub(x, mean)
    squares = {square}
    variance = ReduceMean<axes = [{axis}]>(squares)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    y = Div(again, deviation)
}}"""


def written_out(dtype, epsilon, square="Pow(d, two)", axis=-1):
    text = WRITTEN_OUT.format(type=dtype.removesuffix("32"), square=square, axis=axis)
    return ts.from_onnx(parsed(text, 13, two=np.array(2, dtype), epsilon=np.array(epsilon, dtype)))


def flat_and_far():
    """A flat row and one with a large mean, and what normalising them gives."""
    x = np.stack([np.full(384, 3.3), 1e6 + floats(384)]).astype("float32")
    far = x[1].astype("float64")
    return x, np.stack([np.zeros(384), (far - far.mean()) / far.std()])


def run(operator, opset, operands, results=1, **attributes):
    proto, inputs = single(operator, opset, operands, results, **attributes)
    return ts.from_onnx(proto)(**inputs)


@pytest.mark.parametrize("operator", NORMALISATIONS)
def test_a_flat_row_and_a_large_mean(operator):
    (x, right), (opset, others, attributes) = flat_and_far(), NORMALISATIONS[operator]
    (y,) = run(operator, opset, [x[None], *others], epsilon=1e-12, **attributes)
    assert not y[0].any()
    np.testing.assert_allclose(y, right, atol=1e-6)


def test_rows_of_two():
    one, zero = Const([1], "float32"), Const([0], "float32")
    x = np.float32([[[200.7, 200.7]]])
    assert run("GroupNormalization", 21, [x, one, zero], num_groups=1).tolist() == [[[0, 0]]]
    y = run("MeanVarianceNormalization", 13, [np.float32([10000, 10001])], axes=[0])
    assert y.tolist() == [-1, 1]


@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
def test_a_layer_norm_that_is_written_out(square):
    x, right = flat_and_far()
    y = written_out("float32", 1e-12, square)(x)
    assert not y[0].any()
    np.testing.assert_allclose(y, right, atol=1e-6)


def test_a_written_out_layer_norm_is_one_kernel_with_two_reductions():
    (kernel,) = written_out("float32", 1e-5).graph(floats(128, 384)).kernels
    assert sum("estimate" in label or "deviations" in label for label in kernel) == 2


def test_squares_averaged_along_another_axis_are_no_variance():
    x = floats(3, 5)
    d = x - x.mean(-1, keepdims=True)
    right = d / np.sqrt((d * d).mean(0))
    np.testing.assert_allclose(written_out("float32", 0, axis=0)(x), right, rtol=1e-5)


@pytest.mark.parametrize("axis", [-1, 0])
def test_squares_beyond_float16_between_nodes(axis):
    y = written_out("float16", 1e-5, axis=axis)(np.float16([[300, -300]]))
    assert (y.dtype, y.tolist()) == ("float16", [[1, -1]])


def test_casts_and_outputs_round_to_float16():
    proto = parsed("""g (float16[2] x) => (float16[2] square, float16[2] back, float16[2] lost) {
        square = Mul(x, x)
        moved = Transpose(square)
        back = Div(moved, x)
        cut = Cast<to = 10>(square)
        lost = Div(cut, x)
    }""")
    square, back, lost = ts.from_onnx(proto)(np.float16([300, 3]))
    assert [square.dtype, back.dtype, lost.dtype] == ["float16"] * 3
    assert [square.tolist(), back.tolist(), lost.tolist()] == [[np.inf, 9], [300, 3], [np.inf, 3]]


def test_float32_passes_through_products_and_functions():
    functions = """<domain: "own", opset_import: ["": 18]> square (a) => (b) { b = Mul(a, a) }"""
    graph = """g (float16[1, 100] x) => (float16[1, 100] y) {
        squares = own.square(x)
        sums = MatMul(squares, w)
        signs = Softsign(sums)
        y = Mul(signs, x)
    }"""
    model = ts.from_onnx(parsed(graph, functions=functions, w=np.ones((100, 100), "float16")))
    assert model(np.full((1, 100), 300, "float16")).tolist() == [[300] * 100]


def test_float16_weights_stay_float16():
    graph = """g (int64[40] tokens) => (float16[40, 256] y) {
        rows = Gather(table, tokens)
        placed = Add(rows, places)
        turned = Transpose(w)
        halved = Mul(turned, half)
        hidden = MatMul(placed, halved)
        y = Gemm<transB = 1>(hidden, v)
    }"""
    shapes = {"table": (300, 128), "places": (40, 128), "w": (64, 128), "v": (256, 64), "half": ()}
    weights = {name: floats(*shape, dtype="float16") for name, shape in shapes.items()}
    compiled = ts.from_onnx(parsed(graph, **weights)).graph(np.arange(40))._graph
    assert {array.dtype.name for array in compiled.known if array.size > 1} == {"float16"}


def test_an_attribute_is_not_rounded_to_float16():
    x = np.float16([0.1, 0.2])  # The first is 0.09998, which is what 0.09997 rounds to.
    assert run("ThresholdedRelu", 18, [x], alpha=0.09997).tolist() == x.tolist()


def test_root_mean_square_of_float16():
    y = run("RMSNormalization", 23, [np.float16([300, -300]), Const([1, 2], "float16")])
    assert (y.dtype, y.tolist()) == ("float16", [1, -2])


def test_a_long_running_sum():
    y = run("CumSum", 14, [np.full(480_000, 0.0576, "float32"), Const(0)])
    assert (y.dtype, y[-1]) == ("float32", 27648)
