"""Links a graph for a CPU: each distinct kernel is a module, and one more module calls them.

A kernel that a loop calls for little work is no module of its own. It is inlined into that loop.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from tensorsched import records
from tensorsched.builder import Trace
from tensorsched.codegen import calls as glue
from tensorsched.codegen import sequence as planned
from tensorsched.codegen.emit import Emitted
from tensorsched.codegen.module import Module
from tensorsched.graph.flow import Flow
from tensorsched.graph.ir import Graph
from tensorsched.graph.jobs import Job, compile_all, emit_job
from tensorsched.graph.kernel_calls import KernelCall, MemoryPlan
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.parallel_loops import with_shared_trips
from tensorsched.graph.vouching import proved_bounds, without_empty_axes, without_start
from tensorsched.ir import control
from tensorsched.ir.expr import TRUE, Buffer, Expr
from tensorsched.ir.extents import typical
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.definition import Computation
from tensorsched.lowering import costs
from tensorsched.target import Target

# A call costs some tens of cycles, and keeps scalars out of registers. That is a few percent of the
# work at this many points.
_INLINED_POINTS = 2048
# LLVM's time grows faster than a function's length. So the inlined copies of a kernel may add only
# so many lines of LLVM IR, beyond the few in each copy that any scalar step takes.
_INLINED_LINES, _LINES_OF_A_STEP = 3000, 150


class Linked:
    """A graph's kernels and the calls of them, from which a module or its text can be made."""

    def __init__(
        self,
        graph: Graph | Flow,
        kernels: Sequence[FusedKernel],
        target: Target,
        log: records.Log,
        changed: Sequence[int] = (),
    ) -> None:
        self._graph, self._target, self._log = graph, target, log
        plan = MemoryPlan(graph, kernels, changed)
        self._steps, self._outputs = [*with_shared_trips(plan.steps(), target)], plan.outputs
        self._calls = _calls_in(self._steps)
        self._donors = plan.donors if changed else ()
        self._jobs: dict[Hashable, Job] = {}
        self._calls_by_key: dict[Hashable, list[KernelCall]] = {}
        for call in self._calls:
            self._calls_by_key.setdefault(call.key, []).append(call)
            job = self._jobs.get(call.key) or Job(call.computation, ())
            # The code is shared, so it must allow for the arguments that overlap in any call.
            paired = {*call.overwrites, *call.overwrites.values()}
            slots = [n for n, each in enumerate([*call.inputs, *call.outputs]) if each in paired]
            self._jobs[call.key] = replace(
                job, overlapping=tuple(sorted({*job.overlapping, *slots}))
            )
        loops = [step for step in control.steps_in(self._steps) if isinstance(step, control.Loop)]
        self._small = {call.key for call in _calls_in(loops) if is_small(call.computation)}
        self._small -= {call.key for call in self._calls if call.runs_at_load}

    def module(self, traces: Mapping[Hashable, Trace] | None = None) -> Module:
        """Compile and link. The kernels whose keys are in `traces` use those, and no records."""
        jobs = {key: replace(job, trace=(traces or {}).get(key)) for key, job in self._jobs.items()}
        small = {key: self._emitted(key, jobs[key]) for key in jobs if key in self._small}
        inlined = {key: each for key, each in small.items() if each.is_inlined}
        others = {key: job for key, job in jobs.items() if key not in inlined}
        compiled = compile_all([*others.values()], self._target, self._log)
        parts = dict(zip(others, compiled, strict=True))
        parts |= {key: each.described() for key, each in inlined.items()}
        texts = {n: inlined[key].llvm_ir for n, key in enumerate(jobs) if key in inlined}
        module = glue.module_of(self.sequence([parts[key] for key in jobs]), texts, self._target)
        return replace(module, donors=self._donors)

    def emitted(self, guard: Expr = TRUE) -> Emitted:
        """The whole graph as one LLVM module. It refuses sizes that do not pass `guard`."""
        parts = [self._emitted(key, job) for key, job in self._jobs.items()]
        sequence = self.sequence([each.described() for each in parts])
        return glue.joined(sequence, [each.llvm_ir for each in parts], guard)

    def _emitted(self, key: Hashable, job: Job) -> Emitted:
        """A kernel that packs its weights stays a module, since loading calls its setup."""
        if key in self._small:
            calls, narrower = self._calls_by_key[key], job.computation
            for n in range(len(narrower.inputs)):
                if all(call.inputs[n] is call.outputs[0] for call in calls):
                    narrower = without_start(narrower, n)
            narrower = without_empty_axes(narrower)
            job = replace(job, computation=narrower, facts=frozenset(proved_bounds(narrower)))
        emitted = emit_job(job, self._target, self._log)
        if key not in self._small or emitted.program.derived:
            return emitted
        lines = (emitted.llvm_ir.count("\n") - _LINES_OF_A_STEP) * len(self._calls_by_key[key])
        return replace(emitted, is_inlined=lines <= _INLINED_LINES)

    def sequence(self, parts: Sequence[Module]) -> planned.Sequence:
        """The calls to make at load time and at run time, given each distinct kernel's module."""
        numbers = {key: n for n, key in enumerate(self._jobs)}
        packed: dict[Hashable, list[Buffer]] = {}
        setup: list[planned.PlannedCall] = []

        def at_run_time(call: KernelCall) -> list[planned.PlannedCall]:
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
                    setup.append(planned.PlannedCall(number, "ts_setup", buffers))
            read = [None if n in part.setup_only else c for n, c in enumerate(call.constants)]
            step = planned.PlannedCall(
                number, "ts_run", [*passed, *read, *packed[weights]], call.sizes
            )
            setup.extend([step] if call.runs_at_load else [])
            return [] if call.runs_at_load else [step]

        run = [*control.with_work(self._steps, at_run_time)]
        overwrites = {new: old for call in self._calls for new, old in call.overwrites.items()}
        graph = self._graph
        given = graph.inputs, self._outputs, graph.constants
        return planned.Sequence(*given, tuple(parts), setup, run, overwrites, graph.distinct_sizes)


def _calls_in(steps: Sequence[control.Step]) -> list[KernelCall]:
    return [step for step in control.steps_in(steps) if control.is_work(step)]


def is_small(kernel: Computation) -> bool:
    return max(typical(costs.points(x)) for x in kernel.definitions) <= _INLINED_POINTS
