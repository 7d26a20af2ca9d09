"""The arguments and options that several commands share, so that each means one thing."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Form(enum.StrEnum):
    python = "python"
    loops = "loops"
    llvm = "llvm"
    asm = "asm"
    kernels = "kernels"
    traced = "traced"
    graph = "graph"
    svg = "svg"
    stablehlo = "stablehlo"


_WORKLOAD = (
    "An operator of tensorsched.ops and its operands, as in: matmul 512x512 512x512. "
    "Or file.py:function, which returns (inputs, outputs). Or model.onnx."
)
_RECORDED = f"{_WORKLOAD} Or a key from `best`, or a log. By default, what was tuned last."
_USUAL_LOGS = "By default TENSORSCHED_LOG, else your own log and the shipped ones."

Words = Annotated[list[str], Argument(metavar="WORKLOAD", help=_WORKLOAD)]
Recorded = Annotated[list[str] | None, Argument(metavar="WORKLOAD", help=_RECORDED)]
Runnable = Annotated[
    list[str] | None, Argument(metavar="WORKLOAD", help=f"{_RECORDED} Or an export's folder.")
]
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
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        metavar="[NAME=]FILE",
        help="Inputs from a .npy or .npz file; or a shape, as in x=1x128. Others are made up.",
    ),
]
Dims = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=SIZE", help="A named dimension's size, or a range: n=1:512."),
]
Passes = Annotated[
    list[str] | None,
    Option(
        "--pass",
        metavar="NAME",
        help="Trade a model's accuracy for speed: int8_weights, int4_weights, int8_activations, "
        "sparse_weights, mixed_precision or winograd.",
    ),
]
NoPasses = Annotated[
    list[str] | None, Option("--no-pass", metavar="NAME", help="Skip a pass, such as fusion.")
]
Address = Annotated[
    str | None,
    Option("--cluster", metavar="ADDRESS", help="A Dask scheduler, such as tcp://host:8786."),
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
