"""The commands' arguments and help. Each imports its work when it runs, so help is quick."""

import enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Tune tensor kernels, and look at what tuning found.",
    epilog="Start with: tensorsched tune matmul 512x512 512x512",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


class Form(enum.StrEnum):
    python = "python"
    loops = "loops"
    llvm = "llvm"
    asm = "asm"


_WORKLOAD = (
    "An operator of tensorsched.ops and its operands, as in: matmul 512x512 512x512. "
    "Or file.py:function, which returns (inputs, outputs)."
)
_RECORDED = f"{_WORKLOAD} Or a key from `best`, or a log. By default, what was tuned last."
_USUAL_LOGS = "By default TENSORSCHED_LOG, else your own log and the shipped ones."

Words = Annotated[list[str], Argument(metavar="WORKLOAD", help=_WORKLOAD)]
Recorded = Annotated[list[str] | None, Argument(metavar="WORKLOAD", help=_RECORDED)]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="An argument of the operator or function."),
]
Constants = Annotated[
    list[int] | None,
    Option("--constant", metavar="N", help="Tensor N, counted from 0, is known at build time."),
]
DType = Annotated[
    str | None,
    Option(metavar="TYPE", help="The tensors' type, by default float32. For one only: 8x8:int8."),
]
TargetName = Annotated[
    str, Option("--target", metavar="NAME", help="cpu, cuda, or one like cpu:x86-64-v3.")
]
ReadLog = Annotated[
    Path | None, Option("--log", metavar="FILE", help=f"The log to read. {_USUAL_LOGS}")
]
Logs = Annotated[list[Path] | None, Argument(metavar="LOG", help=_USUAL_LOGS)]
MoreLogs = Annotated[list[Path] | None, Option("--log", metavar="FILE", help="The same as LOG.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]


@app.command()
def tune(
    words: Words,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    seconds: Annotated[
        float | None, Option(metavar="S", help="Time to spend: 30, unless --trials is given.")
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="Schedules to measure.")] = None,
    log: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The log to add to. By default TENSORSCHED_LOG, else your own."
        ),
    ] = None,
    target: TargetName = "cpu",
    seed: Annotated[int, Option(metavar="N", help="Seeds the search and the inputs.")] = 0,
    as_json: Json = False,
) -> None:
    """Search for the fastest schedule, and record it."""
    from autotune.cli import tuning, workload

    spec = workload.Spec(words, settings or [], constants or [], dtype)
    tuning.run(spec, seconds, trials, log, target, seed, as_json)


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
        Form, Option("--as", help="A script, the loops, LLVM or assembly.")
    ] = Form.python,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    log: ReadLog = None,
    target: TargetName = "cpu",
    as_json: Json = False,
) -> None:
    """Print the best record as a script, or as the code that it gives."""
    from autotune.cli import viewing, workload

    spec = workload.Spec(words or [], settings or [], constants or [], dtype)
    viewing.show(spec, form.value, log, target, as_json)


@app.command()
def bench(
    words: Recorded = None,
    settings: Settings = None,
    constants: Constants = None,
    dtype: DType = None,
    seconds: Annotated[
        float, Option(metavar="S", min=0, max=3600, help="Time to spend on each contender.")
    ] = 0.5,
    log: ReadLog = None,
    target: TargetName = "cpu",
    as_json: Json = False,
) -> None:
    """Time the best record beside the untuned build and NumPy."""
    from autotune.cli import speeds, workload

    spec = workload.Spec(words or [], settings or [], constants or [], dtype)
    speeds.bench(spec, seconds, log, target, as_json)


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
def devices(target: TargetName = "cpu", as_json: Json = False) -> None:
    """List the devices that a jitted function with this target can use."""
    from autotune.cli import devices

    devices.run(target, as_json)
