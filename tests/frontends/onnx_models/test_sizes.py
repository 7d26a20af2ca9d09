"""A model's open dimensions become sizes, and its arithmetic on shapes follows them."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator

import tensorsched as ts

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# A decoder's step: the cache grows, and positions and a reshape come from `Shape`.
STEP = """
    <ir_version: 10, opset_import: ["": 18]>
    step (float[batch, new, 4] x, float[batch, old, 4] past)
        => (float[batch, new, 2, 2] y, float[batch, all, 4] present)
    <int64 one = {1}, int64[2] heads = {2, 2}>
    {
        present = Concat<axis = 1>(past, x)
        old_shape = Shape(past)
        all_shape = Shape(present)
        first = Gather(old_shape, one)
        end = Gather(all_shape, one)
        positions = Range(first, end, one)
        keys = Transpose<perm = [0, 2, 1]>(present)
        scores = MatMul(x, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, present)
        floats = Cast<to = 1>(positions)
        last = Constant<value_ints = [-1]>()
        column = Unsqueeze(floats, last)
        placed = Add(mixed, column)
        leading = Shape<end = 2>(x)
        shape = Concat<axis = 0>(leading, heads)
        y = Reshape(placed, shape)
    }
"""


@pytest.mark.parametrize(("dynamic", "most_graphs"), [(None, 2), (True, 1)])
def test_a_growing_cache_stops_compiling(dynamic, most_graphs):
    proto, rng = onnx.parser.parse_model(STEP), np.random.default_rng(0)
    model, reference = ts.from_onnx(proto, dynamic=dynamic), ReferenceEvaluator(proto)
    graphs = set()
    for prompt in 5, 1, 19:
        past = np.zeros((1, 0, 4), "float32")
        for new in prompt, 1, 1, 1:
            x = rng.standard_normal((1, new, 4), "float32")
            expected = reference.run(None, {"x": x, "past": past})
            y, past = model(x, past)
            assert_allclose(y, expected[0], atol=1e-5, strict=True)
            assert_allclose(past, expected[1], strict=True)
            graphs.update(model._entries.loaded())
    assert len(graphs) <= most_graphs


def test_a_warning_names_the_node_that_needs_a_number():
    model = ts.from_onnx(
        onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        total (float[2] start, float[steps, 2] x) => (float[2] y) {
            [cutter] rows = SplitToSequence(x)
            joined = ConcatFromSequence<axis = 0>(rows)
            sums = Einsum<equation = "ij->j">(joined)
            y = Add(start, sums)
        }
    """)
    )
    with pytest.warns(RuntimeWarning, match="cutter") as seen:
        totals = [model(np.zeros(2, "float32"), np.ones((n, 2), "float32"))[0] for n in (2, 3, 4)]
    assert totals == [2, 3, 4] and len(seen) == 1


def assert_one_trace_serves(text, shapes, **constants):
    """The code for sizes gives what the code for each shape gives."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 19]> {text}')
    for name, value in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    general, fixed = (ts.from_onnx(proto, dynamic=each) for each in (True, False))
    for shape in shapes:
        x = np.random.default_rng(shape).standard_normal(shape, "float32")
        assert_allclose(general(x), fixed(x), atol=1e-5, strict=True)
    assert len(general._entries.loaded()) == 1


def test_a_truncated_quotient_of_sizes_is_an_extent():
    text = """g (float[t] x) => (float[u] y) {
        t = Shape(x) less = Sub(t, five) end = Div(less, two) y = Slice(x, zero, end)
    }"""
    assert_one_trace_serves(text, [(7,), (10,), (13,)], five=[5], two=[2], zero=[0])


@pytest.mark.parametrize(
    ("mode", "coordinates", "scales"),
    [
        ("nearest", "asymmetric", (2, 3)),
        ("nearest", "align_corners", (2, 1)),
        ("nearest", "half_pixel", (0.7, 1.5)),
        ("linear", "pytorch_half_pixel", (0.7, 2)),
        ("cubic", "half_pixel_symmetric", (1.3, 0.5)),
    ],
)
def test_resizing_by_scales(mode, coordinates, scales):
    text = f"""g (float[h, w] x) => (float[a, b] y) {{
        y = Resize<mode = "{mode}", coordinate_transformation_mode = "{coordinates}">(x, "", by)
    }}"""
    # In float32, 0.7 times 10 is rounded up to 7.
    assert_one_trace_serves(text, [(10, 7), (2, 2), (31, 12)], by=np.float32(scales))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_to_sizes(mode):
    text = f"""g (float[n, h, w] x) => (float[a, b, c] y) {{
        old = Shape(x) scaled = Mul(old, times) new = Add(scaled, more)
        y = Resize<mode = "{mode}">(x, "", "", new)
    }}"""
    shapes = (2, 9, 4), (1, 1, 1), (3, 14, 21)
    assert_one_trace_serves(text, shapes, times=[1, 0, 2], more=[0, 6, 0])


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
def test_pools_that_round_up(pool):
    text = f"""g (float[1, 1, h, w] x) => (float[1, 1, a, b] y) {{
        y = {pool}<kernel_shape = [2, 2], strides = [2, 3], pads = [0, 1, 0, 1], ceil_mode = 1>(x)
    }}"""
    assert_one_trace_serves(text, [(1, 1, 8, 8), (1, 1, 9, 12), (1, 1, 3, 7)])


def test_pads_of_either_sign_and_repeats():
    text = """g (float[t] x) => (float[u] y) {
        t = Shape(x) rest = Mod(t, four) width = Sub(one, rest)
        pads = Concat<axis = 0>(one, width) padded = Pad(x, pads) y = Tile(padded, t)
    }"""
    assert_one_trace_serves(text, [(4,), (5,), (7,)], four=[4], one=[1])
