"""The commands' arguments and help. Each imports its work when it runs, so help is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from autotune.cli.options import (
    Address,
    Constants,
    Dims,
    DType,
    Form,
    Inputs,
    Json,
    Logs,
    MoreLogs,
    NoPasses,
    Passes,
    ReadLog,
    Recorded,
    Runnable,
    Settings,
    TargetName,
    Words,
)

app = typer.Typer(
    help="Tune, run and export tensor kernels and ONNX models.",
    epilog="Start with: tensorsched tune matmul 512x512 512x512",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.command()
def tune(
    words: Words,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    inputs: Inputs = None,
    dims: Dims = None,
    passes: Passes = None,
    no_passes: NoPasses = None,
    seconds: Annotated[
        float | None, Option(metavar="S", help="Time to spend: 30, or 300 for a model.")
    ] = None,
    trials: Annotated[
        int | None, Option(metavar="N", help="Schedules to measure, in place of a time.")
    ] = None,
    log: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The log to add to. By default TENSORSCHED_LOG, else your own."
        ),
    ] = None,
    target: TargetName = "cpu",
    seed: Annotated[int, Option(metavar="N", help="Seeds the search and the inputs.")] = 0,
    cluster: Address = None,
    device: Annotated[
        str | None, Option(metavar="SPEC", help="Which devices measure, as in /job:gpu/GPU:0.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Search for the fastest schedule, and record it."""
    from autotune.cli import tuning, workload

    spec = workload.Spec.of(words, settings, constants, dtype, inputs, dims, passes, no_passes)
    tuning.run(spec, tuning.Request(seconds, trials, log, target, seed, cluster, device, as_json))


@app.command()
def best(
    logs: Logs = None,
    more_logs: MoreLogs = None,
    merge: Annotated[
        Path | None, Option(metavar="FILE", help="Add the logs' records to this log.")
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Drop all but the best; with --merge, from that log alone.")
    ] = False,
    keep: Annotated[
        int, Option(metavar="N", min=1, help="Schedules that --prune keeps for each row.")
    ] = 1,
    target: TargetName = "cpu",
    as_json: Json = False,
) -> None:
    """List the best records; merge or prune logs."""
    from autotune.cli import listing

    listing.run(
        [*(logs or []), *(more_logs or [])], merge, keep if prune else None, target, as_json
    )


@app.command()
def show(
    words: Recorded = None,
    form: Annotated[
        Form | None,
        Option(
            "--as",
            metavar="FORM",
            help="A kernel: python (the default), loops, llvm or asm. A model: kernels (the "
            "default), traced, graph, svg, stablehlo, llvm or asm.",
        ),
    ] = None,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    inputs: Inputs = None,
    dims: Dims = None,
    passes: Passes = None,
    no_passes: NoPasses = None,
    log: ReadLog = None,
    target: TargetName = "cpu",
    as_json: Json = False,
) -> None:
    """Print the best record, or a model's kernels, graph or code."""
    from autotune.cli import viewing, workload

    spec = workload.Spec.of(words, settings, constants, dtype, inputs, dims, passes, no_passes)
    viewing.show(spec, form and form.value, log, target, as_json)


@app.command()
def bench(
    words: Recorded = None,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    inputs: Inputs = None,
    dims: Dims = None,
    passes: Passes = None,
    no_passes: NoPasses = None,
    seconds: Annotated[
        float, Option(metavar="S", min=0, max=3600, help="Time to spend on each contender.")
    ] = 0.5,
    log: ReadLog = None,
    target: TargetName = "cpu",
    as_json: Json = False,
) -> None:
    """Time tuned and untuned code, and NumPy or ONNX Runtime."""
    from autotune.cli import speeds, workload

    spec = workload.Spec.of(words, settings, constants, dtype, inputs, dims, passes, no_passes)
    speeds.bench(spec, seconds, log, target, as_json)


@app.command()
def run(
    words: Runnable = None,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    inputs: Inputs = None,
    dims: Dims = None,
    passes: Passes = None,
    no_passes: NoPasses = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Which of a folder's exports to run.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A .npz file for the outputs.")
    ] = None,
    log: ReadLog = None,
    target: TargetName = "cpu",
    as_json: Json = False,
) -> None:
    """Run once, and summarise the outputs."""
    from autotune.cli import running, workload

    spec = workload.Spec.of(words, settings, constants, dtype, inputs, dims, passes, no_passes)
    running.run(spec, name, output, log, target, as_json)


@app.command()
def profile(
    words: Recorded = None,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    inputs: Inputs = None,
    dims: Dims = None,
    passes: Passes = None,
    no_passes: NoPasses = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A .json trace for Perfetto.")
    ] = None,
    log: ReadLog = None,
    target: TargetName = "cpu",
    as_json: Json = False,
) -> None:
    """Time each kernel of a call."""
    from autotune.cli import running, workload

    spec = workload.Spec.of(words, settings, constants, dtype, inputs, dims, passes, no_passes)
    running.profile(spec, output, log, target, as_json)


@app.command()
def export(
    words: Words,
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="Where to write.")],
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="Starts each file and symbol: model or kernel."),
    ] = None,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    inputs: Inputs = None,
    dims: Dims = None,
    passes: Passes = None,
    no_passes: NoPasses = None,
    log: ReadLog = None,
    target: TargetName = "cpu",
    as_json: Json = False,
) -> None:
    """Write an object file, a header and weights for C programs."""
    from autotune.cli import exporting, workload

    spec = workload.Spec.of(words, settings, constants, dtype, inputs, dims, passes, no_passes)
    exporting.run(spec, output, name, log, target, as_json)


@app.command()
def report(
    logs: Logs = None,
    more_logs: MoreLogs = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The page to write.")
    ] = Path("tuning-report.html"),
    as_json: Json = False,
) -> None:
    """Write a web page with charts of the tuning runs."""
    from autotune.cli import viewing

    viewing.report([*(logs or []), *(more_logs or [])], output, as_json)


@app.command()
def devices(target: TargetName = "cpu", cluster: Address = None, as_json: Json = False) -> None:
    """List the devices that a jitted function can use, or a cluster's."""
    from autotune.cli import devices

    devices.run(target, cluster, as_json)
