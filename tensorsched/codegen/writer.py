"""Loops, branches and blocks, which are written alike for every target."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tensorsched.codegen.text import Code, Val
from tensorsched.codegen.values import Values
from tensorsched.ir import index
from tensorsched.ir.inequalities import is_nonneg
from tensorsched.ir.stmt import NOTHING, Block, For, If, Prefetch, Report, Stmt, Store


class Writer(ABC):
    code: Code
    values: Values

    @abstractmethod
    def run(self, statements: Sequence[Stmt]) -> None:
        """Emits consecutive statements that have no children."""

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Block):
            self.block(stmt)
        elif isinstance(stmt, If):
            self._branch(stmt)
        elif not isinstance(stmt, For):
            self.run([stmt])
        elif stmt.kind == "vectorized":
            with self.values.on_lanes(stmt.var):
                self.statement(stmt.body)
        else:
            element = self.values.index_type(0, stmt.var.hi + 1)
            bounds = (self.code.resize(self.values(x), element) for x in (stmt.start, stmt.stop))
            self.loop(stmt, *bounds)

    def block(self, block: Block) -> None:
        for simple, parts in itertools.groupby(block.body, _is_simple):
            if simple:
                self.run(list(parts))
            else:
                for part in parts:
                    self.statement(part)

    def _branch(self, stmt: If) -> None:
        code = self.code
        then, otherwise, after = code.name("then"), code.name("else"), code.name("after")
        with self.values.straight_run(frozenset()):  # the condition may read memory
            condition = self.values(stmt.condition)
        code.do(f"br {condition}, label %{then}, label %{otherwise}")
        for label, part in ((then, stmt.then), (otherwise, stmt.otherwise)):
            code.start(label)
            if part is not NOTHING:
                with self.values.scope():
                    self.statement(part)
            code.do(f"br label %{after}")
        code.start(after)

    def before_loop(self, loop: For) -> Callable[[], None]:
        """A target may emit code before a loop, and give what emits more in each iteration."""
        return lambda: None

    def loop(self, loop: For, start: Val, stop: Val) -> None:
        code = self.code
        with code.only_if(code.compare("icmp slt", start, stop)), self.values.scope():
            if _is_one_edge(loop):
                self.values.enter_loop(loop.var, start)
                self.statement(loop.body)
                return
            in_each_iteration = self.before_loop(loop)
            before, head, latch, after = code.block, *map(code.name, ("loop", "latch", "done"))
            following = Val(code.name(), start.element)
            code.do(f"br label %{head}")
            code.start(head)
            step = code.let(
                f"phi {start.type} [{start.text}, %{before}], [{following.text}, %{latch}]",
                start.element,
            )
            self.values.enter_loop(loop.var, step)
            in_each_iteration()
            self.statement(loop.body)
            code.do(f"br label %{latch}")
            code.start(latch)
            code.do(f"{following.text} = add nuw nsw {step}, 1")
            code.do(
                f"br {code.compare('icmp slt', following, stop)}, label %{head}, label %{after}"
            )
            code.start(after)


def _is_one_edge(loop: For) -> bool:
    """Whether a loop along a size runs once at most, which LLVM seldom sees by itself.

    Without the loop, the edge's masks depend on the sizes alone, and leave the loops around it.
    """
    spare = index.sub(index.add(loop.start, 1), loop.stop)
    return bool(loop.start.sizes) and is_nonneg(spare)


def _is_simple(stmt: Stmt) -> bool:
    return isinstance(stmt, Store | Report | Prefetch)
