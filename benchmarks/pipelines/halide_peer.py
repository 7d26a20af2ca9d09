"""Translates a computation into Halide, so that both sides run exactly the same algorithm.

It is written as Halide's users would write it: borders are marked as unlikely, and short reductions
are written out. Interleaved channels are tried both as the first dimension and as the last.
Halide keeps its own, cheaper semantics: no saturating casts, no tests for NaN, no checked indices.
"""

import functools
import itertools
import math
import operator
from pathlib import Path

import halide as hl
import numpy as np

from tensorsched.ir import index
from tensorsched.ir.borders import interior, is_choice, sides
from tensorsched.ir.expr import Const, Linear, Read, Var, is_op
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder, substitute
from tensorsched.language.definition import combine, definitions_of

MOST_WRITTEN_OUT, MOST_CHANNELS = 25, 4
OPERATORS = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "mod", "neg", "xor")},
    **{x: getattr(operator, x) for x in ("eq", "ne", "lt", "le")},
    **{x: getattr(hl, x) for x in ("min", "max", "select", "sqrt", "exp", "log", "floor")},
    **dict.fromkeys(["div", "floordiv"], operator.truediv),
    **{"and": operator.and_, "or": operator.or_, "not": hl.logical_not, "rint": hl.round},
    **{"shl": operator.lshift, "shr": operator.rshift},
    "abs": lambda x: hl.cast(x.type(), hl.abs(x)),
    "pow": lambda x, n: hl.pow(x, n),
    "nonneg": lambda x: x >= 0,
    "clamp": lambda x, n: hl.clamp(x, 0, n - 1),
    "checked": lambda value, *rest: value,
}


def type_of(dtype):
    """Halide's indices have 32 bits."""
    if dtype is INDEX or dtype.name == "int64":
        return hl.Int(32)
    kinds = {"int": hl.Int, "uint": hl.UInt, "float": hl.Float}
    return hl.Bool() if dtype.name == "bool" else kinds[dtype.kind](dtype.bits)


def is_interleaved(shape):
    return len(shape) > 2 and shape[-1] <= MOST_CHANNELS


class Translation:
    def __init__(self, inputs, output, channels_last):
        self.channels_last = channels_last
        self.functions = {
            x: hl.ImageParam(type_of(x.dtype), len(x.shape), f"input{n}")
            for n, x in enumerate(inputs)
        }
        for array, parameter in self.functions.items():
            self.fix_layout(parameter, array)
        for definition in definitions_of([output]):
            for array in definition.inputs:
                if array.data is not None and array not in self.functions:
                    self.functions[array] = self.buffer_of(np.array(array.data))
            self.functions[definition.outputs[0]] = self.stage(definition)
        self.output = self.functions[output]
        self.fix_layout(self.output.output_buffer(), output)
        for var, axis in zip(self.output.args(), self.order_of(output.shape), strict=True):
            self.output.bound(var, 0, output.shape[axis]).set_estimate(var, 0, output.shape[axis])

    def order_of(self, shape):
        """Our axes in the order of Halide's dimensions."""
        order = list(reversed(range(len(shape))))
        return order[1:] + order[:1] if self.channels_last and is_interleaved(shape) else order

    def buffer_of(self, array):
        return hl.Buffer(array.transpose(self.order_of(array.shape)), reverse_axes=False)

    def fix_layout(self, parameter, array):
        for n, axis in enumerate(self.order_of(array.shape)):
            parameter.dim(n).set_bounds(0, array.shape[axis]).set_stride(array.strides[axis])
            parameter.dim(n).set_estimate(0, array.shape[axis])

    def stage(self, definition):
        function, (result,) = hl.Func(), definition.results
        if definition.update:
            return self.update(definition)
        names = {axis: hl.Var() for axis in definition.axes}
        at = tuple(names[definition.axes[n]] for n in self.order_of(definition.shape))
        if reduction := definition.reduction:
            (state,), monoid = reduction.state, reduction.monoid
            extents = [axis.extent for axis in reduction.axes]
            if math.prod(extents) <= MOST_WRITTEN_OUT:
                points = itertools.product(*(map(index.as_index, range(n)) for n in extents))
                places = (dict(zip(reduction.axes, each, strict=True)) for each in points)
                terms = (substitute(reduction.terms, place) for place in places)
                (total,) = functools.reduce(functools.partial(combine, monoid), terms)
                (result,) = substitute([result], {state: total})
            else:
                total = hl.Func()
                total[at] = self.expression(monoid.identity[0], {})
                names |= {state: hl.Expr(total[at]), **self.domain(reduction.axes)}
                total[at] = self.expression(combine(monoid, [state], reduction.terms)[0], names)
        function[at] = self.expression(result, names)
        return function

    def update(self, definition):
        """An axis that is one of the target's indices stays a pure variable."""
        update, function, order = (
            definition.update,
            hl.Func(),
            self.order_of(definition.update.base.shape),
        )
        own = [hl.Var() for _ in order]
        at = tuple(own[n] for n in order)
        function[at] = self.functions[update.base][at]
        names = {x: own[n] for n, x in enumerate(update.target) if isinstance(x, Var)}
        names |= self.domain([axis for axis in definition.axes if axis not in names])
        at = tuple(self.expression(update.target[n], names) for n in order)
        old = Var("old", dtype=update.base.dtype)
        (new,) = combine(update.monoid, [old], definition.results)
        function[at] = self.expression(new, {**names, old: hl.Expr(function[at])})
        return function

    def domain(self, axes):
        domain = hl.RDom([hl.Range(0, axis.extent) for axis in reversed(axes)])
        return {axis: domain[n] for n, axis in enumerate(reversed(axes))}

    def expression(self, root, names):
        found = {}
        for node in postorder([root]):
            args = [found[arg] for arg in node.args]
            value = names[node] if node in names else self.node(node, args)
            found[node] = value if isinstance(value, hl.Expr) else hl.Expr(value)
        return found[root]

    def node(self, node, args):
        if isinstance(node, Read) and node.buffer.data is not None and not node.vars:
            node = Const(node.buffer.data[tuple(x.lo for x in node.indices)].item(), node.dtype)
        if isinstance(node, Const):
            value = hl.f32(node.value) if node.dtype.is_float else hl.Expr(int(node.value))
            return hl.cast(type_of(node.dtype), value)
        if isinstance(node, Linear):
            return sum(map(operator.mul, args, node.coefficients), node.offset)
        if isinstance(node, Read):
            return self.functions[node.buffer][
                tuple(args[n] for n in self.order_of(node.buffer.shape))
            ]
        if is_op(node, "cast"):
            return hl.cast(type_of(node.dtype), args[0])
        if is_op(node, "pow") and isinstance(node.args[1], Const) and node.args[1].value == 2:
            return args[0] * args[0]
        if is_op(node, "min", "max") and is_choice(node):
            usual = node.args.index(
                sides(node)[1 if interior(sides(node)[1]) is interior(node) else 2]
            )
            args[usual] = hl.likely(args[usual])
        return OPERATORS[node.name](*args)


def calls(inputs, output, arrays, scheduler, threads, kept):
    """A call for each way to order the dimensions. The last of `arrays` takes the result.

    Each scheduled pipeline is saved in a file whose name starts as the path `kept` does.
    """
    plugin = f"libautoschedule_{scheduler.lower()}.so"
    hl.load_plugin(str(next(Path(hl.install_dir()).rglob(plugin))))
    target = hl.get_target_from_environment().with_feature(hl.TargetFeature.NoAsserts)
    options, found = hl.AutoschedulerParams(scheduler, {"parallelism": str(threads)}), {}
    for channels_last in {False, any(is_interleaved(each.shape) for each in arrays)}:
        translation = Translation([x._array for x in inputs], output._array, channels_last)
        parameters = [translation.functions[x._array] for x in inputs]
        saved = Path(f"{kept}.{scheduler}.{channels_last}.hlpipe")
        if not saved.exists():
            pipeline = hl.Pipeline(translation.output)
            pipeline.apply_autoscheduler(target, options)
            hl.serialize_pipeline(pipeline, saved)
        pipeline = hl.deserialize_pipeline(saved, {x.name(): x.parameter() for x in parameters})
        function = pipeline.compile_to_callable(parameters, target)
        found[channels_last] = functools.partial(function, *map(translation.buffer_of, arrays))
    return found
