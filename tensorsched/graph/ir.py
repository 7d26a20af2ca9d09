"""A graph is a computation whose stages, its operators, know where they came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorsched.caching import cached_property
from tensorsched.errors import ComputeError
from tensorsched.graph.devices import ANYWHERE, DeviceSpec
from tensorsched.graph.structure import redirected
from tensorsched.ir.expr import Buffer, Expr, Read
from tensorsched.ir.printer import format_buffer, format_exprs, quote
from tensorsched.ir.walk import reads_in, rewrite
from tensorsched.language.definition import Array, Computation, Definition
from tensorsched.language.resizing import Resizer
from tensorsched.language.tensor import Tensor, output_arrays
from tensorsched.lowering.setup import may_run_at_load


@dataclass(frozen=True)
class Origin:
    """The user's line that declared an operator, and the device that was asked for there.

    A trace with control flow is cut into straight stretches, and `stretch` numbers the operator's.
    """

    line: str = ""
    device: DeviceSpec = ANYWHERE
    stretch: int = 0


# A rewrite rule gives the arrays that replace an operator's outputs, or None to keep them.
Rule = Callable[[Definition], Sequence[Array] | None]


class Graph(Computation):
    """A computation with an origin for each operator.

    An operator that is missing from `origins` inherits the origin of one that reads it.
    """

    def __init__(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        origins: Mapping[Definition, Origin],
    ) -> None:
        super().__init__(inputs, output_arrays([*map(Tensor, outputs)]))
        self.origins: dict[Definition, Origin] = {}
        inherited: dict[Definition | None, Origin] = {}
        for stage in reversed(self.definitions):
            origin = self.origins[stage] = origins.get(stage) or inherited.get(stage) or Origin()
            inherited.update((array.producer, origin) for array in stage.inputs)

    @cached_property
    def known(self) -> set[Array]:
        """The constants, and the arrays that can be computed from them when the graph is loaded."""
        known, outputs = set(self.constants), set(self.outputs)
        for stage in self.definitions:
            if outputs.isdisjoint(stage.outputs) and may_run_at_load(stage, known):
                known.update(stage.outputs)
        return known

    @cached_property
    def uses(self) -> Counter[Array]:
        """How many operators read each array. Being an output counts as one."""
        return Counter([*self.outputs, *(a for each in self.definitions for a in each.inputs)])

    def label(self, stage: Definition) -> str:
        line = self.origins[stage].line
        return f"{quote(stage.name)} ({line})" if line else quote(stage.name)

    def rewritten(self, rule: Rule) -> Graph:
        """Apply `rule` to each operator, producers first, with its inputs already replaced."""
        editor = Editor(self)
        for stage in self.definitions:
            if (arrays := rule(editor.current(stage))) is not None:
                editor.replace(stage, arrays)
        return editor.finish()

    def resized(self, resizer: Resizer) -> Graph:
        origins = {resizer.definition(stage): self.origins[stage] for stage in self.definitions}
        inputs, outputs = ([*map(resizer.array, each)] for each in (self.inputs, self.outputs))
        return Graph(inputs, outputs, origins)

    def __str__(self) -> str:
        given = [*self.inputs, *self.constants]
        arrays = [*given, *(array for stage in self.definitions for array in stage.outputs)]
        names = {a: Buffer(f"{a.name}.{n}", a.shape, a.dtype) for n, a in enumerate(arrays)}
        lines = [
            f"{'input' if array.data is None else 'constant'} {format_buffer(names[array])}"
            for array in given
        ]
        for stage in self.definitions:
            origin = self.origins[stage]
            note = f"  # {origin.line} {origin.device.to_string()}".rstrip(" #")
            lines.append(", ".join(format_buffer(names[a]) for a in stage.outputs) + note)
            lines += [f"  {line}" for line in _formulas(stage, names)]
        return "\n".join(
            [*lines, f"return {', '.join(quote(names[a].name) for a in self.outputs)}"]
        )


def _formulas(stage: Definition, names: Mapping[Array, Buffer]) -> list[str]:
    def renamed(node: Expr) -> Expr:
        if isinstance(node, Read) and isinstance(node.buffer, Array):
            return Read(names[node.buffer], node.indices)
        return node

    lines, texts = format_exprs(rewrite(stage.expressions, renamed, lambda node: node.reads))
    if update := stage.update:
        over = ", ".join(f"{quote(axis.name)} < {axis.extent}" for axis in stage.axes)
        base = quote(names[update.base].name) if isinstance(update.base, Array) else "anything"
        how = f"by {update.monoid.combined[0]!r}" if update.monoid else "with"
        return [*lines, f"{base}, updated at [{', '.join(texts[1:-1])}] {how} {texts[-1]}; {over}"]
    count = len(stage.results)
    first, results = ", ".join(texts[:-count]), ", ".join(texts[-count:])
    if stage.reduction:
        combined = ", ".join(map(repr, stage.reduction.monoid.combined))
        over = ", ".join(f"{quote(axis.name)} < {axis.extent}" for axis in stage.reduce_axes)
        lines.append(f"total = reduce({combined}; {first}; {over})")
    elif stage.scan_var:
        lines.append(f"previous = {first}, then along {quote(stage.scan_var.name)}:")
    return [*lines, f"[{', '.join(quote(axis.name) for axis in stage.axes)}] = {results}"]


class Editor:
    """Builds a changed graph. Visit each operator once, after those that it reads."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._origins = graph, dict(graph.origins)
        self.replacements: dict[Array, Array] = {}

    def current(self, stage: Definition) -> Definition:
        """`stage`, changed to read the replacements of its inputs."""
        updated = redirected(stage, self.replacements)
        if updated is not stage:
            self.replace(stage, updated.outputs)
        return updated

    def replace(self, stage: Definition, arrays: Sequence[Array]) -> None:
        for old, new in zip(stage.outputs, arrays, strict=True):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise ComputeError(
                    f"{format_buffer(new)} cannot stand for {format_buffer(old)}. "
                    "A pass must keep each operator's shape and type."
                )
            self.replacements[old] = new
        # Every new operator that the replacement depends on gets the origin too, because a later
        # rewrite may bypass the replacement and read one of them directly.
        pending = list(arrays)
        while pending:
            if (made := pending.pop().producer) and made not in self._origins:
                self._origins[made] = self._origins[stage]
                pending += made.inputs

    def finish(self, inputs: Sequence[Array] | None = None) -> Graph:
        graph = self._graph
        if not self.replacements and inputs is None:
            return graph
        outputs = [self.replacements.get(array, array) for array in graph.outputs]
        return Graph(graph.inputs if inputs is None else inputs, outputs, self._origins)


def verify(graph: Graph) -> None:
    """Check the invariants that every pass must keep, beyond those that `Graph` checks itself."""
    for stage in graph.definitions:
        own = set(stage.variables)
        pairs = zip(stage.outputs, stage.results, strict=True)
        checks = {
            "uses another's index": all(expr.vars <= own for expr in stage.expressions),
            "does not give its own outputs": all(
                (array.producer, array.shape, array.dtype)
                == (stage, stage.output_shape, result.dtype)
                for array, result in pairs
            ),
            "reads with a wrong number of indices": all(
                len(read.indices) == len(read.buffer.shape) for read in reads_in(stage.expressions)
            ),
        }
        for problem, holds in checks.items():
            if not holds:
                raise ComputeError(f"operator {graph.label(stage)} {problem}.")
