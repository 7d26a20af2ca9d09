"""From a traced graph to a callable: passes, placement, fusion, and a module for each device."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorsched import records
from tensorsched.builder import dumper, module_key
from tensorsched.caching import cached_property
from tensorsched.codegen import native
from tensorsched.codegen.emit import Emitted, emit
from tensorsched.codegen.module import Module
from tensorsched.errors import Error
from tensorsched.graph import debug
from tensorsched.graph.choices import Choices, has_choices, key_of
from tensorsched.graph.flow import Flow, as_flow, straight, text_of, with_graphs
from tensorsched.graph.fusion import fused, unfused
from tensorsched.graph.gpu import for_a_gpu
from tensorsched.graph.gpu.changes import with_changed_arguments
from tensorsched.graph.gpu.program import gpu_program
from tensorsched.graph.gpu.weights import Packer, Weights
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernel_calls import MemoryPlan
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.link import Linked
from tensorsched.graph.passes import FUSION, Pass, optimized
from tensorsched.graph.picture import picture
from tensorsched.graph.placement import Segment, segments
from tensorsched.graph.stablehlo import stablehlo
from tensorsched.ir.expr import TRUE, Buffer, Expr
from tensorsched.language.arguments import on_the_host
from tensorsched.language.definition import Array
from tensorsched.language.elementwise import Values
from tensorsched.language.gathers import as_gather
from tensorsched.language.local_sizes import has_locals
from tensorsched.records.choose import stamp_of
from tensorsched.runtime import Kernel, load
from tensorsched.runtime.cache import cached_module
from tensorsched.runtime.described import with_described_outputs
from tensorsched.target import Target, resolve_target

Run = Callable[..., tuple[Any, ...]]
_SOURCES = "traced", "graph", "svg", "stablehlo", "llvm", "asm"


class FixedShapesOnly(Error):
    """A graph with sizes was asked for where there can be none."""


class DeclaredSize(NamedTuple):
    """An axis of an argument that is a size from the first call on, as data that pickles."""

    argument: str
    axis: int
    name: str
    most: int
    typical: int | None


class Options(NamedTuple):
    target: str
    log: records.Log
    passes: Mapping[str, Pass]
    soft_placement: bool
    debug: bool
    dynamic: bool | None = None
    declared_sizes: tuple[DeclaredSize, ...] = ()
    borrowed: tuple[int, ...] = ()  # The inputs that are weights, and lie on the GPU already.
    donated: tuple[int, ...] = ()  # Those that the first outputs replace, and may be made in.


class Part:
    """What one device runs at a stretch. On a processor, that is one module and one call."""

    def __init__(
        self, segment: Segment, options: Options, changed: Sequence[int], choices: Choices
    ) -> None:
        self.segment, self.graph, self._options = segment, segment.graph, options
        self.target, self.log = resolve_target(segment.device.target), options.log
        self._changed, self._choices = list(changed), choices
        self.weights: Weights | None = None
        if self.target.gpu:
            whole = for_a_gpu(straight(self.graph, "a GPU"), options.passes)
            self.weights = Weights(whole, options.borrowed)
            self.graph = self.weights.graph
            self._changed = [*map(self.weights.positions.index, changed)]

    @cached_property
    def kernels(self) -> list[FusedKernel]:
        """With those that run when the graph is loaded, and reshapes that need no work."""
        graphs = as_flow(self.graph).graphs
        if FUSION not in self._options.passes:
            return [kernel for graph in graphs for kernel in unfused(graph)]
        kernels = [kernel for graph in graphs for kernel in fused(graph, self.target)]
        return self._choices.kernels(graphs[0], kernels) if any(self._choices) else kernels

    @property
    def kernels_of_a_call(self) -> list[FusedKernel]:
        return [x for x in MemoryPlan(self.graph, self.kernels).kernels if not x.runs_at_load]

    def emitted(self, target: Target, guard: Expr = TRUE) -> Emitted:
        """All of it as one text."""
        if target.gpu:
            graph = straight(self.graph, "a GPU")
            return emit(gpu_program(graph, self.kernels, target, self.log)[0], target)
        return self.linked().emitted(guard)

    def linked(self) -> Linked:
        return Linked(self.graph, self.kernels, self.target, self.log, self._changed)

    def _compiled(self) -> Module:
        if self.target.gpu:
            graph, target = straight(self.graph, "a GPU"), self.target
            program, donors = gpu_program(graph, self.kernels, target, self.log, self._changed)
            return replace(emit(program, target).compiled(target), donors=donors)
        return self.linked().module()

    @cached_property
    def module(self) -> Module:
        # The logs' stamps stand for the records, so a hit needs neither fusion nor a search.
        stamps = [(str(path), stamp_of(path)) for path in records.log_paths(self.log)]
        fusion = FUSION in self._options.passes and self._choices
        how = json.dumps(["graph", fusion, stamps, self._changed])
        key = how + text_of(self.graph, lambda graph: module_key(graph, None, self.target, False))
        return cached_module(key, self._compiled)

    @property
    def constants(self) -> list[Values]:
        if self.weights:
            return self.weights.on_the_host()
        return [array.data for array in self.graph.constants if array.data is not None]

    def arguments(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Those of `graph`, given the segment's inputs."""
        return self.weights.arguments(inputs, Packer(self.target.name)) if self.weights else inputs

    def kernel(self) -> Kernel:
        """It takes the inputs of `graph`."""
        module, gpu = self.module, self.target.gpu
        if self.weights and gpu and not gpu.simulated:
            constants = self.weights.on_a_gpu(gpu.device or 0)
        else:
            constants = self.constants
        return load(module, constants, self.target, single=False, source=self.source)

    def loaded(self) -> Run:
        kernel = self.kernel()
        if self._options.borrowed:
            return lambda *inputs: kernel(*self.arguments(inputs))
        if self.weights and self._changed:
            return with_changed_arguments(kernel, self._changed, self.module.donors)
        types = {n: x.dtype for n, x in enumerate(self.graph.outputs) if _is_sized_by_data(x)}
        return with_described_outputs(kernel.__call__, types) if types else kernel.__call__

    def source(self, kind: str) -> str:
        show = native.optimized_llvm if kind == "llvm" else native.assembly
        return show(self.emitted(self.target.unsimulated).llvm_ir, self.target.unsimulated)


class Compiled:
    """A function's graph for one signature. Its code is made when it is first needed.

    With sizes, the graph is right only where they pass `guard`. Its first outputs are the new
    values of the inputs at the positions `changed`, and a call may write those in place.
    `unrolled` compiles the same function with its loops written out, for the use that it is told.
    `choices` take the place of those that the log has for the graph.
    """

    def __init__(
        self,
        traced: Graph | Flow,
        options: Options,
        guard: Expr = TRUE,
        changed: Sequence[int] = (),
        unrolled: Callable[[str], Compiled] | None = None,
        choices: Choices | None = None,
    ) -> None:
        self._guard, self._unrolled = guard, unrolled
        dump = dumper(as_flow(traced).graphs[-1])
        dump("traced.txt", traced.__str__)
        self._traced, self._options = traced, options
        self._output_names: Sequence[str] = ()  # for an export, where a model has its own

        def observe(name: str, graph: Graph) -> None:
            dump(f"{_word(name)}.txt", graph.__str__)

        self._choices = recorded_choices(traced, options) if choices is None else choices
        passes = self._choices.passes(options.passes)
        self._graph = with_graphs(traced, lambda graph: optimized(graph, passes, observe))
        placed = segments(self._graph, options.target, options.soft_placement)
        changed = changed or options.donated
        changed = () if placed[1:] or options.debug else changed  # Both read the arguments again.
        choices = self._choices if has_choices(self._graph) and not placed[1:] else Choices()
        self._parts = [Part(segment, options, changed, choices) for segment in placed]
        if traced.sizes and (self._parts[1:] or self._parts[0].target.gpu):
            raise FixedShapesOnly("code for a GPU, or for several devices, has fixed shapes.")

    @property
    def kernels(self) -> list[tuple[str, ...]]:
        """For each kernel that a call runs, in order, its operators and their lines."""
        return [kernel.labels for part in self._parts for kernel in part.kernels_of_a_call]

    @property
    def arena_bytes(self) -> int:
        """The memory that a call needs beyond its arguments and results."""
        if self._graph.sizes:
            raise FixedShapesOnly("the arena follows each call's sizes. Give example arrays.")
        return max(
            part.module.arena_bytes + part.target.threads_here * part.module.thread_bytes
            for part in self._parts
        )

    def source(self, kind: str) -> str:
        """As it was "traced" or as the "graph" after the passes; as an "svg" picture, as
        "stablehlo", or as "llvm" or "asm"."""
        if kind not in _SOURCES:
            raise ValueError(f"a graph has no source {kind!r}. Ask for: {', '.join(_SOURCES)}.")
        if kind in ("llvm", "asm"):
            return "\n".join(part.source(kind) for part in self._parts)
        if kind == "svg":
            steps = [(part.segment, part.kernels) for part in self._parts]
            return picture(self._traced, self._graph, steps)
        if kind == "stablehlo" and isinstance(self._graph, Flow) and self._unrolled:
            return self._unrolled("StableHLO").source(kind)
        if kind == "stablehlo":
            if self._graph.sizes:
                raise FixedShapesOnly("StableHLO is written for fixed shapes. Give example arrays.")
            return stablehlo(without_updates(straight(self._graph, "StableHLO")))
        return str(self._traced if kind == "traced" else self._graph)

    def export(self, folder: str | os.PathLike[str], *, name: str = "model") -> None:
        """As a kernel's. It takes the arrays among the arguments, and gives those of the result."""
        from tensorsched.runtime.export import export

        part, *others = self._parts
        if others:
            raise Error("this graph runs on several devices. Export each device's part alone.")
        if any(map(_is_sized_by_data, part.graph.outputs)):
            raise Error(
                "a C program allocates an export's results, and data decides the shape of one. "
                "Give it in an array that is large enough, together with its length."
            )
        single = len(part.graph.outputs) == 1
        emitted = part.emitted(part.target, self._guard)
        if self._output_names:
            pairs = zip(self._output_names, emitted.program.outputs, strict=True)
            outputs = tuple(Buffer(given, each.shape, each.dtype) for given, each in pairs)
            emitted = replace(emitted, program=replace(emitted.program, outputs=outputs))
        export(folder, name, emitted, part.constants, part.target, single)

    def __repr__(self) -> str:
        return f"<graph of {len(self._graph.definitions)} operators>"

    @cached_property
    def _run(self) -> Run:
        """Takes an array for each input, and gives a tuple of the outputs."""
        first, *others = runs = [part.loaded() for part in self._parts]
        run = _in_turn(self._graph, [p.segment for p in self._parts], runs) if others else first
        return _watched(run, self._traced, self._unrolled) if self._options.debug else run


def recorded_choices(traced: Graph | Flow, options: Options) -> Choices:
    found = records.graph_records(resolve_target(options.target), options.log)
    if not found or not isinstance(traced, Graph) or not has_choices(traced):
        return Choices()
    key = key_of(traced, options.passes)
    return Choices.of(next((record.choices for record in found if record.graph == key), {}))


def _is_sized_by_data(array: Array) -> bool:
    return any(map(has_locals, array.shape))


def without_updates(graph: Graph) -> Graph:
    return graph.rewritten(lambda stage: [as_gather(stage)] if stage.update else None)


def _word(name: object) -> str:
    return "".join(letter if letter.isalnum() else "_" for letter in str(name))[:40]


def _in_turn(graph: Graph | Flow, placed: Sequence[Segment], runs: Sequence[Run]) -> Run:
    """Between devices, arrays pass through this machine's memory."""
    last_reader = {array: segment for segment in placed for array in segment.reads}

    def run(*arguments: Any) -> tuple[Any, ...]:
        values: dict[Array, Any] = dict(zip(graph.inputs, map(on_the_host, arguments), strict=True))
        for segment, step in zip(placed, runs, strict=True):
            results = step(*[values[array] for array in segment.reads])
            values.update(zip(segment.writes, results, strict=True))
            for array in segment.reads:
                if last_reader[array] is segment and array not in graph.outputs:
                    del values[array]
        return tuple([values[array] for array in graph.outputs])

    return run


def _watched(run: Run, traced: Graph | Flow, unrolled: Callable[[str], Compiled] | None) -> Run:
    def watched(*arguments: Any) -> tuple[Any, ...]:
        results = run(*(arguments := tuple(map(on_the_host, arguments))))
        if not any(map(debug.has_nan, results)):
            return results
        try:
            graph = straight(unrolled("the search")._traced if unrolled else traced, "the search")
        except Error as error:
            raise FloatingPointError(f"a result has a NaN of unknown origin: {error}") from None
        raise FloatingPointError(f"a result has a NaN: {debug.source_of_nan(graph, arguments)}")

    return watched
