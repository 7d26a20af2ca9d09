"""Decides which arrays of one body, or of a whole function, share memory.

A reshape of a stored array is only an alias for it, so its kernel is dropped. An element-wise
kernel may write in place over an input that nothing reads later. With fusion switched off:

    a = x @ w                          matmul(x, w) -> buffer 1
    b = a.reshape(-1)                  no kernel: b is buffer 1
    c = exp(b)                         exp(buffer 1) -> buffer 2, which may overwrite buffer 1

An update may do the same, and a region with its inits. If a run of those ends in an output, all of
them work in that buffer. Constants are never overwritten, and nor are inputs, unless one is
*donated* to an output: an argument that the function changes, or a param of a region's body.

A reshape that is an output still needs a copy if its source is an input, a constant or another
output. Buffers get their offsets in the arena later, from their lifetimes.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorsched.graph.in_place import may_overwrite
from tensorsched.graph.kernels import FusedKernel
from tensorsched.ir.control import Region, Step
from tensorsched.ir.expr import Buffer


@dataclass(frozen=True, eq=False)
class ControlNode:
    """A step that is no kernel. An init that a body also reads stands twice in `reads`."""

    step: Step
    reads: Sequence[Buffer]
    outputs: Sequence[Buffer] = ()
    reshapes: None = None

    @property
    def is_update(self) -> bool:
        return isinstance(self.step, Region)


Node = FusedKernel | ControlNode


class Boundary(NamedTuple):
    """`names` has the array that each placeholder between two steps stands for. `inputs` are all
    arrays from outside, and `known` those that are computed at load time."""

    inputs: Set[Buffer]
    outputs: Sequence[Buffer]
    known: Set[Buffer]
    names: Mapping[Buffer, Buffer]


def _may_overwrite(node: Node, source: Any, output: Any, is_donated: bool = False) -> bool:
    if isinstance(node, FusedKernel):
        return may_overwrite(node, source, output, is_donated)
    return node.step.inits[node.outputs.index(output)] is source


class Sharing:
    """Which buffer each array is in, and which buffers take over the memory of others.

    `offers` are pairs of an output's position and an input that it may have, the best first.
    """

    def __init__(
        self,
        boundary: Boundary,
        nodes: Sequence[Node],
        offers: Sequence[tuple[int, Buffer]] = (),
        may_fault: Callable[[Node], bool] = lambda node: False,
    ) -> None:
        self._aliases = _aliases(boundary, nodes)
        self._owners: dict[Buffer, Buffer] = {}
        self.running = running = [node for node in nodes if not self._is_free(node)]
        self._writers = {self.buffer_of(x): n for n, k in enumerate(running) for x in k.outputs}
        self._last_readers = {self.buffer_of(x): n for n, k in enumerate(running) for x in k.reads}
        self._overwrites: dict[Buffer, Buffer] = {}
        outputs = [*map(self.buffer_of, boundary.outputs)]
        preserved = {*boundary.inputs, *outputs, *boundary.known}
        for n, node in enumerate(running):
            free = [x for x in self._dead_after(n) if self.buffer_of(x) not in preserved]
            for output in node.outputs:
                if source := next((x for x in free if _may_overwrite(node, x, output)), None):
                    self._overwrites[self.buffer_of(output)] = self.buffer_of(source)
                    free.remove(source)
        chains = {n: self._chain_to(x) for n, x in enumerate(outputs) if x in self._writers}
        updated = {n for n in chains if any(running[self._writers[x]].is_update for x in chains[n])}
        last_fault = max((n for n, node in enumerate(running) if may_fault(node)), default=-1)
        self.donated: dict[int, Buffer] = {}
        for n, given in offers:
            is_taken = n in self.donated or given in self.donated.values() or given in outputs
            # A call that raises leaves its arguments as they were, unless that would take a copy
            # of a whole array for a write to a part of it.
            is_safe = n in updated or self._writers.get(outputs[n], -1) > last_fault
            if n in chains and not is_taken and is_safe:
                self._donate(n, given, chains[n] if n in updated else chains[n][:1])
        for n, (output, *earlier) in chains.items():
            if n in updated:
                self._owners |= dict.fromkeys(earlier, output)
            elif self._overwrites.get(output) not in boundary.inputs:
                self._overwrites.pop(output, None)

    def buffer_of(self, array: Buffer) -> Buffer:
        buffer = self._aliases.get(array, array)
        return self._owners.get(buffer, buffer)

    def overwritten_by(self, node: Node) -> dict[Buffer, Buffer]:
        outputs = (self._aliases.get(x, x) for x in node.outputs)
        pairs = ((x, self._overwrites[x]) for x in outputs if x in self._overwrites)
        return {self.buffer_of(new): self.buffer_of(old) for new, old in pairs}

    def _is_free(self, node: Node) -> bool:
        source = node.reshapes
        return source is not None and self.buffer_of(source) is self.buffer_of(node.outputs[0])

    def _dead_after(self, position: int) -> list[Buffer]:
        """What a node is the last to read, and reads under one name only."""
        reads = self.running[position].reads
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

    def _donate(self, output: int, given: Buffer, chain: Sequence[Buffer]) -> None:
        """Let an output be made in an input's memory, if that is dead when its chain starts."""
        first = chain[-1]
        position = self._writers[first]
        node = self.running[position]
        if self._last_readers.get(given, -1) >= position:
            (written,) = (x for x in node.outputs if self._aliases.get(x, x) is first)
            names = (x for x in self._dead_after(position) if self._aliases.get(x, x) is given)
            if not any(_may_overwrite(node, x, written, True) for x in names):
                return
            self._overwrites[first] = given
        self.donated[output] = given


def _aliases(boundary: Boundary, nodes: Sequence[Node]) -> dict[Buffer, Buffer]:
    """For each array that shares its memory through a reshape or a name, the array that owns it."""
    aliases: dict[Buffer, Buffer] = {}
    outputs = {boundary.names.get(x, x) for x in boundary.outputs}
    for node in nodes:
        if node.reshapes is None:
            continue
        source, result = boundary.names.get(node.reshapes, node.reshapes), node.outputs[0]
        source = aliases.get(source, source)
        if result not in outputs:
            aliases[result] = source
        elif source not in {*outputs, *boundary.inputs} and node.reshapes not in boundary.known:
            # The output owns the memory, and the source's kernel writes straight into it.
            aliases = {
                array: result if owner is source else owner for array, owner in aliases.items()
            }
            aliases[source] = result
    return aliases | {name: aliases.get(x, x) for name, x in boundary.names.items()}
