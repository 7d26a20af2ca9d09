"""Means, variances and covariances."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.operands import Table, array, by_name, mask_for
from tensorsched.frontends.numpy.reductions import axes_of, reduced
from tensorsched.frontends.numpy.variables import dtype_of, variable
from tensorsched.graph.ir import Editor, Graph
from tensorsched.language import Tensor, Value, reductions
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import at_least, for_users
from tensorsched.ops import checks
from tensorsched.ops.elements import widened, working_type
from tensorsched.ops.normalization import moments


def _mean_type(x: Tensor, dtype: Any) -> np.dtype[Any]:
    return element_type(dtype or (x.dtype if "float" in x.dtype else "float64")).numpy


def _average(name: str, x: Tensor, axis: Any, dtype: Any, keepdims: bool, less: float) -> Tensor:
    dtype = _mean_type(x, dtype)
    count = at_least(math.prod(x.shape[n] for n in axes_of(x, axis)) - less, 0)

    def reduce(value: Value, along: list[Value]) -> Value:
        return (reductions.sum(widened(value.astype(dtype)), along) / (count * 1.0)).astype(dtype)

    return reduced(name, x, axis, keepdims, reduce)


def _average_where(x: Any, axis: Any, keepdims: bool, less: float, where: Any) -> Any:
    """Of the elements that a mask selects, in float32 for 16-bit floats."""
    mask, dtype = mask_for(x, where), working_type(x.dtype)
    count = np.maximum(np.sum(mask, axis, keepdims=keepdims) - less, 0)
    return ufuncs.astype(np.sum(x, axis, dtype, keepdims=keepdims, where=mask) / count, dtype)


def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Tensor:
    x = variable(a)
    if where is not True:
        x = ufuncs.astype(x, _mean_type(x, dtype), copy=False)
        return ufuncs.astype(_average_where(x, axis, keepdims, 0, where), x.dtype, copy=False)
    result = _average("mean", x, axis, dtype, keepdims, 0)
    if result.dtype == x.dtype and 0 not in x._array.shape:
        notes.get().means[result._array] = x._array, tuple(axes_of(x, axis))
    return result


def with_means_from_moments(graph: Graph) -> Graph:
    """Where the same rows have a variance too, their mean comes from the same two passes.

    The variance of equal values is exactly 0. A plain sum would leave its rounding error in
    `x - mean`, and standardising would divide that by 0.
    """
    editor, gathered = Editor(graph), notes.get()
    for stage in graph.definitions if gathered.variances else ():
        current, old = editor.current(stage), stage.outputs[0]
        if (rows := gathered.means.get(old)) in gathered.variances:
            exact = moments(Tensor(current.inputs[0]), rows[1], name="var").mean()
            shaped = ops.reshape(exact, for_users(old.shape), name="mean")
            editor.replace(stage, [ufuncs.astype(shaped, old.dtype.numpy, copy=False)._array])
    return editor.finish()


def _variance(x: Tensor, axis: Any, dtype: Any, ddof: float, keepdims: bool) -> Tensor:
    """In float32 for 16-bit floats, whose squares soon overflow."""
    if "float" not in dtype.name:  # NumPy then truncates the mean too.
        centred = ufuncs.call(np.subtract, x, mean(x, axis, dtype, keepdims=True))
        return _average("var", ufuncs.call(np.square, centred), axis, dtype, keepdims, ddof)
    axes = axes_of(x, axis)
    floats = x if "float" in x.dtype else ufuncs.astype(x, "float64")
    wide = ufuncs.astype(floats, dtype) if dtype.itemsize > dtype_of(floats).itemsize else floats
    notes.get().variances.add((wide._array, tuple(axes)))
    found = moments(wide, axes, name="var").variance(correction=ddof)
    kept = [1 if n in axes else size for n, size in enumerate(x.shape)]
    return ops.reshape(found, kept, name="var") if keepdims else found


def _variance_where(
    x: Any, axis: Any, dtype: Any, ddof: float, keepdims: bool, where: Any, centre: Any
) -> Any:
    """Of the selected elements, about `centre` if that is given."""
    x = ufuncs.astype(x, working_type(dtype.name), copy=False)
    deviations = x - (_average_where(x, axis, True, 0, where) if centre is None else centre)
    return _average_where(deviations * deviations, axis, keepdims, ddof, where)


def spread(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Tensor:
    """A "var" or a "std"."""
    x = variable(a)
    if correction is not None and ddof:
        raise ComputeError(f"{name}'s ddof and correction mean the same. Give only one.")
    dtype, ddof = _mean_type(x, dtype), ddof if correction is None else correction
    if where is True and mean is None:
        found = _variance(x, axis, dtype, ddof, keepdims)
    else:
        found = _variance_where(x, axis, dtype, ddof, keepdims, where, mean)
    return ufuncs.astype(found if name == "var" else ufuncs.call(np.sqrt, found), dtype, copy=False)


def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x = array(a)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        scale = math.prod(x.shape[n] for n in axes_of(x, axis))
    else:
        spread_out = _weights_along(x, array(weights), axis)
        dtype = ufuncs.result_type(_mean_type(x, None), spread_out)
        scale = np.sum(spread_out, axis, dtype, keepdims=keepdims)
        result = np.sum(np.multiply(x, spread_out, dtype=dtype), axis, keepdims=keepdims) / scale
    return (result, array(ufuncs.full_like(result, scale))) if returned else result


def _weights_along(x: Any, weights: Any, axis: Any) -> Any:
    """With as many axes as `x`."""
    if weights.shape == x.shape:
        return weights
    axes = () if axis is None else normalize_axis_tuple(axis, x.ndim)
    if axis is None or weights.shape != tuple(x.shape[n] for n in axes):
        raise ComputeError(
            f"weights of shape {weights.shape} do not fit the shape {x.shape}. Give them that "
            "shape, or the sizes of the axes that axis= names."
        )
    others = tuple(n for n in range(x.ndim) if n not in axes)
    return np.expand_dims(weights.transpose(np.argsort(axes).tolist()), others)


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [array(each) for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in given):
        raise ComputeError("cov takes vectors and matrices. Reshape the other axes away.")
    dtype = dtype or ufuncs.result_type(*given, "float64")
    parts = [np.atleast_2d(each) if rowvar or each.ndim < 2 else each.T for each in given]
    if not rowvar and y is not None and given[1].ndim == 2 and given[1].shape[0] == 1:
        parts[1] = given[1]  # NumPy takes a single row of `y` for one variable.
    x: Any = np.concatenate(parts, dtype=dtype)
    ddof = int(not bias) if ddof is None else checks.integer(ddof, "cov's ddof")
    factors = [array(each).astype("float64") for each in (fweights, aweights) if each is not None]
    if any(each.shape != x.shape[1:] for each in factors):
        raise ComputeError(f"cov needs one weight for each of its {x.shape[1]} observations.")
    weights = functools.reduce(np.multiply, factors) if factors else None
    centred = (x - average(x, 1, weights, keepdims=True)).astype(dtype)
    if weights is None:
        products, freedom = centred @ centred.T, array(x.shape[1]) - ddof
    else:
        lost = ddof if aweights is None else ddof * (weights * factors[-1]).sum() / weights.sum()
        products, freedom = centred @ (centred * weights).T, weights.sum() - lost
    return (products * (1 / np.maximum(freedom, 0))).astype(products.dtype).squeeze()


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diagonal(c))
    return np.clip(c / deviations[:, None] / deviations, -1, 1)


FUNCTIONS: Table = {
    **by_name(mean, average, cov, corrcoef),
    **{name: functools.partial(spread, name) for name in ("var", "std")},
}
