"""Expression nodes. They are immutable and interned, so equal expressions are one object.

Build them through `ir.index` and `ir.make`, which keep index arithmetic canonical.
`ir.operators` lists the names that an `Op` may have.

An *extent*, such as an item of `Buffer.shape`, is an int or an index expression of sizes alone.
Both are annotated as `int`: most of the compiler only adds, multiplies and compares them for
equality, which `Expr` does too. `extent == 1` and `if extent` then ask what is certain at compile
time. To order extents, use the functions of `ir.extents`, since `<` on an expression raises.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any, ParamSpec, Self, TypeVar, cast

from tensorsched.caching import cached_property
from tensorsched.ir.types import BOOL, INDEX, DType, Number

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_serials = itertools.count()
_NO_VARS: frozenset[Var] = frozenset()
_NO_SIZES: frozenset[SizeVar] = frozenset()


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense row-major array."""

    name: str
    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


def _on_extents(name: str, swapped: bool = False) -> Callable[[Expr, Any], Any]:
    def method(self: Expr, other: Any) -> Any:
        from tensorsched.ir.extents import arithmetic

        if not isinstance(other, int | Expr):
            return NotImplemented
        return arithmetic(name, other, self) if swapped else arithmetic(name, self, other)

    return method


class Expr:
    """`lo` and `hi` bound an expression of type INDEX, inclusively; elsewhere they mean nothing."""

    __slots__ = (
        "__weakref__", "args", "depth", "dtype", "hi", "lo", "reads", "serial", "sizes", "vars"
    )  # fmt: skip
    dtype: DType
    args: tuple[Expr, ...]
    vars: frozenset[Var]  # the free variables
    sizes: frozenset[SizeVar]  # those below it, and in the extents of its variables
    reads: bool  # whether memory is read anywhere below
    depth: int
    serial: int  # The order of creation, by which the terms of a sum are sorted.
    lo: int
    hi: int

    def __repr__(self) -> str:
        from tensorsched.ir.printer import format_expr

        return format_expr(self)

    @property
    def is_of_sizes(self) -> bool:
        """Whether the value depends on sizes and on nothing else, so is fixed during a call."""
        return bool(self.sizes) and not self.vars and not self.reads

    __add__ = __radd__ = _on_extents("add")
    __mul__ = __rmul__ = _on_extents("mul")
    __sub__, __rsub__ = _on_extents("sub"), _on_extents("sub", True)
    __floordiv__, __rfloordiv__ = _on_extents("floordiv"), _on_extents("floordiv", True)
    __mod__, __rmod__ = _on_extents("mod"), _on_extents("mod", True)

    def __neg__(self) -> Any:
        return 0 - self


_Node = TypeVar("_Node", bound=Expr)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def new_node(cls: type[_Node], dtype: DType, args: tuple[Expr, ...]) -> _Node:
    node = object.__new__(cls)
    free, sizes, reads, depth = _NO_VARS, _NO_SIZES, False, 0
    for arg in args:
        if not arg.vars <= free:
            free = free | arg.vars if free else arg.vars
        if arg.sizes and not arg.sizes <= sizes:
            sizes = sizes | arg.sizes if sizes else arg.sizes
        if arg.depth > depth:
            depth = arg.depth
        reads = reads or arg.reads
    node.dtype, node.args, node.vars, node.reads = dtype, args, free, reads
    node.depth, node.serial, node.lo, node.hi = depth + 1, next(_serials), 0, 0
    node.sizes = sizes
    return node


def _intern(key: Hashable, node: _Node) -> _Node:
    """Publishes a finished node, unless another thread has published an equal one meanwhile."""
    with _interning:
        return cast(_Node, _interned.setdefault(key, node))


def _reset_lock() -> None:
    """In a forked child, where the thread that may have held the lock no longer exists."""
    global _interning
    _interning = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


class Const(Expr):
    __slots__ = ("value",)
    value: Number

    def __new__(cls, value: Number, dtype: DType) -> Const:
        if dtype is not INDEX:
            value = dtype.convert(value)
        # The text of a float tells -0.0 from 0.0 and makes NaN equal to itself.
        key = (dtype, value.hex() if isinstance(value, float) else value)
        node = _interned.get(key)
        if not isinstance(node, Const):
            node = new_node(cls, dtype, ())
            node.value = value
            if dtype is INDEX:
                node.lo = node.hi = int(value)
            node = _intern(key, node)
        return node


class Var(Expr):
    """A loop index in [0, extent), or with another type a name for a reduction's state.

    Each stage has its own copy of a reduce axis. `origin` is then the variable that the user
    declared, so that a schedule can find the loop when it is given that variable.
    """

    __slots__ = ("extent", "name", "origin")
    name: str
    extent: int
    origin: Var | None

    def __new__(
        cls, name: str, extent: int = 1, dtype: DType = INDEX, origin: Var | None = None
    ) -> Self:
        node = new_node(cls, dtype, ())
        node.name, node.extent, node.origin = name, extent, origin
        node.vars = frozenset((node,))
        if isinstance(bound := cast(object, extent), Expr):
            node.sizes, extent = bound.sizes, bound.hi
        node.hi = max(extent - 1, 0)
        return node


class SizeVar(Expr):
    """A size that each call gives, from `lo` to `hi`. The rules aim at `typical`, if it is set.

    It is fixed during a call, so it does not count among an expression's `vars`.
    """

    __slots__ = ("name", "typical")
    name: str
    typical: int | None

    def __new__(cls, name: str, lo: int, hi: int, typical: int | None = None) -> Self:
        key = (cls.__name__, name, lo, hi, typical)
        node = _interned.get(key)
        if not isinstance(node, cls):
            node = new_node(cls, INDEX, ())
            node.name, node.lo, node.hi, node.typical = name, lo, hi, typical
            node.sizes = frozenset((node,))
            node = _intern(key, node)
        return node


class Linear(Expr):
    """`offset + sum(coefficient * atom)`: the atoms are `args`, sorted, and none is a sum."""

    __slots__ = ("coefficients", "offset")
    coefficients: tuple[int, ...]
    offset: int

    def __new__(cls, atoms: tuple[Expr, ...], coefficients: tuple[int, ...], offset: int) -> Linear:
        key = (offset, atoms, coefficients)
        node = _interned.get(key)
        if not isinstance(node, Linear):
            node = new_node(cls, INDEX, atoms)
            node.coefficients, node.offset = coefficients, offset
            lo = hi = offset
            for atom, factor in zip(atoms, coefficients, strict=True):
                lo += factor * (atom.lo if factor > 0 else atom.hi)
                hi += factor * (atom.hi if factor > 0 else atom.lo)
            node.lo, node.hi = lo, hi
            node = _intern(key, node)
        return node


class Op(Expr):
    __slots__ = ("name",)
    name: str

    def __new__(
        cls, name: str, dtype: DType, args: tuple[Expr, ...], bounds: tuple[int, int] = (0, 0)
    ) -> Op:
        key = (name, dtype, args)
        node = _interned.get(key)
        if not isinstance(node, Op):
            node = new_node(cls, dtype, args)
            node.name = name
            node.lo, node.hi = bounds
            node = _intern(key, node)
        return node


class Read(Expr):
    """An element of a buffer. Where `mask` is false, memory is left alone and any value results."""

    __slots__ = ("buffer",)
    buffer: Buffer

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...], mask: Expr | None = None) -> Read:
        args = (*indices, mask or TRUE)
        key = (buffer, args)
        node = _interned.get(key)
        if not isinstance(node, Read):
            node = new_node(cls, buffer.dtype, args)
            node.buffer, node.reads = buffer, True
            node = _intern(key, node)
        return node

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.args[:-1]

    @property
    def mask(self) -> Expr:
        return self.args[-1]


@dataclass(frozen=True, eq=False)
class Monoid:
    """An associative, commutative way to combine tuples, with its neutral element."""

    left: tuple[Var, ...]
    right: tuple[Var, ...]
    combined: tuple[Expr, ...]
    identity: tuple[Expr, ...]


class Reduce(Expr):
    """One component of `args` combined over `axes`. It exists only until a stage is declared."""

    __slots__ = ("axes", "component", "monoid")
    monoid: Monoid
    axes: tuple[Var, ...]
    component: int

    def __new__(
        cls, monoid: Monoid, axes: tuple[Var, ...], terms: tuple[Expr, ...], component: int
    ) -> Reduce:
        key = (monoid, axes, terms, component)
        node = _interned.get(key)
        if not isinstance(node, Reduce):
            node = new_node(cls, monoid.left[component].dtype, terms)
            node.monoid, node.axes, node.component = monoid, axes, component
            node.vars = node.vars.difference(axes)
            node.reads = True  # it may become a stage of its own, and so a read
            node = _intern(key, node)
        return node


def remembered(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Caches a function of expressions. A read would keep its tensor alive, so none is cached."""
    cached: Any = lru_cache(maxsize=4096)(function)

    @wraps(function)
    def either(*args: _P.args, **options: _P.kwargs) -> _R:
        has_reads = any(isinstance(each, Expr) and each.reads for each in args)
        found: _R = (function if has_reads else cached)(*args, **options)
        return found

    return either


def is_op(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Op) and expr.name in names


TRUE = Const(True, BOOL)
FALSE = Const(False, BOOL)
ZERO = Const(0, INDEX)
