"""The public entry: checks the arguments, runs a search, and hands back its winner."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import numbers
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from autotune.measure import Measurer, Outcome
from autotune.measure.inputs import Case, has_ranges_from_inputs
from autotune.measure.local import LocalMeasurer, workload_of
from autotune.measure.probes import probes_of, sizes_of_call
from autotune.search.budget import Budget
from autotune.search.history import History
from autotune.search.journal import Journal
from autotune.search.loop import Progress, Search
from autotune.search.space import Space
from tensorsched import records, runtime
from tensorsched.builder import kernel_of
from tensorsched.errors import Error
from tensorsched.language.arguments import input_arrays
from tensorsched.language.definition import Computation
from tensorsched.language.resizing import for_arguments
from tensorsched.language.tensor import Tensor, computation_of
from tensorsched.runtime.cache import decode_module
from tensorsched.schedule import Schedule
from tensorsched.sketch import Sketch
from tensorsched.target import Target, resolve_target

if TYPE_CHECKING:
    import distributed
    import optuna

    from autotune.cluster import Cluster
    from autotune.cluster.measurer import ClusterMeasurer
    from tensorsched.graph.devices import DeviceSpec

USUAL_SECONDS = 30.0


@dataclass(frozen=True)
class Result:
    """The winner of a run. `seconds` is the time of one call of `kernel`.

    With sizes, that is a geometric mean over the sizes that were timed.
    """

    kernel: runtime.Kernel
    schedule: Schedule
    seconds: float
    study: optuna.Study = field(repr=False)


def tune(
    inputs: Tensor | Sequence[Tensor],
    outputs: Tensor | Sequence[Tensor],
    *,
    target: str = "cpu",
    seconds: float | None = None,
    trials: int | None = None,
    log: records.Log = None,
    seed: int = 0,
    example: Sequence[object] | None = None,
    sketch: Sketch | None = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    storage: str | optuna.storages.BaseStorage | None = None,
    progress: Callable[[Progress], object] | None = None,
    cluster: str | distributed.Client | Cluster | None = None,
    device: str | DeviceSpec | None = None,
) -> Result:
    """Find a fast schedule by measuring, and record it in `log`, where `ts.build` finds it.

    The run ends after `seconds` of wall time or `trials` candidates, whichever comes first; with
    neither, after 30 seconds. The untuned schedule wins unless another one clearly beats it.

    With `ts.size` extents, each candidate is timed at several sizes, and one record serves all.

    `example` is a list of real arguments, for a kernel that random ones do not suit, or a list of
    such lists, whose sizes are then the ones that are timed. `sketch` takes the place of the
    built-in rules, and an Optuna `sampler` that of the cost model. `progress` is called after each
    measurement.

    With `cluster`, a Dask scheduler's address or a client, its workers build and measure, and
    `target` means what it does there. `device`, such as "/job:gpu/task:0/GPU:0", picks among them.
    """
    budget = Budget(USUAL_SECONDS if seconds is None and trials is None else seconds, trials)
    computation = computation_of(inputs, outputs)
    for name, function in (("sketch", sketch), ("progress", progress)):
        if function is not None and not callable(function):
            raise Error(f"{name} is {function!r}. Give a function, or None.")
    if example is None:
        cases = [Case(probe) for probe in probes_of(computation)]
    else:
        cases = [_case_of(computation, arguments) for arguments in _calls_in(example)]
    winner, study, machine = search(
        computation, cases, budget,
        target=target, log=log, seed=seed, sketch=sketch, sampler=sampler, storage=storage,
        progress=progress, cluster=cluster, device=device,
    )  # fmt: skip
    # Load the machine code that was checked and timed. Only `source` and `export` build again.
    here = machine if cluster is None else _brought_here(machine)
    module, trace = decode_module(winner.module), json.loads(winner.trace)
    kernel = kernel_of(module, computation, trace, here, single=isinstance(outputs, Tensor))
    return Result(kernel, Schedule(outputs, trace=trace), statistics.median(winner.times), study)


def search(
    computation: Computation,
    cases: Sequence[Case],
    budget: Budget,
    *,
    target: str,
    log: records.Log,
    seed: int,
    progress: Callable[[Progress], object] | None,
    cluster: object,
    device: str | DeviceSpec | None,
    sketch: Sketch | None = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    storage: str | optuna.storages.BaseStorage | None = None,
) -> tuple[Outcome, optuna.Study, Target]:
    """One run. Gives its winner, its study, and the target that it measured on."""
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise Error(f"seed is {seed!r}. Give a whole number from 0.")
    if has_ranges_from_inputs(computation) and any(case.arrays is None for case in cases):
        raise Error(
            "a reduction's range comes from the inputs' values, so random ones would say nothing "
            "of its speed. Give real arguments as example=, or to the command with --input."
        )
    workload = workload_of(computation, cases, int(seed))
    with contextlib.ExitStack() as stack:
        if cluster is None:
            machine = _local_target(target, device)
            _refuse_sizes_on_gpu(computation, machine)
            journal = Journal(computation, machine, log)
            measurer: Measurer = stack.enter_context(
                contextlib.closing(LocalMeasurer(workload, machine))
            )
        else:
            remote = stack.enter_context(_on_cluster(cluster, target, device, workload, budget))
            measurer, machine = remote, remote.target
            _refuse_sizes_on_gpu(computation, machine)
            journal = Journal(computation, machine, log)
        space = Space(computation, machine, sketch, [case.sizes for case in cases])
        space.freeze_unmeasured_versions()
        run = Search(space, measurer, budget, journal, seed=int(seed), progress=progress)
        return *run.run(History(computation, machine, log), sampler, storage), machine


def _refuse_sizes_on_gpu(computation: Computation, target: Target) -> None:
    if target.gpu and computation.sizes:
        raise Error(
            "a GPU's code is built for each shape apart, so it cannot be tuned for a range of "
            "sizes. Tune each shape that matters, declared with numbers."
        )


def refuse_simulator(target: Target) -> None:
    if target != target.unsimulated:
        raise Error(
            f"cannot time kernels on {target.name}: the simulator's time says nothing of a GPU's. "
            'Use target="cuda" on a machine that has one.'
        )


def _local_target(name: str, device: str | DeviceSpec | None) -> Target:
    if device is not None:
        from autotune.cluster.choice import DeviceRequest

        name = DeviceRequest.of(name, device).name_here()
    target = resolve_target(name)
    refuse_simulator(target)
    if not target.runs_here:
        raise Error(
            f"cannot tune for {name}: tuning runs every candidate, and this machine cannot run "
            "that code. Tune on a machine that can, and bring its log here, or give cluster=."
        )
    return dataclasses.replace(target, threads=target.threads_here)


@contextlib.contextmanager
def _on_cluster(
    cluster: object, target: str, device: object, workload: Mapping[str, object], budget: Budget
) -> Iterator[ClusterMeasurer]:
    from autotune.cluster import connect
    from autotune.cluster.choice import DeviceRequest
    from autotune.cluster.measurer import ClusterMeasurer

    requested = DeviceRequest.of(target, device)
    if requested.named:
        refuse_simulator(requested.named)
    with (
        connect(cluster) as connection,
        contextlib.closing(
            ClusterMeasurer(connection, requested, workload, budget.seconds)
        ) as measurer,
    ):
        yield measurer


def _brought_here(target: Target) -> Target:
    """The target for loading a worker's kernel here, with at most this machine's threads.

    If this machine cannot run it, the target names the chip, so that the error does too.
    """
    name = target.name if target.runs_here else target.chip
    threads = min(target.threads, resolve_target("cpu").threads)
    return dataclasses.replace(target, name=name, threads=threads)


def _calls_in(example: object) -> Sequence[Sequence[object]]:
    if not isinstance(example, list | tuple):
        raise TypeError(
            f"example must be a list with one array for each input, got {type(example).__name__}"
        )
    has_several = example and all(isinstance(each, list | tuple) for each in example)
    return example if has_several else [example]


def _case_of(computation: Computation, arguments: Sequence[object]) -> Case:
    try:
        arrays = input_arrays(for_arguments(computation, arguments).inputs, arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"example: {error}") from None
    pairs = zip(arrays, computation.inputs, strict=True)
    arrays = [array.astype(declared.dtype.numpy, copy=False) for array, declared in pairs]
    return Case(sizes_of_call(computation, arrays), arrays)
