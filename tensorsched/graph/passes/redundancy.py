"""Work that is done twice, or for nobody."""

from collections.abc import Hashable
from dataclasses import replace

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import meaning_of
from tensorsched.language.definition import Definition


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
    """Of operators that yield a tuple. One that nothing reads at all is never part of a graph."""
    editor = Editor(graph)
    for old in graph.definitions:
        stage = editor.current(old)
        live = [n for n, array in enumerate(old.outputs) if graph.uses[array]]
        if len(live) < len(old.outputs) and not stage.scan:  # whose results are its state too
            kept = replace(stage, results=tuple(stage.results[n] for n in live)).with_new_outputs()
            arrays = dict(enumerate(stage.outputs)) | dict(zip(live, kept.outputs, strict=True))
            editor.replace(old, list(arrays.values()))
    return editor.finish()
