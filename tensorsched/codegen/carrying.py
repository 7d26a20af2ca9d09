"""Emits the moves that make a trip's results the next trip's params, where they are not already.

A small result is copied. A large one stays where it is, and the buffers change places instead, so
`u = step(u)` and `u, v = v, u` cost no copy in the loop. After the last trip, each value goes back
to the memory in which the steps after the loop expect it.
"""

from collections.abc import Callable, Sequence

from tensorsched.codegen.text import Code, Val
from tensorsched.codegen.values import Values
from tensorsched.ir import index
from tensorsched.ir.expr import Buffer
from tensorsched.ir.extents import is_fixed

# A buffer up to this size lives on the stack within a loop, where LLVM can keep it in registers.
_SMALL_BYTES = 256
EXCHANGE = """define internal void @glue.exchange(ptr noalias %a, ptr noalias %b, i64 %bytes) {
entry:
  br label %head
head:
  %n = phi i64 [0, %entry], [%next, %body]
  %goes_on = icmp slt i64 %n, %bytes
  br i1 %goes_on, label %body, label %done
body:
  %in_a = getelementptr i8, ptr %a, i64 %n
  %in_b = getelementptr i8, ptr %b, i64 %n
  %x = load i8, ptr %in_a
  %y = load i8, ptr %in_b
  store i8 %y, ptr %in_a
  store i8 %x, ptr %in_b
  %next = add nsw i64 %n, 1
  br label %head
done:
  ret void
}"""


def is_small(buffer: Buffer) -> bool:
    return is_fixed(buffer.bytes) and buffer.bytes <= _SMALL_BYTES


def copy(values: Values, target: Val, source: Val, buffer: Buffer) -> None:
    size = values(index.as_index(buffer.bytes))
    values.code.do(f"call void @llvm.memcpy({target}, {source}, {size}, i1 false)")


def copy_unless_same(values: Values, target: Val, source: Val, buffer: Buffer) -> None:
    with values.code.only_if(values.code.compare("icmp ne", target, source)), values.scope():
        copy(values, target, source, buffer)


class Carrying:
    """The moves of one loop, each from one of `results` to one of `homes`."""

    def __init__(
        self,
        values: Values,
        homes: Sequence[Buffer],
        results: Sequence[Buffer],
        address: Callable[[Buffer], Val],
    ) -> None:
        self._values, self._address = values, address
        moves = {home: x for home, x in zip(homes, results, strict=True) if home is not x}
        self._copied = {home: x for home, x in moves.items() if is_small(home)}
        self._sources = {home: x for home, x in moves.items() if not is_small(home)}
        moving = dict.fromkeys([*self._sources, *self._sources.values()])
        self._own = {buffer: address(buffer) for buffer in moving}
        self._places = {buffer: values.code.alloca(8) for buffer in moving}
        self._store(self._own)

    def addresses(self) -> dict[Buffer, Val]:
        """Where the buffers that change places are at this point."""
        code = self._values.code
        return {x: code.let(f"load ptr, {place}", "ptr") for x, place in self._places.items()}

    def _store(self, addresses: dict[Buffer, Val]) -> None:
        for buffer, address in addresses.items():
            self._values.code.do(f"store {address}, {self._places[buffer]}")

    def end_trip(self) -> None:
        values, now = self._values, self.addresses()
        held = {home: values.code.alloca(home.bytes) for home in self._copied}
        for home, source in self._copied.items():
            copy(values, held[home], self._address(source), home)
        for home, spare in held.items():
            copy(values, self._address(home), spare, home)
        taker = {source: home for home, source in self._sources.items()}
        for buffer in now:
            # A temporary gets the memory that is left free at the far end of its chain of moves.
            other = self._sources.get(buffer, buffer)
            while buffer not in self._sources and other in taker:
                other = taker[other]
            self._store({buffer: now[other]})

    def end_loop(self) -> None:
        values, now = self._values, self.addresses()
        code: Code = values.code
        is_shuffled = not self._sources.keys().isdisjoint(self._sources.values())
        for home in self._sources:
            own, here = self._own[home], now[home]
            if not is_shuffled:
                copy_unless_same(values, own, here, home)
                continue
            size = values(index.as_index(home.bytes))
            with code.only_if(code.compare("icmp ne", own, here)):
                code.do(f"call void @glue.exchange({own}, {here}, {size})")
            now = {x: code.select(code.compare("icmp eq", y, own), here, y) for x, y in now.items()}
