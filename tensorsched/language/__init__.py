"""The declarative API: tensors, element functions and reductions."""

from tensorsched.language.declare import compute, scan, update
from tensorsched.language.functions import (
    abs,
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    pow,
    rint,
    sin,
    sqrt,
    tanh,
    tf32,
    trunc,
    where,
)
from tensorsched.language.ranges import reduce_axis
from tensorsched.language.reductions import (
    argmax,
    argmin,
    max,
    min,
    prod,
    reducer,
    sum,
)
from tensorsched.language.reference import evaluate
from tensorsched.language.sizes import size
from tensorsched.language.tensor import Tensor, constant, placeholder
from tensorsched.language.value import Value

__all__ = [
    "Tensor",
    "Value",
    "abs",
    "argmax",
    "argmin",
    "ceil",
    "compute",
    "constant",
    "cos",
    "erf",
    "evaluate",
    "exp",
    "expm1",
    "floor",
    "isnan",
    "log",
    "log1p",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "pow",
    "prod",
    "reduce_axis",
    "reducer",
    "rint",
    "scan",
    "sin",
    "size",
    "sqrt",
    "sum",
    "tanh",
    "tf32",
    "trunc",
    "update",
    "where",
]
