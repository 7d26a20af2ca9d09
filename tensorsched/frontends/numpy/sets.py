"""Picking and finding distinct elements, whose results have lengths that come from data."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib._arraysetops_impl import UniqueAllResult, UniqueCountsResult, UniqueInverseResult

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.compaction import argwhere, flatnonzero, nonzero
from tensorsched.frontends.numpy.indexing import take
from tensorsched.frontends.numpy.operands import Table, array, by_name
from tensorsched.frontends.numpy.variables import holds_tensors
from tensorsched.frontends.numpy.views import along_axis
from tensorsched.language import Value, compute
from tensorsched.language import functions as f
from tensorsched.language.sizes import at_least, is_number


def compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    if np.ndim(condition) != 1:
        raise ValueError("condition must be a 1-d array")
    return take(a, flatnonzero(condition), axis)


def extract(condition: Any, arr: Any) -> Any:
    return take(arr, flatnonzero(condition))


def _starts_of_runs(rows: Any, equal_nan: bool) -> Any:
    """Whether each row differs from the one before it."""

    def differs(i: Value, *others: Value) -> Any:
        own, before = rows[(i, *others)], rows[(f.maximum(i - 1, 0), *others)]
        is_new = own != before
        return (i == 0) | (
            is_new & ~f.isnan(before) if equal_nan and "float" in rows.dtype else is_new
        )

    found: Any = compute(rows.shape, differs, name="unique.starts")
    return found.any(axis=1) if rows.ndim > 1 else found


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = array(ar)
    items = x.reshape(-1) if axis is None else np.moveaxis(x, axis, 0)
    length = items.shape[0]
    rows = items.reshape(length, math.prod(items.shape[1:])) if items.ndim > 1 else items
    needs_order = return_index or return_inverse or rows.ndim > 1
    order: Any = needs_order and (np.lexsort(rows.T[::-1]) if rows.ndim > 1 else np.argsort(rows))
    ordered = rows[order] if needs_order else np.sort(rows)
    is_start = _starts_of_runs(ordered, equal_nan and rows.ndim == 1)
    starts: Any = flatnonzero(is_start)
    count = starts.shape[0]
    results = [np.moveaxis(items[order[starts]], 0, axis or 0) if needs_order else ordered[starts]]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        inverse = np.zeros_like(order)
        inverse[order] = np.cumsum(is_start) - 1
        results.append(inverse.reshape(x.shape) if axis is None else inverse)
    if return_counts:

        def run_length(i: Value) -> Any:
            return f.where(i + 1 < count, starts[f.minimum(i + 1, count - 1)], length) - starts[i]

        results.append(compute(count, run_length, name="unique.counts"))
    return tuple(results) if results[1:] else results[0]


def _filtered(keeps: bool, ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    first = array(ar1).reshape(-1) if assume_unique and not keeps else unique(ar1)
    found = extract(np.isin(first, ar2, invert=not keeps), first)
    return found.astype(np.result_type(first, array(ar2))) if keeps else found


def trim_zeros(filt: Any, trim: str = "fb") -> Any:
    x = array(filt)
    places = np.arange(x.shape[0], like=x)
    first = (
        np.min(places, where=x != 0, initial=at_least(x.shape[0], 0))
        if "f" in trim.lower()
        else None
    )
    last = np.max(places, where=x != 0, initial=-1) + 1 if "b" in trim.lower() else None
    return x[first:last]


def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    x, along = along_axis(arr, axis)
    length = x.shape[along]
    if is_number(length) and not holds_tensors(obj):
        return take(x, np.delete(np.arange(length), obj), along)
    places: Any = np.arange(length, like=array(x))
    if isinstance(obj, slice) or np.ndim(obj):
        keeps = np.ones_like(places, bool)
        keeps[obj] = False
        return compress(keeps, x, along)
    return take(x, places[:-1] + (places[:-1] >= places[obj]), along)


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    if isinstance(obj, slice) or np.ndim(obj):
        raise ComputeError("insert is traced with one index. Use np.concatenate for several.")
    x, along = along_axis(arr, axis)
    rows, new = np.moveaxis(array(x), along, 0), array(values).astype(x.dtype)
    new = new[(None,) * (x.ndim - new.ndim)]
    both = np.concatenate([rows, np.broadcast_to(new, (new.shape[0], *rows.shape[1:]))])
    length, count = rows.shape[0], new.shape[0]
    at = np.arange(length + 1, like=both)[np.where(array(obj) < 0, obj - 1, obj)]
    i = np.arange(length + count, like=both)
    sources = np.where(i < at, i, np.where(i < at + count, i - at + length, i - count))
    return np.moveaxis(both[sources], 0, along)


_distinct = partial(unique, equal_nan=False)
FUNCTIONS: Table = {
    **by_name(
        argwhere, compress, delete, extract, flatnonzero, insert, nonzero, trim_zeros, unique
    ),
    "unique_values": lambda x, /: _distinct(x),
    "unique_counts": lambda x, /: UniqueCountsResult(*_distinct(x, return_counts=True)),
    "unique_inverse": lambda x, /: UniqueInverseResult(*_distinct(x, return_inverse=True)),
    "unique_all": lambda x, /: UniqueAllResult(*_distinct(x, True, True, True)),
    "union1d": lambda ar1, ar2: unique(np.concatenate([array(x).reshape(-1) for x in (ar1, ar2)])),
    "intersect1d": partial(_filtered, True),
    "setdiff1d": partial(_filtered, False),
}
