"""Takes a graph from Dynamo, and has AOTAutograd turn it into pure ATen operators.

For a graph that needs gradients, it gives a forward and a backward graph, which are compiled alike.
AOTAutograd's wrapper then writes back the inputs that the graph changes, and restores aliases.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node

from tensorsched.errors import Error
from tensorsched.frontends.jit import jit
from tensorsched.frontends.torch import report, training
from tensorsched.frontends.torch.arithmetic import write_as_formulas
from tensorsched.frontends.torch.composites import AsInEager
from tensorsched.frontends.torch.decompositions import decompositions
from tensorsched.frontends.torch.nodes import REPLACES, WEIGHT, example_of
from tensorsched.frontends.torch.partition import partitioned
from tensorsched.frontends.torch.rewrites import rewrite
from tensorsched.frontends.torch.tensors import is_dense, order_of
from tensorsched.frontends.torch.unused_rows import skip_unused_rows
from tensorsched.graph.compiled import Options

_OPTIONS = "log", "target", "passes"


class _Backend:
    __name__ = "tensorsched"

    def __call__(
        self,
        module: GraphModule,
        examples: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        checked = _checked(mode, options or {})
        skip_unused_rows(module)
        compiler = aot_autograd(
            inference_compiler=partial(_for_inference, checked),
            fw_compiler=partial(_for_training, checked),
            partition_fn=min_cut_rematerialization_partition,
            decompositions=decompositions(),
        )
        with AsInEager():
            return compiler(module, examples)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        report.forget()


backend = _Backend()


def _checked(mode: str | None, options: Mapping[str, Any]) -> Options:
    if mode is not None:
        raise Error(f"tensorsched has no mode {mode!r}. Leave it out; autotune.tune_model tunes.")
    for name in options:
        if name not in _OPTIONS:
            raise Error(f"tensorsched has no option {name!r}. It has: {', '.join(_OPTIONS)}.")
    checked: Options = jit(lambda: None, **options)._options
    return checked


def _for_training(options: Options, module: GraphModule, examples: Sequence[Any]) -> Any:
    """For the forward graph and the backward one. No weight is a constant, since each step
    changes it."""
    draw = training.give_a_key(module.graph)
    run = _compiled(options, module)
    return make_boxed_func(lambda *values: run(*values, *draw()))


def _for_inference(options: Options, module: GraphModule, examples: Sequence[Any]) -> Any:
    _mark_weights(module.graph.find_nodes(op="placeholder"))
    _mark_new_values(module.graph)
    return make_boxed_func(_compiled(options, module))


def _compiled(options: Options, module: GraphModule) -> Callable[..., Any]:
    for each in filter(lambda x: isinstance(x, GraphModule), module.modules()):
        rewrite(each.graph)
        write_as_formulas(each.graph)
        each.recompile()
    run: Callable[..., Any] = partitioned(module, options, {})
    return run


def _mark_weights(inputs: Sequence[Node]) -> None:
    """Parameters and the tensors of modules, but for those that the graph itself changes."""
    facts = TracingContext.get().fw_metadata
    changed = {n for n, each in enumerate(facts.input_info) if each.mutates_data}
    weights = set(facts.static_input_indices) - changed
    for n, node in enumerate(inputs):
        node.meta[WEIGHT] = n in weights


def _mark_new_values(graph: Graph) -> None:
    """A graph's first results are the new values of the inputs that it changes, such as caches.

    The wrapper copies each into its input, which costs nothing if they are the same tensor.
    """
    facts, inputs = TracingContext.get().fw_metadata, graph.find_nodes(op="placeholder")
    results = [] if facts.tokens else list(graph.output_node().args[0])
    if len(inputs) != len(facts.input_info):  # A subclass of Tensor stands for several.
        return
    for n, node in zip(facts.mutated_inp_runtime_indices, results, strict=False):
        old, new, changes = example_of(inputs[n]), example_of(node), facts.input_info[n]
        is_plain = old.is_cuda and is_dense(old) and not (old.is_neg() or changes.mutates_metadata)
        if is_plain and order_of(old) == order_of(new) and results.count(node) == 1:
            node.meta[REPLACES] = inputs[n].name
