"""Rounds the operands of float32 contractions to bfloat16 or TF32. Their sums stay float32."""

from collections.abc import Callable, Sequence
from functools import cache

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import array_of, changed, declared, factors_of
from tensorsched.ir import make
from tensorsched.ir.expr import Expr, Read
from tensorsched.ir.types import BFLOAT16, FLOAT32
from tensorsched.language.definition import Array, Definition
from tensorsched.sketch.groups import is_contraction


def mix_precision(graph: Graph) -> Graph:
    @cache
    def rounded(array: Array) -> Array:
        name = f"{array.name}.bfloat16"
        return declared(name, array.shape, lambda i: make.cast(Read(array, i), BFLOAT16))

    return _with_factors(graph, lambda x: make.cast(Read(rounded(array_of(x)), x.indices), FLOAT32))


def use_tf32(graph: Graph) -> Graph:
    return _with_factors(graph, lambda read: make.op("tf32", read))


def _with_factors(graph: Graph, rounded: Callable[[Read], Expr]) -> Graph:
    def rule(stage: Definition) -> Sequence[Array] | None:
        factors = factors_of(stage)
        if not factors or factors[0].dtype is not FLOAT32 or not is_contraction(stage):
            return None
        narrow: dict[Expr, Expr] = {read: rounded(read) for read in factors}
        return changed(stage, lambda node: narrow.get(node, node)).outputs

    return graph.rewritten(rule)
