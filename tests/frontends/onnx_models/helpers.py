"""Small models for the tests."""

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

import tensorsched as ts
from tensorsched.graph.flow import Flow
from tensorsched.language.tensor import Tensor


def parsed(graph, opset=18, functions="", **weights):
    """From ONNX's text form of a graph."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{graph}\n{functions}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def floats(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


class Const:
    """An operand that the model holds."""

    def __init__(self, value, dtype=None):
        self.array = np.array(value, dtype)


def single(operator, opset, operands, results=1, /, **attributes):
    """A model of one node, and its inputs by name. An operand may be None.

    `results` is a number of outputs, or the positions of those that the node has.
    """
    domain, _, operator = operator.rpartition(".")
    names = ["" if each is None else f"x{n}" for n, each in enumerate(operands)]
    pairs = list(zip(names, operands, strict=True))
    inputs = {name: x for name, x in pairs if isinstance(x, np.ndarray)}
    wanted = range(results) if isinstance(results, int) else results
    outputs = [f"y{n}" if n in wanted else "" for n in range(max(wanted) + 1)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, domain=domain, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        list(map(helper.make_empty_tensor_value_info, filter(None, outputs))),
        [numpy_helper.from_array(x.array, name) for name, x in pairs if isinstance(x, Const)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), inputs


def evaluated(model, **inputs):
    """The outputs by the reference evaluator, which costs far less than compiling, if it can."""
    compiled, arrays = model._prepared((), inputs)
    if isinstance(graph := compiled._graph, Flow):
        return compiled._run(*arrays)
    return ts.evaluate([*map(Tensor, graph.inputs)], [*map(Tensor, graph.outputs)])(*arrays)
