"""What a stage computes, apart from how."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

from numpy.typing import NDArray

from tensorsched import limits
from tensorsched.caching import cached_property
from tensorsched.errors import ComputeError
from tensorsched.forks import ProcessLock
from tensorsched.ir.expr import Buffer, Expr, Monoid, Read, SizeVar, Var
from tensorsched.ir.extents import sizes_in
from tensorsched.ir.printer import quote
from tensorsched.ir.types import DType
from tensorsched.ir.walk import postorder, reads_in, substitute
from tensorsched.language.kinds import MAP, Map, Reduction, StageKind, Update


@dataclass(frozen=True, eq=False, repr=False)
class Array(Buffer):
    """A declared tensor. It is a placeholder if it has neither a `producer` nor constant `data`."""

    producer: Definition | None = None
    data: NDArray[Any] | None = None


_making_outputs = ProcessLock()


class _OwnOutputs:
    """The `outputs` of the definition that is their producer, which it holds only weakly.

    An array holds its producer. A strong reference back would make a cycle, and a dropped graph
    would keep its weights and files until the garbage collector ran. An output that nobody holds
    is made again when it is asked for, which nobody can tell. A copy of a definition holds the
    same arrays in an ordinary attribute, which hides this one.
    """

    def __get__(self, definition: Definition | None, owner: object = None) -> tuple[Array, ...]:
        if definition is None:
            return ()  # the field's default
        held: list[Callable[[], Array | None]] = vars(definition)["_outputs"]
        outputs = []
        for n, reference in enumerate(held):
            if (array := reference()) is None:
                name = f"{definition.name}.{n}" if len(held) > 1 else definition.name
                new = Array(name, definition.output_shape, definition.results[n].dtype, definition)
                with _making_outputs.held():  # Another thread may have made it meanwhile.
                    held[n] = weakref.ref(array := held[n]() or new)
            outputs.append(array)
        return tuple(outputs)


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    """`outputs[n][axes] = results[n]`, where `kind` defines any state that the results use.

    An update alone writes elsewhere than at its axes, so its output has another `shape`.

    A read leaves its tensor only where a select discards its value.
    """

    name: str
    axes: tuple[Var, ...]
    results: tuple[Expr, ...]
    outputs: tuple[Array, ...] = cast("tuple[Array, ...]", _OwnOutputs())
    kind: StageKind = MAP

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.update.base.shape if self.update else self.shape

    @property
    def is_map(self) -> bool:
        return isinstance(self.kind, Map)

    @property
    def reduction(self) -> Reduction | None:
        """The stage's kind, if that is a reduction."""
        return self.kind if isinstance(self.kind, Reduction) else None

    @property
    def update(self) -> Update | None:
        """The stage's kind, if that is an update."""
        return self.kind if isinstance(self.kind, Update) else None

    @property
    def reduce_axes(self) -> tuple[Var, ...]:
        return self.kind.reduce_axes

    @property
    def scan_var(self) -> Var | None:
        """The axis along which the elements must be computed in order, if there is one."""
        position = self.kind.scan_axis
        return None if position is None else self.axes[position]

    @property
    def variables(self) -> tuple[Var, ...]:
        """All that the stage's expressions may use."""
        return *self.axes, *self.kind.reduce_axes, *self.kind.state

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.kind.expressions, *self.results

    @cached_property
    def inputs(self) -> tuple[Array, ...]:
        base = [self.update.base] if self.update else []
        buffers = dict.fromkeys([*base, *(read.buffer for read in reads_in(self.expressions))])
        return tuple(buffer for buffer in buffers if isinstance(buffer, Array))

    @cached_property
    def sizes(self) -> tuple[SizeVar, ...]:
        """All that the stage's shape, its expressions or its inputs' shapes depend on."""
        shapes = [extent for array in self.inputs for extent in array.shape]
        shapes += self.output_shape if self.update else ()
        return tuple(sizes_in([*shapes, *self.axes, *self.reduce_axes, *self.expressions]))

    @cached_property
    def node_count(self) -> int:
        return len(postorder(self.expressions))

    def map_expressions(self, change: Callable[[Sequence[Expr]], Sequence[Expr]]) -> Definition:
        changed = tuple(change(self.expressions))
        own, results = changed[: -len(self.results)], changed[-len(self.results) :]
        return replace(self, results=results, kind=self.kind.with_expressions(own))

    def with_base(self, base: Buffer) -> Definition:
        assert self.update is not None
        return replace(self, kind=replace(self.update, base=base))

    def with_new_outputs(self) -> Definition:
        """This definition as the producer of fresh tensors."""
        definition = replace(self, outputs=())
        del vars(definition)["outputs"]
        vars(definition)["_outputs"] = [lambda: None] * len(self.results)
        return definition


def copy_of(array: Array, name: str) -> Definition:
    axes = tuple(Var(f"i{n}", extent) for n, extent in enumerate(array.shape))
    return Definition(name, axes, (Read(array, axes),)).with_new_outputs()


def combine(monoid: Monoid, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    operands = zip((*monoid.left, *monoid.right), (*left, *right), strict=True)
    return substitute(monoid.combined, dict(operands))


@lru_cache(maxsize=4096)
def _standard(position: int, extent: int, dtype: DType) -> Var:
    return Var(f"v{position}", extent, dtype)


def in_standard_variables(stage: Definition, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    """Rename the variables of `stage` by their positions, so that operators can be compared."""
    own = stage.variables
    return substitute(exprs, {v: _standard(n, v.extent, v.dtype) for n, v in enumerate(own)})


def meaning_of(stage: Definition) -> Hashable:
    """A key that is equal for stages that compute the same thing from the same arrays."""
    over = tuple(axis.extent for axis in stage.reduce_axes)
    how = stage.reduction.monoid if stage.reduction else stage.kind.scan_axis
    written = stage.update and (stage.update.base, stage.update.monoid)
    return stage.shape, over, how, written, in_standard_variables(stage, stage.expressions)


def definitions_of(outputs: Iterable[Array], given: Container[Array] = ()) -> list[Definition]:
    """The stages that `outputs` depend on, producers first. Only structure decides the order.

    The search stops at tensors that are `given`.
    """
    order: list[Definition] = []
    seen: set[Definition] = set()
    stack: list[tuple[Definition | None, Iterable[Array]]] = [(None, iter(outputs))]
    while stack:
        consumer, arrays = stack[-1]
        for array in arrays:
            if array.producer is not None and array.producer not in seen and array not in given:
                seen.add(array.producer)
                stack.append((array.producer, iter(array.producer.inputs)))
                break
        else:
            stack.pop()
            if consumer is not None:
                order.append(consumer)
        if len(seen) > limits.STAGES:
            raise ComputeError(
                f"the computation has more than {limits.STAGES:,} stages, which is the limit. "
                "Build it in several parts."
            )
    return order


class Computation:
    """Inputs, outputs and the stages between them: what is built, evaluated or tuned."""

    def __init__(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.definitions = definitions_of(outputs)
        read = dict.fromkeys(array for each in self.definitions for array in each.inputs)
        self.constants = tuple(array for array in read if array.data is not None)
        listed: set[Array] = set()
        for array in inputs:
            if array.producer is not None or array.data is not None:
                kind = "a constant" if array.producer is None else "computed"
                raise ComputeError(
                    f"input {quote(array.name)} is {kind}. List only placeholders as inputs."
                )
            if array in listed:
                raise ComputeError(f"input {quote(array.name)} is listed twice. List it once.")
            listed.add(array)
        missing = [a for a in read if a.producer is None and a.data is None and a not in listed]
        if missing:
            names = ", ".join(quote(array.name) for array in missing)
            raise ComputeError(f"the outputs read {names}, not among the inputs. Add to the list.")

    @cached_property
    def sizes(self) -> tuple[SizeVar, ...]:
        """In the order of their first use. One name may stand twice, with different options."""
        given = [extent for array in self.inputs for extent in array.shape]
        return tuple(sizes_in([*given, *(x for each in self.definitions for x in each.sizes)]))

    @cached_property
    def distinct_sizes(self) -> tuple[SizeVar, ...]:
        """One for each name, with the narrowest range. A call passes their values in this order."""
        found: dict[str, SizeVar] = {}
        for x in self.sizes:
            y = found.get(x.name, x)
            found[x.name] = SizeVar(
                x.name, max(x.lo, y.lo), min(x.hi, y.hi), y.typical or x.typical
            )
        return tuple(found.values())

    @property
    def constant_values(self) -> list[NDArray[Any]]:
        return [array.data for array in self.constants if array.data is not None]
