"""Assigns buffers to the arguments of a graph's kernels, sharing memory where that is safe.

A reshape of a stored array is only an alias for it, so its kernel is dropped. An element-wise
kernel may write in place over an input that nothing reads later. With fusion switched off:

    a = x @ w                          matmul(x, w) -> buffer 1
    b = a.reshape(-1)                  no kernel: b is buffer 1
    c = exp(b)                         exp(buffer 1) -> buffer 2, which may overwrite buffer 1

The graph's inputs, outputs and constants are never overwritten. A reshape that is an output still
needs a copy if its source is an input, a constant or another output. Buffers get their offsets in
the arena later, from their lifetimes.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tensorsched.graph.ir import Graph
from tensorsched.graph.kernel_sizes import with_own_sizes
from tensorsched.graph.kernels import FusedKernel
from tensorsched.ir.expr import Buffer, Expr
from tensorsched.language.definition import Computation


class KernelCall(NamedTuple):
    """One call of a kernel, and its buffers. Calls with equal keys can share their code."""

    key: Hashable
    computation: Computation
    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: list[Buffer]
    overwrites: dict[Buffer, Buffer]  # outputs that may take the memory of an input
    runs_at_load: bool
    sizes: list[Expr]  # the value of each of the kernel's sizes, in terms of the graph's


def kernel_calls(graph: Graph, kernels: Sequence[FusedKernel]) -> list[KernelCall]:
    """A call for each kernel that has work to do, in order."""
    aliases, running = _aliases(graph, kernels), without_free_reshapes(graph, kernels)
    last_reader = {
        aliases.get(array, array): kernel for kernel in running for array in kernel.reads
    }
    external = {*graph.inputs, *graph.outputs, *graph.constants}
    preserved = external | graph.known
    calls = []
    for kernel in running:
        computation, arrays = kernel.declared({})
        computation, sizes = with_own_sizes(computation)
        buffers = [aliases.get(array, array) for array in kernel.reads]
        dead_after = [
            array
            for array, buffer in zip(kernel.reads, buffers, strict=True)
            if last_reader[buffer] is kernel
            and buffer not in preserved
            and buffers.count(buffer) == 1
        ]
        overwrites = {
            aliases.get(new, new): aliases.get(old, old)
            for new, old in kernel.overwrites(dead_after).items()
            if aliases.get(new, new) not in external
        }
        arguments = [aliases.get(array, array) for array in arrays]
        first, last = len(computation.inputs), len(arrays) - len(computation.outputs)
        passed = arguments[:first], arguments[last:], arguments[first:last]
        calls.append(
            KernelCall(
                kernel.key(computation),
                computation,
                *passed,
                overwrites,
                kernel.runs_at_load,
                sizes,
            )
        )
    return calls


def _aliases(graph: Graph, kernels: Sequence[FusedKernel]) -> dict[Buffer, Buffer]:
    """For each array that shares its memory through a reshape, the array that owns it."""
    aliases: dict[Buffer, Buffer] = {}
    outputs = set(graph.outputs)
    for kernel in kernels:
        if kernel.reshapes is None:
            continue
        source, result = aliases.get(kernel.reshapes, kernel.reshapes), kernel.outputs[0]
        if result not in outputs:
            aliases[result] = source
        elif source not in {*outputs, *graph.inputs} and kernel.reshapes not in graph.known:
            # The output owns the memory, and the source's kernel writes straight into it.
            aliases = {
                array: result if owner is source else owner for array, owner in aliases.items()
            }
            aliases[source] = result
    return aliases


def without_free_reshapes(graph: Graph, kernels: Sequence[FusedKernel]) -> list[FusedKernel]:
    """The kernels, except for the reshapes that are aliases of their sources."""
    aliases = _aliases(graph, kernels)

    def is_free(source: Buffer | None, result: Buffer) -> bool:
        return source is not None and aliases.get(source, source) is aliases.get(result, result)

    return [kernel for kernel in kernels if not is_free(kernel.reshapes, kernel.outputs[0])]
