"""A jitted function for one signature: what a call does around the compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.caching import cached_property
from tensorsched.forks import ProcessLock
from tensorsched.frontends.captures import Digests
from tensorsched.frontends.containers import objects_in
from tensorsched.frontends.generalization import Reach
from tensorsched.frontends.numpy.tracing import Trace
from tensorsched.frontends.trees import Form, assembled
from tensorsched.graph.compiled import Compiled
from tensorsched.language.arguments import on_the_host


class Specialization:
    """One signature's graph, and the way from its outputs to what the function returns.

    `frozen` has a digest of each value that the trace took from outside the arguments, and
    `glance` has cheaper ones. `assumed` has what the trace asked about its sizes, and `reach` tells
    which shapes it serves.
    """

    def __init__(
        self,
        forms: Sequence[Form],
        traced: Trace,
        compiled: Compiled,
        frozen: Digests,
        glance: Digests,
        last_use: int,
    ) -> None:
        self.reach, self.assumed = Reach(traced.graph, compiled._guard), traced.assumed
        self._forms, self._traced, self.compiled, self.frozen = forms, traced, compiled, frozen
        self._glance, self.changes_containers = glance, traced.containers is not None
        self.last_use, self._compiling = last_use, ProcessLock()

    def is_current(self, glance: Digests) -> bool:
        """Whether the values that it froze still look the same."""
        return all(glance.get(place, digest) == digest for place, digest in self._glance.items())

    @cached_property
    def call(self) -> Callable[..., Any]:
        with self._compiling.held():
            run = self.compiled._run
        forms, (_, result, changed, containers, check_numbers, _) = self._forms, self._traced
        if not (changed or containers or check_numbers):
            if result[0] is np.ndarray:
                return lambda *arrays: run(*arrays)[0]
            if result[0] is tuple and all(x[0] is np.ndarray for x in result[2]):
                return run if result[2] else lambda *arrays: ()

        def call(*arrays: Any, given: Sequence[Any] = ()) -> Any:
            """These checks come before the first change to an argument."""
            if check_numbers:
                check_numbers(arrays)
            for n in changed:
                _refuse_shared(arrays, n)
            if containers:
                containers.refuse_shared(objects := list(objects_in(forms, given)))
            take = iter(outputs := run(*arrays)).__next__
            for n in changed:
                if (new := take()) is not arrays[n]:  # Otherwise it was written in place.
                    arrays[n][...] = on_the_host(new)
            return containers.apply(objects, outputs) if containers else assembled(result, take)

        return call


def _is_writeable_on_a_gpu(array: Any) -> bool:
    return hasattr(array, "is_cuda") or not array.__cuda_array_interface__["data"][1]


def _refuse_shared(arrays: Sequence[Any], changed: int) -> None:
    own = arrays[changed]
    is_here = isinstance(own, np.ndarray)
    if not (own.flags.writeable if is_here else _is_writeable_on_a_gpu(own)):
        raise ValueError("the function changes an argument in place that is read-only")
    for n, other in enumerate(arrays):
        if is_here and isinstance(other, np.ndarray):
            is_shared = (
                n != changed and np.may_share_memory(own, other) and np.shares_memory(own, other)
            )
        else:
            is_shared = n != changed and other is own
        if is_shared:
            raise ValueError(
                "the function changes an argument in place that shares memory with another. "
                "Pass a copy"
            )
