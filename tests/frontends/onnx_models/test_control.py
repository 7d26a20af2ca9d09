"""Loops, branches, shapes from data and random numbers, beside ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import tensorsched as ts
from tests.frontends.onnx_models.helpers import Const, floats, parsed, single


def assert_agrees(proto, *calls, traces=1, **options):
    model, session = (
        ts.from_onnx(proto, **options),
        onnxruntime.InferenceSession(proto.SerializeToString()),
    )
    for given in calls:
        given = {name: np.asarray(x) for name, x in given.items()}
        found = model(**given)
        for ours, theirs in zip(
            found if type(found) is tuple else [found], session.run(None, given), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, strict=True)
    assert len(model._entries.loaded()) == traces
    return model


HALVING = """g (float[100] x, int64 most) => (last, sums)
    <float half = {0.5}, float tiny = {0.001}, bool on = {1}> {
    last, sums = Loop(most, on, x) <body = b (int64 i, bool go, float[100] a)
    => (bool again, float[100] next, float sum) {
        next = Mul(a, half)
        sum = ReduceL1<keepdims = 0>(next)
        again = Greater(sum, tiny)
    }>
}"""


def test_data_ends_a_loop_that_gathers():
    calls = [
        {"x": floats(100) * scale, "most": most}
        for scale, most in ((1, 99), (1e9, 2**63 - 1), (9, 3), (1, 0))
    ]
    assert_agrees(parsed(HALVING), *calls)


def test_an_export_is_specialised_on_a_number_of_trips_whatever_was_called():
    model = assert_agrees(parsed(HALVING), {"x": floats(100), "most": 5})
    assert model.graph(floats(100), np.array(5)).source("traced").count("input %") == 1


def test_a_long_loop_slices_by_its_index():
    graph = """g (float[3000] x) => (y) <int64 n = {3000}, int64[1] zero = {0}, float start = {0}> {
        y = Loop(n, "", start) <body = b (int64 i, bool on, float a) => (bool still, float z) {
            end = Unsqueeze(i, zero)
            part = Slice(x, zero, end)
            sum = ReduceSum<keepdims = 0>(part)
            z = Max(a, sum)
            still = Identity(on)
        }>
    }"""
    assert_agrees(parsed(graph), {"x": floats(3000)})


def test_a_number_of_trips_that_has_passed_through_a_float():
    graph = """g (float[n] x) => (y) <float zero = {0}, float one = {1}, bool on = {1}> {
        size = Size(x)
        rough = Cast<to = 1>(size)
        trips = Cast<to = 7>(rough)
        y = Loop(trips, on, zero) <body = b (int64 i, bool go, float a) => (bool still, float z) {
            z = Add(a, one)
            still = Identity(go)
        }>
    }"""
    assert_agrees(parsed(graph), {"x": floats(20)}, {"x": floats(30)}, dynamic=True)


def test_only_the_chosen_branch_runs():
    graph = """g (float[9] x, int64 at) => (y) <int64 nine = {9}> {
        fits = Less(at, nine)
        y = If(fits) <
            then_branch = t () => (float u) { u = Gather(x, at) },
            else_branch = e () => (float v) { v = ReduceMax<keepdims = 0>(x) }
        >
    }"""
    assert_agrees(parsed(graph), {"x": floats(9), "at": 3}, {"x": floats(9), "at": 99})


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_serves_every_length(operator, gates):
    weights = {"w": floats(2, 8 * gates, 5) / 3, "r": floats(2, 8 * gates, 8) / 3}
    graph = f"""g (float[steps, batch, 5] x) => (y, h) {{
        y, h = {operator}<hidden_size = 8, direction = "bidirectional">(x, w, r)
    }}"""
    calls = [{"x": floats(steps, batch, 5)} for steps, batch in ((2000, 2), (1, 3), (7, 2))]
    assert_agrees(parsed(graph, **weights), *calls, dynamic=True)


def test_shapes_from_data():
    graph = """g (float[100] x) => (ramp, filled, best, picked)
        <int64 zero = {0}, int64 one = {1}, float limit = {1}, int64[1] axes = {0}> {
        mask = Greater(x, limit)
        flags = Cast<to = 7>(mask)
        counts = ReduceSum(flags)
        count = Squeeze(counts)
        ramp = Range(zero, count, one)
        shape = Concat<axis = 0>(counts, counts)
        filled = ConstantOfShape(shape)
        best, at = TopK(x, counts)
        where = NonZero(mask)
        pairs = Transpose(where)
        picked = GatherND(x, pairs)
    }"""
    assert_agrees(parsed(graph), *({"x": floats(100) + shift} for shift in (0, 1, -9, 9)))


@pytest.mark.parametrize("is_centred", [0, 1])
def test_non_maximum_suppression(is_centred):
    boxes, scores = abs(floats(2, 300, 4)), floats(2, 3, 300)
    limits = Const([40]), Const([0.3], "f4"), Const([-0.5], "f4")
    proto, given = single(
        "NonMaxSuppression", 18, [boxes, scores, *limits], center_point_box=is_centred
    )
    assert_agrees(proto, given, given | {"x1": scores - 9})


def test_each_call_draws_new_numbers_unless_it_gives_a_key():
    model = ts.from_onnx(
        parsed("""g (float[9000] x) => (a, b, coins, picks) <float[1, 2] logits = {0, 1}> {
        a = RandomNormalLike<mean = 2.0, scale = 3.0>(x)
        b = RandomUniformLike<low = 1.0, high = 2.0>(x)
        coins = Bernoulli(x)
        picks = Multinomial<sample_size = 9000>(logits)
    }""")
    )
    x = np.full(9000, 0.25, "f4")
    a, b, coins, picks = model(x, random_key=1)
    found = a.mean(), a.std(), b.min(), b.max(), coins.mean(), picks.mean(), np.corrcoef(a, b)[0, 1]
    np.testing.assert_allclose(found, [2, 3, 1, 2, 0.25, 1 / (1 + np.exp(-1)), 0], 0.03, 0.04)
    np.testing.assert_array_equal(a, model(x, random_key=1)[0])
    assert not np.array_equal(model(x)[0], model(x)[0])
    with pytest.raises(ts.Error, match="random_key="):
        ts.jit(lambda x: model(x))(x)
