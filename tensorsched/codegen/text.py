"""LLVM IR as text. No name of the user's gets into it, so equal code has equal text."""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorsched.ir.types import BOOL, DType, Number
from tensorsched.lowering.formula import bits_of


class Val(NamedTuple):
    """An LLVM value. A scalar has 0 lanes."""

    text: str
    element: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, number: int | float) -> "Val":
        return literal(number, self.element, self.lanes)


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def register_type(dtype: DType) -> str:
    """16-bit floats are only moved about, so they are held as their bits."""
    if dtype.is_float and dtype.bits > 16:
        return "float" if dtype.bits == 32 else "double"
    return f"i{dtype.bits}"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is BOOL else register_type(dtype)


def _spelled(number: int | float, element: str) -> str:
    if element in ("float", "double"):
        return "0x" + struct.pack(">d", number).hex()
    bits = int(element[1:])
    if bits == 1:
        return "true" if number else "false"
    return str((int(number) + (1 << (bits - 1))) % (1 << bits) - (1 << (bits - 1)))


def literal(number: int | float, element: str = "i64", lanes: int = 0) -> Val:
    text = _spelled(number, element)
    return Val(f"splat ({element} {text})" if lanes else text, element, lanes)


def constant(value: Number, dtype: DType) -> Val:
    narrow = dtype.is_float and dtype.bits == 16
    return literal(bits_of(value, dtype) if narrow else value, register_type(dtype))


def literals(numbers: Sequence[int], element: str) -> Val:
    text = ", ".join(f"{element} {_spelled(number, element)}" for number in numbers)
    return Val(f"<{text}>", element, len(numbers))


class Code:
    """The body of one function."""

    def __init__(self) -> None:
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self.block = "entry"

    def __str__(self) -> str:
        return "\n".join(["entry:", *self._allocas, *self._lines])

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def let(self, instruction: str, element: str, lanes: int = 0) -> Val:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {instruction}")
        return Val(name, element, lanes)

    def alloca(self, size: int) -> Val:
        name = self.name()
        self._allocas.append(f"  {name} = alloca [{size} x i8], align 64")
        return Val(name, "ptr")

    def start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def only_if(self, condition: Val | None, unlikely: bool = False) -> Iterator[None]:
        if condition is None:
            yield
            return
        then, after = self.name("then"), self.name("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if unlikely else ""
        self.do(f"br {condition}, label %{then}, label %{after}{weights}")
        self.start(then)
        yield
        self.do(f"br label %{after}")
        self.start(after)

    def rarely(self, condition: Val, rare: Callable[[], Val], usual: Val) -> Val:
        """What `rare` emits if the condition holds, which it seldom does. Otherwise `usual`."""
        before = self.block
        with self.only_if(condition, unlikely=True):
            found, inside = rare(), self.block
        either = f"phi {found.type} [{found.text}, %{inside}], [{usual.text}, %{before}]"
        return self.let(either, found.element, found.lanes)

    def return_if(self, condition: Val, result: Val) -> None:
        with self.only_if(condition, unlikely=True):
            self.do(f"ret {result}")
            self.start(self.name("unreached"))

    def binary(self, operator: str, a: Val, b: Val | int) -> Val:
        other = a.like(b) if isinstance(b, int) else b
        return self.let(f"{operator} {a}, {other.text}", a.element, a.lanes)

    def compare(self, operator: str, a: Val, b: Val | int | float) -> Val:
        other = b if isinstance(b, Val) else a.like(b)
        return self.let(f"{operator} {a}, {other.text}", "i1", a.lanes)

    def select(self, condition: Val, a: Val, b: Val) -> Val:
        return self.let(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def convert(self, operator: str, a: Val, element: str) -> Val:
        if a.element == element:
            return a
        return self.let(f"{operator} {a} to {vector_type(element, a.lanes)}", element, a.lanes)

    def resize(self, a: Val, element: str, signed: bool = True) -> Val:
        grows = int(element[1:]) > int(a.element[1:])
        return self.convert(("sext" if signed else "zext") if grows else "trunc", a, element)

    def freeze(self, a: Val) -> Val:
        """An idle lane may hold an undefined value, which must not steer a branch or an address."""
        return self.let(f"freeze {a}", a.element, a.lanes)

    def call(self, function: str, like: Val, *args: object) -> Val:
        listed = ", ".join(map(str, args))
        return self.let(f"call {like.type} @{function}({listed})", like.element, like.lanes)

    def across(self, operator: str, a: Val) -> Val:
        """Combine a vector's lanes."""
        return self.call(f"llvm.vector.reduce.{operator}", a._replace(lanes=0), a) if a.lanes else a

    def offset(self, pointer: Val, element: str, count: Val | int) -> Val:
        if count == 0:
            return pointer
        step = literal(count) if isinstance(count, int) else count
        return self.let(f"getelementptr {element}, {pointer}, {step}", pointer.element, step.lanes)

    def shuffle(self, a: Val, b: Val | None, picks: Iterable[int | None]) -> Val:
        listed = [f"i32 {'poison' if pick is None else pick}" for pick in picks]
        mask = f"<{len(listed)} x i32> <{', '.join(listed)}>"
        other = b or a._replace(text="poison")
        return self.let(f"shufflevector {a}, {other}, {mask}", a.element, len(listed))

    def splat(self, a: Val, lanes: int) -> Val:
        if a.lanes or not lanes:
            return a
        if a.text[0] != "%":
            return Val(f"splat ({a})", a.element, lanes)
        wide = vector_type(a.element, lanes)
        first = self.let(f"insertelement {wide} poison, {a}, i32 0", a.element, lanes)
        every = f"shufflevector {first}, {wide} poison, <{lanes} x i32> zeroinitializer"
        return self.let(every, a.element, lanes)
