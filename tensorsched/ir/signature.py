"""Signatures, which say how many operands an operator takes and of which types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tensorsched.ir.expr import Const, Expr
from tensorsched.ir.types import INDEX, DType


class Slot(Enum):
    """Stands in a signature where no single type is meant."""

    T = auto()  # The same type wherever it stands, of one of the signature's kinds.
    ANY = auto()
    COUNT = auto()  # A constant index that is not negative.
    EXTENT = auto()  # A count, or an index that depends on sizes alone.


@dataclass(frozen=True)
class Signature:
    """The kinds that `T` may have are those of `DType.kind`, and "index"."""

    operands: tuple[DType | Slot, ...]
    result: DType | Slot
    kinds: tuple[str, ...] = ()
    is_variadic: bool = False  # Any further operands may follow those listed.
    requires: Callable[[Sequence[Expr]], bool] | None = None

    def accepts(self, args: Sequence[Expr]) -> bool:
        extra = len(args) - len(self.operands)
        if extra < 0 or (extra and not self.is_variadic):
            return False
        shared = self._shared_type(args)
        if shared and ("index" if shared is INDEX else shared.kind) not in self.kinds:
            return False
        for slot, arg in zip(self.operands, args, strict=False):
            if slot is Slot.COUNT or slot is Slot.EXTENT:
                is_symbolic = slot is Slot.EXTENT and arg.dtype is INDEX and arg.is_of_sizes
                if not (is_symbolic or is_count(arg)):
                    return False
            elif slot is not Slot.ANY and arg.dtype is not (shared if slot is Slot.T else slot):
                return False
        return self.requires is None or self.requires(args)

    def result_type(self, args: Sequence[Expr]) -> DType | None:
        """None if the operands do not decide it, as for a cast."""
        if self.result is Slot.T:
            return self._shared_type(args)
        return self.result if isinstance(self.result, DType) else None

    def _shared_type(self, args: Sequence[Expr]) -> DType | None:
        return args[self.operands.index(Slot.T)].dtype if self.kinds else None


def is_count(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.dtype is INDEX and expr.lo >= 0
