"""Emits expressions as LLVM values. A value is a vector exactly if it depends on the lane."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from contextlib import contextmanager

from tensorsched.codegen import operators
from tensorsched.codegen.lanes import table_of
from tensorsched.codegen.text import Code, Val, constant, literals
from tensorsched.codegen.unit import Unit
from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Const, Expr, Linear, Op, Read, SizeVar, Var, is_op
from tensorsched.ir.intervals import interval_of
from tensorsched.ir.types import BOOL, INDEX

NO_LANE = Var("lane", 1)


class Values:
    """Emits each expression once, and reuses its value while that is in scope and not stale."""

    def __init__(self, unit: Unit, code: Code, load: Callable[[Read], Val]) -> None:
        self.unit, self.code, self._load = unit, code, load
        self.lane = NO_LANE
        self.sizes: dict[str, Val] = {}
        self.known: dict[Hashable, Val] = {}
        self._depths: dict[Var, int] = {}  # An inner loop's variable has a higher number.
        self._clock = itertools.count(1)
        self._written: Set[Buffer] = frozenset()
        self._from_memory: list[Expr] = []
        self._from_written: set[Expr] = set()

    def load_sizes(self, table: Val, names: Sequence[str]) -> None:
        for n, name in enumerate(names):
            self.sizes[name] = self.code.let(
                f"load i64, {self.code.offset(table, 'i64', n)}", "i64"
            )

    def enter_loop(self, var: Var, value: Val) -> None:
        self.known[var], self._depths[var] = value, next(self._clock)

    def by_loop(self, offset: Expr) -> list[Expr]:
        """Parts that add up to `offset`, each for one loop, from the outermost inwards.

        With symbolic strides an address has many terms. Added in this order, each partial sum can
        leave the loops inside its own. LLVM does not find that order by itself.
        """
        if not offset.sizes:
            return [offset]
        parts = defaultdict[int, list[tuple[Expr, int]]](list)
        for atom, factor in index.terms_of(offset)[0].items():
            parts[max((self._depths.get(x, 0) for x in atom.vars), default=0)].append(
                (atom, factor)
            )
        return [index.weighted_sum(parts[depth]) for depth in sorted(parts)]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Surrounds code that may not run. The values that it computes are forgotten afterwards."""
        # A count of the known values would not do, since a store may remove older ones.
        mark = object()
        self.known[mark] = Val("poison", "i1")
        yield
        while self.known.popitem()[0] is not mark:
            pass

    @contextmanager
    def on_lanes(self, lane: Var) -> Iterator[None]:
        outer, self.lane = self.lane, lane
        yield
        self.lane = outer

    @contextmanager
    def straight_run(self, written: Set[Buffer]) -> Iterator[None]:
        """Surrounds straight-line statements, which share their loads from unwritten buffers."""
        self._written = written
        yield
        for node in self._from_memory:
            self.known.pop(node, None)
        self._from_memory.clear()

    def stored(self) -> None:
        """Forgets the values that a store may have made stale."""
        for node in self._from_written:
            self.known.pop(node, None)
        self._from_written.clear()

    def remember(self, node: Expr, value: Val) -> None:
        self.known[node] = value
        if node.reads:
            self._from_memory.append(node)
            stale = isinstance(node, Read) and node.buffer in self._written
            if stale or not self._from_written.isdisjoint(node.args):
                self._from_written.add(node)

    def index_type(self, lanes: int, *bounds: int) -> str:
        """Vectors and GPUs use 32-bit indices where the bounds allow, since those are faster.

        A CPU's scalar index has 64 bits, so that it needs no extension to become an address.
        """
        is_narrow = lanes or self.unit.target.gpu
        return "i32" if is_narrow and all(-(2**31) <= x < 2**31 for x in bounds) else "i64"

    def extent(self, extent: int) -> Val | int:
        return extent if isinstance(extent, int) else self(extent)

    def lanes_of(self, expr: Expr) -> int:
        return self.lane.extent if self.lane in expr.vars else 0

    def spread(self, expr: Expr, lanes: int) -> Val:
        value = self(expr)
        if value.lanes == lanes:
            return value
        if (value, lanes) not in self.known:
            self.known[value, lanes] = self.code.splat(value, lanes)
        return self.known[value, lanes]

    def __call__(self, root: Expr) -> Val:
        known, pending = self.known, [root]
        while pending:
            node = pending[-1]
            if node in known:
                pending.pop()
            elif self.lane in node.vars and (table := table_of(node, self.lane)):
                narrow = "i1" if node.dtype is BOOL else self.index_type(1, node.lo, node.hi)
                known[node] = literals(table, narrow)
            elif needed := [arg for arg in self.operands(node) if arg not in known]:
                pending += reversed(needed)
            else:
                self.remember(node, self.write(node))
        return known[root]

    def interleave(self, roots: Sequence[Expr]) -> None:
        """Emits `roots` level by level, so that their operations alternate.

        A core's out-of-order window is too short to overlap long chains that come one by one.
        """
        found, pending = dict[Expr, None](), list(reversed(roots))
        while pending:
            node = pending.pop()
            if node not in found and node not in self.known and node.reads:
                found[node] = None
                pending += self.operands(node)
        levels: dict[Expr, int] = {}
        for node in sorted(found, key=lambda node: node.depth):
            levels[node] = 1 + max((levels.get(arg, 0) for arg in node.args), default=0)
        for node in sorted(found, key=levels.__getitem__):
            self(node)

    def write(self, node: Expr) -> Val:
        code, lanes = self.code, self.lanes_of(node)
        if isinstance(node, Const):
            return constant(node.value, node.dtype)
        if isinstance(node, Read):
            return self._load(node)
        if isinstance(node, SizeVar):
            return self.sizes[node.name]
        if isinstance(node, Linear):
            return self._sum(node, lanes)
        assert isinstance(node, Op), f"{node} is not bound by any loop"
        if node.name == "rarely":
            return self._rarely(node, lanes)
        if node.name.startswith("@"):
            return self._instruction(node, lanes)
        if node.name == "clamp":
            return code.resize(self._clamp(node), self.index_type(lanes, node.hi))
        if node.dtype is INDEX:
            return self._on_indices(node, lanes)
        if node.name == "nonneg":
            return self._nonneg(node.args[0], lanes)
        if node.name == "select":
            return code.select(self(node.args[0]), *(self.spread(x, lanes) for x in node.args[1:]))
        if operators.saturates_by_packing(node, lanes, self.unit.target):
            rounds = is_op(source := node.args[0], "rint")
            value = self.spread(source.args[0] if rounds else source, lanes)
            return operators.packed(code, value, node.dtype, rounds)
        args = [self.spread(arg, lanes) for arg in node.args]
        return operators.apply(code, node, args, self.unit.target)

    def _index(self, expr: Expr, element: str, lanes: int) -> Val:
        return self.code.splat(self.code.resize(self(expr), element), lanes)

    def _sum(self, node: Linear, lanes: int) -> Val:
        code, element = self.code, self.index_type(lanes, node.lo, node.hi)
        terms, offset = index.terms_of(node)
        # A part that wraps around does no harm, as long as the whole fits.
        flags = "" if lanes or element == "i32" else " nsw"
        if lanes:
            outside, inside = index.separate(node, [self.lane])
            if inside is not node:
                parts = (self._index(part, element, lanes) for part in (outside, inside))
                return code.binary("add", *parts)
        elif offset:  # Add the constant last, so that neighbouring elements share the rest.
            rest = self._index(index.sub(node, offset), element, 0)
            return code.binary(f"add{flags}", rest, offset)
        total = None
        for atom, factor in terms.items():
            term = self._index(atom, element, lanes)
            term = term if factor == 1 else code.binary(f"mul{flags}", term, factor)
            total = code.binary(f"add{flags}", total, term) if total else term
        assert total is not None
        return total

    def _nonneg(self, value: Expr, lanes: int) -> Val:
        outside, inside = index.separate(value, [self.lane])
        if not lanes or not (outside.vars or outside.sizes):
            return self.code.compare("icmp sge", self(value), 0)
        if outside.sizes:  # Limiting the scalar side lets the lanes be compared in 32 bits.
            outside = (
                index.minimum(index.maximum(outside, -inside.hi - 1), -inside.lo)
                if not inside.sizes
                else outside
            )
        element = self.index_type(lanes, inside.lo, inside.hi, -outside.lo, -outside.hi)
        parts = (self._index(part, element, lanes) for part in (inside, index.mul(outside, -1)))
        return self.code.compare("icmp sge", *parts)

    def _on_indices(self, node: Op, lanes: int) -> Val:
        code, (a, b) = self.code, node.args[-2:]
        bias = 0
        if node.name in ("size_div", "size_mod") or (node.name in ("floordiv", "mod") and a.sizes):
            return self._divided(node, lanes)
        if node.name in ("floordiv", "mod"):  # Add a multiple of b, so as to divide unsigned.
            bias = -min(a.lo // b.lo, 0) * b.lo
        element = self.index_type(lanes, node.lo, node.hi, a.lo, a.hi + bias, b.lo, b.hi)
        x, y = self._index(a, element, lanes), self._index(b, element, lanes)
        if node.name == "select":
            result = code.select(self(node.args[0]), x, y)
        elif node.name in ("min", "max"):
            result = code.call(f"llvm.s{node.name}", x, x, y)
        elif node.name == "mul":
            result = code.binary("mul", x, y)
        else:
            x = code.binary("add", x, bias) if bias else x
            result = code.binary("urem" if node.name == "mod" else "udiv", x, y)
            if bias and node.name == "floordiv":
                result = code.binary("sub", result, bias // b.lo)
        return code.resize(result, self.index_type(lanes, node.lo, node.hi))

    def _divided(self, node: Op, lanes: int) -> Val:
        """Floor division where the dividend has no useful bound, and the divisor may be 0."""
        code, (a, b) = self.code, node.args
        element = self.index_type(lanes, a.lo, a.hi, b.hi)
        x, y = self._index(a, element, lanes), self._index(b, element, lanes)
        if b.sizes:  # Its range is no promise: a version's needs are worked out at any sizes.
            y = code.call("llvm.smax", y, y, y.like(1))
        if a.lo >= 0:
            result = code.binary("udiv", x, y)
        else:  # For a negative x, x // y == ~(~x // y), and ~x is not negative.
            flip = code.binary("ashr", x, int(element[1:]) - 1)
            result = code.binary("xor", code.binary("udiv", code.binary("xor", x, flip), y), flip)
        if node.name in ("mod", "size_mod"):
            result = code.binary("sub", x, code.binary("mul", result, y))
        return code.resize(result, self.index_type(lanes, node.lo, node.hi))

    def _clamp(self, node: Op) -> Val:
        code, x, extent = self.code, self(node.args[0]), node.args[1]
        last, known = index.maximum(index.sub(extent, 1), 0), interval_of(node.args[0])
        x = code.resize(x, self.index_type(x.lanes, int(known.lo), int(known.hi), extent.hi))
        x = code.freeze(x)
        size, highest = (self._index(n, x.element, x.lanes) for n in (index.add(last, 1), last))
        if known.lo >= 0 and (x.lanes or known.hi < extent.lo):
            # Even an index that is known to fit needs this, as an idle lane may be undefined.
            return code.call("llvm.umin", x, x, highest)

        def held() -> Val:
            wrapped = code.select(code.compare("icmp slt", x, 0), code.binary("add", x, size), x)
            return code.call("llvm.umin", x, wrapped, highest)

        if x.lanes or self.unit.target.gpu:
            return held()
        # A branch that is predicted keeps these steps out of the way of the load.
        return code.rarely(code.compare("icmp uge", x, size), held, x)

    def _rarely(self, node: Op, lanes: int) -> Val:
        code, (condition, rare, usual) = self.code, node.args
        needed, otherwise = code.freeze(self(condition)), self.spread(usual, lanes)

        def mixed() -> Val:
            with self.scope():
                return code.select(needed, self.spread(rare, lanes), otherwise)

        return code.rarely(code.across("or", needed), mixed, otherwise)

    def _instruction(self, node: Op, lanes: int) -> Val:
        total, wide, *operands = node.args
        assert isinstance(wide, Var)
        args = [self.spread(total, lanes)]
        with self.on_lanes(wide):
            args += [self.spread(each, wide.extent) for each in operands]
        return self.code.call(self.unit.instruction(node.name[1:], args), args[0], *args)

    def operands(self, node: Expr) -> Sequence[Expr]:
        """The operands to emit before `node`. It emits the others itself, if it needs them."""
        if isinstance(node, Read):
            return [arg for arg in node.args if arg.reads]
        if is_op(node, "rarely"):
            return node.args[::2]
        if isinstance(node, Op) and node.name.startswith("@"):
            return node.args[:1]
        return node.args
