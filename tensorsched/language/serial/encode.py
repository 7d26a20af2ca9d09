"""A computation as plain JSON data. docs/records.md describes the format."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, assert_never

from tensorsched.ir.expr import Buffer, Const, Expr, Linear, Op, Read, SizeVar, Var
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Computation, Definition
from tensorsched.language.kinds import Map, Reduction, Scan, Update
from tensorsched.language.ranges import is_unbounded

# A computation is written in the oldest version that can hold it. Version 2 adds sizes, and ranges
# of reductions that come from data. Version 3 adds updates.
VERSION = 3

Json = dict[str, Any]
# A node of the stage's table by its position, or a variable by its role and position.
Reference = int | str


def type_text(array: Buffer, extent: Callable[[int], object] = lambda x: x) -> str:
    return f"{array.dtype.name}[{','.join(str(extent(each)) for each in array.shape)}]"


def variables(**roles: Sequence[Expr]) -> dict[str, Expr]:
    """A stage's variables by the names that its nodes know them by: i0, i1, k0 and so on."""
    return {f"{role}{n}": var for role, group in roles.items() for n, var in enumerate(group)}


def to_json(computation: Computation) -> Json:
    """Everything but the contents of constants."""
    computed = [array for stage in computation.definitions for array in stage.outputs]
    arrays = (*computation.inputs, *computation.constants, *computed)
    numbers: dict[Buffer, int] = {array: n for n, array in enumerate(arrays)}
    sizes, extents = variables(n=computation.sizes), dict[Expr, str]()

    def extent(value: int) -> int | str:
        return value if isinstance(value, int) else extents.setdefault(value, f"e{len(extents)}")

    over = [axis for stage in computation.definitions for axis in stage.reduce_axes]
    version = 2 if sizes or any(map(is_unbounded, over)) else 1
    data: Json = {
        "version": 3 if any(stage.update for stage in computation.definitions) else version,
        "inputs": [[array.name, type_text(array, extent)] for array in computation.inputs],
        "constants": [[array.name, type_text(array)] for array in computation.constants],
        "stages": [_stage(stage, numbers, sizes, extent) for stage in computation.definitions],
        "outputs": [numbers[array] for array in computation.outputs],
    }
    if sizes:
        data["sizes"] = [[x.name, x.lo, x.hi, x.typical] for x in computation.sizes]
        nodes, references = _table(list(extents), sizes, numbers)
        data["extents"] = {"nodes": nodes, "results": [references[each] for each in extents]}
    return data


def _table(
    roots: Sequence[Expr], named: Mapping[str, Expr], numbers: Mapping[Buffer, int]
) -> tuple[list[list[Any]], dict[Expr, Reference]]:
    references: dict[Expr, Reference] = {var: name for name, var in named.items()}
    nodes: list[list[Any]] = []
    order = postorder(roots)
    used = {*roots, *(arg for node in order for arg in _operands(node))}  # all but reads' masks
    for node in order:
        if node in used and not isinstance(node, Var | SizeVar):
            references[node] = len(nodes)
            nodes.append(_node(node, [references[arg] for arg in _operands(node)], numbers))
    return nodes, references


def _stage(
    stage: Definition,
    numbers: Mapping[Buffer, int],
    sizes: Mapping[str, Expr],
    extent: Callable[[int], int | str],
) -> Json:
    kind, state = stage.kind, stage.kind.state
    roots, named = stage.expressions, variables(i=stage.axes, s=state)
    if isinstance(kind, Reduction | Update) and (monoid := kind.monoid):
        roots += (*monoid.combined, *monoid.identity)
        named |= variables(k=kind.reduce_axes, a=monoid.left, b=monoid.right)
    nodes, references = _table(roots, {**named, **sizes}, numbers)

    def refer(exprs: Sequence[Expr]) -> list[Reference]:
        return [references[expr] for expr in exprs]

    data: Json = {
        "name": stage.name,
        "types": [type_text(array, extent) for array in stage.outputs],
        "axes": [axis.name for axis in stage.axes],
    }
    if state:
        data["state"] = [var.dtype.name for var in state]
    match kind:
        case Map():
            pass
        case Reduction():
            data["reduce"] = {
                "axes": [[axis.name, extent(axis.extent)] for axis in kind.axes],
                "terms": refer(kind.terms),
                "combine": refer(kind.monoid.combined),
                "identity": refer(kind.monoid.identity),
            }
        case Scan():
            data["scan"] = {"axis": kind.scan_axis, "initial": refer(kind.initial)}
        case Update():
            data["update"] = {
                "base": numbers.get(kind.base),
                "extents": [*map(extent, stage.shape)],
                "mask": refer([kind.mask]),
                "target": refer(kind.target),
                "combine": refer(kind.monoid.combined if kind.monoid else ()),
                "identity": refer(kind.monoid.identity if kind.monoid else ()),
            }
        case _:
            assert_never(kind)
    return data | {"nodes": nodes, "results": refer(stage.results)}


def _operands(node: Expr) -> tuple[Expr, ...]:
    return node.indices if isinstance(node, Read) else node.args


def _node(node: Expr, operands: list[Reference], numbers: Mapping[Buffer, int]) -> list[Any]:
    if isinstance(node, Const):
        value = node.value if math.isfinite(node.value) else str(node.value)
        return ["const", node.dtype.name, value]
    if isinstance(node, Linear):
        return ["linear", [*node.coefficients, node.offset], *operands]
    if isinstance(node, Read):
        return ["read", numbers[node.buffer], *operands]
    assert isinstance(node, Op)
    is_conversion = node.name in ("cast", "bitcast")
    return [node.name, node.dtype.name, *operands] if is_conversion else [node.name, *operands]
