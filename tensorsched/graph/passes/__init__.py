"""Passes over a graph: one a file, in the order that `PASSES` lists."""

from collections.abc import Callable, Mapping
from functools import partial

from tensorsched.errors import ComputeError, Error
from tensorsched.graph.ir import Graph, verify
from tensorsched.graph.passes.algebra import simplify
from tensorsched.graph.passes.attention import divide_late
from tensorsched.graph.passes.batch_norm import fold_batch_norm
from tensorsched.graph.passes.custom import UserPass, run_user_pass
from tensorsched.graph.passes.folding import fold_constants
from tensorsched.graph.passes.groups import split_groups
from tensorsched.graph.passes.integer_products import use_integer_products
from tensorsched.graph.passes.layout import choose_layouts
from tensorsched.graph.passes.narrowing import narrow_weights
from tensorsched.graph.passes.precision import mix_precision, use_tf32
from tensorsched.graph.passes.quantization import round_activations, round_weights
from tensorsched.graph.passes.redundancy import drop_dead_results, share_subexpressions
from tensorsched.graph.passes.requantize import fold_scales
from tensorsched.graph.passes.scatters import add_in_place
from tensorsched.graph.passes.short_windows import fill_windows
from tensorsched.graph.passes.siblings import merge_reductions
from tensorsched.graph.passes.sparsity import skip_zero_weights
from tensorsched.graph.passes.winograd import use_winograd

Pass = Callable[[Graph], Graph]
Switches = Mapping[str, bool | UserPass]

FUSION, LAYOUT = "fusion", "layout"
PASSES: dict[str, Pass] = {
    "integer_products": use_integer_products,  # Folding would turn small weights into floats.
    "requantize": fold_scales,
    "constant_folding": fold_constants,
    "simplify": simplify,
    "common_subexpressions": share_subexpressions,
    "dead_code": drop_dead_results,
    "batch_norm": fold_batch_norm,
    "attention": divide_late,
    "sparse_weights": skip_zero_weights,
    "int8_activations": round_activations,
    "int8_weights": partial(round_weights, bits=8),
    "int4_weights": partial(round_weights, bits=4),
    "scatters": add_in_place,
    LAYOUT: choose_layouts,
    "groups": split_groups,
    "short_windows": fill_windows,
    "winograd": use_winograd,
    "mixed_precision": mix_precision,
    "tf32": use_tf32,
    "narrow_weights": narrow_weights,
    FUSION: merge_reductions,  # The rest of fusion is in `graph/fusion.py`.
}
# These change a result by more than the order of its sums would, so they run only on request.
INEXACT = {"mixed_precision", "tf32", "winograd", "sparse_weights"}
INEXACT |= {"int8_activations", "int8_weights", "int4_weights"}


def chosen(switches: Switches | None) -> dict[str, Pass]:
    """The passes to run. A user's own come first, so they see the operators as written."""
    switches = {} if switches is None else switches
    if not isinstance(switches, Mapping):
        raise Error(f'passes is {switches!r}. Give a dict, such as {{"fusion": False}}.')
    own: dict[str, Pass] = {}
    for name, switch in switches.items():
        if callable(switch) and name not in PASSES:
            own[name] = partial(run_user_pass, switch)
        elif name not in PASSES or not isinstance(switch, bool):
            raise Error(
                f"passes has {name!r}: {switch!r}. Give a function under a name of your own, or "
                f"True or False for any of: {', '.join(PASSES)}."
            )
    wanted = [name for name in PASSES if switches.get(name, name not in INEXACT)]
    passes = own | {name: PASSES[name] for name in wanted}
    if "int4_weights" in passes and "int8_weights" in passes:
        raise Error("the passes int8_weights and int4_weights exclude each other. Choose one.")
    if "int4_weights" in passes and "int8_activations" in passes:
        passes["int8_activations"] = partial(round_activations, weight_bits=4)
    return passes


def optimized(
    graph: Graph, passes: Mapping[str, Pass], observe: Callable[[str, Graph], None]
) -> Graph:
    """`observe` sees the graph after each pass."""
    for name, change in passes.items():
        try:
            before, graph = graph, change(graph)
            if graph is not before:
                verify(graph)
        except ComputeError as error:
            raise ComputeError(f"in the pass {name!r}: {error}") from error
        observe(name, graph)
    return graph
