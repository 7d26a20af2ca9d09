"""Eliminates common subexpressions and dead code."""

from collections.abc import Hashable
from dataclasses import replace

from tensorsched.graph.ir import Editor, Graph
from tensorsched.language.definition import Definition, meaning_of


def share_subexpressions(graph: Graph) -> Graph:
    """Operators with the same meaning, on the same device, become one."""
    editor, first = Editor(graph), dict[Hashable, Definition]()
    for old in graph.definitions:
        stage = editor.current(old)
        earlier = first.setdefault((meaning_of(stage), graph.origins[old].device), stage)
        if earlier is not stage:
            editor.replace(old, earlier.outputs)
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
