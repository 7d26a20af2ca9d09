"""Calling a model, what it is specialised on, and what it says when it cannot compile."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import autotune
import tensorsched as ts
from tensorsched.frontends.onnx import limits, table
from tests.frontends.onnx_models.helpers import Const, floats, parsed, single

X = floats(2, 3, 4)
PAIR = """g (float[n, 4] a, float[4] b) => (float[n, 4] sum, float product) {
    [first] sum = Add(a, b)
    [second] product = ReduceProd<keepdims = 0>(b)
}"""


def opened(*args, **options):
    return ts.from_onnx(parsed(*args, **options))


def traces(model):
    return len(model._entries.loaded())


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_softmax_means_what_its_opset_says(opset, share):
    ones = np.ones((2, 3, 4), "float32")
    for operand in (ones, Const(ones)):
        model, inputs = single("Softmax", opset, [operand])
        np.testing.assert_allclose(ts.from_onnx(model)(**inputs), ones * share, rtol=1e-6)


def test_gather_at_indices_from_the_call():
    indices = np.array([-1, -3, 0])
    model = ts.from_onnx(single("Gather", 13, [Const([1, 2, 3, 4, 5]), indices])[0])
    assert model(indices).tolist() == [5, 3, 1]
    with pytest.raises(IndexError):
        model(indices + 5)
    assert traces(model) == 1


@pytest.mark.parametrize("index", [4, -5])
def test_a_scatter_out_of_range(index):
    model, inputs = single("ScatterElements", 18, [floats(4), np.array([index]), floats(1)])
    with pytest.raises(IndexError):
        ts.from_onnx(model)(**inputs)


@pytest.mark.parametrize(
    ("dtype", "size", "k", "largest"),
    [
        ("float32", 1001, 3, 1),
        ("uint64", 70, 2, 0),
        ("int8", 4097, 4097, 1),
        ("int8", 300, 0, 1),
    ],
)
def test_the_top_of_a_long_axis(dtype, size, k, largest):
    """With many ties, and columns whose every element is as bad as the padding."""
    is_float = dtype.startswith("float")
    ends = (-np.inf, np.nan) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    levels = np.array([ends[0], *range(1, 100), *[np.inf] * is_float, ends[1]], dtype)
    order = np.random.default_rng(0).integers(len(levels), size=(size, 5))
    order[:, 0], order[:-1, 1], order[:-2, 2] = 0, len(levels) - 1, 0
    order[2:, 3] = len(levels) - 1
    proto, _ = single("TopK", 18, [levels[order], Const([k])], 2, axis=0, largest=largest)
    values, indices = ts.from_onnx(proto)(levels[order])
    wanted = np.argsort(-order if largest else order, 0, kind="stable")[:k]
    np.testing.assert_array_equal(indices, wanted, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(levels[order], wanted, 0))


def test_one_error_lists_all_that_is_unsupported():
    with pytest.raises(ts.Error) as caught:
        opened("""g (float[9] x, string[1] words) => (y) {
            [find] where = ImageDecoder(x)
            [split] z = TfIdfVectorizer(x)
            y = If(z) <
                then_branch = t () => (u) { [inner] u = own.Mystery(x) },
                else_branch = e () => (v) { [again] v = TfIdfVectorizer(x) }
            >
        }""")
    assert str(caught.value).splitlines()[1:-1] == [
        "  the type string is not supported: input 'words'",
        "  ImageDecoder (it decodes a file): node 'find'",
        "  TfIdfVectorizer (it works on text): node 'split', node 'y/again'",
        "  own.Mystery (not an operator of the standard): node 'y/inner'",
    ]


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("y = Add(x, x)", 6, "opset 6 is too old"),
        ("y = Add(x, x)", 999, "opset 999 is newer than the installed onnx"),
        ("y = Mish(x)", 12, "Mish .not defined in opset 12"),
        ("y = Softmax<colour = 1>(x)", 13, "Softmax .*'colour'"),
        ("y = Add(x, x, x)", 13, "Add .*too many"),
        ("y = Neg(x, x)", 13, "Neg .*too many"),
        ("y = com.microsoft.BeamSearch(x)", 13, "com.microsoft.BeamSearch .no translation"),
        ("y = Concat(x)", 13, "Concat .*'axis'"),
        ("y = Cast<to = 17>(x)", 19, "Cast .the type float8e4m3fn"),
        ("y = Relu(z)", 13, "node 'y' reads 'z', which is no input"),
        ("y = Softmax<axis = 5>(x)", 13, "Softmax node 'y': .*no such axis"),
        ("y = Relu(x) z = Add(y, w)", 13, "Add node 'z': .*do not broadcast"),
        ("y = Split<axis = 7>(x)", 13, r"Split node 'y' cannot take \(float32\[2, 3, 4\]\)"),
        ("y, m = BatchNormalization(x, w, w, w, w)", 9, "BatchNormalization node 'y'"),
    ],
)
def test_an_error_names_the_node(node, opset, message):
    with pytest.raises(ts.Error, match=message):
        opened(f"g (float[2, 3, 4] x) => (y) {{ {node} }}", opset, w=floats(3))(X)


def test_a_table_that_memory_cannot_hold():
    proto, inputs = single("Resize", 18, [X, None, None, Const([2, 3, 2**58])])
    with pytest.raises(ts.Error, match="Resize node 'y0' needs more memory"):
        ts.from_onnx(proto)(**inputs)


def test_calls_by_position_and_by_name():
    model, a, b = opened(PAIR), floats(5, 4), floats(4)
    assert [port[:3] for port in model.inputs] == [
        ("a", "float32", ("n", 4)),
        ("b", "float32", (4,)),
    ]
    assert [port.name for port in model.outputs] == ["sum", "product"]
    for total, product in (model(a, b), model(b=b, a=a), model(a, b=b.tolist())):
        np.testing.assert_array_equal(total, a + b, strict=True)
        assert isinstance(product, np.ndarray)
        assert product == pytest.approx(b.prod())
    assert traces(model) == 1
    assert model(floats(0, 4), b)[0].shape == (0, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, a, b: m(a), TypeError, r"also needs the inputs \['b'\]"),
        (lambda m, a, b: m(a, b, b), TypeError, "got 3 arguments"),
        (lambda m, a, b: m(a, b, a=a), TypeError, "'a' is given twice"),
        (lambda m, a, b: m(a, c=b), TypeError, r"'c' is not among \['a', 'b'\]"),
        (lambda m, a, b: m(a, None), TypeError, "'b' must be an array, got NoneType"),
        (lambda m, a, b: m(a, b.astype("f8")), TypeError, "'b' must be float32, got float64"),
        (lambda m, a, b: m(a, b[:1]), ValueError, r"'b' must have shape \(4,\), got \(1,\)"),
        (lambda m, a, b: m(b, b), ValueError, r"'a' must have shape \('n', 4\)"),
    ],
)
def test_a_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call(opened(PAIR), floats(5, 4), floats(4))


def test_a_named_dimension_with_two_sizes_is_warned_of():
    model = opened("g (float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }")
    with pytest.warns(RuntimeWarning, match="'n' is 1 in input 'b', and 4 in 'a'"):
        y = model(floats(4), floats(1))
    np.testing.assert_array_equal(y, np.concatenate([floats(4), floats(1)]))


def test_a_name_may_be_any_text():
    proto = parsed("g (float[100] self) => (y) { y = Neg(self) }")
    proto.graph.node[0].name = 'a"\n*/ b'
    model, x = ts.from_onnx(proto), floats(100)
    np.testing.assert_array_equal(model(self=x), -x)
    assert repr(proto.graph.node[0].name) in model.graph(x).source("graph")


def test_an_initializer_among_the_inputs_is_a_default():
    model = opened("g (float[4] w, float[4] x) => (y) { y = Mul(x, w) }", w=floats(4))
    np.testing.assert_array_equal(model(X[0, 0]), X[0, 0] * floats(4))
    np.testing.assert_array_equal(model(X[0, 0], w=X[1, 1]), X[0, 0] * X[1, 1])


def test_shape_arithmetic_leaves_no_operator():
    model = opened(
        """g (float[a, b, c] x) => (y) {
            shape = Shape(x)
            rows = Slice(shape, zero, two)
            count = ReduceProd(rows)
            half = Div(count, two)
            new = Concat<axis = 0>(half, rest)
            y = Reshape(x, new)
        }""",
        zero=np.array([0]),
        two=np.array([2]),
        rest=np.array([-1]),
    )
    np.testing.assert_array_equal(model(X), X.reshape(3, 8))
    assert len(model.graph(X)._traced.definitions) == 1


def test_a_large_mask_is_no_array():
    model = opened(
        """g (float[n, n] x) => (y) {
        shape = Shape(x)
        ones = ConstantOfShape<value = bool[1] {1}>(shape)
        mask = Trilu(ones)
        y = Where(mask, x, zero)
    }""",
        zero=np.zeros((), "float32"),
    )
    np.testing.assert_array_equal(model(x := floats(99, 99)), np.triu(x))
    assert not model.graph(x)._graph.constants


def test_only_an_input_that_decides_a_shape_is_specialised_on():
    model = opened("g (float[24] x, int64[2] shape) => (y) { y = Reshape(x, shape) }")
    for scale, shape in enumerate([(4, 6), (6, 4), (4, 6), (4, 6)]):
        x = floats(24) * scale
        np.testing.assert_array_equal(model(x, np.array(shape)), x.reshape(shape))
    assert traces(model) == 2


def test_an_axis_from_much_data_is_refused():
    model = opened("g (int64[100] x) => (y) { n = ReduceMin(x) [fill] y = Unsqueeze(x, n) }")
    with pytest.raises(ts.Error, match=r"Unsqueeze node 'fill'.*depends on the data in 'x'"):
        model(np.arange(100))


def test_a_branch_on_data_compiles_once():
    model = opened("""g (float[3] x) => (y) {
        low = ReduceMin(x)
        is_set = Cast<to = 9>(low)
        y = If(is_set) <
            then_branch = t () => (u) { u = Neg(x) }, else_branch = e () => (v) { v = Add(x, x) }
        >
    }""")
    assert [model(x).tolist() for x in ([1, 2, 3], [0, 2, 3])] == [[-1, -2, -3], [0, 4, 6]]
    assert traces(model) == 1


def test_the_steps_of_a_recurrence_share_their_kernels():
    def distinct_kernels(steps):
        weights = Const(floats(1, 128, 8)), Const(floats(1, 128, 32))
        proto, inputs = single("LSTM", 14, [floats(steps, 2, 8), *weights], hidden_size=32)
        (part,) = ts.from_onnx(proto).graph(**inputs)._parts
        return len({kernel.key(kernel.declared({})[0]) for kernel in part.kernels})

    assert distinct_kernels(6) == distinct_kernels(12)


def test_a_loop_that_never_ends():
    model = opened("""g (float x) => (y) {
        y = Loop("", "", x) <body = b (i, on, a) => (on, a) { }>
    }""")
    with pytest.raises(ts.Error, match=r"Loop node 'y'.*never ends"):
        model(1.0)


def test_a_models_own_functions():
    functions = """
        <domain: "own", opset_import: ["": 18]>
        Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
        <domain: "own", opset_import: ["": 18, "own": 1]>
        Twice <first> (x) => (y) { z = own.Leak<slope: float = @first>(x) y = own.Leak(z) }
    """
    model = opened(
        "g (float[2] x) => (y) { z = own.Twice<first = 0.25>(x) y = own.Twice(z) }", 18, functions
    )
    assert model([-32, 3]).tolist() == [-1, 3]


def test_a_function_that_calls_itself():
    function = '<domain: "own", opset_import: ["own": 1]> F (x) => (y) { y = own.F(x) }'
    with pytest.raises(ts.Error, match=f"nested more than {limits.NESTING} deep"):
        opened("g (float x) => (y) { y = own.F(x) }", 18, function)


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(limits, "NODES", 20)
    with pytest.raises(ts.Error, match="more than 20 nodes"):
        opened(f"g (float x) => (x) {{ {' '.join(f'y{n} = Neg(x)' for n in range(21))} }}")
    model = opened(
        'g (int64[1] n) => (y) { y = Loop(n, "", n)'
        "<body = b (i, on, a) => (on, z) { z = Concat<axis = 0>(a, n) }> }"
    )
    with pytest.raises(ts.Error, match="more than 20 nodes"):
        model([30])


def test_inside_a_jitted_function():
    model, b = opened(PAIR), floats(4)
    np.testing.assert_allclose(ts.jit(lambda a: model(a * 2, b)[0])(X[0]), X[0] * 2 + b, rtol=1e-6)


def test_a_profile_names_the_nodes():
    model = opened("g (float[9, 9] x) => (y) { [square] z = MatMul(x, x) [bend] y = Mish(z) }")
    report = str(autotune.profile(model, floats(9, 9)))
    assert "(square)" in report


def test_an_export_runs_the_same(tmp_path):
    model, a, b = opened(PAIR), floats(5, 4), floats(4)
    model.export(tmp_path, a, b=b)
    assert f"-> ({model.outputs[0].name}: " in repr(ts.load(tmp_path))
    np.testing.assert_array_equal(ts.load(tmp_path)(a, b)[0], a + b)


def test_the_model_does_not_follow_its_proto():
    proto = parsed("g (float[100] x) => (y) { y = Add(x, w) }", w=floats(100))
    model = ts.from_onnx(proto)
    proto.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.zeros(100, "f4"), "w"))
    proto.graph.node[0].CopyFrom(helper.make_node("Sub", ["x", "w"], ["y"]))
    np.testing.assert_array_equal(model(floats(100)), 2 * floats(100))


@pytest.mark.skipif(
    onnx.defs.onnx_opset_version() != limits.NEWEST_OPSET, reason="the page is of another opset"
)
def test_the_table_of_operators_is_current():
    page = Path(__file__).parents[3] / "docs" / "onnx-operators.md"
    assert page.read_text(encoding="utf-8") == table.page()


def test_the_missing_extra(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ts.Error, match=r"pip install 'tensorsched\[onnx\]'"):
        ts.from_onnx("model.onnx")
