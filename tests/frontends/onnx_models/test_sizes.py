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
            [adder] y = Scan<num_scan_inputs = 1, body = add (a, b) => (c) { c = Add(a, b) }>(
                start, x
            )
        }
    """)
    )
    with pytest.warns(RuntimeWarning, match="adder") as seen:
        totals = [model(np.zeros(2, "float32"), np.ones((n, 2), "float32"))[0] for n in (2, 3, 4)]
    assert totals == [2, 3, 4] and len(seen) == 1
