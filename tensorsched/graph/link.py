"""For a processor: each distinct kernel is a module of its own, and the graph's only calls them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from tensorsched import records
from tensorsched.builder import Trace
from tensorsched.codegen import calls as glue
from tensorsched.codegen.emit import Emitted
from tensorsched.codegen.module import Module
from tensorsched.graph.ir import Graph
from tensorsched.graph.jobs import Job, compile_all, emit_job
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.uses import uses_of
from tensorsched.ir.expr import Buffer
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.target import Target


class Linked:
    def __init__(
        self, graph: Graph, kernels: Sequence[FusedKernel], target: Target, log: records.Log
    ) -> None:
        self._graph, self._target, self._log = graph, target, log
        self._uses = uses_of(graph, kernels)
        self._jobs: dict[Hashable, Job] = {}
        for use in self._uses:
            job = self._jobs.get(use.key) or Job(use.computation, ())
            paired = {*use.overwrites, *use.overwrites.values()}
            slots = [n for n, each in enumerate([*use.inputs, *use.outputs]) if each in paired]
            self._jobs[use.key] = replace(
                job, overlapping=tuple(sorted({*job.overlapping, *slots}))
            )

    def module(self, traces: Mapping[Hashable, Trace] | None = None) -> Module:
        """`traces` stand in for the records of the kernels that have those keys."""
        jobs = [replace(job, trace=(traces or {}).get(key)) for key, job in self._jobs.items()]
        parts = compile_all(jobs, self._target, self._log)
        return glue.module_of(self.sequence(parts), self._target)

    def emitted(self) -> Emitted:
        """With the kernels and the setup in the same text."""
        parts = [emit_job(job, self._target, self._log) for job in self._jobs.values()]
        sequence = self.sequence([each.described() for each in parts])
        return glue.joined(sequence, [each.llvm_ir for each in parts])

    def sequence(self, parts: Sequence[Module]) -> glue.Sequence:
        numbers = {key: n for n, key in enumerate(self._jobs)}
        packed: dict[Hashable, list[Buffer]] = {}
        setup: list[glue.PlannedCall] = []
        run: list[glue.PlannedCall] = []
        for use in self._uses:
            part = parts[number := numbers[use.key]]
            passed = [*use.inputs, *use.outputs]
            # Weights that several kernels use alike, as an unrolled recurrence's, are packed once.
            if (weights := (use.key, *use.constants)) not in packed:
                packed[weights] = [
                    Buffer(each.name, each.shape, ELEMENT_TYPES[each.dtype])
                    for each in part.derived
                ]
                if part.derived:
                    buffers = [*[None] * len(passed), *use.constants, *packed[weights]]
                    setup.append(glue.PlannedCall(number, "ts_setup", buffers))
            read = [None if n in part.setup_only else c for n, c in enumerate(use.constants)]
            step = glue.PlannedCall(number, "ts_run", [*passed, *read, *packed[weights]])
            (setup if use.runs_at_load else run).append(step)
        overwrites = {new: old for use in self._uses for new, old in use.overwrites.items()}
        graph = self._graph
        given = graph.inputs, graph.outputs, graph.constants
        return glue.Sequence(*given, tuple(parts), setup, run, overwrites)
