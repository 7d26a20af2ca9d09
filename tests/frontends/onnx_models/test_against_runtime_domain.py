"""The operators of ONNX Runtime's own domain, against ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import tensorsched as ts
from tests.frontends.onnx_models.helpers import Const, evaluated, floats, single

RNG = np.random.default_rng(0)
TOKENS = floats(2, 5, 32)


def cases(operator, operands, results=1, **choices):
    """One for each combination of the attributes' values."""
    name = operator if operator.startswith("Simplified") else f"com.microsoft.{operator}"
    for values in itertools.product(*choices.values()):
        yield name, operands, results, dict(zip(choices, values, strict=True))


def codes(*shape, dtype="uint8", bits=8):
    """With 7 bits, ONNX Runtime's products do not saturate."""
    low = -(2 ** (bits - 1)) if np.dtype(dtype).name[0] == "i" else 0
    return RNG.integers(low, low + 2**bits, shape).astype(dtype)


def steps(*shape, size=0.02):
    return Const((RNG.random(shape) + 0.5) * size, "float32")


def weights(*shape):
    return Const(RNG.standard_normal(shape) / shape[0] ** 0.5, "float32")


def blocks():
    for bits, depth in (4, 64), (4, 40), (8, 48), (2, 64):
        count = -(-depth // 16)
        given = [floats(2, 3, depth), Const(codes(6, count, 2 * bits)), steps(6, count)]
        zeros = Const(codes(6, -(-count * bits // 8)))
        sizes = {"K": [depth], "N": [6], "bits": [bits], "block_size": [16]}
        yield from cases("MatMulNBits", given, **sizes)
        yield from cases("MatMulNBits", [*given, zeros, None, weights(6)], **sizes)
    sizes = {"K": [64], "N": [6], "block_size": [32]}
    given = [floats(3, 64), Const(codes(6, 2, 16)), steps(12)]
    yield from cases("MatMulNBits", [*given, steps(6, 2, size=7)], **sizes)
    yield from cases("MatMulNBits", [*given, None, Const(RNG.integers(0, 2, 64), "i4")], **sizes)
    yield from cases("MatMulNBits", given, accuracy_level=[4], **sizes)
    yield from cases("MatMulNBits", [*given, Const(codes(6))], accuracy_level=[4], **sizes)
    given = [floats(3, 40), Const(codes(100)), steps(13)]
    yield from cases("MatMulBnb4", given, K=[40], N=[5], block_size=[16], quant_type=[0, 1])
    at = np.array([[0, -1], [3, 2]])
    for dtype in ml_dtypes.int4, ml_dtypes.uint4:
        table, zeros = (Const(codes(7, n, dtype=dtype, bits=4)) for n in (35, 3))
        for given in [table, at, steps(7, 3)], [table, at, steps(7, 3), zeros]:
            yield from cases("GatherBlockQuantized", given, block_size=[16], gather_axis=[0, 1])
    for bits in 4, 8:
        given = [Const(codes(7, 6 * bits)), at, steps(7, 3), Const(codes(7, -(-3 * bits // 8)))]
        for count in 3, 4:
            yield from cases("GatherBlockQuantized", given[:count], block_size=[16], bits=[bits])


def fused():
    for name in "Gelu", "FastGelu":
        yield from cases(name, [TOKENS])
    for name in "BiasGelu", "FastGelu":
        yield from cases(name, [TOKENS, weights(32)])
    yield from cases("QuickGelu", [TOKENS], alpha=[1.0, 1.702])
    cube = [floats(3, 3, 3), floats(3, 3, 3) ** 2]
    yield from cases("FusedMatMul", cube, alpha=[0.5], transA=[0, 1], transBatchB=[0, 1])
    yield from cases("FusedMatMul", cube, transB=[1], transBatchA=[1])
    given = [floats(4, 6), weights(5, 6), weights(5)]
    yield from cases("FusedGemm", given, transB=[1], activation=["Relu", "Tanh", "Softplus"])
    yield from cases(
        "FusedGemm", given, transB=[1], activation=["LeakyRelu"], activation_alpha=[0.3]
    )
    given = [floats(1, 4, 6, 6), weights(4, 4, 3, 3), weights(4), floats(1, 4, 4, 4)]
    yield from cases("FusedConv", given, activation=["Relu", "Sigmoid"])
    choices = {"activation": ["Clip", "HardSigmoid"], "activation_params": [[0.1, 0.7]]}
    yield from cases("FusedConv", given[:3], pads=[[1] * 4], **choices)
    yield from cases("NhwcMaxPool", [codes(1, 6, 6, 4)], kernel_shape=[[3, 3]], pads=[[1] * 4])


def normalizations():
    scale, shift, bias = (weights(32) for _ in range(3))
    yield from cases("SimplifiedLayerNormalization", [TOKENS, scale], 2, epsilon=[1e-3], axis=[-1])
    yield from cases("SkipLayerNormalization", [TOKENS, floats(5, 32), scale])
    yield from cases("SkipLayerNormalization", [TOKENS, TOKENS**2, scale, shift, bias], (0, 3))
    yield from cases("SkipSimplifiedLayerNormalization", [TOKENS, TOKENS**2, scale, bias], (0, 3))
    ids, kinds = codes(2, 5, dtype="uint8", bits=3).astype("i4"), np.eye(2, 5, dtype="i4")
    tables, mask = [weights(n, 32) for n in (8, 9, 2)], np.tri(2, 5, 2, "i4")
    yield from cases("EmbedLayerNormalization", [ids, kinds, *tables, scale, shift, mask], 3)
    given = [ids, None, *tables[:2], None, scale, shift, None, ids[:1]]
    yield from cases("EmbedLayerNormalization", given, 2)
    tables = [Const(codes(*shape)) for shape in ((8, 32), (9, 32), (2, 32), (32,), (32,))]
    parameters = [steps() for _ in tables] + [Const(codes()) for _ in tables]
    yield from cases("QEmbedLayerNormalization", [ids, kinds, *tables, mask, *parameters], 2)


def integers():
    for dtype in "uint8", "int8":
        x, y = ([codes(2, 4, 6, 6, dtype=dtype), steps(), Const(codes(dtype=dtype))] for _ in "xy")
        out = [steps(size=0.03), Const(codes(dtype=dtype, bits=7))]
        for name in "QLinearAdd", "QLinearMul":
            yield from cases(name, [*x, *y, *out])
        yield from cases("QLinearConcat", [*out, *x, *y], axis=[1])
        yield from cases("QLinearWhere", [x[0] > 9, *x, *y, *out])
        yield from cases("QLinearSigmoid", [*x, *out])
        yield from cases("QLinearLeakyRelu", [*x, *out], alpha=[0.2])
        probability = [Const(1 / 256, "f4"), Const(np.iinfo(dtype).min, dtype)]
        yield from cases("QLinearSoftmax", [*x, *probability], axis=[1], opset=[12, 13])
        yield from cases("QLinearGlobalAveragePool", [*x, *out], channels_last=[0, 1])
        window = {"kernel_shape": [[3, 3]], "pads": [[1] * 4], "count_include_pad": [0, 1]}
        yield from cases("QLinearAveragePool", [*x, *out], **window)
    a, w = [codes(3, 20), steps(), Const(codes())], Const(codes(20, 6, dtype="int8", bits=7))
    b, out = [w, steps(6), Const(codes(6, dtype="int8", bits=3))], [steps(size=0.3), Const(codes())]
    yield from cases("QGemm", [*a, *b, Const(np.arange(6) * 99, "i4")], alpha=[0.5])
    yield from cases("QGemm", [a[0].T.copy(), *a[1:], *b, None, *out], transA=[1])
    yield from cases("MatMulIntegerToFloat", [a[0], w, a[1], b[1], a[2], b[2], weights(6)])
    yield from cases("DynamicQuantizeMatMul", [floats(2, 3, 20), *b, weights(6)])
    yield from cases("MatMulInteger16", [a[0].astype("i2") * 9, w.array.astype("i2") * 9])
    filters = [Const(codes(5, 4, 3, 3, dtype="int8", bits=7)), steps(5), Const(0, "int8")]
    yield from cases("QLinearConv", [codes(1, 6, 6, 4), *a[1:], *filters, *out], channels_last=[1])
    yield from cases("QuantizeLinear", [TOKENS, steps(size=1e-4), Const(9, "int16")])
    yield from cases("DequantizeLinear", [codes(3, 4, dtype="uint16"), steps(4)], axis=[1])


def attentions():
    given, past = [TOKENS, weights(32, 96), weights(96)], floats(2, 2, 4, 3, 8)
    square = (RNG.random((2, 5, 5)) > 0.3).astype("i4") | np.eye(5, dtype="i4")
    masks = np.int32([5, 3]), np.int32([5, 4, 0, 2]), np.tri(2, 5, 2, "i4"), square
    for mask in None, *masks:
        yield from cases("Attention", [*given, mask], num_heads=[4])
    yield from cases(
        "Attention", [*given, masks[2]], num_heads=[4], unidirectional=[1], scale=[0.2]
    )
    yield from cases("Attention", [*given, None, None, floats(1, 4, 5, 5)], num_heads=[4])
    yield from cases("Attention", given, num_heads=[4], qkv_hidden_sizes=[[40, 40, 16]])
    longer = np.tri(2, 8, 6, "i4")
    yield from cases("Attention", [*given, longer, past], 2, num_heads=[4], unidirectional=[0, 1])
    w = Const(codes(32, 96, dtype="int8", bits=7))
    given = [codes(2, 5, 32), w, weights(96), steps(), steps(96, size=0.004), longer]
    given += [Const(120, "uint8"), Const(codes(96, dtype="int8", bits=2)), past]
    yield from cases("QAttention", given, 2, num_heads=[4], unidirectional=[1])

    k, v = floats(2, 7, 32), floats(2, 7, 16)
    given = [TOKENS, k, v, weights(80), np.int32([7, 3]), floats(2, 1, 5, 7)]
    yield from cases("MultiHeadAttention", given, num_heads=[4])
    yield from cases("MultiHeadAttention", [TOKENS, *past, weights(96)], num_heads=[4])
    given = [TOKENS, TOKENS[::-1].copy(), TOKENS**2, None, longer, None, *past]
    yield from cases("MultiHeadAttention", given, 3, num_heads=[4], unidirectional=[0, 1])


def rotary_tables(width):
    angles = np.arange(16)[:, None] * 0.7 ** np.arange(width // 2)
    return [Const(turn(angles), "float32") for turn in (np.cos, np.sin)]


def rotations():
    at = RNG.integers(0, 16, (2, 5))
    yield from cases("RotaryEmbedding", [TOKENS, at, *rotary_tables(8)], interleaved=[0, 1])
    yield from cases("RotaryEmbedding", [floats(2, 3, 5, 8), np.array([4]), *rotary_tables(8)])
    sizes = {"num_heads": [2], "rotary_embedding_dim": [8], "interleaved": [0, 1]}
    yield from cases("RotaryEmbedding", [TOKENS, at, *rotary_tables(8)], **sizes)


def grouped():
    def step(tokens, room, ends, *others, results=3, is_packed=False, **choices):
        qkv = [RNG.standard_normal((len(ends), tokens, 16 * n), "f4") for n in (4, 2, 2)]
        qkv = [np.concatenate(qkv, 2), None, None] if is_packed else qkv
        past = [RNG.standard_normal((len(ends), 2, room, 16), "f4") for _ in "kv"]
        given = [*qkv, *past, np.int32(ends) - 1, Const(max(ends), "int32"), *others]
        return cases(
            "GroupQueryAttention", given, results, num_heads=[4], kv_num_heads=[2], **choices
        )

    turning = {"do_rotary": [1], "rotary_interleaved": [0, 1]}
    yield from step(5, 0, [5, 5], scale=[0.1], local_window_size=[-1, 2])
    yield from step(1, 6, [7, 4], *rotary_tables(16), **turning)
    yield from step(3, 4, [7], *rotary_tables(16), is_packed=True, **turning)
    yield from step(1, 12, [7, 4], local_window_size=[3])
    yield from step(1, 6, [7, 7], *rotary_tables(16), np.array([[9], [2]]), do_rotary=[1])
    yield from step(3, 4, [7], softcap=[0.0, 1.5], smooth_softmax=[0, 1])
    yield from step(3, 4, [7], None, None, None, floats(1, 1, 3, 7), floats(4))


FAMILIES = blocks, fused, normalizations, integers, attentions, rotations, grouped
CASES = [case for family in FAMILIES for case in family()]


def expected(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def assert_close(found, wanted, tolerance=2e-5):
    """An integer near a tie may round either way."""
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * abs(theirs).max())
        else:
            differences = abs(ours.astype(int) - theirs)
            assert differences.max() <= (ours.itemsize < 4) and differences.mean() < 0.03


@pytest.mark.parametrize("n", range(len(CASES)), ids=[f"{n}-{x[0]}" for n, x in enumerate(CASES)])
def test_operator(n):
    operator, operands, results, attributes = CASES[n]
    proto, inputs = single(operator, 21, operands, results, **attributes)
    model, is_new = ts.from_onnx(proto), CASES[n - 1][0] != operator
    assert_close(model(**inputs) if is_new else evaluated(model, **inputs), expected(proto, inputs))


def run(operator, operands, results=1, **attributes):
    proto, inputs = single(operator, 21, operands, results, **attributes)
    return evaluated(ts.from_onnx(proto), **inputs)


def halved(x):
    array = x.array if isinstance(x, Const) else x
    if array is None or array.dtype != np.float32:
        return x
    return Const(array, "float16") if isinstance(x, Const) else array.astype("float16")


FLOAT_FAMILIES = blocks, fused, normalizations, attentions, rotations, grouped
FIRST_CASES = {x[0]: x for family in FLOAT_FAMILIES for x in family() if ".Q" not in x[0]}


@pytest.mark.parametrize("operator", FIRST_CASES)
def test_in_float16(operator):
    _, operands, results, attributes = FIRST_CASES[operator]
    wide = run(operator, operands, results, **attributes)[0]
    narrow = run(operator, [*map(halved, operands)], results, **attributes)[0]
    assert narrow.dtype == ("float16" if wide.dtype.kind == "f" else wide.dtype)
    np.testing.assert_allclose(narrow, wide, atol=1e-2 * abs(wide).max())


def test_operators_that_onnx_runtime_has_only_for_a_gpu():
    """Each is compared with the operators that it joins."""

    def own(operator, *operands, **attributes):
        return run(f"com.microsoft.{operator}", operands, **attributes)[0]

    def check(found, wanted):
        np.testing.assert_allclose(found, wanted, atol=1e-5)

    bias, w = floats(32), floats(32, 32)
    check(own("BiasAdd", TOKENS, bias, TOKENS**2), TOKENS + bias + TOKENS**2)
    value, gate = np.split(TOKENS + bias, 2, -1)
    check(own("BiasSplitGelu", TOKENS, bias), value * own("Gelu", gate))
    check(own("GemmFastGelu", TOKENS, w, bias), own("FastGelu", TOKENS @ w, bias))
    apart = [TOKENS * n for n in (1, -1, 2)]
    packed = np.stack([x.reshape(2, 5, 4, 8) for x in apart], 3)
    check(*(own("MultiHeadAttention", *x, num_heads=4) for x in ([packed], apart)))

    image, filters, last = floats(2, 4, 5, 6), floats(3, 4, 2, 2), (0, 2, 3, 1)
    wanted = run("Conv", [image, filters])[0].transpose(last)
    check(own("NhwcConv", image.transpose(last), filters.transpose(last)), wanted)
    factors, skip = [floats(4), floats(4) ** 2], floats(2, 4)
    y = run("GroupNormalization", [image + skip[..., None, None], *factors], num_groups=2)[0]
    found = own("SkipGroupNorm", image.transpose(last), *factors, skip, groups=2, activation=1)
    check(found, (y / (1 + np.exp(-y))).transpose(last))
    given = [codes(3, 4), Const(1, "f4"), Const(0, "u1"), Const(1, "f4"), Const(0, "u1")]
    check(own("QLinearReduceMean", *given, axes=[1], keepdims=0), np.rint(given[0].mean(1)))
