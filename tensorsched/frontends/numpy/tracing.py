"""Runs a function on traced tensors, and gives the graph of what it did with them."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.traced import Traced
from tensorsched.frontends.numpy.variables import Notes, Variable, notes, users_line, variable
from tensorsched.frontends.trees import Form, Leaf, built, form_of
from tensorsched.graph.ir import Graph
from tensorsched.language.tensor import placeholder, traced_as


class Trace(NamedTuple):
    """The graph's outputs are the new values of the `changed` inputs, and then the result's."""

    graph: Graph
    result: Form
    changed: list[int]


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Inside, tensors take NumPy's functions and operators."""
    handles, gathered = traced_as.set(Traced), notes.set(Notes())
    try:
        yield
    except ComputeError as error:
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        error.args = (f"{line}: {error}" if line else str(error),)
        raise
    finally:
        traced_as.reset(handles)
        notes.reset(gathered)


def trace(function: Callable[..., object], forms: Sequence[Form], names: Sequence[str]) -> Trace:
    """`function` gets an argument of each form. Call this while `tracing`."""
    arguments: list[Variable] = []

    def argument(leaf: Leaf) -> Variable:
        arguments.append(variable(placeholder(leaf.shape, leaf.dtype, name=leaf.path)))
        arguments[-1].kind = leaf.kind
        return arguments[-1]

    values = [built(form, argument, name) for form, name in zip(forms, names, strict=True)]
    inputs = [each._array for each in arguments]
    leaves: list[Any] = []
    result = form_of(function(*values), leaves)
    changed = [n for n, each in enumerate(arguments) if each._array is not inputs[n]]
    # A graph needs an output, even where the function has none.
    outputs = [*(arguments[n] for n in changed), *leaves] or [np.zeros(0)]
    graph = Graph(inputs, [variable(each)._array for each in outputs], notes.get().origins)
    return Trace(graph, result, changed)
