"""JSON data as a computation. The data may come from anywhere, so all of it is verified."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.ir.expr import Buffer, Expr, Monoid, SizeVar, Var, is_op
from tensorsched.ir.extents import as_extent
from tensorsched.ir.printer import quote
from tensorsched.ir.types import BOOL, INDEX, DType
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Array, Computation, Definition
from tensorsched.language.kinds import MAP, Reduction, Scan, StageKind, Update
from tensorsched.language.ranges import is_unbounded
from tensorsched.language.serial.encode import VERSION, Json, variables
from tensorsched.language.serial.guards import refuse_unguarded_stages
from tensorsched.language.serial.nodes import NodeTable, dtype_named, expect, pick, read_of, require
from tensorsched.language.snapshots import snapshot
from tensorsched.language.tensor import checked_name, checked_shape

_TYPE = re.compile(r"(\w+)\[((?:e?\d{1,20},)*e?\d{1,20})?\]", re.ASCII)
Named = Mapping[str, Expr]
# A prime, so that the rows of a stand-in differ whatever their length.
_PATTERN_LENGTH = 4099


def from_json(data: object) -> Computation:
    """The computation, with the same stand-in contents for its constants every time."""
    computation = outline(data)
    refuse_unguarded_stages(computation)
    _fill_constants(computation)
    return computation


def outline(data: object, constants: Sequence[NDArray[Any]] = ()) -> Computation:
    """Enough to hash or print. No read is proved inside its tensor, so run it only if the data
    comes from this package. Constants hold zeros, unless their contents are given."""
    try:
        computation = _computation(expect(data, dict, "it"))
    except ComputeError as error:
        raise ComputeError(f"this is not a valid computation: {error}") from None
    for array, contents in zip(computation.constants, constants, strict=False):
        object.__setattr__(array, "data", snapshot(contents, array.dtype.numpy))
    return computation


def _listed(data: Json, field: str) -> list[Any]:
    return expect(data.get(field), list, f'"{field}"')


def _pairs(data: Json, field: str) -> list[tuple[str, Any]]:
    rows = _listed(data, field)
    require(all(type(row) is list and len(row) == 2 for row in rows), f'"{field}" must hold pairs.')
    return [(checked_name(name), value) for name, value in rows]


def _type(text: object, name: str, extents: Named) -> tuple[tuple[int, ...], DType]:
    found = _TYPE.fullmatch(expect(text, str, "a tensor's type"))
    if found is None:
        raise ComputeError(f"{text!r:.60} is not a type such as float32[2,3].")
    sizes = [int(x) if x.isdigit() else x for x in found[2].split(",")] if found[2] else []
    return checked_shape([_extent(x, extents) for x in sizes], name), dtype_named(found[1])


def _extent(given: object, extents: Named) -> int:
    if isinstance(given, str) and given in extents:
        return as_extent(extents[given])
    return expect(given, int, "an extent")


def _sizes(data: Json) -> tuple[Named, Named]:
    """The sizes and the extents, by the names that the rest of the data knows them by."""
    if "sizes" not in data:
        return {}, {}
    sizes = []
    for row in _listed(data, "sizes"):
        require(len(expect(row, list, "a size")) == 4, "a size has a name and three numbers.")
        lo, hi, typical = (expect(x, int, "a size's range") for x in (*row[1:3], row[3] or 0))
        is_sound = 0 <= lo < hi <= limits.TENSOR_ELEMENTS and typical >= 0
        require(is_sound, "a size has an impossible range.")
        sizes.append(SizeVar(checked_name(row[0]), lo, hi, typical or None))
    named, table = variables(n=sizes), expect(data.get("extents"), dict, '"extents"')
    extents = NodeTable(table.get("nodes"), named, []).resolve(table.get("results"))
    require(all(each.dtype is INDEX for each in extents), "an extent is not an index.")
    return named, variables(e=extents)


def _computation(data: Json) -> Computation:
    version = expect(data.get("version"), int, '"version"')
    require(1 <= version <= VERSION, f"it is in format {version}. Upgrade tensorsched to read it.")
    sizes, extents = _sizes(data)
    inputs = [Array(name, *_type(text, name, extents)) for name, text in _pairs(data, "inputs")]
    arrays = inputs + [_constant(name, text) for name, text in _pairs(data, "constants")]
    stages = _listed(data, "stages")
    require(len(stages) <= limits.STAGES, f"it has more than {limits.STAGES:,} stages.")
    for stage in stages:
        name = checked_name(expect(stage, dict, "a stage").get("name"))
        try:
            arrays += _stage(name, stage, arrays, sizes, extents).outputs
        except ComputeError as error:
            raise ComputeError(f"stage {quote(name)}: {error}") from None
    outputs = [pick(arrays, number, "an output") for number in _listed(data, "outputs")]
    distinct = 0 < len(outputs) == len({array for array in outputs if array.producer})
    require(distinct, "its outputs must be one or more distinct, computed tensors.")
    return Computation(inputs, outputs)


def _constant(name: str, text: object) -> Array:
    shape, dtype = _type(text, name, {})
    try:
        data = np.zeros(shape, dtype.numpy)  # takes no memory until it is filled
    except MemoryError:
        raise ComputeError(f"constant {quote(name)} does not fit in memory.") from None
    return Array(name, shape, dtype, data=data)


def _stage(
    name: str, data: Json, arrays: Sequence[Array], sizes: Named, extents: Named
) -> Definition:
    types = [_type(text, name, extents) for text in _listed(data, "types")]
    require(len({shape for shape, _ in types}) == 1, "it needs outputs, all of one shape.")
    names, (shape, dtype) = _listed(data, "axes"), types[0]
    if update := expect(data.get("update", {}), dict, '"update"'):
        require(len(types) == 1 and "state" not in data, "an update has one output and no state.")
        base = Buffer(name, shape, dtype)
        if update.get("base") is not None:
            base = pick(arrays, update["base"], "the base")
        require((base.shape, base.dtype) == types[0], "an update has the type of its base.")
        shape = checked_shape([_extent(x, extents) for x in _listed(update, "extents")], name)
    require(len(names) == len(shape), "it needs one axis for each dimension.")
    axes = tuple(map(Var, map(checked_name, names), shape))
    carried = [dtype_named(each) for each in expect(data.get("state", []), list, '"state"')]
    kinds = data.keys() & {"reduce", "scan"}
    require(len(kinds) == bool(carried), "a state goes with one reduction or one scan.")
    state = tuple(Var("total" if "reduce" in kinds else "previous", dtype=t) for t in carried)
    named = {**variables(i=axes, s=state), **sizes}
    kind: StageKind = MAP
    if "reduce" in kinds:
        reduce = expect(data["reduce"], dict, '"reduce"')
        over = _reduce_axes(reduce, extents)
        left, right = (tuple(Var(side, dtype=each) for each in carried) for side in "ab")
        named |= variables(k=over, a=left, b=right)
    elif update:
        left, right = ((Var(side, dtype=dtype),) for side in "ab")
        named |= variables(a=left, b=right)
    table = NodeTable(data.get("nodes"), named, arrays)

    def roots(part: Json, role: str, dtypes: list[DType], scope: Iterable[Var]) -> tuple[Expr, ...]:
        exprs, allowed = table.resolve(_listed(part, role)), set(scope)
        require([expr.dtype for expr in exprs] == dtypes, f'"{role}" has the wrong types.')
        require(all(e.vars <= allowed for e in exprs), f'"{role}" uses a variable not its own.')
        return exprs

    def monoid(part: Json) -> Monoid:
        dtypes = [var.dtype for var in left]
        combined = roots(part, "combine", dtypes, (*left, *right))
        identity = roots(part, "identity", dtypes, ())
        require(not any(e.reads for e in (*combined, *identity)), "its reducer reads a tensor.")
        return Monoid(left, right, combined, identity)

    if "reduce" in kinds:
        kind = Reduction(
            monoid(reduce), over, roots(reduce, "terms", carried, (*axes, *over)), state
        )
    elif update:
        (mask,) = roots(update, "mask", [BOOL], axes)
        read_of(base, target := roots(update, "target", [INDEX] * len(base.shape), axes))
        kind = Update(base, mask, target, monoid(update) if _listed(update, "combine") else None)
    elif "scan" in kinds:
        along = pick(axes, expect(data["scan"], dict, '"scan"').get("axis"), "the scan's axis")
        require([dtype for _, dtype in types] == carried, "a scan's state is its outputs.")
        initial = roots(data["scan"], "initial", carried, set(axes) - {along})
        kind = Scan(axes.index(along), initial, state)
    results = roots(data, "results", [dtype for _, dtype in types], (*axes, *state))
    return Definition(name, axes, results, kind=kind).with_new_outputs()


def _reduce_axes(reduce: Json, extents: Named) -> tuple[Var, ...]:
    axes = tuple(Var(name, _extent(extent, extents)) for name, extent in _pairs(reduce, "axes"))
    checked_shape([axis.extent for axis in axes if not is_unbounded(axis)], "the reduction")
    return axes


def _fill_constants(computation: Computation) -> None:
    """Fills constants with small positive numbers, which suit roots and divisors.

    A constant that serves as an index stays zero, which is always in range.
    """
    nodes = postorder(expr for stage in computation.definitions for expr in stage.expressions)
    positions = [node.args[1] for node in nodes if is_op(node, "checked")]
    indexing = {read.buffer for read in reads_in(positions)}
    for stage in reversed(computation.definitions):
        if not indexing.isdisjoint(stage.outputs):
            indexing.update(stage.inputs)
    for number, array in enumerate(computation.constants):
        assert array.data is not None
        if array not in indexing:
            steps = np.arange(_PATTERN_LENGTH) + 97 * number
            pattern = (steps * steps * 1237 + steps * 2633) % _PATTERN_LENGTH / _PATTERN_LENGTH
            values = pattern + 0.125 if array.dtype.is_float else np.floor(pattern * 4)
            flat = array.data.reshape(-1)
            rows, rest = divmod(flat.size, _PATTERN_LENGTH)
            flat[: flat.size - rest].reshape(rows, _PATTERN_LENGTH)[:] = values
            flat[flat.size - rest :] = values[:rest]
        array.data.flags.writeable = False
