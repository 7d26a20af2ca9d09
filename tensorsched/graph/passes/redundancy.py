"""Eliminates common subexpressions and dead code."""

from collections.abc import Hashable
from dataclasses import replace

from tensorsched.graph.ir import Editor, Graph
from tensorsched.ir.expr import Read, Var
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Definition, meaning_of


def share_subexpressions(graph: Graph) -> Graph:
    """Operators with the same meaning, on the same device, become one."""
    graph = _with_shared_totals_apart(graph)
    editor, first = Editor(graph), dict[Hashable, Definition]()
    for old in graph.definitions:
        stage = editor.current(old)
        earlier = first.setdefault((meaning_of(stage), graph.origins[old].device), stage)
        if earlier is not stage:
            editor.replace(old, earlier.outputs)
    return editor.finish()


def _with_shared_totals_apart(graph: Graph) -> Graph:
    """A reduction is parted from its epilogue if another operator gives its plain totals.

    The gradient of `sin(sum(...))` declares such an operator, and the two can then share the sum.
    """
    reductions = [stage for stage in graph.definitions if stage.reduction]
    plain = [stage for stage in reductions if stage.results == stage.kind.state]
    inputs = {each.inputs for each in plain}
    bare = {x: replace(x, results=x.kind.state) for x in reductions if x.results != x.kind.state}
    bare = {stage: totals for stage, totals in bare.items() if totals.inputs in inputs}
    wanted = {*map(meaning_of, plain)} if bare else set()
    if not (parted := {stage for stage, totals in bare.items() if meaning_of(totals) in wanted}):
        return graph
    editor = Editor(graph)
    for old in graph.definitions:
        stage = editor.current(old)
        if old in parted:
            state, axes = stage.kind.state, tuple(Var(x.name, x.extent) for x in stage.axes)
            totals = replace(stage, results=state).with_new_outputs().outputs
            reads = (Read(each, axes) for each in totals)
            own = dict(zip((*stage.axes, *state), (*axes, *reads), strict=True))
            epilogue = Definition(stage.name, axes, substitute(stage.results, own))
            editor.replace(old, epilogue.with_new_outputs().outputs)
    return editor.finish()


def drop_dead_results(graph: Graph) -> Graph:
    """Drop the unread results of operators that give several.

    An operator with no reader at all needs no pass, since it never becomes part of a graph.
    """
    editor = Editor(graph)
    for old in graph.definitions:
        stage = editor.current(old)
        live = [n for n, array in enumerate(old.outputs) if graph.uses[array]]
        # A scan's results are also its state, so it needs even the ones that nothing reads.
        if len(live) < len(old.outputs) and not stage.scan_var:
            kept = replace(stage, results=tuple(stage.results[n] for n in live)).with_new_outputs()
            arrays = dict(enumerate(stage.outputs)) | dict(zip(live, kept.outputs, strict=True))
            editor.replace(old, list(arrays.values()))
    return editor.finish()
