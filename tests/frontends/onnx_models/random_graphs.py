"""Runs random graphs on flat, huge, tiny and equal values, here and in ONNX Runtime.

    python -m tests.frontends.onnx_models.random_graphs --count 1000

Where the two disagree, the judge is the onnx package's evaluator on the same graph in float64.
It runs several more times with rounding errors put in, which shows how far a right answer may lie
from its own. An element is wrong if ours is beyond that and ONNX Runtime's is not.
"""

import argparse
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tensorsched as ts
from tests.frontends.onnx_models.random_steps import FLOATS, INTEGERS, STEPS

OPSET = 23
MOST_ELEMENTS = 20_000
# Each rounding error that is put in is up to this many units in the last place.
ULPS = 4
# Pairs of runs with opposite errors, and the multiple of their spread that is allowed.
NOISY_PAIRS, MARGIN = 3, 8
AGREES, NEARER, UNDECIDED = "agrees", "only ONNX Runtime is off", "rounding or overflow decides"
SKIPPED, WRONG = "ONNX Runtime cannot run it", "wrong"


def values(rng, shape, dtype):
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        pools = [[info.min, info.max, info.max - 1, 0, 1], [7], np.arange(max(info.min, -9), 10)]
        return rng.choice(np.array(pools[rng.integers(3)], dtype), shape)
    noise, is_half = rng.standard_normal(shape), dtype == "float16"
    kinds = [
        noise,
        noise,
        np.full(shape, rng.choice([3.3, 0.3, -200.7, 0])),  # flat
        noise + (500 if is_half else rng.choice([1e4, 1e6])),  # a large mean
        noise * (300 if is_half else rng.choice([100, 1e15, 1e30])),  # huge
        noise * (1e-4 if is_half else rng.choice([1e-8, 1e-25])),  # tiny
        noise.round() * 0.3,  # many equal
        np.where(np.arange(noise.size).reshape(shape) == 0, 3e4, noise),  # an outlier comes first
    ]
    return np.asarray(kinds[rng.integers(len(kinds))]).astype(dtype)


def in_float64(array):
    return array.astype("float64") if array.dtype.kind == "f" else array


class RandomGraph:
    """`exact` has each value in float64, and `types` the type that it has in the model."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.inputs, self.constants, self.exact, self.types = {}, {}, {}, {}
        self.steps, self._nodes = [], []
        shape = [self.pick([1, 2, 3, 6]) for _ in range(rng.integers(4))]
        shape.append(self.pick([2, 5, 16, 37, 384 if len(shape) < 2 else 8]))
        dtype = self.pick([*FLOATS * 5, *INTEGERS])
        self.results = [self._given(self.inputs, values(rng, shape, dtype))]
        for _ in range(rng.integers(1, 8)):
            self._add_step(self.pick(self.results[-1:] * 8 + self.results))
        read = {name for _, nodes in self.steps for node, _ in nodes for name in node.input}
        self.outputs = [x for x in self.results[1:] if x not in read or rng.random() < 0.2]

    def _add_step(self, x):
        fitting = [
            s for s in STEPS if self.type(x) in s.types and len(self.shape(x)) >= s.least_rank
        ]
        step, self._nodes = self.pick(fitting), []
        result = step.add(self, x)
        if self.exact[result].size <= MOST_ELEMENTS:
            self.steps.append((step, self._nodes))
            self.results.append(result)

    def _given(self, where, array):
        name = f"v{len(self.types)}"
        where[name], self.exact[name], self.types[name] = array, in_float64(array), array.dtype.name
        return name

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def type(self, x):
        return self.types[x]

    def shape(self, x):
        return self.exact[x].shape

    def axis(self, x):
        return self.pick([*range(len(self.shape(x))), -1])

    def axes(self, x):
        return sorted({self.axis(x) % len(self.shape(x)) for _ in range(2)})

    def constant(self, value, dtype="int64"):
        return self._given(self.constants, np.array(value, dtype))

    def weights(self, x, shape):
        is_plain = self.type(x) in FLOATS and self.rng.random() < 0.7
        array = (
            self.rng.standard_normal(shape) if is_plain else values(self.rng, shape, self.type(x))
        )
        return self.constant(array, self.type(x))

    def partner(self, x):
        """An earlier value, which may be `x` itself, or a new one that broadcasts to its shape."""
        if self.rng.random() < 0.5:
            like = self.type(x), self.shape(x)
            return self.pick(
                [y for y in self.results if (self.type(y), self.shape(y)) == like] or [x]
            )
        shape = self.shape(x)[self.rng.integers(len(self.shape(x)) + 1) :]
        array = np.asarray(values(self.rng, shape, self.type(x)))
        return self._given(self.pick([self.inputs, self.constants]), array)

    def node(self, operator, *inputs, **attributes):
        name = f"v{len(self.types)}"
        node = helper.make_node(operator, inputs, [name], **attributes)
        judge = _judge(node, self.exact)
        found = judge(self.exact)
        is_float = found.dtype.kind == "f" and operator != "Cast"
        self.types[name] = self.type(inputs[operator == "Where"]) if is_float else found.dtype.name
        self.exact[name] = in_float64(found)
        self._nodes.append((node, judge))
        return name

    def model(self):
        nodes = [node for _, nodes in self.steps for node, _ in nodes]
        inputs = [_declared(name, self.types[name], self.shape(name)) for name in self.inputs]
        outputs = [_declared(name, self.types[name], self.shape(name)) for name in self.outputs]
        constants = [numpy_helper.from_array(x, name) for name, x in self.constants.items()]
        graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)]
        )

    def with_rounding(self, seed, sign):
        """The outputs in float64, with random rounding errors and the range of float32."""
        rng, found = np.random.default_rng(seed), dict(self.exact)

        def perturbed(name, noise):
            if self.types[name] not in FLOATS:
                return found[name]
            y = found[name] * (1 + sign * ULPS * float(np.finfo(self.types[name]).eps) * noise)
            return np.where(abs(y) > 3.4e38, y * np.inf, np.where(abs(y) < 1e-38, 0, y))

        for step, nodes in self.steps:
            for node, judge in nodes:
                terms = node.input[: 1 if node.op_type == "Resize" else None]
                noisy = {
                    name: perturbed(name, rng.uniform(-1, 1, self.shape(name)))
                    for name in terms
                    if name and step.rounding == "terms"
                }
                found[result := node.output[0]] = in_float64(judge(found | noisy))
            if step.rounding != "none":  # Equal values get equal errors, so flat rows stay flat.
                hashed = np.sin(np.frexp(found[result])[0] * rng.uniform(1e9, 2e9))
                found[result] = perturbed(result, np.nan_to_num(hashed))
        return [found[name] for name in self.outputs]


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def _judge(node, known):
    """A function from all values by name to the node's result."""
    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        return lambda given: _row_norm(node, *(given[name] for name in node.input))
    names = [name for name in dict.fromkeys(node.input) if name]
    own = onnx.NodeProto.FromString(node.SerializeToString())
    if node.op_type == "GroupNormalization":
        own.attribute.append(helper.make_attribute("stash_type", onnx.TensorProto.DOUBLE))
    inputs = [_declared(name, known[name].dtype, known[name].shape) for name in names]
    outputs = [helper.make_empty_tensor_value_info(node.output[0])]
    evaluator = ReferenceEvaluator(helper.make_graph([own], "one", inputs, outputs), {"": OPSET})
    return lambda given: np.asarray(evaluator.run(None, {x: given[x] for x in names})[0])


def _row_norm(node, x, scale):
    """The evaluator computes these in float32, whatever it is given."""
    axes = tuple(range(helper.get_node_attr_value(node, "axis") % x.ndim, x.ndim))
    x = x - x.mean(axes, keepdims=True) if node.op_type == "LayerNormalization" else x
    padded = (x * x).mean(axes, keepdims=True) + helper.get_node_attr_value(node, "epsilon")
    return x / np.sqrt(padded) * scale


def from_runtime(model, inputs):
    """None if it lacks a kernel for a node, or fails to optimise or expand the graph."""
    onnx.checker.check_model(model)
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except (errors.NotImplemented, errors.InvalidArgument, errors.Fail):
        return None
    return session.run(None, inputs)


def _is_near(a, b, slack=0):
    """Element by element, to a few units in the last place of the type of `a`."""
    if a.dtype.kind != "f":
        return (a == b) | (slack > 0)
    info, b = np.finfo(a.dtype), b.astype(a.dtype)
    ulps = 4 if a.dtype == "float16" else 64
    allowed = ulps * float(info.eps) * abs(in_float64(b)) + float(info.tiny) + slack
    is_close = np.isfinite(b) & (abs(in_float64(a) - b) <= allowed)
    return is_close | (a == b) | (np.isnan(a) & np.isnan(b)) | (slack == np.inf)


def _slack(exact, noisy):
    """How far rounding may move each element."""
    same = [(x == exact) | ((x != x) & (exact != exact)) for x in noisy]
    moves = [
        np.where(s, 0, abs(x.astype("float64") - exact)) for s, x in zip(same, noisy, strict=True)
    ]
    slack = MARGIN * np.nan_to_num(np.max(moves, 0), nan=np.inf, posinf=np.inf)
    # An element that is small beside the others is held only to their accuracy.
    largest = abs(exact[np.isfinite(exact)]).max(initial=0) if exact.dtype.kind == "f" else 0
    return slack + 1e-6 * largest


def verdict(seed, target="cpu"):
    """One of the names above, and for a wrong answer what is needed to see why."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        graph = RandomGraph(seed)
        model = graph.model()
        if not graph.outputs or (theirs := from_runtime(model, graph.inputs)) is None:
            return SKIPPED, ""
        ours = ts.from_onnx(model, target=target, log=False)(**graph.inputs)
        ours = ours if isinstance(ours, tuple) else (ours,)
        if [(x.dtype, x.shape) for x in ours] != [(x.dtype, x.shape) for x in theirs]:
            return WRONG, f"{onnx.printer.to_text(model.graph)}\nthe types or shapes differ"
        if all(_is_near(a, b).all() for a, b in zip(ours, theirs, strict=True)):
            return AGREES, ""
        return _judged(graph, ours, theirs)


def _judged(graph, ours, theirs):
    runs = [graph.with_rounding(n, sign) for n in range(NOISY_PAIRS) for sign in (1, -1)]
    found = set()
    for name, a, b, *noisy in zip(graph.outputs, ours, theirs, *runs, strict=True):
        exact = graph.exact[name]
        slack, differs = _slack(exact, noisy), ~_is_near(a, b)
        is_ours_off, is_theirs_off = (differs & ~_is_near(x, exact, slack) for x in (a, b))
        if (is_wrong := is_ours_off & ~is_theirs_off).any():
            nodes = (onnx.printer.to_text(node) for _, step in graph.steps for node, _ in step)
            shown = (f"{x[is_wrong][:4]}" for x in (a, b, exact))
            numbers = "{} is {}, in ONNX Runtime {}, and in float64 {}".format(name, *shown)
            return WRONG, "\n".join([*nodes, numbers])
        found |= {UNDECIDED} if is_ours_off.any() else {NEARER} if is_theirs_off.any() else set()
    return UNDECIDED if UNDECIDED in found else NEARER if found else AGREES, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000, help="the number of graphs")
    parser.add_argument("--seed", type=int, default=0, help="the first graph's seed")
    parser.add_argument("--target", default="cpu")
    arguments, counts = parser.parse_args(), Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        try:
            outcome, details = verdict(seed, arguments.target)
        except ts.Error as error:
            outcome, details = WRONG, f"it is refused: {error}"
        counts[outcome] += 1
        if outcome == WRONG:
            print(f"--seed {seed}\n{details}\n", flush=True)
    for outcome in (AGREES, NEARER, UNDECIDED, SKIPPED, WRONG):
        print(f"{counts[outcome]:7,} {outcome}")
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
