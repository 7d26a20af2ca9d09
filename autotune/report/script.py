"""A record as a schedule, and as a Python script that stands alone."""

from collections.abc import Iterable, Mapping

import tensorsched as ts
from autotune.measure.probes import with_size_inputs
from autotune.report.declarations import declarations
from autotune.report.expressions import string
from autotune.report.summary import printable
from autotune.report.units import counted, duration
from tensorsched.language.definition import Array, Computation
from tensorsched.records import Record
from tensorsched.schedule.script import as_python

# Each module, by the text that shows it to be in use.
_IMPORTS = {"ml_dtypes.": "ml_dtypes", "np.": "numpy as np", "ts.": "tensorsched as ts"}


def tensors(arrays: Iterable[Array]) -> list[ts.Tensor]:
    return [ts.Tensor(array) for array in arrays]


def schedule_of(record: Record, computation: Computation) -> ts.Schedule:
    return ts.Schedule(tensors(computation.outputs), trace=record.trace)


def script_of(record: Record, computation: Computation) -> str:
    """Declares the computation, schedules it as the record says, and builds `kernel`."""
    computation = with_size_inputs(computation)
    lines, names, sizes = declarations(computation)
    declared = "\n".join(lines)
    imports = [f"import {line}" for used, line in _IMPORTS.items() if used in declared]
    inputs, outputs = (_listed(each, names) for each in (computation.inputs, computation.outputs))
    if len(computation.outputs) == 1:  # The kernel then returns an array, not a tuple of one.
        outputs = names[computation.outputs[0]]
    target = f", target={string(record.target)}" * (record.target != "cpu")
    where = f"{printable(record.chip)} with {counted(record.threads, 'thread')}"
    parts = [
        f"# {duration(record.seconds)} a call on {where}\n" + "\n".join(imports),
        declared,
        f"s = ts.Schedule({outputs})\n{as_python(schedule_of(record, computation), names, sizes)}",
        f"kernel = ts.build({inputs}, {outputs}, schedule=s{target})",
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _listed(arrays: Iterable[Array], names: Mapping[Array, str]) -> str:
    return f"[{', '.join(names[array] for array in arrays)}]"
