"""Finds where a NaN came from, by running a graph's operators one by one with NumPy."""

from collections.abc import Sequence

import numpy as np

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import data_of
from tensorsched.ir.printer import quote
from tensorsched.language.arguments import CallSizes, size_sources
from tensorsched.language.elementwise import Values
from tensorsched.language.resizing import Resizer
from tensorsched.language.stages import Grid, compute_stage


def has_nan(values: Values) -> bool:
    return bool(np.any(values != values))


def source_of_nan(graph: Graph, arguments: Sequence[Values]) -> str:
    """Follow a NaN back from the outputs, so that one that was masked on the way is not blamed."""
    if graph.sizes:
        sources = size_sources(graph.inputs, graph.distinct_sizes)
        sizes = CallSizes(graph.inputs, sources, arguments).values
        graph = graph.resized(Resizer({size: sizes[size.name] for size in graph.sizes}))
    memory = data_of(graph.constants)
    memory.update(zip(graph.inputs, arguments, strict=True))
    for stage in graph.definitions:
        found = compute_stage(stage, Grid.over(stage.axes), memory)
        memory.update(zip(stage.outputs, found, strict=True))
    suspects = {array for array in graph.outputs if has_nan(memory[array])}
    culprit = None
    for stage in reversed(graph.definitions):
        if not suspects.isdisjoint(stage.outputs):
            with_nan = [array for array in stage.inputs if has_nan(memory[array])]
            suspects.update(with_nan)
            culprit = culprit if with_nan else stage
    for array in (*graph.inputs, *graph.constants):
        if array in suspects:
            return f"it is already in {quote(array.name)}"
    if culprit is None:
        return "no operator makes it when run alone, so it comes of rounding or of a pass"
    values = next(filter(has_nan, map(memory.__getitem__, culprit.outputs)))
    place = np.argwhere(values != values)[0].tolist()
    return f"the first operator to make it is {graph.label(culprit)}, at {place}"
