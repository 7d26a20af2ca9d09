"""Index expressions as whole-array operations. A value has an axis for each index that it uses."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorsched.graph.stablehlo.text import Name, Type, Writer, integers
from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Const, Expr, Linear, Op, Read, Var
from tensorsched.ir.operators import COMPARISONS
from tensorsched.ir.types import BOOL, ELEMENT_TYPES, INDEX, INT64
from tensorsched.ir.walk import postorder, rewrite
from tensorsched.lowering.arithmetic import expand_arithmetic
from tensorsched.target import resolve_target

# The operators whose names are different in StableHLO.
_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "quot": "divide", "pow": "power"},
    **{
        "rem": "remainder",
        "min": "minimum",
        "max": "maximum",
        "neg": "negate",
        "shl": "shift_left",
    },
    **{"exp": "exponential", "expm1": "exponential_minus_one", "log1p": "log_plus_one"},
    **{"sin": "sine", "cos": "cosine", "erf": "chlo.erf", "rint": "round_nearest_even"},
    **{"cast": "convert", "bitcast": "bitcast_convert", "rarely": "select"},
}


class Value(NamedTuple):
    name: Name
    axes: tuple[Var, ...]


def shape_of(axes: Sequence[Var]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes)


def legalized(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    """Rewrite with only StableHLO's operators. It cannot raise errors, so checks are dropped."""
    return rewrite(expand_arithmetic(exprs, resolve_target("cpu")), _spelt_out)


def _spelt_out(node: Expr) -> Expr:
    if not isinstance(node, Op):
        return node
    x, dtype, op = node.args[0], node.dtype, make.op
    if node.name == "checked" or (node.name == "abs" and dtype.kind == "uint"):
        return x
    if node.name == "cast" and dtype is BOOL and x.dtype is not INDEX:
        return op("ne", x, Const(0, x.dtype))
    if node.name == "trunc":
        return make.select(op("lt", x, Const(0, dtype)), op("ceil", x), op("floor", x))
    if node.name == "copysign":
        bits = ELEMENT_TYPES[f"int{dtype.bits}"]
        is_negative = op("lt", make.bitcast(node.args[1], bits), Const(0, bits))
        return make.select(is_negative, op("neg", op("abs", x)), op("abs", x))
    return node


class Values:
    """`known` has the variables that are not axes: a state, or a scan's step."""

    def __init__(
        self, writer: Writer, arrays: Mapping[Buffer, Name], known: Mapping[Var, Value]
    ) -> None:
        self._writer, self._arrays, self._fixed = writer, arrays, set(known)
        self._values: dict[Expr, Value] = dict(known.items())

    def over(self, expr: Expr, axes: Sequence[Var]) -> Name:
        value = self(expr)
        return self._writer.broadcast(value.name, shape_of(axes), [*map(axes.index, value.axes)])

    def __call__(self, expr: Expr) -> Value:
        # A read's indices are worked out only if it takes a gather.
        if isinstance(expr, Read) and expr not in self._values:
            self._values[expr] = self._read(expr)
        for node in postorder([expr], lambda n: n not in self._values and not isinstance(n, Read)):
            axes = tuple(dict.fromkeys(axis for arg in node.args for axis in self(arg).axes))
            axes = (node,) if isinstance(node, Var) else axes
            self._values[node] = Value(self._computed(node, axes), axes)
        return self._values[expr]

    def _computed(self, node: Expr, axes: tuple[Var, ...]) -> Name:
        writer = self._writer
        kind = Type(shape_of(axes), INT64 if node.dtype is INDEX else node.dtype)

        def apply(name: str, *operands: Name | int) -> Name:
            names = [
                self.over(index.as_index(x), axes) if isinstance(x, int) else x for x in operands
            ]
            if name in COMPARISONS:
                return writer.compare(name.upper(), *names)
            return writer.one(_NAMES.get(name, name), names, kind)

        if isinstance(node, Const):
            return writer.number(node.value, node.dtype)
        if isinstance(node, Var):
            return writer.one("iota", [], kind, iota_dimension="0 : i64")
        args = [self.over(arg, axes) for arg in node.args]
        if isinstance(node, Linear):
            total: Name | int = node.offset
            for arg, factor in zip(args, node.coefficients, strict=True):
                total = apply("add", total, arg if factor == 1 else apply("mul", arg, factor))
            assert isinstance(total, Name)
            return total
        assert isinstance(node, Op)
        x = args[0]
        if node.name == "nonneg":
            return apply("le", 0, x)
        if node.name == "clamp":
            wrapped = apply("select", apply("lt", x, 0), apply("add", x, args[1]), x)
            return apply("max", apply("min", wrapped, node.hi), 0)
        if node.name in ("floordiv", "mod"):  # The index is first offset to be nonnegative.
            n = node.args[1].lo
            lift = max(-(node.args[0].lo // n), 0)
            lifted = apply("add", x, lift * n)
            if node.name == "mod":
                return apply("rem", lifted, n)
            return apply("sub", apply("quot", lifted, n), lift)
        if node.name == "shr":
            how = "arithmetic" if node.dtype.kind == "int" else "logical"
            return apply(f"shift_right_{how}", *args)
        return apply(node.name, *args)

    def _read(self, read: Read) -> Value:
        writer, array = self._writer, self._arrays[read.buffer]
        flat = index.flatten(read.indices, read.buffer.strides)
        if not read.buffer.size:
            return Value(writer.number(0, read.dtype), ())
        terms, offset = index.terms_of(flat)
        axes = [atom for atom in terms if isinstance(atom, Var) and atom not in self._fixed]
        axes.sort(key=lambda axis: -terms[axis])
        dense = Buffer("", shape_of(axes), read.dtype)
        if (
            not offset
            and dense.size == read.buffer.size
            and flat is index.flatten(axes, dense.strides)
        ):
            return Value(writer.reshape(array, dense.shape), tuple(axes))
        if len(axes) == len(terms) and (sliced := self._slice(read)):
            return Value(writer.reshape(sliced, dense.shape), tuple(axes))
        places = self(flat)
        rank = len(places.axes)
        gathered = writer.one(
            "gather",
            [writer.reshape(array, (read.buffer.size,)), places.name],
            Type(shape_of(places.axes), read.dtype),
            dimension_numbers="#stablehlo.gather<collapsed_slice_dims = [0], "
            f"start_index_map = [0], index_vector_dim = {rank}>",
            slice_sizes=integers([1]),
        )
        return Value(gathered, places.axes)

    def _slice(self, read: Read) -> Name | None:
        """The read as a slice, if each index increases with its own variable and stays in range."""
        steps, sizes, used = [], [], set[Expr]()
        for position, size in zip(read.indices, read.buffer.shape, strict=True):
            terms, _ = index.terms_of(position)
            step = max(terms.values(), default=1)
            is_plain = len(terms) <= 1 and step > 0 and used.isdisjoint(terms)
            if not is_plain or position.lo < 0 or position.hi >= size:
                return None
            used.update(terms)
            steps.append(step)
            sizes.append((position.hi - position.lo) // step + 1)
        return self._writer.one(
            "slice",
            [self._arrays[read.buffer]],
            Type(tuple(sizes), read.dtype),
            start_indices=integers(position.lo for position in read.indices),
            limit_indices=integers(position.hi + 1 for position in read.indices),
            strides=integers(steps),
        )
