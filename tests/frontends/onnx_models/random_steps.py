"""The steps that random graphs are made of. A step is one node, or a formula of a few.

Each function gets the graph so far and one of its values, adds nodes, and gives the result's name.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper

FLOATS, INTEGERS = ("float32", "float16"), ("int32", "int64", "uint8", "int8")
WIDE = (*FLOATS, "int32", "int64")  # ONNX Runtime lacks many kernels for 8-bit integers.


class Step(NamedTuple):
    """`rounding` is "none", "result" or, where terms may cancel, "terms"."""

    add: Callable
    types: tuple
    rounding: str
    least_rank: int


STEPS = []


def step(types, rounding, least_rank=0, weight=1):
    def register(add):
        STEPS.extend([Step(add, types, rounding, least_rank)] * weight)
        return add

    return register


@step(FLOATS, "result", 1, weight=4)
def function(g, x):
    names = """Exp Log Sqrt Reciprocal Tanh Sigmoid Softplus Softsign Erf Elu Selu Mish
        HardSigmoid HardSwish LeakyRelu Gelu Atan Asinh Sinh Cosh"""
    return g.node(g.pick(names.split()), x)


@step(FLOATS, "none", weight=2)
def exact_function(g, x):
    return g.node(g.pick(["Abs", "Neg", "Relu", "Floor", "Ceil", "Round", "Sign"]), x)


@step(FLOATS, "result")
def function_with_an_attribute(g, x):
    name = g.pick(["LeakyRelu", "Elu", "ThresholdedRelu", "HardSigmoid", "Selu"])
    return g.node(name, x, alpha=g.pick([0.1, 1e-6, 1.0003, 7e4]))


@step(FLOATS, "result", weight=5)
def arithmetic(g, x):
    return g.node(g.pick(["Add", "Sub", "Mul", "Div", "PRelu"]), x, g.partner(x))


@step(FLOATS, "terms")
def sum_of_three(g, x):
    return g.node(g.pick(["Sum", "Mean"]), x, g.partner(x), g.partner(x))


@step(FLOATS, "result")
def power(g, x):
    return g.node("Pow", x, g.constant(g.pick([2, 3, 0.5, -1, 0, 1.5]), g.type(x)))


@step(FLOATS, "result")
def root_of_equal_products(g, x):
    factor = g.partner(x)
    return g.node("Sqrt", g.node("Sub", g.node("Mul", x, factor), g.node("Mul", factor, x)))


@step(WIDE, "none", weight=2)
def choice(g, x):
    other = g.partner(x)
    if g.pick([True, False]):
        return g.node(g.pick(["Max", "Min"]), x, other)
    test = g.node(g.pick(["Less", "Equal", "GreaterOrEqual"]), x, other)
    return g.node("Where", test, x, g.partner(x))


@step(INTEGERS, "none", weight=4)
def wrapping_arithmetic(g, x):
    return g.node(g.pick(["Add", "Sub", "Mul", "BitwiseXor", "BitwiseAnd"]), x, g.partner(x))


@step(INTEGERS, "none", weight=2)
def division(g, x):
    divisor = g.constant(g.pick([2, 3, 7, 100] + [-2, -5] * (g.type(x) != "uint8")), g.type(x))
    return g.node(g.pick(["Div", "Mod"]), x, divisor)


@step(("int32", "int64", "int8"), "none")
def sign(g, x):
    return g.node(g.pick(["Abs", "Neg", "Sign"]), x)


@step(FLOATS + INTEGERS, "none", weight=2)
def cast(g, x):
    to = g.pick(FLOATS + INTEGERS)
    if g.type(x) in FLOATS and to in INTEGERS:  # Out of range, the standard leaves it open.
        x = g.node("Where", g.node("IsNaN", x), g.constant(0, g.type(x)), x)
        x = g.node("Clip", x, g.constant(0, g.type(x)), g.constant(100, g.type(x)))
    return g.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(to)))


@step(FLOATS, "terms", 1, weight=3)
def total(g, x):
    name = g.pick(["Sum", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"])
    return g.node(f"Reduce{name}", x, g.constant(g.axes(x)), keepdims=g.pick([0, 1]))


@step(WIDE, "none", 1)
def extreme(g, x):
    name = g.pick(["Max", "Min"] + ["Sum"] * (g.type(x) in INTEGERS))
    return g.node(f"Reduce{name}", x, g.constant(g.axes(x)), keepdims=g.pick([0, 1]))


@step((*FLOATS, "int32", "uint8", "int8"), "none", 1)
def position(g, x):
    name, last = g.pick(["ArgMax", "ArgMin"]), g.pick([0, 1])
    return g.node(name, x, axis=g.axis(x), select_last_index=last)


@step(WIDE, "terms", 1)
def running_sum(g, x):
    options = {"exclusive": g.pick([0, 1]), "reverse": g.pick([0, 1])}
    return g.node("CumSum", x, g.constant(g.axis(x)), **options)


@step(FLOATS, "terms", 1, weight=2)
def softmax(g, x):
    return g.node(g.pick(["Softmax", "LogSoftmax"]), x, axis=g.axis(x))


def _epsilon(g):
    return g.pick([1e-5, 1e-12])


@step(FLOATS, "result", 1, weight=2)
def layer_norm(g, x):
    name, axis = g.pick(["LayerNormalization", "RMSNormalization"]), g.axis(x)
    return g.node(name, x, g.weights(x, g.shape(x)[axis:]), axis=axis, epsilon=_epsilon(g))


@step(FLOATS, "result", 1, weight=2)
def written_out_layer_norm(g, x):
    axes = g.constant([-1])
    centred = g.node("Sub", x, g.node("ReduceMean", x, axes))
    variance = g.node("ReduceMean", g.node("Pow", centred, g.constant(2, g.type(x))), axes)
    padded = g.node("Add", variance, g.constant(_epsilon(g), g.type(x)))
    return g.node("Div", centred, g.node("Sqrt", padded))


@step(FLOATS, "result", 3, weight=2)
def channel_norm(g, x):
    channels = g.shape(x)[1]
    operands = x, g.weights(x, [channels]), g.weights(x, [channels])
    if g.pick([True, False]):
        return g.node("InstanceNormalization", *operands, epsilon=_epsilon(g))
    groups = g.pick([n for n in range(1, channels + 1) if channels % n == 0])
    return g.node("GroupNormalization", *operands, num_groups=groups, epsilon=_epsilon(g))


@step(FLOATS, "terms", 2)
def batch_norm(g, x):
    channels = [g.shape(x)[1]]
    variance = g.constant(g.rng.choice([0, 1e-4, 1, 900], channels), g.type(x))
    return g.node("BatchNormalization", x, *(g.weights(x, channels) for _ in range(3)), variance)


@step(FLOATS, "result", 1)
def other_norm(g, x):
    if g.pick([True, False]):
        return g.node("LpNormalization", x, axis=g.axis(x), p=g.pick([1, 2]))
    return g.node("MeanVarianceNormalization", x, axes=g.axes(x))


@step(WIDE, "terms", 1, weight=3)
def product(g, x):
    return g.node("MatMul", x, g.weights(x, [g.shape(x)[-1], g.pick([1, 5, 24])]))


@step(FLOATS, "terms", 3, weight=2)
def convolution(g, x):
    _, channels, *sizes = g.shape(x)
    width = g.pick([1, 3])
    filters = g.weights(x, [4, channels, *[width] * len(sizes)])
    return g.node("Conv", x, filters, g.weights(x, [4]), pads=[width // 2] * 2 * len(sizes))


@step(FLOATS, "terms", 3)
def pool(g, x):
    window = [min(size, 2) for size in g.shape(x)[2:]]
    if g.pick([True, False, False]):
        return g.node("GlobalAveragePool", x)
    return g.node(g.pick(["AveragePool", "MaxPool"]), x, kernel_shape=window)


@step(FLOATS, "terms", 4)
def resize(g, x):
    # Some size must change: otherwise ONNX Runtime copies the input, whatever the scales are.
    scales = g.constant([1, 1, g.pick([2, 2.5, 3]), g.pick([1, 1.2, 1.5, 2])], "float32")
    options = {
        "mode": g.pick(["nearest", "linear"]),
        "coordinate_transformation_mode": g.pick(["half_pixel", "asymmetric"]),
    }
    return g.node("Resize", x, "", scales, **options)


@step(FLOATS + INTEGERS, "none", 1, weight=4)
def movement(g, x):
    shape, axis = g.shape(x), g.axis(x)
    match g.pick(["Transpose", "Reshape", "Slice", "Gather", "Concat", "Pad"]):
        case "Transpose":
            return g.node("Transpose", x, perm=g.rng.permutation(len(shape)).tolist())
        case "Reshape":
            return g.node("Reshape", x, g.constant([math.prod(shape[:axis]), 1, -1]))
        case "Slice":
            return g.node("Slice", x, *(g.constant([n]) for n in (-1, -999, axis, -2)))
        case "Gather":
            picks = g.rng.integers(-shape[axis], shape[axis], 3)
            return g.node("Gather", x, g.constant(picks), axis=axis)
        case "Concat":
            return g.node("Concat", x, g.pick([x, g.weights(x, shape)]), axis=axis)
    pads = g.constant([1, 2]), "", g.constant([axis])
    return g.node("Pad", x, *pads, mode=g.pick(["constant", "edge"]))
