"""Links a graph for a CPU: each distinct kernel is a module, and one more module calls them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from tensorsched import records
from tensorsched.builder import Trace
from tensorsched.codegen import calls as glue
from tensorsched.codegen.emit import Emitted
from tensorsched.codegen.module import Module
from tensorsched.graph.ir import Graph
from tensorsched.graph.jobs import Job, compile_all, emit_job
from tensorsched.graph.kernel_calls import donors, kernel_calls
from tensorsched.graph.kernels import FusedKernel
from tensorsched.ir.expr import TRUE, Buffer, Expr
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.target import Target


class Linked:
    """A graph's kernels and the calls of them, from which a module or its text can be made."""

    def __init__(
        self,
        graph: Graph,
        kernels: Sequence[FusedKernel],
        target: Target,
        log: records.Log,
        changed: Sequence[int] = (),
    ) -> None:
        self._graph, self._target, self._log = graph, target, log
        self._calls = kernel_calls(graph, kernels, changed)
        self._donors = tuple(donors(graph, kernels, changed)) if changed else ()
        self._jobs: dict[Hashable, Job] = {}
        for call in self._calls:
            job = self._jobs.get(call.key) or Job(call.computation, ())
            # The code is shared, so it must allow for the arguments that overlap in any call.
            paired = {*call.overwrites, *call.overwrites.values()}
            slots = [n for n, each in enumerate([*call.inputs, *call.outputs]) if each in paired]
            self._jobs[call.key] = replace(
                job, overlapping=tuple(sorted({*job.overlapping, *slots}))
            )

    def module(self, traces: Mapping[Hashable, Trace] | None = None) -> Module:
        """Compile and link. The kernels whose keys are in `traces` use those, and no records."""
        jobs = [replace(job, trace=(traces or {}).get(key)) for key, job in self._jobs.items()]
        parts = compile_all(jobs, self._target, self._log)
        return replace(glue.module_of(self.sequence(parts), self._target), donors=self._donors)

    def emitted(self, guard: Expr = TRUE) -> Emitted:
        """The whole graph as one LLVM module. It refuses sizes that do not pass `guard`."""
        parts = [emit_job(job, self._target, self._log) for job in self._jobs.values()]
        sequence = self.sequence([each.described() for each in parts])
        return glue.joined(sequence, [each.llvm_ir for each in parts], guard)

    def sequence(self, parts: Sequence[Module]) -> glue.Sequence:
        """The calls to make at load time and at run time, given each distinct kernel's module."""
        numbers = {key: n for n, key in enumerate(self._jobs)}
        packed: dict[Hashable, list[Buffer]] = {}
        setup: list[glue.PlannedCall] = []
        run: list[glue.PlannedCall] = []
        for call in self._calls:
            part = parts[number := numbers[call.key]]
            passed = [*call.inputs, *call.outputs]
            # Equal kernels with the same weights, as in an unrolled loop, share one packed copy.
            if (weights := (call.key, *call.constants)) not in packed:
                packed[weights] = [
                    Buffer(each.name, each.shape, ELEMENT_TYPES[each.dtype])
                    for each in part.derived
                ]
                if part.derived:
                    buffers = [*[None] * len(passed), *call.constants, *packed[weights]]
                    setup.append(glue.PlannedCall(number, "ts_setup", buffers))
            read = [None if n in part.setup_only else c for n, c in enumerate(call.constants)]
            step = glue.PlannedCall(
                number, "ts_run", [*passed, *read, *packed[weights]], call.sizes
            )
            (setup if call.runs_at_load else run).append(step)
        overwrites = {new: old for call in self._calls for new, old in call.overwrites.items()}
        graph = self._graph
        given = graph.inputs, graph.outputs, graph.constants
        return glue.Sequence(*given, tuple(parts), setup, run, overwrites, graph.distinct_sizes)
