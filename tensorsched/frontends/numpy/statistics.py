"""NumPy's `mean`, `var` and `std`."""

import math
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.reductions import axes_of, reduced
from tensorsched.frontends.numpy.variables import dtype_of, notes, variable
from tensorsched.graph.ir import Editor, Graph
from tensorsched.language import Tensor, Value, reductions
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import at_least, for_users
from tensorsched.ops.elements import widened
from tensorsched.ops.normalization import moments


def _mean_type(x: Tensor, dtype: Any) -> np.dtype[Any]:
    return element_type(dtype or (x.dtype if "float" in x.dtype else "float64")).numpy


def _average(name: str, x: Tensor, axis: Any, dtype: Any, keepdims: bool, less: float) -> Tensor:
    dtype = _mean_type(x, dtype)
    count = at_least(math.prod(x.shape[n] for n in axes_of(x, axis)) - less, 0)

    def reduce(value: Value, along: list[Value]) -> Value:
        return (reductions.sum(widened(value.astype(dtype)), along) / (count * 1.0)).astype(dtype)

    return reduced(name, x, axis, keepdims, reduce)


def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    x = variable(a)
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


def var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    x = variable(a)
    dtype = _mean_type(x, dtype)
    return ufuncs.astype(_variance(x, axis, dtype, ddof, keepdims), dtype, copy=False)


def std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    x = variable(a)
    dtype = _mean_type(x, dtype)
    root = ufuncs.call(np.sqrt, _variance(x, axis, dtype, ddof, keepdims))
    return ufuncs.astype(root, dtype, copy=False)
