"""Expressions evaluated by NumPy, at many points at once."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorsched.errors import error_for
from tensorsched.ir.expr import Buffer, Const, Expr, Linear, Op, Read, Var, is_op
from tensorsched.ir.operators import Function
from tensorsched.ir.printer import quote
from tensorsched.ir.walk import checked_read, postorder
from tensorsched.language.elementwise import Values, meaning

Memory = Mapping[Buffer, Values]
# A bad index into a tensor whose name starts so raises the error that the rest of the name gives.
RAISES = "raises "


def interpret(
    exprs: Sequence[Expr], env: Mapping[Var, Any], memory: Memory | None = None
) -> tuple[Values, ...]:
    """The values of `exprs`, given arrays that broadcast for the variables and what is read.

    A result has the shape to which the variables that it uses broadcast.
    """
    given = [np.asarray(values, var.dtype.numpy) for var, values in env.items()]
    return Interpreter(exprs, env, memory or {})(*given)


class Interpreter:
    """Evaluates `exprs`, given values for `parameters`, which may be any subexpressions."""

    def __init__(
        self, exprs: Sequence[Expr], parameters: Iterable[Expr], memory: Memory, written: str = ""
    ) -> None:
        """`written` names the tensor that a check with no read of its own is about."""
        self._written = written
        self._exprs, self._parameters = exprs, tuple(parameters)
        known = set(self._parameters)
        nodes = postorder(exprs, lambda node: node not in known)
        last_user = {arg: node for node in nodes for arg in node.args}
        dead: dict[Expr, list[Expr]] = {node: [] for node in nodes}
        for arg in last_user.keys() - set(exprs):
            dead[last_user[arg]].append(arg)
        self._steps = [(node, _function(node, memory), dead[node]) for node in nodes]
        self._checks = any(is_op(node, "checked") for node in nodes)

    def __call__(self, *given: Values) -> tuple[Values, ...]:
        values = dict(zip(self._parameters, given, strict=True))
        faults = _Faults() if self._checks else None
        with np.errstate(all="ignore"):
            for node, function, dead in self._steps:
                args = [values[arg] for arg in node.args]
                values[node] = function(*args)
                if faults:
                    faults.follow(node, args, dead)
                for arg in dead:
                    del values[arg]
        if faults:
            faults.raise_for(self._exprs, self._written)
        return tuple([np.asarray(values[expr]) for expr in self._exprs])


def _function(node: Expr, memory: Memory) -> Function:
    if isinstance(node, Const):
        value = node.dtype.numpy.type(node.value)
        return lambda: value
    if isinstance(node, Linear):
        return partial(_weighted_sum, node)
    if isinstance(node, Read):
        return partial(_read, node, memory[node.buffer])
    if isinstance(node, Op):
        return meaning(node)
    raise KeyError(f"no value is given for {node}")


def _weighted_sum(node: Linear, *atoms: Values) -> Any:
    total: Any = np.int64(node.offset)
    for atom, factor in zip(atoms, node.coefficients, strict=True):
        total = total + (atom if factor == 1 else atom * factor)
    return total


def held_inside(read: Read, positions: Sequence[Values]) -> tuple[Values, ...]:
    """Clips the positions into the tensor. That is safe: a value from outside it is never used."""
    return tuple(
        position if index.lo >= 0 and index.hi < extent else np.clip(position, 0, extent - 1)
        for index, position, extent in zip(read.indices, positions, read.buffer.shape, strict=True)
    )


def _read(node: Read, array: Values, *args: Values) -> Any:
    if array.size == 0:
        return np.zeros(np.broadcast_shapes(*map(np.shape, args)), array.dtype)
    return array[held_inside(node, args[:-1])]


class _Faults:
    """Follows bad indices through an expression, so that only those whose values are used raise.

    Each node has an array of codes. A code is 0 where the value is valid, and elsewhere identifies
    the check and the index that failed.
    """

    def __init__(self) -> None:
        self._codes: dict[Expr, Values] = {}
        self._failed: list[tuple[int, Expr, Values]] = []
        self._next_code = 1

    def follow(self, node: Expr, args: Sequence[Values], dead: Sequence[Expr]) -> None:
        codes: list[Any] = [self._codes.get(arg) for arg in node.args]
        if is_op(node, "select", "rarely") and any(code is not None for code in codes[1:]):
            codes[1:] = [np.where(args[0], *(0 if code is None else code for code in codes[1:]))]
        elif is_op(node, "checked"):
            codes.append(self._check(node, np.asarray(args[1]), args[2]))
        for code in codes:
            if code is not None:
                earlier = self._codes.get(node, 0)
                self._codes[node] = np.where(earlier, earlier, code)
        for arg in dead:
            self._codes.pop(arg, None)

    def _check(self, node: Expr, index: Values, size: Values) -> Values | None:
        outside = (index < -size) | (index >= size)
        if not outside.any():
            return None
        first = self._next_code
        self._failed.append((first, node, index))
        self._next_code += index.size
        return np.where(outside, np.arange(first, self._next_code).reshape(index.shape), 0)

    def raise_for(self, exprs: Sequence[Expr], written: str) -> None:
        for expr in exprs:
            codes = np.ravel(self._codes.get(expr, 0))
            if not codes.any():
                continue
            code = codes[np.argmax(codes != 0)]
            first, check, index = next(each for each in reversed(self._failed) if each[0] <= code)
            raise error_for(fault_of(check, written), index.flat[code - first])


def out_of_range(tensor: str, axis: int, size: object) -> str:
    return f"is out of range for axis {axis} of {quote(tensor)}, which has size {size}"


def fault_of(check: Expr, written: str) -> str:
    """The message of a "checked" node. One that has no read is about the tensor `written`."""
    read, axis = checked_read(check), check.args[3].lo
    if read and read.buffer.name.startswith(RAISES):
        return read.buffer.name.removeprefix(RAISES)
    if read is None:
        return out_of_range(written, axis, check.args[2])
    return out_of_range(read.buffer.name, axis, read.buffer.shape[axis])
