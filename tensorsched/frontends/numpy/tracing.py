"""Runs a function on traced tensors, and gives the graph of what it did with them."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.containers import Changes, Watch, objects_in
from tensorsched.frontends.numpy.cutting import Cutter
from tensorsched.frontends.numpy.host_arrays import HostArrays
from tensorsched.frontends.numpy.notes import Notes, current_place, notes, users_line
from tensorsched.frontends.numpy.scopes import Unrolling
from tensorsched.frontends.numpy.statistics import with_means_from_moments
from tensorsched.frontends.numpy.traced import Traced
from tensorsched.frontends.numpy.variables import Variable, is_weak, size_as_operand, variable
from tensorsched.frontends.trees import Form, Leaf, built, form_of, is_container
from tensorsched.graph.flow import Flow
from tensorsched.graph.ir import Graph
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.index import as_index
from tensorsched.language import guards
from tensorsched.language.guards import Guards
from tensorsched.language.sizes import as_operand
from tensorsched.language.tensor import placeholder, traced_as


class Trace(NamedTuple):
    """The graph's outputs are the new values of the `changed` inputs, then the result's, and then
    any others that the function left in the caller's lists and dicts."""

    graph: Graph | Flow
    result: Form
    changed: list[int]
    containers: Changes | None
    check_numbers: Callable[[Sequence[Any]], None] | None
    assumed: Guards


@contextlib.contextmanager
def tracing(must_unroll: str = "", unrolling: Unrolling | None = None) -> Iterator[None]:
    """Inside, tensors take NumPy's functions and operators."""
    own = Notes(HostArrays(), must_unroll, unrolling or Unrolling())
    handles, gathered = traced_as.set(Traced), notes.set(own)
    converting, guarding = as_operand.set(size_as_operand), guards.current.set(None)
    try:
        yield
    except ComputeError as error:
        line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        error.args = (f"{line}: {error}" if line else str(error),)
        raise
    finally:
        own.unrolling.has_spoiled = own.host_arrays.mend_the_spoiled()
        traced_as.reset(handles)
        notes.reset(gathered)
        as_operand.reset(converting)
        guards.current.reset(guarding)


def trace(
    function: Callable[..., object],
    forms: Sequence[Form],
    names: Sequence[str],
    assumed: Guards | None = None,
) -> Trace:
    """`function` gets an argument of each form. Call this while `tracing`.

    If the forms have sizes, what the function asks about them is added to `assumed`.
    """
    arguments: list[Variable] = []
    tape = notes.get().tape

    def argument(leaf: Leaf) -> Variable:
        new = variable(placeholder(leaf.shape, leaf.dtype, name=leaf.path))
        new.kind, new.is_dense = leaf.kind, leaf.kind is np.ndarray
        if is_weak(new):
            new.slot = tape.argument(len(arguments))
        for axis, extent in enumerate(map(as_index, new._array.shape)):
            if isinstance(extent, SizeVar):
                notes.get().size_places.setdefault(extent, (len(arguments), axis))
        arguments.append(new)
        notes.get().arguments[id(new)] = new._array
        return new

    values = [built(form, argument, name) for form, name in zip(forms, names, strict=True)]
    inputs, watch = [each._array for each in arguments], Watch(forms, values)
    notes.get().scope.objects |= {id(x): x for x in watch.objects if is_container(x)}
    assumed = assumed or Guards({}, current_place)
    assumed.shapes = [each.shape for each in inputs]
    guards.current.set(assumed if assumed.example else None)
    returned = function(*values)
    changed = [n for n, each in enumerate(arguments) if each._array is not inputs[n]]
    outputs: list[Any] = [arguments[n] for n in changed]
    result = form_of(returned, outputs)
    # In plain Python, `w -= g; return w` gives the caller's own array, so that needs no output.
    returns_own = changed and watch.includes_any(objects_in([result], [returned]))
    if returns_own:
        own = {id(each) for each in arguments}
        outputs[len(changed) :] = [x for x in outputs[len(changed) :] if id(x) not in own]
    containers = Changes(watch, returned, outputs) if returns_own or watch.changed() else None
    # A graph needs an output, even where the function has none.
    arrays = [variable(each)._array for each in outputs or [np.zeros(0)]]
    if notes.get().scope.steps[1:]:
        cutter = Cutter(notes.get(), with_means_from_moments)
        program = cutter.flow(inputs, arrays)
        check_numbers = tape.finished([*cutter.kept], cutter.read)
    else:
        graph = Graph(inputs, arrays, notes.get().origins)
        check_numbers = tape.finished(graph.definitions, graph.outputs)
        program = with_means_from_moments(graph)
    return Trace(program, result, changed, containers, check_numbers, assumed)
