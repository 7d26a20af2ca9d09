"""The callable that users get for a compiled computation."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

from tensorsched.codegen.module import Parameter
from tensorsched.errors import Error
from tensorsched.ir.printer import quote
from tensorsched.pickling import Recipe


class Kernel:
    """A compiled computation. `kernel(*inputs, out=None)` gives an array, or a tuple of them."""

    # With `__call__` in a slot, a call goes straight to the native entry, with no Python frame.
    __slots__ = ("__call__", "__weakref__", "_export", "_recipe", "_signature", "_source")

    def __init__(
        self, call: Callable[..., Any], source: Callable[[str], str], signature: str
    ) -> None:
        self.__call__: Callable[..., Any] = call
        self._source = source
        self._signature = signature
        # Whoever loads the kernel fills these in, from what only they know.
        self._recipe: Callable[[], Recipe] = _refuse_pickling
        self._export: Callable[[str | os.PathLike[str], str], None] = _refuse_export

    def source(self, kind: str) -> str:
        """The kernel's code as "loops", "llvm" or "asm", which for a GPU is also called "ptx"."""
        return self._source(kind)

    def export(self, folder: str | os.PathLike[str], *, name: str = "kernel") -> None:
        """Write what `ts.load` opens and a C program links. `name` starts each file and symbol."""
        self._export(folder, name)

    def __reduce__(self) -> Recipe:
        return self._recipe()

    def __deepcopy__(self, memo: object = None) -> Self:
        """A kernel never changes, so it is its own copy, as a function is."""
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<Kernel {self._signature}>"


def _refuse_export(folder: object, name: str) -> NoReturn:
    raise Error("this kernel was loaded, and has no source to export. Copy its folder instead.")


def _refuse_pickling() -> NoReturn:
    raise Error("this kernel does not know what it was built from, so it cannot be pickled.")


def signature_of(inputs: Sequence[Parameter], outputs: Sequence[Parameter], chip: str) -> str:
    return f"({_listed(inputs)}) -> ({_listed(outputs)}) for {chip}"


def _listed(parameters: Sequence[Parameter]) -> str:
    return ", ".join(
        f"{quote(each.name)}: {each.dtype}[{', '.join(map(str, each.shape))}]"
        for each in parameters
    )
