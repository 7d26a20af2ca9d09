"""What a graph goes through for a GPU alone, after the usual passes and placement."""

from collections.abc import Container

from tensorsched.graph.gpu.attention import divide_after_the_product
from tensorsched.graph.gpu.checks import drop_needless_checks
from tensorsched.graph.gpu.operands import compute_before_views, lay_out_filters
from tensorsched.graph.gpu.scans import split_scans
from tensorsched.graph.gpu.updates import choose_scatters
from tensorsched.graph.ir import Graph
from tensorsched.graph.passes import FUSION, LAYOUT


def for_a_gpu(graph: Graph, passes: Container[str]) -> Graph:
    """Switching a usual pass off also switches off the step here that continues its work."""
    steps = [
        (drop_needless_checks, True),
        (choose_scatters, True),
        (split_scans, True),
        (divide_after_the_product, "attention" in passes),
        (compute_before_views, FUSION in passes),
        (lay_out_filters, LAYOUT in passes),
    ]
    for step, is_on in steps:
        graph = step(graph) if is_on else graph
    return graph
