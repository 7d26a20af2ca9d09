"""Assigns buffers to the arguments of a graph's kernels, sharing memory where that is safe.

A reshape of a stored array is only an alias for it, so its kernel is dropped. An element-wise
kernel may write in place over an input that nothing reads later. With fusion switched off:

    a = x @ w                          matmul(x, w) -> buffer 1
    b = a.reshape(-1)                  no kernel: b is buffer 1
    c = exp(b)                         exp(buffer 1) -> buffer 2, which may overwrite buffer 1

An update may do the same. If a run of updates ends in an output, all of them work in that buffer.
Constants are never overwritten, and nor are inputs. But where an output is the new value of an
argument that the function changes, a call may *donate* that argument: it passes the same memory for
both. The code is right with or without that.

A reshape that is an output still needs a copy if its source is an input, a constant or another
output. Buffers get their offsets in the arena later, from their lifetimes.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorsched.graph.in_place import may_overwrite
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernel_sizes import with_own_sizes
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.structure import can_fault
from tensorsched.ir.expr import Buffer, Expr
from tensorsched.language.definition import Array, Computation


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


def kernel_calls(
    graph: Graph, kernels: Sequence[FusedKernel], changed: Sequence[int] = ()
) -> list[KernelCall]:
    """A call for each kernel that has work to do, in order.

    The graph's first outputs are the new values of the inputs at the positions `changed`.
    """
    running, aliases = without_free_reshapes(graph, kernels), _aliases(graph, kernels)
    memory = _Memory(graph, running, aliases, changed)
    calls = []
    for kernel in running:
        computation, arrays = kernel.declared({})
        computation, sizes = with_own_sizes(computation)
        arguments = [*map(memory.buffer_of, arrays)]
        first, last = len(computation.inputs), len(arrays) - len(computation.outputs)
        passed = arguments[:first], arguments[last:], arguments[first:last]
        key, overwrites = kernel.key(computation), memory.overwritten_by(kernel)
        calls.append(KernelCall(key, computation, *passed, overwrites, kernel.runs_at_load, sizes))
    return calls


def donors(graph: Graph, kernels: Sequence[FusedKernel], changed: Sequence[int]) -> list[int]:
    """For each output, the position of the input whose own memory a call may pass for it, or -1."""
    running = without_free_reshapes(graph, kernels)
    donated = _Memory(graph, running, _aliases(graph, kernels), changed).donated
    return [changed[n] if output in donated else -1 for n, output in enumerate(graph.outputs)]


class _Memory:
    """Which buffer each array is in, and which buffers take over the memory of others."""

    def __init__(
        self,
        graph: Graph,
        running: Sequence[FusedKernel],
        aliases: Mapping[Buffer, Buffer],
        changed: Sequence[int],
    ) -> None:
        self._aliases, self._running = aliases, running
        self._owners: dict[Buffer, Buffer] = {}
        self._writers = {self.buffer_of(x): n for n, k in enumerate(running) for x in k.outputs}
        self._last_readers = {self.buffer_of(x): n for n, k in enumerate(running) for x in k.reads}
        self._overwrites: dict[Buffer, Buffer] = {}
        preserved = {*graph.inputs, *graph.outputs, *graph.constants, *graph.known}
        for n, kernel in enumerate(running):
            free = [x for x in self._dead_after(n) if self.buffer_of(x) not in preserved]
            for output in kernel.outputs:
                if source := next((x for x in free if may_overwrite(kernel, x, output)), None):
                    self._overwrites[self.buffer_of(output)] = self.buffer_of(source)
                    free.remove(source)
        self.donated: set[Buffer] = set()
        may_fault = any(map(can_fault, graph.definitions))
        for n, output in enumerate(graph.outputs):
            chain = self._chain_to(output)
            has_update = any(running[self._writers[x]].is_update for x in chain)
            # A call that raises leaves its arguments as they were, unless that would take a copy
            # of a whole array for a write to a part of it.
            if n < len(changed) and (has_update or not may_fault):
                self._donate(graph.inputs[changed[n]], chain if has_update else chain[:1])
            if has_update:
                self._owners |= dict.fromkeys(chain[1:], output)
            elif output not in self.donated or self._overwrites.get(output) not in graph.inputs:
                self._overwrites.pop(output, None)

    def buffer_of(self, array: Buffer) -> Buffer:
        buffer = self._aliases.get(array, array)
        return self._owners.get(buffer, buffer)

    def overwritten_by(self, kernel: FusedKernel) -> dict[Buffer, Buffer]:
        outputs = (self._aliases.get(x, x) for x in kernel.outputs)
        pairs = ((x, self._overwrites[x]) for x in outputs if x in self._overwrites)
        return {self.buffer_of(new): self.buffer_of(old) for new, old in pairs}

    def _dead_after(self, position: int) -> list[Array]:
        """What a kernel is the last to read, and reads under one name only."""
        reads = self._running[position].reads
        buffers = Counter(self._aliases.get(x, x) for x in reads)
        return [
            x
            for x in reads
            if self._last_readers[buffer := self._aliases.get(x, x)] == position
            and buffers[buffer] == 1
        ]

    def _chain_to(self, output: Buffer) -> list[Buffer]:
        """The output, the buffer that it could overwrite, the one before that, and so on."""
        chain = [output]
        while chain[-1] in self._overwrites:
            chain.append(self._overwrites[chain[-1]])
        return chain

    def _donate(self, given: Array, chain: Sequence[Buffer]) -> None:
        """Let an output be made in an input's memory, if that is dead when its chain starts."""
        first = chain[-1]
        position = self._writers[first]
        kernel = self._running[position]
        if self._last_readers.get(given, -1) >= position:
            (written,) = (x for x in kernel.outputs if self._aliases.get(x, x) is first)
            names = (x for x in self._dead_after(position) if self._aliases.get(x, x) is given)
            if not any(may_overwrite(kernel, x, written) for x in names):
                return
            self._overwrites[first] = given
        self.donated.add(chain[0])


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
