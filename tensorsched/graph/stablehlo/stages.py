"""Operators: a sum of products is a `dot_general`, another reduction a `reduce`, a scan a loop."""

from collections.abc import Mapping, Sequence

from tensorsched.graph.ir import Graph
from tensorsched.graph.stablehlo.text import Name, Type, Writer, integers, parameters
from tensorsched.graph.stablehlo.values import Value, Values, legalized, shape_of
from tensorsched.graph.structure import is_sum
from tensorsched.ir.expr import Buffer, Var, is_op
from tensorsched.language.definition import Definition
from tensorsched.language.kinds import Reduction, Scan

Arrays = Mapping[Buffer, Name]


def stablehlo(graph: Graph) -> str:
    """A module whose `main` takes the graph's inputs, holds its constants and gives its outputs."""
    writer = Writer()
    inputs = [writer.new(Type(array.shape, array.dtype)) for array in graph.inputs]
    arrays: dict[Buffer, Name] = dict(zip(graph.inputs, inputs, strict=True))
    arrays |= {a: writer.constant(a.data, a.dtype) for a in graph.constants if a.data is not None}
    for stage in graph.definitions:
        writer.lines.append(f"// {graph.label(stage)!a}")
        results = _outputs(writer, arrays, stage.map_expressions(legalized))
        arrays.update(zip(stage.outputs, results, strict=True))
    outputs = [arrays[array] for array in graph.outputs]
    writer.operation("func.return", outputs, [])
    types = ", ".join(str(each.type) for each in outputs)
    head = f"  func.func public @main({parameters(inputs)}) -> ({types}) {{"
    return "\n".join(["module {", head, *(f"    {line}" for line in writer.lines), "  }", "}\n"])


def _outputs(writer: Writer, arrays: Arrays, stage: Definition) -> list[Name]:
    if 0 in stage.shape:
        return [writer.zeros(Type(stage.shape, result.dtype)) for result in stage.results]
    if isinstance(stage.kind, Scan):
        return _scanned(writer, arrays, stage, stage.kind)
    totals: dict[Var, Value] = {}
    if reduction := stage.reduction:
        found = _totals(writer, Values(writer, arrays, {}), stage, reduction)
        totals = dict(zip(reduction.state, found, strict=True))
    values = Values(writer, arrays, totals)
    return [values.over(result, stage.axes) for result in stage.results]


def _totals(writer: Writer, values: Values, stage: Definition, reduction: Reduction) -> list[Value]:
    monoid, term, summed = reduction.monoid, reduction.terms[0], reduction.axes
    if 0 in shape_of(summed):
        return [*map(values, legalized(monoid.identity))]
    if is_sum(stage) and is_op(term, "mul"):
        left, right = map(values, term.args)
        if {*left.axes} & {*right.axes} >= {*summed}:
            return [_dot(writer, left, right, summed)]
    axes = (*stage.axes, *summed)
    terms = [values.over(each, axes) for each in reduction.terms]
    starts = [values.over(each, ()) for each in legalized(monoid.identity)]
    sides = *monoid.left, *monoid.right
    with writer.region(Type((), var.dtype) for var in sides) as (arguments, body):
        pairs = zip(sides, arguments, strict=True)
        inner = Values(writer, {}, {var: Value(name, ()) for var, name in pairs})
        writer.operation("return", [inner.over(x, ()) for x in legalized(monoid.combined)], [])
    types = [Type(stage.shape, var.dtype) for var in monoid.left]
    dimensions = integers(range(len(stage.axes), len(axes)))
    found = writer.operation("reduce", [*terms, *starts], types, [body], dimensions=dimensions)
    return [Value(name, stage.axes) for name in found]


def _dot(writer: Writer, left: Value, right: Value, summed: Sequence[Var]) -> Value:
    batch = [axis for axis in left.axes if axis in right.axes and axis not in summed]
    axes = (*batch, *(x for x in (*left.axes, *right.axes) if x not in {*batch, *summed}))
    numbers = ", ".join(
        f"{side}_{role}_dimensions = {[value.axes.index(axis) for axis in among]}"
        for role, among in (("batching", batch), ("contracting", summed))
        for side, value in (("lhs", left), ("rhs", right))
        if among
    )
    product = writer.one(
        "dot_general",
        [left.name, right.name],
        Type(shape_of(axes), left.name.type.dtype),
        dot_dimension_numbers=f"#stablehlo.dot<{numbers}>",
        # Accelerators would otherwise round the operands to bfloat16.
        precision_config=f"[{', '.join(['#stablehlo<precision HIGHEST>'] * 2)}]",
    )
    return Value(product, axes)


def _scanned(writer: Writer, arrays: Arrays, stage: Definition, scan: Scan) -> list[Name]:
    """The loop carries its step, the state and the outputs so far."""
    along, count = stage.axes[scan.scan_axis], len(scan.state)
    across = tuple(axis for axis in stage.axes if axis is not along)
    zero, one, end = (writer.number(n) for n in (0, 1, along.extent))
    first = Values(writer, arrays, {})
    carried = [zero, *(first.over(each, across) for each in scan.initial)]
    carried += [writer.zeros(Type(stage.shape, var.dtype)) for var in scan.state]
    types = [each.type for each in carried]
    with writer.region(types) as ((step, *_), test):
        writer.operation("return", [writer.compare("LT", step, end)], [])
    with writer.region(types) as ((step, *rest), body):
        previous = {var: Value(x, across) for var, x in zip(scan.state, rest[:count], strict=True)}
        values = Values(writer, arrays, {along: Value(step, ()), **previous})
        state = [values.over(result, across) for result in stage.results]
        layer = tuple(1 if axis is along else axis.extent for axis in stage.axes)
        place = [step if axis is along else zero for axis in stage.axes]
        outputs = [
            writer.one("dynamic_update_slice", [old, writer.reshape(new, layer), *place], old.type)
            for old, new in zip(rest[count:], state, strict=True)
        ]
        following = writer.one("add", [step, one], step.type)
        writer.operation("return", [following, *state, *outputs], [])
    return writer.operation("while", carried, types, [test, body])[-count:]
