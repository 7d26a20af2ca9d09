"""Each pass does its work, keeps the answer, and can be switched off."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.graph.ir import Graph, verify
from tensorsched.graph.passes import chosen
from tensorsched.ir.expr import Read, Var
from tensorsched.language.definition import Definition


def operators(function, *args, **passes):
    return [each.name for each in ts.jit(function, passes=passes).graph(*args)._graph.definitions]


def test_constants_fold(compiled, normal):
    table = normal(8)

    def f(x):
        return x + np.exp(ts.constant(table) * 2).sum()

    graph = compiled(f, normal(8), reference=lambda x: x + np.exp(table * 2).sum())
    assert "constant" not in graph.source("graph")  # The one number that is left is a literal.
    assert operators(f, normal(8)) == ["add"]
    assert len(operators(f, normal(8), constant_folding=False)) == 4


def test_large_constants_are_worked_out_once_when_loaded(compiled, names, normal):
    w = normal(300, 300)
    graph = compiled(
        lambda x: x @ np.tanh(ts.constant(w)).T,
        normal(4, 300),
        reference=lambda x: x @ np.tanh(w).T,
    )
    assert names(graph) == [["matmul"]]
    assert len(graph._parts[0].module.derived) == 1  # Only the packed weights are kept.


def test_simplification_keeps_special_values():
    x = np.array([0.0, -0.0, np.nan, np.inf, 1e-45, 3], "float32")

    def f(x):
        return np.negative(np.negative(x * 1 - 0)) / 1 + -0.0, x + 0, x * 0, x / 4, x / 3

    assert operators(f, x) == ["x.copy", "add", "multiply", "divide", "divide"]
    assert len(operators(f, x, simplify=False)) == 10
    with np.errstate(all="ignore"):
        for found, wanted in zip(ts.jit(f)(x), f(x), strict=True):
            np.testing.assert_array_equal(found, wanted)
            assert np.signbit(found[:2]).tolist() == np.signbit(wanted[:2]).tolist()


def test_dead_code_goes(normal):
    def f(x):
        np.tanh(x)
        return ts.compute(x.shape, lambda i: (x[i] + 1, ts.exp(x[i])))[0]

    def text(**passes):
        return ts.jit(f, passes=passes).graph(normal(4)).source("graph")

    assert "tanh" not in text() and "exp" not in text() and "exp" in text(dead_code=False)


@pytest.fixture
def network(normal):
    """Two convolutions with batch norm, a pool and a residual, channels first."""
    weights = [normal(16, 3, 3, 3) / 5, normal(16, 16, 3, 3) / 12]
    (mean, scale, shift), variance = normal(3, 16, 1, 1), abs(normal(16, 1, 1)) + 0.5

    def layer(x, w):
        y = ts.ops.conv(x, ts.constant(w), padding=1)
        return np.maximum((y - mean) / np.sqrt(ts.constant(variance) + 1e-5) * scale + shift, 0)

    def f(x):
        y = ts.ops.max_pool(layer(x, weights[0]), 2)
        return (y + layer(y, weights[1])).mean((2, 3))

    plain = dict.fromkeys(["batch_norm", "layout", "constant_folding", "fusion"], False)
    return f, normal(2, 3, 12, 12), ts.jit(f, passes=plain)


def test_batch_norm_folds_into_the_weights(compiled, names, network):
    f, x, reference = network
    kept = {name for kernel in names(compiled(f, x, reference=reference)) for name in kernel}
    assert not kept & {"subtract", "divide", "multiply"}
    assert "divide" in operators(f, x, batch_norm=False)


def test_batch_norm_stays_where_folding_would_change_a_value(compiled, normal):
    w, scale = normal(8, 4), np.array([1, 2, np.inf, 3], "float32")
    assert "multiply" in compiled(lambda x: x @ w * scale, normal(5, 8)).source("graph")


def test_convolutions_get_their_channels_last(network):
    f, x, _ = network
    for layout, shape in (True, "[2, 6, 6, 16]"), (False, "[2, 16, 6, 6]"):
        text = ts.jit(f, passes={"layout": layout}).graph(x).source("graph")
        images = [line for line in text.splitlines() if ": float32[2, " in line and "6, 6" in line]
        assert len(images) > 3 and all(shape in line for line in images)


def test_attention_divides_once_for_each_result(compiled, normal):
    def weights(x):
        return (powers := np.exp(x - x.max(-1, keepdims=True))) / powers.sum(-1, keepdims=True)

    x, v = normal(9, 9), normal(9, 4)
    assert "total / " in compiled(lambda x, v: weights(x) @ v, x, v).source("graph")
    assert "divide" in operators(lambda x, v: weights(x) @ v, x, v, attention=False)
    # Not where the divisor changes along the sum, nor where the weights are needed anyway.
    for f in (lambda x, v: v.T @ weights(x)), (lambda x, v: ((w := weights(x)) @ v, w)):
        assert "total / " not in compiled(f, x, v).source("graph")


def test_powers_that_no_maximum_bounds_are_divided_first(compiled):
    def f(x, v):
        return (powers := np.exp(x - 1)) / powers.sum(-1, keepdims=True) @ v

    compiled(f, np.full((3, 8), 85, "float32"), np.full((8, 2), 1000, "float32"))


def test_mixed_precision_is_on_request(compiled, normal):
    a, b = normal(2, 32, 32)
    rounded = [
        x.astype(ts.placeholder((), "bfloat16")._array.dtype.numpy).astype("f") for x in (a, b)
    ]
    assert "bfloat16" not in compiled(np.matmul, a, b).source("graph")
    wanted = rounded[0] @ rounded[1]
    compiled(np.matmul, a, b, passes={"mixed_precision": True}, reference=lambda *_: wanted)
    assert np.abs(wanted - a @ b).max() > 1e-3


def test_a_users_pass_with_a_pattern(compiled, names, normal):
    def factored(op):
        if found := op.match(lambda a, b, c: a @ b + a @ c):
            a, b, c = found
            return a @ (b + c)

    a, b, c = normal(3, 8, 8)
    for f, count in (
        (lambda a, b, c: np.tanh(np.abs(a) @ b + np.abs(a) @ c), 2),  # two absolutes, as yet
        (lambda a, b, c: np.tanh((x := np.abs(a)) @ b + x @ c), 1),
        (lambda a, b, c: a @ b - a @ c, 2),
        (lambda a, b, c: a @ b + c @ a, 2),
    ):
        graph = compiled(f, a, b, c, passes={"factor": factored})
        assert graph.source("graph").count("reduce(") == count


def test_a_pattern_tells_literals_apart(normal):
    seen = []
    ts.jit(
        lambda x: x * 2 + x * 3, passes={"look": lambda op: seen.append(op.match(lambda x: x * 3))}
    ).graph(normal(4))
    assert [each and each[0].name for each in seen] == [None, "x", None]


def test_bad_passes_are_named(normal):
    with pytest.raises(ts.ComputeError, match=r"in the pass 'cut'.*keep each operator's shape"):
        ts.jit(np.exp, passes={"cut": lambda op: op.output[1:]})(normal(4))
    with pytest.raises(ts.Error, match=r"'fuse': False.*any of: .*constant_folding"):
        ts.jit(np.exp, passes={"fuse": False})


def test_the_verifier_finds_a_stray_index():
    x, own = ts.placeholder(4)._array, Var("i", 4)
    stage = Definition("bad", (own,), (Read(x, (Var("j", 4),)),)).with_new_outputs()
    with pytest.raises(ts.ComputeError, match="operator bad uses another's index"):
        verify(Graph([x], stage.outputs, {}))


def test_the_graph_is_dumped_after_each_pass(monkeypatch, tmp_path, normal):
    monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path))
    ts.jit(lambda x: x * 1 + 2, passes={"my/own": lambda op: None}).graph(normal(4))
    texts = {path.name: path.read_text() for path in tmp_path.glob("*/*")}
    assert len(texts) == 2 + len(chosen(None)) and "multiply" in texts["01-my_own.txt"]
    assert "multiply" not in texts["05-simplify.txt"]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("groups", "filters"), [(2, 10), (3, 5), (6, 1), (6, 2)])
def test_grouped_convolutions(compiled, normal, layout, groups, filters):
    last = layout == "NHWC"
    image, weights = normal(2, 12, 7, 6), normal(groups * filters, 12 // groups, 3, 3)
    if last:
        image, weights = image.transpose(0, 2, 3, 1).copy(), weights.transpose(2, 3, 1, 0)

    def layer(x):
        return ts.ops.conv(x, ts.constant(weights), padding=1, groups=groups, layout=layout)

    x = ts.placeholder(image.shape)
    graph = compiled(layer, image, reference=ts.evaluate([x], layer(x)))
    assert (f"{groups}, {filters}]" in graph.source("graph")) == (filters >= 4)


def test_what_leads_up_to_a_convolution_has_its_channels_last(compiled, normal):
    weights = normal(16, 1, 3, 3)

    def depthwise(x):
        return ts.ops.conv(x, ts.constant(weights), padding=1, groups=16)

    x = ts.placeholder((1, 16, 5, 6))
    reference = ts.evaluate([x], depthwise(x))
    graph = compiled(
        lambda x: depthwise(np.tanh(x.transpose(0, 3, 1, 2))),
        normal(1, 5, 6, 16),
        reference=lambda x: reference(np.tanh(x.transpose(0, 3, 1, 2))),
    )
    made = {each.name: each.shape for each in graph._graph.definitions}
    assert (made["tanh"], made["conv.padded"]) == ((1, 5, 6, 16), (1, 7, 8, 16))


@pytest.mark.parametrize(
    ("size", "options", "is_used"),
    [
        ((11, 13), {"padding": 1}, True),
        ((20, 14), {"stride": (2, 1), "padding": (1, 0)}, True),
        ((120,), {"padding": 1}, True),
        ((24, 24), {"stride": 2}, False),
        ((16, 16), {"dilation": 2}, False),
        ((7, 7), {"padding": 1}, False),
    ],
)
def test_winograd_only_on_request_and_where_it_pays(compiled, normal, size, options, is_used):
    image, bias = normal(1, 32, *size), normal(40)
    weights = normal(40, 32, *[3] * len(size)) / 17

    def layer(x):
        return ts.ops.relu(ts.ops.conv(x, ts.constant(weights), ts.constant(bias), **options))

    x = ts.placeholder(image.shape)
    reference = ts.evaluate([x], layer(x))
    graph = compiled(layer, image, reference=reference, passes={"winograd": True})
    assert ("winograd" in graph.source("graph")) == is_used
    assert "winograd" not in ts.jit(layer).graph(image).source("graph")


def test_convolutions_keep_their_lines_through_a_change_of_layout(normal):
    weights = normal(16, 16, 3, 3)

    def network(x):
        x = ts.ops.conv(x, ts.constant(weights), name="first")
        return ts.ops.conv(x, ts.constant(weights), name="second")

    graph = ts.jit(network).graph(normal(1, 16, 8, 8))._graph
    lines = {stage.name: origin.line for stage, origin in graph.origins.items()}
    assert lines["first"] != lines["second"]
