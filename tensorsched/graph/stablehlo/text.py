"""MLIR's generic syntax, and the few StableHLO operations that the rest is built from."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorsched.ir.types import BFLOAT16, BOOL, INDEX, INT64, DType, Number
from tensorsched.language.elementwise import Values

_PREFIXES = {"bool": "i", "int": "i", "uint": "ui", "float": "f"}


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    def __str__(self) -> str:
        dtype = self.dtype
        element = "bf16" if dtype is BFLOAT16 else f"{_PREFIXES[dtype.kind]}{dtype.bits}"
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{element}>"


class Name(NamedTuple):
    """A value of the program."""

    text: str
    type: Type


def integers(values: Iterable[int]) -> str:
    listed = ", ".join(map(str, values))
    return f"array<i64: {listed}>" if listed else "array<i64>"


def parameters(names: Iterable[Name]) -> str:
    return ", ".join(f"{name.text}: {name.type}" for name in names)


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def new(self, kind: Type) -> Name:
        return Name(f"%v{next(self._numbers)}", kind)

    def operation(
        self,
        name: str,
        operands: Sequence[Name],
        types: Sequence[Type],
        regions: Sequence[Sequence[str]] = (),
        **attributes: object,
    ) -> list[Name]:
        results = [*map(self.new, types)]
        named = f"{', '.join(each.text for each in results)} = " if results else ""
        dialect = "" if "." in name else "stablehlo."
        lines = [f'{named}"{dialect}{name}"({", ".join(each.text for each in operands)})']
        for n, region in enumerate(regions):
            lines[-1] += ", {" if n else " ({"
            lines += [*region, "}" if n < len(regions) - 1 else "})"]
        if attributes:
            lines[-1] += f" {{{', '.join(f'{key} = {x}' for key, x in attributes.items())}}}"
        given = ", ".join(str(each.type) for each in operands)
        lines[-1] += f" : ({given}) -> ({', '.join(map(str, types))})"
        self.lines += lines
        return results

    def one(self, name: str, operands: Sequence[Name], kind: Type, **attributes: object) -> Name:
        return self.operation(name, operands, [kind], (), **attributes)[0]

    @contextlib.contextmanager
    def region(self, types: Iterable[Type]) -> Iterator[tuple[list[Name], list[str]]]:
        """Gives a block's arguments, and a list that holds its lines afterwards."""
        arguments, outer, lines = [*map(self.new, types)], self.lines, list[str]()
        self.lines = []
        yield arguments, lines
        lines += [f"^bb0({parameters(arguments)}):", *(f"  {line}" for line in self.lines)]
        self.lines = outer

    def constant(self, data: Values, dtype: DType) -> Name:
        kind = Type(data.shape, dtype)
        if not data.size:
            text = ""
        elif dtype is BOOL:
            text = str(data.tolist()).lower()
        elif data.ndim or dtype.is_float:  # the exact bits
            text = f'"0x{data.tobytes().hex()}"'
        else:
            text = str(data)
        return self.one("constant", [], kind, value=f"dense<{text}> : {kind}")

    def number(self, value: Number, dtype: DType = INDEX) -> Name:
        return self.constant(np.array(value, dtype.numpy), INT64 if dtype is INDEX else dtype)

    def zeros(self, kind: Type) -> Name:
        return self.broadcast(self.number(0, kind.dtype), kind.shape, ())

    def broadcast(self, x: Name, shape: tuple[int, ...], axes: Sequence[int]) -> Name:
        if x.type.shape == shape and list(axes) == list(range(len(shape))):
            return x
        kind = Type(shape, x.type.dtype)
        return self.one("broadcast_in_dim", [x], kind, broadcast_dimensions=integers(axes))

    def reshape(self, x: Name, shape: tuple[int, ...]) -> Name:
        return x if x.type.shape == shape else self.one("reshape", [x], Type(shape, x.type.dtype))

    def compare(self, direction: str, a: Name, b: Name) -> Name:
        how = f"#stablehlo<comparison_direction {direction}>"
        return self.one("compare", [a, b], Type(a.type.shape, BOOL), comparison_direction=how)
