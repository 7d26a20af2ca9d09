"""Sizes that are known only when a kernel is called, as users hold them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.ir import index
from tensorsched.ir.expr import Const, Expr, Op, SizeVar
from tensorsched.ir.extents import as_extent, typical
from tensorsched.ir.operators import MATH_FUNCTIONS
from tensorsched.ir.types import BOOL, INDEX, Number
from tensorsched.ir.walk import postorder
from tensorsched.language import guards
from tensorsched.language.exactness import is_as_in_python, never_wraps
from tensorsched.language.local_sizes import has_locals
from tensorsched.language.value import Value, apply, as_value

# While a function is traced, this makes a size an operand of NumPy's functions.
as_operand: ContextVar[Callable[[Any], Any] | None] = ContextVar("as_operand", default=None)


def _operator(name: str, ufunc: np.ufunc, swapped: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        is_numpys = isinstance(other, np.ndarray | np.generic)
        if is_numpys and as_operand.get():
            return ufunc(other, self) if swapped else ufunc(self, other)
        return _applied(name, other, self) if swapped else _applied(name, self, other)

    return method


def _applied(name: str, *operands: Any) -> Any:
    # In a traced function's own code, as against a body, a size stands for a Python number.
    tracing = guards.current.get() if as_operand.get() else None
    whole = np.integer | bool if tracing else np.integer
    given = [int(x) if isinstance(x, whole) else x for x in operands]
    if not all(isinstance(x, Value | int | float | np.generic) for x in given):
        return NotImplemented
    if any(isinstance(x, Value) and not isinstance(x, Size) for x in given):
        return apply(name, *given)
    if name == "pow" and type(given[1]) is int and 0 <= given[1] <= limits.RANK:
        return given[0] ** (given[1] - 1) * given[0] if given[1] else 1
    if name in ("div", "floordiv", "mod"):
        if tracing and is_local(given[1]):
            tracing.require(apply("ne", given[1], 0)._expr, "ZeroDivisionError: division by zero")
        elif surely(given[1] == 0):
            raise ZeroDivisionError("division by zero")
    result = settled(apply(name, *given))
    if isinstance(result, Size) and guards.current.get() and is_local(*given):
        return _on_locals(name, given, result)
    if tracing and isinstance(result, Size) and result._expr.dtype is not INDEX:
        return _as_in_python(name, given, result, tracing)
    if name in ("eq", "ne") and isinstance(result, Size):
        # Sizes of one name are one size, even if they were declared with other options.
        texts = [repr(as_value(each)._expr) for each in given]
        return _Equality(result._expr, (texts[0] == texts[1]) == (name == "eq"))
    return result


def _on_locals(name: str, given: Sequence[Any], result: Size) -> Any:
    """Beyond the index algebra, the user's arithmetic goes on with traced numbers."""
    expr, convert = result._expr, as_operand.get()
    is_whole = all(as_value(each)._expr.dtype is INDEX for each in given)
    if name in ("eq", "ne") and is_whole:
        is_broadcast = any(type(each) is int and each in (0, 1) for each in given)
        return _Presumed(expr, None if is_broadcast else name == "eq")
    fits = expr.dtype in (INDEX, BOOL) and max(-expr.lo, expr.hi) < 2**62
    if convert is None or (is_whole and fits) or _is_asked_by_the_compiler():
        return result
    return (_IN_PYTHON.get(name) or getattr(operator, name))(*map(convert, given))


def _as_in_python(name: str, given: Sequence[Any], result: Size, tracing: guards.Guards) -> Any:
    """Where compiled code would give another result, Python works on the sizes' numbers."""
    if result._expr.dtype is BOOL:
        return bool(result)
    operands = [Value(x._expr, x._weak) for x in map(as_value, given)]
    if name == "pow" and result._expr.dtype.is_integer and given[1] < 0:
        return _applied(name, given[0] * 1.0, given[1])
    conditions = [never_wraps(each._expr, tracing.shapes) for each in operands]
    if all(map(tracing.decide, [*conditions, is_as_in_python(name, operands, result)])):
        return result
    numbers = [x._number() if isinstance(x, Size) else x for x in given]
    return _IN_PYTHON[name](*numbers)


def if_it_fits(size: Size) -> Size | Number:
    """In a trace, a size that compiled code can hold, and else its number."""
    tracing = guards.current.get()
    fits = (
        tracing is None or is_local(size) or tracing.decide(never_wraps(size._expr, tracing.shapes))
    )
    return size if fits else size._number()


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "floordiv": operator.floordiv, "mod": operator.mod, "pow": operator.pow, "neg": operator.neg,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "shl": operator.lshift, "shr": operator.rshift, "abs": abs, "min": min, "max": max,
}  # fmt: skip


def _is_asked_by_the_compiler() -> bool:
    frame = sys._getframe(1)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    # The hooks of converted code act for the user.
    return module.startswith("tensorsched.") and not module.startswith(
        "tensorsched.frontends.python"
    )


class Size(Value):
    """A number that depends on sizes alone. It serves as an extent, and as a value in a body."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To a traced function a size is an int, as it is when the shapes are fixed.

        `isinstance` and `match` ask this. The compiler's own tests must still tell the two apart.
        """
        if guards.current.get() is None or _is_asked_by_the_compiler():
            return type(self)
        return self._python_type()

    @property
    def ndim(self) -> int:
        """With these two, `np.ndim` and `np.shape` need no number."""
        return 0

    @property
    def shape(self) -> tuple[()]:
        return ()

    def _python_type(self) -> type:
        return float if self._expr.dtype.is_float else bool if self._expr.dtype is BOOL else int

    def __getattr__(self, name: str) -> Any:
        """In a trace, the methods of a Python number, such as `bit_length`."""
        if (
            name.startswith("_")
            or not guards.current.get()
            or not hasattr(self._python_type(), name)
        ):
            raise AttributeError(f"a size has no attribute {name!r}")
        return getattr(self._number(), name)

    def __hash__(self) -> int:
        """In a trace it must be the number's, or a lookup in a dict of ints would miss."""
        return hash(self._number() if guards.current.get() else self._expr)

    def __repr__(self) -> str:
        is_formula = not guards.current.get() or (is_local(self) and _is_asked_by_the_compiler())
        return repr(self._expr if is_formula else self._number())

    def _refusal(self, what: str) -> ComputeError:
        return ComputeError(
            f"{self} has no {what} until the kernel is called. Use ts.where for `if`, ts.minimum "
            "and ts.maximum for min() and max(), or give a fixed size."
        )

    def __bool__(self) -> bool:  # type: ignore[override]
        test = self if self._expr.dtype is BOOL else self != 0
        if not isinstance(test, Size) or (tracing := guards.current.get()) is None:
            if test is not self:
                return bool(test)
            raise self._refusal("truth value")
        if is_local(test) and _is_asked_by_the_compiler():
            return tracing.presume(test._expr, test.expected if type(test) is _Presumed else None)
        return tracing.decide(test._expr)

    def _number(self) -> Number:
        if (tracing := guards.current.get()) is None:
            raise self._refusal("value")
        return tracing.number(self._expr)

    def __index__(self) -> int:  # type: ignore[override]
        return operator.index(self._number())  # type: ignore[arg-type]

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:  # type: ignore[override]
        return float(self._number())

    __trunc__ = __int__  # type: ignore[assignment]

    def __round__(self, digits: Any = None) -> Any:
        return self if self._expr.dtype is INDEX and not digits else round(self._number(), digits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:  # type: ignore[override]
        return np.array(self._number(), dtype)

    def __format__(self, specification: str) -> str:
        if is_local(self) and _is_asked_by_the_compiler():
            return repr(self._expr)
        return format(self._number(), specification) if specification else repr(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:  # type: ignore[override]
        name = _BY_UFUNC.get(ufunc) if method == "__call__" and not options else None
        if convert := as_operand.get():
            operands = [convert(x) if isinstance(x, Size) else x for x in given]
            return getattr(ufunc, method)(*operands, **options)
        if name is None:
            raise ComputeError(
                f"np.{ufunc.__name__} does not take {self}, which has no value until the kernel "
                "is called. Use Python's operators and the functions of ts, as ts.sqrt for np.sqrt."
            )
        return _applied(name, *given)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return _applied("neg", self)

    def __abs__(self) -> Any:
        return _applied("abs", self)

    def __invert__(self) -> Any:
        return _applied("not", self)

    __add__, __radd__ = _operator("add", np.add), _operator("add", np.add, True)
    __sub__, __rsub__ = _operator("sub", np.subtract), _operator("sub", np.subtract, True)
    __mul__, __rmul__ = _operator("mul", np.multiply), _operator("mul", np.multiply, True)
    __truediv__, __rtruediv__ = _operator("div", np.divide), _operator("div", np.divide, True)
    __floordiv__ = _operator("floordiv", np.floor_divide)
    __rfloordiv__ = _operator("floordiv", np.floor_divide, True)
    __mod__, __rmod__ = _operator("mod", np.mod), _operator("mod", np.mod, True)
    __pow__, __rpow__ = _operator("pow", np.power), _operator("pow", np.power, True)
    __and__ = __rand__ = _operator("and", np.bitwise_and)
    __or__ = __ror__ = _operator("or", np.bitwise_or)
    __xor__ = __rxor__ = _operator("xor", np.bitwise_xor)
    __lshift__, __rshift__ = _operator("shl", np.left_shift), _operator("shr", np.right_shift)
    __rlshift__ = _operator("shl", np.left_shift, True)
    __rrshift__ = _operator("shr", np.right_shift, True)
    __lt__, __gt__ = _operator("lt", np.less), _operator("lt", np.less, True)
    __le__, __ge__ = _operator("le", np.less_equal), _operator("le", np.less_equal, True)
    __eq__, __ne__ = _operator("eq", np.equal), _operator("ne", np.not_equal)


_BY_UFUNC: dict[np.ufunc, str] = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "div",
    np.floor_divide: "floordiv",
    np.mod: "mod",
}


class _Equality(Size):
    """Outside a trace, its truth is whether the two sides are the same at every size.

    That lets shapes be compared as tuples are.
    """

    __slots__ = ("_at_every_size",)

    def __init__(self, expr: Expr, at_every_size: bool) -> None:
        super().__init__(expr)
        self._at_every_size = at_every_size

    def __bool__(self) -> bool:  # type: ignore[override]
        return super().__bool__() if guards.current.get() else self._at_every_size


class _Presumed(Size):
    """A comparison of local sizes, with the answer that an operator expects if it is the asker."""

    __slots__ = ("expected",)

    def __init__(self, expr: Expr, expected: bool | None) -> None:
        super().__init__(expr)
        self.expected = expected


def is_local(*extents: object) -> bool:
    """Whether any of them can change within a call."""
    return any(isinstance(each, Size) and has_locals(each._expr) for each in extents)


def answer_to(condition: Any) -> bool | None:
    """The truth of a test on numbers and sizes, or None if it can change within a call."""
    tracing = guards.current.get()
    return tracing.answer(condition._expr) if tracing and is_local(condition) else bool(condition)


def settled(value: Value) -> Any:
    """A Python number if the value is a constant index or bool, and a `Size` if it can be one."""
    expr = value._expr
    if isinstance(expr, Const) and expr.dtype in (INDEX, BOOL):
        return expr.value
    return as_size_if_so(value)


def as_size_if_so(value: Value) -> Value:
    return Size(value._expr, value._weak) if value._expr.is_of_sizes else value


def size(name: str, *, typical: int | None = None, most: int | None = None) -> Size:
    """A size that is read from the arguments of each call. Sizes of one name are one size.

    The rules and the tuner aim at `typical`. A call with a size above `most` is refused.
    """
    if not isinstance(name, str) or not name:
        raise ComputeError(f"a size's name must be a string that is not empty, got {name!r}.")
    highest = _option(name, "most", most, limits.TENSOR_ELEMENTS) or limits.TENSOR_ELEMENTS
    return Size(SizeVar(name, 0, highest, _option(name, "typical", typical, highest)))


def _option(name: str, option: str, value: object, highest: int) -> int | None:
    if value is None:
        return None
    if not isinstance(value, int | np.integer) or not 1 <= value <= highest:
        raise ComputeError(
            f"size {name!r} has {option}={value!r}. Give a whole number from 1 to {highest:,}."
        )
    return int(value)


def extent_of(given: Any) -> int:
    """A user's extent as the compiler holds it. One of sizes is empty where it is negative."""
    if isinstance(given, Size):
        _refuse_as_extent(given._expr)
    if isinstance(given, Value) and given._expr.dtype is INDEX:
        given = given._expr if given._expr.is_of_sizes else settled(given)
    return as_extent(index.maximum(given, 0)) if isinstance(given, Expr) else operator.index(given)


def _refuse_as_extent(expr: Expr) -> None:
    """Extents are worked out before the kernel's own code, with only what every chip has."""
    if expr.dtype.is_float:
        raise ComputeError(f"the extent {expr} is a float. Divide with //, which gives an integer.")
    for node in postorder([expr]) if expr.dtype is INDEX and expr.args else ():
        if isinstance(node, Op) and node.dtype is not INDEX:
            is_narrow = node.dtype.is_float and node.dtype.bits < 32
            if is_narrow or node.name in (*MATH_FUNCTIONS, "floordiv", "mod"):
                raise ComputeError(
                    f"an extent cannot depend on {node}. Write its test with +, -, *, /, and "
                    "with // and % of whole numbers by ones that are not negative."
                )


def for_users(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The inverse of `extent_of`, for a whole shape."""
    return tuple([x if isinstance(x, int) else Size(x) for x in shape])


def is_one(extent: int) -> bool:
    """Whether an extent is 1 in every call. Unlike `extent == 1`, this makes no guard."""
    return not isinstance(extent, Size) and extent == 1


def may_be_zero(extent: int) -> bool:
    return as_value(extent)._expr.lo <= 0


def at_least(extent: Any, least: int) -> int:
    """`max(extent, least)`, with no guard."""
    return max(extent, least) if is_number(extent, least) else _applied("max", extent, least)


def at_most(extent: int, most: int) -> int:
    return min(extent, most) if is_number(extent, most) else _applied("min", extent, most)


def in_order(a: int, b: int) -> tuple[int, int]:
    """The lower and the higher. The guard of either answer includes the sizes where they tie."""
    tracing = guards.current.get()
    if tracing and is_local(a, b):
        for lower, higher in (a, b), (b, a):
            if tracing.proves(apply("le", lower, higher)._expr):
                return lower, higher
        return at_most(a, b), at_least(a, b)
    if tracing and not is_number(a, b) and not tracing.holds(apply("le", a, b)._expr):
        a, b = b, a
    return (a, b) if a <= b else (b, a)


def is_number(*extents: object) -> bool:
    return not any(isinstance(each, Size) for each in extents)


def surely(condition: object) -> bool:
    """For a test that refuses arguments. Outside a trace, one that depends on sizes is false."""
    if (tracing := guards.current.get()) and isinstance(condition, Size) and is_local(condition):
        return tracing.presume(condition._expr, False)
    is_open = isinstance(condition, Size) and guards.current.get() is None
    return not is_open and bool(condition)


def typical_of(extent: int) -> int:
    """A number for choices that affect only speed."""
    return typical(extent_of(extent))
