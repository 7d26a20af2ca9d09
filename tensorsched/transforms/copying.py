"""Declares stages again on other inputs, and with a batch axis if any of those has one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorsched.ir.expr import Buffer, Expr, Read, Var
from tensorsched.ir.walk import in_order, rewrite
from tensorsched.language.definition import Array, Definition
from tensorsched.language.derivatives import Derivative, stated
from tensorsched.language.kinds import Scan, Update
from tensorsched.transforms.stages import axes_for, with_own_variables


def all_operands(array: Array) -> Sequence[Array]:
    """Its stage's inputs, and those that a stated derivative of any of its outputs is about."""
    if array.producer is None:
        return ()
    outputs = (x for x in array.producer.outputs if x in stated)
    return *array.producer.inputs, *(y for x in outputs for y in stated[x].operands)


class Copier:
    """`arrays` maps each original to its replacement. One with an extra first axis is *batched*.

    A stage is copied if `is_own` holds for its output and one of its inputs has been replaced.
    """

    def __init__(
        self, arrays: dict[Array, Array], is_own: Callable[[Array], bool], batch: int = 1
    ) -> None:
        self.arrays, self._is_own, self._batch = arrays, is_own, batch

    def copy(self, root: Array) -> Array:
        def pending(array: Array) -> list[Array]:
            return [] if array in self.arrays or not self._is_own(array) else [*all_operands(array)]

        for array in in_order([root], pending):
            if array not in self.arrays:
                is_needed = array.producer and self._is_own(array) and self.needs_a_copy(array)
                if array.producer and is_needed:
                    self.arrays |= zip(
                        array.producer.outputs, self.stage(array.producer), strict=True
                    )
                else:
                    self.arrays[array] = array
        return self.arrays[root]

    def needs_a_copy(self, array: Array) -> bool:
        return any(self.arrays[each] is not each for each in all_operands(array))

    def is_batched(self, array: Buffer) -> bool:
        return isinstance(array, Array) and len(self.arrays[array].shape) > len(array.shape)

    def batched(self, array: Array) -> Array:
        """The copy of an array, with the batch axis even if its elements are the same along it."""
        new = self.copy(array)
        if self.is_batched(array):
            return new
        axes = axes_for((self._batch, *array.shape))
        return self.declared(Definition(array.name, axes, (Read(new, axes[1:]),)), None)[0]

    def declared(self, new: Definition, old: Definition | None) -> Sequence[Array]:
        """The outputs of a new stage, which is the copy of `old` or else serves the next copy."""
        return new.with_new_outputs().outputs

    def stage(self, old: Definition) -> Sequence[Array]:
        has_batch = any(map(self.is_batched, all_operands(old.outputs[0])))
        outputs = self.declared(self._definition(old, has_batch), old)
        for before, after in zip(old.outputs, outputs, strict=True):
            if derivative := stated.get(before):
                operands = [*map(self.batched if has_batch else self.copy, derivative.operands)]
                stated[after] = Derivative(operands.copy, derivative.pullback)
        return outputs

    def _definition(self, old: Definition, has_batch: bool) -> Definition:
        batch = (Var("batch", self._batch),) if has_batch else ()

        def moved(node: Expr) -> Expr:
            if not isinstance(node, Read) or not isinstance(node.buffer, Array):
                return node
            first = batch if self.is_batched(node.buffer) else ()
            return Read(self.arrays[node.buffer], (*first, *node.indices))

        new = with_own_variables(old).map_expressions(
            lambda x: rewrite(x, moved, lambda y: y.reads)
        )
        if isinstance(kind := new.kind, Scan):
            kind = replace(kind, scan_axis=kind.scan_axis + has_batch)
        elif isinstance(kind, Update):
            base = self._base(kind.base, has_batch)
            kind = replace(kind, base=base, target=(*batch, *kind.target))
        return replace(new, axes=(*batch, *new.axes), kind=kind)

    def _base(self, base: Buffer, has_batch: bool) -> Buffer:
        if isinstance(base, Array):
            return self.batched(base) if has_batch else self.arrays[base]
        return replace(base, shape=(self._batch, *base.shape)) if has_batch else base
