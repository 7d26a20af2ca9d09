"""The policy for stages that read only constants: which of them run once, before any call.

Most do. The exception is a stage whose result takes many more bytes than what it reads, such as a
broadcast, or weights of 4 or 8 bits times their scales. A call would spend longer on fetching that
result than on computing it, so it is inlined where it can be.
"""

from collections.abc import Container

from tensorsched.ir.expr import Buffer, is_op
from tensorsched.ir.extents import typical
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Definition
from tensorsched.lowering import costs

# These are hand-set estimates.
_BROADCAST_GROWTH, _WIDENING_GROWTH = 2, 1.5
# Unpacking a block format takes up to this many operations. A math function takes more.
_UNPACKING_OPERATIONS = 15
# Floats that take less than this stay in a cache, so a call gains nothing by converting them.
_SMALL_BYTES = 1 << 14


def may_run_at_load(stage: Definition, known: Container[Buffer]) -> bool:
    """A stage that checks indices runs in the call, so that it is the call that raises."""
    if stage.sizes or not all(array in known for array in stage.inputs):
        return False
    return not any(is_op(node, "checked") for node in postorder(stage.expressions))


def is_better_inlined(stage: Definition) -> bool:
    if stage.is_map and widens(stage):
        return True
    return stage.outputs[0].size > _BROADCAST_GROWTH * sum(array.size for array in stage.inputs) + 1


def is_cheap(stage: Definition) -> bool:
    return stage.is_map and costs.arithmetic(stage.results) <= _UNPACKING_OPERATIONS


def widens(stage: Definition) -> bool:
    """Whether a cheap element-wise stage makes many more bytes out of narrow elements.

    A small stage of integers counts too, since a dot-product instruction needs them narrow.
    """
    output = stage.outputs[0]
    largest = max(stage.inputs, key=lambda array: typical(array.size), default=output)
    if largest.dtype.bytes >= 4 or largest.dtype.kind == "bool" or not is_cheap(stage):
        return False
    made, read = typical(output.bytes), sum(typical(array.bytes) for array in stage.inputs)
    return made >= _WIDENING_GROWTH * read and (made > _SMALL_BYTES or output.dtype.is_integer)
