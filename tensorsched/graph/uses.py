"""Which memory each kernel of a graph reads and writes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import FusedKernel
from tensorsched.ir.expr import Buffer
from tensorsched.language.definition import Computation


class Use(NamedTuple):
    """One run of a kernel. Those with equal keys can share their code."""

    key: Hashable
    computation: Computation
    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: list[Buffer]
    overwrites: dict[Buffer, Buffer]  # outputs that may take the memory of an input
    runs_at_load: bool


def uses_of(graph: Graph, kernels: Sequence[FusedKernel]) -> list[Use]:
    """One for each kernel that needs work, in order."""
    homes, running = _shared_memory(graph, kernels), needing_work(graph, kernels)
    last_reader = {homes.get(array, array): kernel for kernel in running for array in kernel.reads}
    given = {*graph.inputs, *graph.outputs, *graph.constants}
    fixed = given | graph.known
    uses = []
    for kernel in running:
        computation, arrays = kernel.declared({})
        places = [homes.get(array, array) for array in kernel.reads]
        dying = [
            array
            for array, place in zip(kernel.reads, places, strict=True)
            if last_reader[place] is kernel and place not in fixed and places.count(place) == 1
        ]
        overwrites = {
            homes.get(new, new): homes.get(old, old)
            for new, old in kernel.overwrites(dying).items()
            if homes.get(new, new) not in given
        }
        actual = [homes.get(array, array) for array in arrays]
        first, last = len(computation.inputs), len(arrays) - len(computation.outputs)
        passed = actual[:first], actual[last:], actual[first:last]
        uses.append(
            Use(kernel.key(computation), computation, *passed, overwrites, kernel.runs_at_load)
        )
    return uses


def _shared_memory(graph: Graph, kernels: Sequence[FusedKernel]) -> dict[Buffer, Buffer]:
    """Arrays that are another's bytes in a new shape, and so need no memory and no copy."""
    homes: dict[Buffer, Buffer] = {}
    outputs = set(graph.outputs)
    for kernel in kernels:
        if kernel.reshapes is None:
            continue
        source, result = homes.get(kernel.reshapes, kernel.reshapes), kernel.outputs[0]
        if result not in outputs:
            homes[result] = source
        elif source not in {*outputs, *graph.inputs} and kernel.reshapes not in graph.known:
            # Whoever makes the source writes it straight to the output.
            homes = {array: result if home is source else home for array, home in homes.items()}
            homes[source] = result
    return homes


def needing_work(graph: Graph, kernels: Sequence[FusedKernel]) -> list[FusedKernel]:
    """All but the reshapes that share their source's memory."""
    homes = _shared_memory(graph, kernels)

    def is_free(source: Buffer | None, result: Buffer) -> bool:
        return source is not None and homes.get(source, source) is homes.get(result, result)

    return [kernel for kernel in kernels if not is_free(kernel.reshapes, kernel.outputs[0])]
