"""The layers of networks, which stay whole so that the graph's passes know them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.torch.attention import ATTENTION
from tensorsched.frontends.torch.operators.table import LOWERINGS, cast, lowers
from tensorsched.language import Tensor, Value, compute, minimum, reduce_axis, reductions
from tensorsched.ops.elements import widened, working_type


def affine(x: Any, weight: Any, bias: Any = None) -> Any:
    """An operator of our own, for a product with any number of leading axes."""
    return x @ weight if bias is None else x @ weight + bias


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """As `affine`, with a weight that has a row for each result, as `nn.Linear` has."""
    return affine(x, weight.T, bias)


@lowers("mm.default bmm.default mv dot")
def _affine(dtype: str, x: Any, weight: Any, bias: Any = None) -> Any:
    return _with_bias(partial(ops.matmul, x, weight), dtype, bias)


def _linear(dtype: str, x: Any, weight: Any, bias: Any = None) -> Any:
    return _with_bias(partial(ops.einsum, "...k,jk->...j", x, weight, name="linear"), dtype, bias)


LOWERINGS |= {affine: _affine, linear: _linear}


@lowers("addmm.default baddbmm.default")
def _addmm(dtype: str, bias: Any, x: Any, weight: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _with_bias(partial(ops.matmul, x, weight), dtype, bias, beta, alpha)


def _with_bias(multiply: Any, dtype: str, bias: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a `beta` of 0, not even a NaN in the bias counts."""
    if bias is None:
        return multiply()
    work = working_type(dtype)

    def scaled(term: Any, factor: Any) -> Any:
        is_one = isinstance(factor, int | float) and factor == 1
        return term if is_one else term * cast(factor, work)

    product = scaled(multiply(out_dtype=work), alpha)
    has_bias = isinstance(beta, Tensor) or beta
    return cast(product + scaled(cast(bias, work), beta) if has_bias else product, dtype)


@lowers("convolution")
def _convolution(
    _: str,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    back = partial(ops.conv_transpose, output_padding=output_padding)
    return (back if transposed else ops.conv)(
        x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def _softmax(function: Any, dtype: str, x: Any, dim: int, half_to_float: bool) -> Any:
    x = cast(x, dtype)
    return function(x, dim=dim) if x.ndim else function(x[None], dim=0)[0]


lowers("_softmax")(partial(_softmax, ops.softmax))
lowers("_log_softmax")(partial(_softmax, ops.log_softmax))


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    _: str,
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if dropout:
        raise ComputeError("dropout is not supported")
    if 1 < key.shape[1] < query.shape[1]:  # A group of queries shares each key.
        key, value = (np.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    return [ops.attention(query, key, value, is_causal=is_causal, **options)]


@lowers(ATTENTION)
def _whole_attention(
    dtype: str, q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any
) -> Any:
    return _attention(dtype, q, k, v, is_causal=causal, attn_mask=mask, scale=scale)[0]


def pooled(pool: Any, rank: int, x: Any, size: Any, stride: Any, **options: Any) -> Any:
    """The input may lack its batch axis."""
    is_batch = x.ndim == rank + 2
    result = pool(x if is_batch else x[None], size, stride=stride or None, **options)
    return result if is_batch else result[0]


def _max_pool(
    rank: int,
    _: str,
    x: Any,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    options = {"padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return [pooled(ops.max_pool, rank, x, size, stride, **options)]


def _avg_pool(
    rank: int,
    _: str,
    x: Any,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override is not None:
        raise ComputeError("divisor_override is not supported")
    options = {"padding": padding, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return pooled(ops.avg_pool, rank, x, size, stride, **options)


for _rank in 2, 3:
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))


def _adaptive_pool(reduce: Callable[..., Value], x: Any, size: Sequence[int]) -> Any:
    """`reduce` gets an element of a window, the window's axes and its count of elements."""

    def element(*i: Value) -> Value:
        taps, count = [], 1
        for place, old, new in zip(i[-2:], x.shape[-2:], size, strict=True):
            start, stop = place * old // new, ((place + 1) * old + new - 1) // new
            taps.append(reduce_axis(stop - start, start))
            count *= stop - start
        # The taps are in range already. Clamping lets the compiler see that, and check none.
        at = [minimum(tap, old - 1) for tap, old in zip(taps, x.shape[-2:], strict=True)]
        return reduce(x[(*i[:-2], *at)], taps, count).astype(x.dtype)

    return compute((*x.shape[:-2], *size), element, name="adaptive_pool")


@lowers("_adaptive_avg_pool2d.default")
def _adaptive_avg_pool(dtype: str, x: Any, size: Sequence[int]) -> Any:
    if "float" not in dtype:
        raise ComputeError("averaging integers is not supported")
    return _adaptive_pool(lambda v, taps, count: reductions.sum(widened(v), taps) / count, x, size)


@lowers("adaptive_max_pool2d.default")
def _adaptive_max_pool(_: str, x: Any, size: Sequence[int]) -> Any:
    return [_adaptive_pool(lambda v, taps, _: reductions.max(v, taps), x, size)]
