"""Expressions as calls of the public API that build the same nodes again."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tensorsched.errors import Error
from tensorsched.ir import index
from tensorsched.ir.expr import Const, Expr, Linear, Monoid, Op, Read, Reduce, SizeVar, Var, is_op
from tensorsched.ir.operators import OPERATORS, Precedence
from tensorsched.ir.types import BOOL, FLOAT32, INDEX, INT64, DType
from tensorsched.ir.walk import postorder

# The operators whose public functions have other names.
_FUNCTIONS = {"select": "where", "min": "minimum", "max": "maximum"}
# Longer text goes into a variable, which bounds the length of lines and the depth of brackets.
_SHARED_WIDTH, _ANY_WIDTH = 24, 72
_LONGEST_LINE = 10_000

Text = tuple[str, int]


def string(text: str) -> str:
    """A literal for any text, in double quotes where they need no escape."""
    return repr(text) if "'" in text or '"' in text else f'"{repr(text)[1:-1]}"'


def extent_text(given: int | tuple[int, ...], sizes: Mapping[str, str]) -> str:
    """An extent or a shape. `sizes` has the variable for each size's name."""
    if isinstance(given, tuple):
        return f"({', '.join(extent_text(each, sizes) for each in given)}{',' * (len(given) == 1)})"
    return PythonWriter({}, {}, {}, sizes, {}).on_one_line(index.as_index(given))


class PythonWriter:
    """An axis that is in `lengths` is declared inside the function, since its length is data."""

    def __init__(
        self,
        tensors: Mapping[Any, str],
        variables: Mapping[Var, str],
        reducers: Mapping[Monoid, str],
        sizes: Mapping[str, str],
        lengths: Mapping[Var, Expr],
    ) -> None:
        self._sizes, self._lengths = sizes, lengths
        self._tensors, self._variables, self._reducers = tensors, variables, reducers
        self._texts: dict[Expr, Text] = {}
        self._totals: dict[object, str] = {}
        self._steps: list[str] = []

    def write(self, roots: Sequence[Expr], is_write: bool = False) -> tuple[list[str], str]:
        """Assignments to temporaries, and one expression: a tuple if there are several roots.

        The roots of a write are its indices and then its value, and become a pair.
        """
        self._texts, self._totals, self._steps = {}, {}, []
        axes = [x for node in postorder(roots) if isinstance(node, Reduce) for x in node.axes]
        ranged = [axis for axis in self._lengths if axis in axes]
        nodes = postorder([*(x for axis in ranged for x in (self._lengths[axis], axis)), *roots])
        uses = Counter(arg for node in nodes for arg in node.args)
        for node in nodes:
            text, rank = self._node(node)
            width = _SHARED_WIDTH if uses[node] > 1 else _ANY_WIDTH
            if node.args and uses[node] and len(text) > width:
                text, rank = self._name(text), Precedence.ATOM
            self._texts[node] = text, rank
        if is_write:
            return self._steps, f"({self._tuple(roots[:-1])}, {self._show(roots[-1])})"
        return self._steps, self._tuple(roots)

    def on_one_line(self, root: Expr) -> str:
        """With no temporaries, so the text can be far larger than the expression."""
        for node in postorder([root]):
            self._texts[node] = self._node(node)
            if len(self._show(node)) > _LONGEST_LINE:
                raise Error("an extent's formula is too long to print.")
        return self._show(root)

    def _name(self, text: str) -> str:
        self._steps.append(f"_{len(self._steps)} = {text}")
        return f"_{len(self._steps) - 1}"

    def _show(self, node: Expr, least: int = 0) -> str:
        return _bracketed(self._texts[node], least)

    def _tuple(self, nodes: Sequence[Expr]) -> str:
        listed = ", ".join(map(self._show, nodes))
        return listed if len(nodes) == 1 else f"({listed})"

    def _node(self, node: Expr) -> Text:
        if isinstance(node, Const):
            return _weak_literal(node) if node.dtype in (INDEX, BOOL) else _typed_literal(node)
        if isinstance(node, SizeVar):
            return self._sizes[node.name], Precedence.ATOM
        if isinstance(node, Var):
            if node in self._lengths:
                given = f"{self._show(self._lengths[node])}, name={string(node.name)}"
                self._steps.append(f"{self._variables[node]} = ts.reduce_axis({given})")
            return self._variables[node], Precedence.ATOM
        if isinstance(node, Linear):
            return self._sum(*index.terms_of(node)), Precedence.SUM
        if isinstance(node, Read) or is_op(node, "checked"):
            return self._read(node), Precedence.ATOM
        if isinstance(node, Reduce):
            return self._reduce(node), Precedence.ATOM
        assert isinstance(node, Op)
        return self._operator(node)

    def _sum(self, terms: index.Terms, offset: int) -> str:
        # A product is bracketed so that Python does not regroup it with its factor or its sign.
        parts = [
            (
                n,
                f"{abs(n)} * " * (abs(n) != 1)
                + self._show(atom, Precedence.SUM + 1 if n == 1 else Precedence.UNARY),
            )
            for atom, n in terms.items()
        ] + [(offset, str(abs(offset)))] * bool(offset)
        text = "".join(f" {'+' if sign > 0 else '-'} {part}" for sign, part in parts)
        return text[3:] if parts[0][0] > 0 else f"-{text[3:]}"

    def _read(self, node: Expr) -> str:
        from_data = {}
        while not isinstance(node, Read):
            node, data, _, axis = node.args
            from_data[axis.lo] = data
        indices = [self._show(from_data.get(n, each)) for n, each in enumerate(node.indices)]
        return f"{self._tensors[node.buffer]}[{', '.join(indices) or '()'}]"

    def _reduce(self, node: Reduce) -> str:
        axes = ", ".join(self._variables[axis] for axis in node.axes)
        over = axes if len(node.axes) == 1 else f"[{axes}]"
        call = f"{self._reducers[node.monoid]}({self._tuple(node.args)}, axis={over})"
        if len(node.args) == 1:
            return call
        if call not in self._totals:
            self._totals[call] = self._name(call)
        return f"{self._totals[call]}[{node.component}]"

    def _operator(self, node: Op) -> Text:
        name, first = node.name, node.args[0]
        if name == "clamp":
            return self._texts[first]
        if name == "nonneg":
            terms, offset = index.terms_of(first)
            if max(terms.values()) > 0:
                return f"{self._sum(terms, 0)} >= {-offset}", Precedence.COMPARE
            return (
                f"{self._sum({a: -n for a, n in terms.items()}, 0)} < {offset + 1}",
                Precedence.COMPARE,
            )
        if name == "cast" and first.dtype is INDEX and node.dtype not in (INT64, BOOL):
            # `astype` would go by way of int64.
            zero, _ = _typed_literal(Const(0, node.dtype))
            return f"ts.where(True, {self._show(first)}, {zero})", Precedence.ATOM
        if name == "cast":
            return f'{self._show(first, Precedence.ATOM)}.astype("{node.dtype}")', Precedence.ATOM
        if name == "copysign":  # There is no public function for it. 1 / b tells the sign of a 0.
            a, b = (self._show(arg, Precedence.ATOM) for arg in node.args)
            is_negative = f"({b} < 0) | (1 / {b} < 0)"
            return f"ts.where({is_negative}, -ts.abs({a}), ts.abs({a}))", Precedence.ATOM
        operands = self._operands(node)
        symbol, rank = OPERATORS[name].symbol, OPERATORS[name].precedence
        if rank is Precedence.UNARY:
            return symbol + _bracketed(operands[0], rank), rank
        if rank is not None:
            left = _bracketed(operands[0], rank + (rank == Precedence.COMPARE))
            return f"{left} {symbol} {_bracketed(operands[1], rank + 1)}", rank
        return (
            f"ts.{_FUNCTIONS.get(name, name)}({', '.join(text for text, _ in operands)})",
            Precedence.ATOM,
        )

    def _operands(self, node: Op) -> list[Text]:
        """Beside an operand that fixes the type, a literal or an index can stand bare."""
        texts = [self._texts[arg] for arg in node.args]
        values = range(node.name == "select", len(texts))
        bare: dict[int, Text] = {}
        promotes = node.dtype is not BOOL
        for n in values:
            arg = node.args[n]
            if isinstance(arg, Const):
                bare[n] = _weak_literal(arg)
            elif promotes and is_op(arg, "cast") and arg.args[0].dtype is INDEX:
                bare[n] = self._texts[arg.args[0]]
        if len(bare) == len(values):
            del bare[values[0]]
        texts = [bare.get(n, text) for n, text in enumerate(texts)]
        if all(isinstance(arg, Const) for arg in node.args):  # or NumPy would do the arithmetic
            texts[0] = f"ts.where(True, {texts[0][0]}, {texts[0][0]})", Precedence.ATOM
        return texts


def _bracketed(text: Text, least: int) -> str:
    return text[0] if text[1] >= least else f"({text[0]})"


def _weak_literal(node: Const) -> Text:
    text = repr(node.value)
    if not math.isfinite(node.value):
        text = text.replace("inf", "np.inf").replace("nan", "np.nan")
    elif node.dtype is FLOAT32:
        short = float(str(node.dtype.numpy.type(node.value)))
        text = repr(short) if Const(short, FLOAT32) is node else text
    return text, Precedence.UNARY if text.startswith("-") else Precedence.ATOM


def _typed_literal(node: Const) -> Text:
    return f"{_scalar_type(node.dtype)}({_weak_literal(node)[0]})", Precedence.ATOM


def _scalar_type(dtype: DType) -> str:
    return f"{dtype.numpy.type.__module__.replace('numpy', 'np')}.{dtype}"
