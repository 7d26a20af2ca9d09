"""Merges reductions that read the same data in the same order, so that it is read only once.

    s[i] = sum(x[i, k])
    q[i] = sum(x[i, k] * x[i, k])          s[i], q[i] = sum(x[i, k], x[i, k] * x[i, k])

Contractions are left alone, because their tiles need all the registers. So are reductions of
constants, and those of which one depends on the other, as a variance does on its mean.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import is_elementwise
from tensorsched.ir.expr import Expr, Monoid, Var
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.language.definition import Array, Definition, combine, in_standard_variables
from tensorsched.language.kinds import Reduction
from tensorsched.sketch.groups import is_contraction

# With more totals than this, too few registers would be left to unroll. It is set by hand.
_MAX_SIBLINGS = 4


def merge_reductions(graph: Graph) -> Graph:
    # An operator's depth counts the reductions and scans before it, so those of one depth do not
    # depend on each other. Its sources are the nearest arrays that are not element-wise.
    depths: dict[Definition, int] = {}
    sources: dict[Array, frozenset[Array]] = {}
    families: defaultdict[Hashable, list[Definition]] = defaultdict(list)
    for stage in graph.definitions:
        before = [array.producer for array in stage.inputs if array.producer]
        depths[stage] = max((depths[p] + (not is_elementwise(p)) for p in before), default=0)
        found = frozenset[Array]().union(*(sources.get(a, {a}) for a in stage.inputs))
        if is_elementwise(stage):
            sources.update(dict.fromkeys(stage.outputs, found))
        elif stage.reduction and not is_contraction(stage) and not found <= graph.known:
            families[found, graph.origins[stage].device, _access_pattern(stage)].append(stage)
    siblings = {
        group[0]: group
        for family in families.values()
        for start in range(0, len(family), _MAX_SIBLINGS)
        if len(group := family[start : start + _MAX_SIBLINGS]) > 1
    }
    if not siblings:
        return graph
    editor, later = Editor(graph), {each for group in siblings.values() for each in group[1:]}
    for stage in sorted(graph.definitions, key=lambda s: (depths[s], not is_elementwise(s))):
        if stage in siblings:
            outputs = iter(_merged([*map(editor.current, siblings[stage])]).outputs)
            for each in siblings[stage]:
                editor.replace(each, [next(outputs) for _ in each.outputs])
        elif stage not in later:
            editor.current(stage)
    return editor.finish()


def _access_pattern(stage: Definition) -> Hashable:
    """The extents of a reduction's loops, and the indices that it reads in them."""
    reads = reads_in(in_standard_variables(stage, stage.expressions))
    extents = tuple(axis.extent for axis in stage.reduce_axes)
    return stage.shape, extents, frozenset(read.indices for read in reads)


def _merged(stages: Sequence[Definition]) -> Definition:
    first = stages[0]
    loops = *first.axes, *first.reduce_axes
    left, right, state = list[Var](), list[Var](), list[Var]()
    combined, identity, terms, results = (list[Expr]() for _ in range(4))
    for stage in stages:
        assert stage.reduction is not None
        own = stage.reduction
        # Sums of one type share a monoid, whose variables must now be told apart.
        a, b = ([Var(side, dtype=total.dtype) for total in own.state] for side in "ab")
        same: dict[Var, Expr] = dict(zip((*stage.axes, *own.axes), loops, strict=True))
        left, right, state = left + a, right + b, [*state, *own.state]
        combined += combine(own.monoid, a, b)
        identity += own.monoid.identity
        terms += substitute(own.terms, same)
        results += substitute(stage.results, same)
    monoid = Monoid(tuple(left), tuple(right), tuple(combined), tuple(identity))
    reduction = Reduction(monoid, first.reduce_axes, tuple(terms), tuple(state))
    name = "_".join(stage.name for stage in stages)
    return Definition(name, first.axes, tuple(results), kind=reduction).with_new_outputs()
