"""An ONNX model as a command names it, with the inputs for one call."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import tensorsched as ts
from autotune.cli.dimensions import ranges_in
from autotune.cli.feeding import Slot, feed, slot_of, stand_in
from autotune.cli.workload import Spec, usage_error
from autotune.report.summary import printable
from tensorsched import records
from tensorsched.caching import cached_property
from tensorsched.frontends import inspection
from tensorsched.graph.passes import INEXACT, PASSES
from tensorsched.language.definition import Computation
from tensorsched.target import resolve_target

if TYPE_CHECKING:
    from tensorsched.frontends.onnx.model import Model


class OpenedModel:
    """`graph` is `model` traced for `stand_ins`, and is compiled when it is first called.

    `arguments` are the arrays for one call. `stand_ins` are the same, but for a placeholder with
    sizes in the place of each one that has a dimension with a range.
    """

    def __init__(self, spec: Spec, target: str, log: records.Log) -> None:
        if spec.settings or spec.constants or spec.dtype:
            raise usage_error("a model takes --dim and --input, not --set, --constant or --dtype.")
        self.path, self.target = Path(spec.words[0]).expanduser(), resolve_target(target)
        if not self.path.exists():
            raise ts.Error(f"there is no file {str(self.path.absolute())!r}. Mend the path.")
        records.log_paths(log)  # A mistyped log is refused before the slow work.
        self._target_name, self._passes = target, _switches(spec)
        self.model = self.with_log(log)
        if sequences := [port.name for port in self.model.inputs if port.is_sequence]:
            raise ts.Error(
                f"the inputs {sequences} are sequences, which a file or a shape cannot give. "
                "Call the model from Python, through ts.from_onnx."
            )
        slots = [Slot(p.name, p.dtype, p.shape, p.is_optional) for p in self.model.inputs]
        self.feed = feed(slots, spec)
        self.arguments = [self.feed.arrays.get(slot.name) for slot in slots]
        self.ranges = {name: x for name, x in ranges_in(spec.dims).items() if x.least < x.most}
        pairs = zip(slots, self.arguments, strict=True)
        self.stand_ins = [x if x is None else stand_in(slot, x, self.ranges) for slot, x in pairs]
        with self._refusing_made_up_shapes():
            self.graph = self.model.graph(*self.stand_ins)

    def with_log(self, log: records.Log) -> "Model":
        return ts.from_onnx(self.path, target=self._target_name, log=log, passes=self._passes)

    @property
    def inexact_passes(self) -> list[str]:
        return [name for name, is_on in self._passes.items() if is_on and name in INEXACT]

    def outputs_here(self, *, is_exact: bool) -> dict[str, Any]:
        """Of one call, with or without the inexact passes, on this machine's CPU."""
        left_out = self.inexact_passes if is_exact else ()
        passes = {name: is_on for name, is_on in self._passes.items() if name not in left_out}
        return self.named_outputs(
            ts.from_onnx(self.path, log=False, passes=passes)(*self.arguments)
        )

    @property
    def title(self) -> str:
        """With the shapes of one call, and any ranges that its code is for."""
        inputs = ", ".join(str(slot_of(*item)) for item in self.feed.arrays.items())
        ranges = ", ".join(f"{name}={each}" for name, each in self.ranges.items())
        return printable(f"{self.path.name}({inputs})" + f" for {ranges}" * bool(ranges))

    @property
    def call(self) -> inspection.GraphCall:
        """`graph` with `arguments`."""
        return inspection.general_call(self.model, self.stand_ins, self.arguments)[0]

    def runner(self, model: "Model") -> Callable[[], Any]:
        """A call of `model` with `arguments`. With ranges, it runs the code for all of them."""
        if not self.ranges:
            return functools.partial(model, *self.arguments)
        call, run = inspection.general_call(model, self.stand_ins, self.arguments)
        if not call.is_served:
            raise ts.Error(
                f"{self.title} was traced under a condition that these shapes do not meet. Give a "
                "size that suits it as the typical one, as in --dim NAME=1:64:512."
            )
        return run

    @cached_property
    def kernels(self) -> list[Computation]:
        """The kernels that a call runs, in order."""
        return inspection.computations_of(self.graph)

    def best_records(self, log: records.Log) -> list[records.Record | None]:
        """The best record, or None, for each of `kernels`."""
        return [next(iter(records.find(each, self.target, log)), None) for each in self.kernels]

    def named_outputs(self, result: Any) -> dict[str, Any]:
        """A sequence's arrays are numbered, and an empty optional is left out."""
        ports, named = self.model.outputs, dict[str, Any]()
        for port, value in zip(ports, [result] if len(ports) == 1 else result, strict=True):
            if isinstance(value, list):
                named |= {f"{port.name}.{n}": each for n, each in enumerate(value)}
            elif value is not None:
                named[port.name] = value
        return named

    @contextlib.contextmanager
    def _refusing_made_up_shapes(self) -> Iterator[None]:
        """Tracing finds out which inputs decide shapes, and may then fail on their values."""
        try:
            yield
        finally:
            specialized = inspection.specialized_inputs(self.model)
            if deciding := [name for name in self.feed.made_up if name in specialized]:
                flags = " ".join(f"--input {shlex.quote(name)}=FILE.npy" for name in deciding)
                raise ts.Error(
                    f"the values of {', '.join(map(repr, deciding))} decide what is compiled, so "
                    f"they cannot be made up. Add {flags}."
                )


def _switches(spec: Spec) -> dict[str, bool]:
    for flag, names in (("--pass", spec.passes), ("--no-pass", spec.no_passes)):
        for name in names:
            if name not in PASSES:
                message = f"there is no pass {name!r}. Give one of: {', '.join(PASSES)}."
                raise typer.BadParameter(message, param_hint=flag)
            if name in spec.passes and name in spec.no_passes:
                raise typer.BadParameter(f"{name} is after --no-pass too.", param_hint=flag)
    return dict.fromkeys(spec.passes, True) | dict.fromkeys(spec.no_passes, False)
