"""Reductions along rows, and the operators that stand on a softmax."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.language import Tensor, Value, compute, exp, log, maximum, where
from tensorsched.language.derivatives import held_constant
from tensorsched.language.sizes import at_least, is_one, may_be_zero
from tensorsched.ops import checks
from tensorsched.ops.contractions import Labelled, batch_labels, contract, matmul
from tensorsched.ops.elements import (
    Index,
    broadcast_read,
    greatest,
    result_type,
    running_over,
    total,
    widened,
    working_type,
)

Indices = Sequence[Index]


class Rows:
    """A shape seen as rows, each of which runs over `axes`."""

    def __init__(self, shape: Sequence[int], axes: Iterable[int]) -> None:
        self._sizes = {axis: shape[axis] for axis in sorted(axes)}
        # The shape of a statistic of the rows, and the number of elements in each.
        self.shape = tuple(size for axis, size in enumerate(shape) if axis not in self._sizes)
        self.length = math.prod(self._sizes.values())

    def of(self, indices: Indices) -> Indices:
        """The row that holds an element."""
        return tuple(index for axis, index in enumerate(indices) if axis not in self._sizes)

    def running(self) -> Indices:
        """New indices for a reduction along a row."""
        labelled = {f"k{n or ''}": size for n, size in enumerate(self._sizes.values())}
        return tuple(running_over(labelled).values())

    def element(self, row: Indices, along: Indices) -> Indices:
        """The indices of a row's element."""
        indices = list(row)
        for axis, index in zip(self._sizes, along, strict=True):
            indices.insert(axis, index)
        return tuple(indices)

    def reduced(
        self,
        reduce: Callable[[Value, Iterable[Index]], Value],
        term: Callable[[Indices], Value],
        name: str,
    ) -> Tensor:
        along = self.running()
        return compute(
            self.shape, lambda *i: reduce(term(self.element(i, along)), along), name=name
        )


def _mapped(x: Tensor, function: Callable[[Value], Value], name: str) -> Tensor:
    return compute(x.shape, lambda *i: function(x[i]), name=name)


def _exponentials(
    x: Tensor, rows: Rows, name: str, floor: float | None = None, is_causal: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's maximum, held above `floor`; exp of the elements less that; and its row sums."""

    def term(y: Tensor, i: Indices, neutral: float) -> Value:
        """Saying that the masked terms are neutral lets the loops end at the diagonal."""
        return where(i[-1] <= i[-2], widened(y[i]), neutral) if is_causal else widened(y[i])

    peak = rows.reduced(greatest, lambda i: term(x, i, -math.inf), f"{name}.max")
    if floor is not None:
        peak = _mapped(peak, lambda v: maximum(v, floor), f"{name}.shift")
    held_constant(peak)  # Any other shift would give the same softmax.
    powers = compute(x.shape, lambda *i: exp(widened(x[i]) - peak[rows.of(i)]), name=f"{name}.exp")
    return peak, powers, rows.reduced(total, lambda i: term(powers, i, 0), f"{name}.sum")


def _along(function: str, x: Tensor, dim: int) -> Rows:
    checks.floats(function, input=x)
    axis = checks.axis(dim, x, f"{function}'s dim")
    return Rows(x.shape, [axis])


def softmax(x: Tensor, /, *, dim: int = -1, name: str = "softmax") -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `dim`."""
    rows = _along("softmax", x, dim)
    _, powers, sums = _exponentials(x, rows, name)
    scale = _mapped(sums, lambda v: 1 / v, f"{name}.reciprocal")
    return compute(x.shape, lambda *i: (powers[i] * scale[rows.of(i)]).astype(x.dtype), name=name)


def log_softmax(x: Tensor, /, *, dim: int = -1, name: str = "log_softmax") -> Tensor:
    """The logarithm of `softmax`, finite even where that is rounded to 0."""
    rows = _along("log_softmax", x, dim)
    peak, _, sums = _exponentials(x, rows, name)
    logs = _mapped(sums, log, f"{name}.log")

    def element(*i: Value) -> Value:
        return (widened(x[i]) - peak[rows.of(i)] - logs[rows.of(i)]).astype(x.dtype)

    return compute(x.shape, element, name=name)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    name: str = "attention",
) -> Tensor:
    """PyTorch's scaled_dot_product_attention, on operands of shape (..., tokens, width).

    A bool mask is true where a query may see a key; a float mask is added to the scores. A query
    that may see no key gives zeros.
    """
    shape = _scores_shape(query, key, value, attn_mask)
    dtype = result_type("attention", [query, key, value])
    work, width = working_type(dtype), query.shape[-1]
    factor = (
        at_least(width, 1) ** -0.5 if scale is None else checks.real(scale, "attention's scale")
    )
    count = len(shape) - 2
    kept = [*batch_labels(count), "i", "j"]
    operands = [
        Labelled(x, [*batch_labels(count, x.ndim - 2), row, "k"])
        for x, row in ((query, "i"), (key, "j"))
    ]
    sizes = dict(zip(kept, shape, strict=True), k=width)
    products = contract(operands, kept, sizes, work, f"{name}.products")

    def score(*i: Value) -> Value:
        y = products[i] * factor
        if attn_mask is not None:
            mask = broadcast_read(attn_mask, i)
            y = where(mask, y, -math.inf) if mask.dtype == "bool" else y + mask.astype(work)
        return where(i[-1] <= i[-2], y, -math.inf) if is_causal else y

    scores = compute(shape, score, name=f"{name}.scores")
    may_see_none = attn_mask is not None or may_be_zero(shape[-1])
    floor = float(np.finfo(work).min) if may_see_none else None
    _, weights, sums = _exponentials(scores, Rows(shape, [count + 1]), name, floor, is_causal)
    reciprocal = _mapped(
        sums, lambda v: where(v == 0, 0, 1 / v) if may_see_none else 1 / v, f"{name}.reciprocal"
    )
    mixed = (_lower_product if is_causal else matmul)(weights, value, name=f"{name}.weighted")
    return compute(mixed.shape, lambda *i: (mixed[i] * reciprocal[i[:-1]]).astype(dtype), name=name)


def _lower_product(weights: Tensor, value: Tensor, /, *, name: str) -> Tensor:
    """`weights @ value`, without the weights above the diagonal."""
    (k,) = running_over({"k": value.shape[-2]}).values()

    def element(*i: Value) -> Value:
        factors = weights[(*i[:-1], k)], broadcast_read(value, (*i[:-2], k, i[-1]))
        return total(where(k <= i[-2], factors[0] * factors[1].astype(weights.dtype), 0), [k])

    return compute((*weights.shape[:-1], value.shape[-1]), element, name=name)


def _scores_shape(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[int, ...]:
    checks.floats("attention", query=query, key=key, value=value)
    q, k, v = query.shape, key.shape, value.shape
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ComputeError(
            "attention needs a query (..., L, E), a key (..., S, E) and a value (..., S, V), "
            f"got {q}, {k} and {v}."
        )
    batch = checks.broadcast([q[:-2], k[:-2], v[:-2]], "attention's leading sizes")
    shape = (*batch, q[-2], k[-2])
    if mask is not None:
        checks.tensors("attention", attn_mask=mask)
        fits = all(
            is_one(n) or n in (m, 1) for n, m in zip(mask.shape[::-1], shape[::-1], strict=False)
        )
        if not fits or mask.ndim > len(shape) or "int" in mask.dtype:
            raise ComputeError(
                f"attention's attn_mask must hold bools or floats and broadcast to {shape}, "
                f"got {mask.dtype} of shape {mask.shape}."
            )
    return shape
