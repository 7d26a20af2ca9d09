"""A computation as the Python statements that declare it."""

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence

from autotune.report.expressions import PythonWriter, extent_text, string
from tensorsched import limits
from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr, Monoid, Op, Reduce, SizeVar, Var, is_op
from tensorsched.ir.types import INT64
from tensorsched.ir.walk import postorder, rewrite
from tensorsched.language.definition import Array, Computation, Definition
from tensorsched.language.kinds import Scan
from tensorsched.language.ranges import is_unbounded
from tensorsched.language.serial.guards import as_declared, refuse_unguarded_stages

_RESERVED = {
    "ts",
    "np",
    "s",
    "version",
    "kernel",
    "previous",
    "element",
    "start",
    "merge",
    "__debug__",
}


class _Namer:
    """Hands out distinct variable names, each as near to a user's name as Python allows."""

    def __init__(self, outer: "_Namer | None" = None) -> None:
        self._outer = outer
        self._taken: set[str] = set()
        self._suffixes: dict[str, int] = {}

    def is_taken(self, name: str) -> bool:
        return name in self._taken or (self._outer is not None and self._outer.is_taken(name))

    def __call__(self, wanted: str) -> str:
        # A leading underscore is left to temporaries.
        stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")[:40]
        name = stem = stem if stem[:1].isalpha() else f"t{stem}"
        while self.is_taken(name) or name in _RESERVED or keyword.iskeyword(name):
            self._suffixes[stem] = self._suffixes.get(stem, 1) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name


def declarations(computation: Computation) -> tuple[list[str], dict[Array, str], dict[str, str]]:
    """The lines, the variable that holds each tensor, and the one for each size's name."""
    # A reduction that only its reader guards has to be written inside that reader.
    inner = refuse_unguarded_stages(computation)
    stages = [stage for stage in computation.definitions if stage.outputs[0] not in inner]
    computed = [array for stage in stages for array in stage.outputs]
    namer = _Namer()
    names = {a: namer(a.name) for a in (*computation.inputs, *computation.constants, *computed)}
    sizes = {size.name: namer(size.name) for size in computation.distinct_sizes}
    lines = [f"{sizes[size.name]} = {_size(size)}" for size in computation.distinct_sizes]
    for array in (*computation.inputs, *computation.constants):
        typed, name = (
            f'{extent_text(array.shape, sizes)}, "{array.dtype}"',
            f"name={string(array.name)}",
        )
        if array.data is None:
            lines.append(f"{names[array]} = ts.placeholder({typed}, {name})")
        else:
            lines.append(f"{names[array]} = ts.constant(np.zeros({typed}), {name})  # your values")
    for stage in stages:
        lines += _stage(stage, as_declared(stage, inner), names, sizes, _Namer(namer))
    return lines, names, sizes


def _size(size: SizeVar) -> str:
    options = f", typical={min(size.typical or 0, size.hi)}" * bool(size.typical)
    options += f", most={size.hi}" * (size.hi < limits.TENSOR_ELEMENTS)
    return f"ts.size({string(size.name)}{options})"


def _stage(
    stage: Definition,
    exprs: Sequence[Expr],
    tensors: Mapping[Array, str],
    sizes: Mapping[str, str],
    namer: _Namer,
) -> list[str]:
    lines: list[str] = []
    variables = {axis: namer(axis.name) for axis in stage.axes}
    reducers: dict[Monoid, str] = {}
    exprs, lengths = _without_range_tests(exprs)
    writer = PythonWriter(tensors, variables, reducers, sizes, lengths)
    shape = extent_text(stage.shape, sizes)

    def function(name: str, parameters: Iterable[str], roots: Sequence[Expr]) -> str:
        steps, result = writer.write(roots, is_write=bool(stage.update) and name == "element")
        listed = ", ".join(parameters)
        if not steps:
            return f"lambda{' ' * bool(listed)}{listed}: {result}"
        body = [f"    {line}" for line in (*steps, f"return {result}")]
        lines.extend(["", "", f"def {name}({listed}):", *body, "", ""])
        return name

    def reducer(monoid: Monoid) -> str:
        if monoid not in reducers:
            reducers[monoid] = _library_name(monoid) or namer("reduce")
            if not reducers[monoid].startswith("ts."):
                sides = namer("a"), namer("b")
                variables.update(_components(sides[0], monoid.left))
                variables.update(_components(sides[1], monoid.right))
                combine = function("merge", sides, monoid.combined)
                identity = function("start", [], monoid.identity)
                identity = "start()" if identity == "start" else identity.removeprefix("lambda: ")
                lines.append(f"{reducers[monoid]} = ts.reducer({combine}, {identity})")
        return reducers[monoid]

    for node in postorder([*lengths.values(), *exprs]):
        if not isinstance(node, Reduce):
            continue
        for axis in node.axes:
            if axis not in variables:
                variables[axis] = namer(axis.name)
                if axis not in lengths:
                    given = f"{extent_text(axis.extent, sizes)}, name={string(axis.name)}"
                    lines.append(f"{variables[axis]} = ts.reduce_axis({given})")
        reducer(node.monoid)
    axes, count = [variables[axis] for axis in stage.axes], len(stage.results)
    if isinstance(scan := stage.kind, Scan):
        variables |= _components("previous", scan.state)
        init = function("start", axes[: scan.scan_axis] + axes[scan.scan_axis + 1 :], exprs[:count])
        step = function("element", ["previous", *axes], exprs[count:])
        call = f"ts.scan({shape}, {step}, axis={scan.scan_axis}, init={init}"
    elif update := stage.update:
        zero = function("start", ["*i"], [Const(0, update.base.dtype)])
        blank = f"ts.compute({extent_text(update.base.shape, sizes)}, {zero})"
        base = tensors[update.base] if isinstance(update.base, Array) else blank
        combine = f", combine={reducer(update.monoid)}" if update.monoid else ""
        point = function("element", axes, _as_given(exprs))
        call = f"ts.update({base}, {shape}, {point}{combine}"
    else:
        call = f"ts.compute({shape}, {function('element', axes, exprs)}"
    assigned = ", ".join(tensors[array] for array in stage.outputs)
    return [*lines, f"{assigned} = {call}, name={string(stage.name)})"]


def _as_given(exprs: Sequence[Expr]) -> list[Expr]:
    """An update's indices and its value. The checks in its mask have the indices from data."""
    mask, *given = exprs
    while is_op(mask, "checked"):
        mask, data, _, axis = mask.args
        if is_op(given[axis.lo], "clamp") or data.reads:
            given[axis.lo] = data
    return given


def _without_range_tests(exprs: Sequence[Expr]) -> tuple[Sequence[Expr], dict[Var, Expr]]:
    """The length of each range that comes from data, and the expressions without its test.

    `ts.reduce_axis` makes that test again, and clips the length again.
    """
    lengths: dict[Var, Expr] = {}

    def is_range_test(test: Expr, axes: Sequence[Var]) -> bool:
        terms, offset = index.terms_of(test.args[0]) if is_op(test, "nonneg") else ({}, 0)
        if sorted(terms.values()) != [-1, 1] or offset != -1:
            return False
        axis, count = sorted(terms, key=terms.__getitem__)
        if not isinstance(axis, Var) or axis not in axes or not is_op(count, "clamp"):
            return False
        length = count.args[0]
        for name, end in (("max", 0), ("min", limits.TENSOR_ELEMENTS)):
            if is_op(length, name) and length.args[1] is Const(end, INT64):
                length = length.args[0]
        return lengths.setdefault(axis, length) is length

    def stripped(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or not (axes := [*filter(is_unbounded, node.axes)]):
            return node
        terms = []
        for term, neutral in zip(node.args, node.monoid.identity, strict=True):
            if is_op(term, "select") and term.args[2] is neutral:
                tests = [x for x in make.conjuncts(term.args[0]) if not is_range_test(x, axes)]
                term = make.op("select", make.all_of(tests), *term.args[1:])
            terms.append(term)
        return Reduce(node.monoid, node.axes, tuple(terms), node.component)

    return rewrite(exprs, stripped), lengths


def _components(name: str, state: Sequence[Var]) -> dict[Var, str]:
    return {var: f"{name}[{n}]" if len(state) > 1 else name for n, var in enumerate(state)}


def _library_name(monoid: Monoid) -> str | None:
    """`ts.sum` or one of its kin, if that declares this very monoid."""
    dtype = monoid.left[0].dtype
    if len(monoid.left) > 1 or (dtype.is_float and dtype.bits < 32):  # the library would widen
        return None
    library = {
        "add": ("ts.sum", 0),
        "mul": ("ts.prod", 1),
        "max": ("ts.max", dtype.lowest),
        "min": ("ts.min", dtype.highest),
    }
    for operator, (name, identity) in library.items():
        combined = Op(operator, dtype, (*monoid.left, *monoid.right))
        if monoid.combined == (combined,) and monoid.identity == (Const(identity, dtype),):
            return name
    return None
