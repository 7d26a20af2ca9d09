"""Functions of elements. Each means what its namesake in NumPy means."""

from collections.abc import Callable

from tensorsched.ir import make
from tensorsched.ir.types import BOOL, FLOAT32, INDEX
from tensorsched.language.promotion import operand_type
from tensorsched.language.sizes import as_size_if_so
from tensorsched.language.value import Operand, Value, apply, as_value, convert, kind_of


def where(condition: Operand, x: Operand, y: Operand, /) -> Value:
    """`x` where the condition holds, else `y`. The side not taken may read out of bounds."""
    test = make.cast(as_value(condition)._expr, BOOL)
    a, b = as_value(x), as_value(y)
    # An index that depends on data is data itself: it is checked when the kernel runs.
    if all(each.dtype is INDEX for each in (a._expr, b._expr, *test.vars)) and not test.reads:
        return as_size_if_so(Value(make.select(test, a._expr, b._expr)))
    dtype = operand_type("max", (kind_of(a), kind_of(b)))
    return Value(make.select(test, convert(a, dtype), convert(b, dtype)), a._weak and b._weak)


def maximum(x: Operand, y: Operand, /) -> Value:
    """The greater of two values; NaN if either is."""
    return as_size_if_so(apply("max", x, y))


def minimum(x: Operand, y: Operand, /) -> Value:
    """The lesser of two values; NaN if either is."""
    return as_size_if_so(apply("min", x, y))


def pow(x: Operand, y: Operand, /) -> Value:
    """`x ** y`. An integer to a negative power is truncated: 0, unless the base is 1 or -1."""
    return apply("pow", x, y)


def isnan(x: Operand, /) -> Value:
    """Whether the value is NaN."""
    return apply("ne", x, x)


def _unary(name: str, meaning: str) -> Callable[[Operand], Value]:
    def function(x: Operand, /) -> Value:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return function


abs = _unary("abs", "The absolute value.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "e to the power x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
sin = _unary("sin", "The sine of x radians.")
cos = _unary("cos", "The cosine of x radians.")
floor = _unary("floor", "The nearest whole number not above x.")
ceil = _unary("ceil", "The nearest whole number not below x.")
trunc = _unary("trunc", "The nearest whole number towards zero.")
rint = _unary("rint", "The nearest whole number; halves go to the even one.")


def tf32(x: Operand, /) -> Value:
    """`x` as a float32 with 10 bits of fraction; halves go away from zero.

    A GPU's tensor cores can sum the products of two such numbers.
    """
    return Value(make.op("tf32", convert(as_value(x), FLOAT32)))
