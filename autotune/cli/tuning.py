"""The `tune` command."""

import contextlib
import dataclasses
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import autotune
from autotune import tuner
from autotune.cli import speeds, terminal
from autotune.cli.feeding import calls_to_time, feed_computation
from autotune.cli.meter import Meter
from autotune.cli.model import OpenedModel
from autotune.cli.workload import Spec, declare, explaining_bad_indices
from autotune.cluster import Cluster, choice, connect
from autotune.cluster.measurer import SHORT_WAIT_SECONDS
from autotune.models import tuning as model_tuning
from autotune.report.script import tensors
from autotune.report.units import counted
from autotune.search.budget import Budget
from tensorsched import records
from tensorsched.errors import Error
from tensorsched.language.serial import key_of
from tensorsched.target import Target, resolve_target

_TIMING_SECONDS = 0.4


@dataclasses.dataclass(frozen=True)
class Request:
    """The command's options, other than the workload."""

    seconds: float | None
    trials: int | None
    log: Path | None
    target: str
    seed: int
    cluster: str | None
    device: str | None
    as_json: bool


def run(spec: Spec, request: Request) -> None:
    if spec.names_model and request.trials is not None:
        raise typer.BadParameter("a model is tuned for --seconds.", param_hint="--trials")
    if request.seconds is None and request.trials is None:
        usual = model_tuning.USUAL_SECONDS if spec.names_model else tuner.USUAL_SECONDS
        request = dataclasses.replace(request, seconds=usual)
    Budget(request.seconds, request.trials)  # refuses a wrong one before the slow work
    if request.device is not None and request.cluster is None:
        target = choice.DeviceRequest.of(request.target, request.device).name_here()
        request = dataclasses.replace(request, target=target, device=None)
    with explaining_bad_indices():
        (_tune_model if spec.names_model else _tune_kernel)(spec, request)


def _tune_kernel(spec: Spec, request: Request) -> None:
    computation, log = declare(spec), request.log
    given = feed_computation(computation, spec)
    subject = speeds.Subject.of(computation, calls := calls_to_time(computation, spec, given))
    if spec.inputs:
        given.report_made_up()
    meter = Meter(subject.work, request.seconds, request.trials)
    with _machine(request) as (cluster, target), _searching(subject, target, meter, request):
        result = autotune.tune(
            tensors(computation.inputs),
            tensors(computation.outputs),
            trials=request.trials,
            target=request.target,
            example=calls if spec.inputs else None,
            **_options(request, cluster, meter),
        )
        timed: speeds.Speeds
        if cluster:
            final = meter.latest
            timed = {"tuned": final.best_seconds, "untuned": final.default_seconds, "numpy": None}
        else:
            meter.say("timing the winner")
            timed = speeds.measure(
                spec, computation, calls, result.schedule, target, _TIMING_SECONDS
            )
    if request.as_json:
        schedule = {"trace": result.schedule.trace, "loops": str(result.schedule)}
        terminal.print_json(subject.as_data(target, timed) | _facts(meter, log) | schedule)
        return
    trials, elapsed = meter.latest.trials, meter.latest.elapsed
    terminal.say(f"\nThe best of {counted(trials, 'schedule')} in {elapsed:.0f} s:\n")
    terminal.print_code(str(result.schedule), "python")
    terminal.say()
    subject.print_speeds(timed)
    _say_where(request, "ts.build", "it", {"As a script": ["show", key_of(computation)[:8]]})


def _tune_model(spec: Spec, request: Request) -> None:
    log, path = request.log, records.destination(request.log)
    here = resolve_target(request.target)
    tuner.refuse_simulator(here)
    if not here.gpu and not here.runs_here and request.cluster is None:
        raise Error(
            f"this machine cannot run code for {here.name}, and tuning a model starts by running "
            "it. Tune on a machine that can, or on one in a --cluster."
        )
    opened = OpenedModel(
        spec, request.target, log if log is None or (path and path.exists()) else False
    )
    opened.feed.report_made_up()
    subject = speeds.Subject.of_model(opened)
    meter = Meter(subject.work, request.seconds, None)
    with _machine(request) as (cluster, target):
        if bool(target.gpu) != bool(here.gpu):
            raise Error(
                "a model's kernels depend on its target. For a GPU, add --target cuda:sm_NN."
            )
        if here.runs_here:  # It compiles, with its own progress and outside the budget.
            opened.runner(opened.model)()
        with _searching(subject, target, meter, request):
            options = _options(request, cluster, meter)
            autotune.tune_model(opened.model, *opened.stand_ins, **options)
            meter.say("timing the model")
            # This machine's time would say nothing of the workers'.
            timed = None if cluster else speeds.measure_model(opened, log, _TIMING_SECONDS)
    if request.as_json:
        terminal.print_json(speeds.model_data(subject, target, timed) | _facts(meter, log))
        return
    trials, elapsed = meter.latest.trials, meter.latest.elapsed
    terminal.say(f"\nMeasured {counted(trials, 'schedule')} in {elapsed:.0f} s.")
    if timed:
        terminal.say()
        speeds.print_model_speeds(subject, timed)
    hints = {"Its speed": ["bench", *spec.model_words]} if cluster else {}
    _say_where(
        request, "ts.from_onnx", "them", hints | {"By kernel": ["profile", *spec.model_words]}
    )


@contextlib.contextmanager
def _machine(request: Request) -> Iterator[tuple[Cluster | None, Target]]:
    """Where candidates are timed. On a cluster, the target means what it does there."""
    if request.cluster is None:
        yield None, resolve_target(request.target)
        return
    requested = choice.DeviceRequest.of(request.target, request.device)
    with connect(request.cluster) as cluster:
        patience = max(request.seconds or 0, SHORT_WAIT_SECONDS)
        yield cluster, requested.target_on(choice.choose_kind(cluster, requested, patience))


@contextlib.contextmanager
def _searching(
    subject: speeds.Subject, target: Target, meter: Meter, request: Request
) -> Iterator[None]:
    if not request.as_json:
        where = f", at {request.cluster}" if request.cluster else ""
        terminal.say(f"Tuning {subject.heading(target)}{where}", "bold")
    try:
        with meter.showing():
            yield
    except KeyboardInterrupt:
        path = records.destination(request.log)
        terminal.say(f"Stopped. Finished trials are in {path}; run again to go on.", stderr=True)
        raise


def _options(request: Request, cluster: Cluster | None, meter: Meter) -> dict[str, Any]:
    """What `tune` and `tune_model` both take."""
    own = {name: getattr(request, name) for name in ("seconds", "log", "seed", "device")}
    return own | {"cluster": cluster, "progress": meter.update}


def _facts(meter: Meter, log: Path | None) -> dict[str, Any]:
    run = {"trials": meter.latest.trials, "elapsed": meter.latest.elapsed}
    return run | {"log": str(records.destination(log))}


def _say_where(request: Request, reader: str, what: str, hints: dict[str, list[str]]) -> None:
    log = request.log
    reader += f"(..., log={str(log)!r})" if log else ""
    place = " on a machine like the workers" if request.cluster else ""
    terminal.say(f"\nRecorded in {records.destination(log)}, where {reader} finds {what}{place}.")
    option = ["--log", str(log)] if log else []
    target = ["--target", request.target] if request.target != "cpu" else []
    lines = {label: [*words, *target] for label, words in hints.items()} | {"As charts": ["report"]}
    for label, words in lines.items():
        terminal.say(f"  {label + ':':13} tensorsched {shlex.join([*words, *option])}", "dim")
