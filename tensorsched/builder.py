"""From a computation to a callable: choose a schedule, lower, emit, load.

The rules and the emitter are imported when first needed, since a cached kernel needs neither.
"""

import itertools
import json
import os
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

from tensorsched import pickling, records, settings
from tensorsched.codegen import native
from tensorsched.codegen.module import Module, parameters_of
from tensorsched.errors import Error, ScheduleError
from tensorsched.forks import NO_FORK
from tensorsched.ir.expr import Expr
from tensorsched.ir.extents import as_extent, typical
from tensorsched.ir.printer import format_program
from tensorsched.ir.stmt import Program
from tensorsched.language import serial
from tensorsched.language.arguments import CallSizes, size_sources
from tensorsched.language.definition import Computation
from tensorsched.language.elementwise import Values
from tensorsched.language.resizing import shapes_at, specialized
from tensorsched.language.tensor import Tensor, computation_of
from tensorsched.lowering import loop_nests, lower_program
from tensorsched.runtime import Kernel, load
from tensorsched.runtime.cache import cached_module
from tensorsched.runtime.kernel import signature_of
from tensorsched.schedule import Schedule
from tensorsched.schedule.instruction_set import define_again, defined_by_users
from tensorsched.schedule.schedule import state_for
from tensorsched.schedule.trace import SPECIALIZE
from tensorsched.target import Target, resolve_target

if TYPE_CHECKING:
    from tensorsched.codegen.emit import Emitted

Tensors = Tensor | Sequence[Tensor]
Trace = Sequence[Sequence[object]]
_Result = TypeVar("_Result")
_RECORDS_TRIED = 3
_MOST_SHAPES = 64


def build(
    inputs: Tensors,
    outputs: Tensors,
    *,
    target: str = "cpu",
    schedule: Schedule | None = None,
    log: records.Log = None,
    checked: bool = False,
) -> Kernel:
    """Compile a computation: with `schedule`, else the best record, else the derived default.

    `log` names the only file to take records from, or is False for none. A `checked` kernel is
    slow, and reports any access outside a buffer as an IndexError.
    """
    computation, chip = computation_of(inputs, outputs), resolve_target(target)
    if checked and chip.gpu and not chip.gpu.simulated:
        raise Error('a GPU has no checked build. Use target="cuda-sim", which checks every access.')

    if chip.gpu and computation.sizes:
        steps = None if schedule is None else state_for(computation, schedule).trace
        return _for_each_shape(computation, steps, chip, isinstance(outputs, Tensor), log, checked)

    def kernel_for(trace: Trace | None, plan: Callable[[], Schedule]) -> Kernel:
        def compiled() -> Module:
            return compile_module(computation, plan(), chip, checked)

        key = module_key(computation, trace, chip, checked)
        module = compiled() if settings.dump_dir() else cached_module(key, compiled)
        return kernel_of(module, computation, trace, chip, isinstance(outputs, Tensor), checked)

    if schedule is not None:
        state_for(computation, schedule)
        return kernel_for(schedule.trace, lambda: schedule)
    return first_that_fits(computation, chip, log, kernel_for)


def _for_each_shape(
    computation: Computation,
    trace: Trace | None,
    target: Target,
    single: bool,
    log: records.Log,
    checked: bool,
) -> Kernel:
    """A GPU's code has fixed shapes, so it is built when a call first brings its sizes."""
    sources = size_sources(computation.inputs, computation.distinct_sizes)

    @lru_cache(maxsize=_MOST_SHAPES)
    def kernel_at(*values: int) -> Kernel:
        fixed = specialized(computation, {x.name: n for x, n in zip(sources, values, strict=True)})
        return _built(fixed, _without_versions(trace), target.name, single, checked, log)

    def call(*given: object, **options: Any) -> Any:
        sizes = CallSizes(computation.inputs, sources, given)
        sizes.refuse_others(shapes_at(computation.inputs, sizes.values))
        return kernel_at(*sizes.values.values())(*given, **options)

    def source(kind: str) -> str:
        return kernel_at(*(typical(as_extent(x)) for x in computation.distinct_sizes)).source(kind)

    def refuse_export(*_: object) -> None:
        raise Error("code for a GPU has fixed shapes. Declare it with numbers to export it.")

    inputs, outputs = map(parameters_of, (computation.inputs, computation.outputs))
    signature = signature_of(inputs, outputs, target.name)
    kernel = Kernel(call, source, signature)
    kernel._export, kernel._recipe = (
        refuse_export,
        partial(_recipe, computation, trace, target, single, checked),
    )
    return kernel


def _without_versions(trace: Trace | None) -> Trace | None:
    return trace and [step for step in trace if step[0] != SPECIALIZE]


def _recipe(
    computation: Computation, trace: Trace | None, target: Target, single: bool, checked: bool
) -> pickling.Recipe:
    declared = serial.to_json(computation), computation.constant_values, defined_by_users()
    return pickling.recipe(_built_again, *declared, trace, target.name, single, checked)


def kernel_of(
    module: Module,
    computation: Computation,
    trace: Trace | None,
    target: Target,
    single: bool,
    checked: bool = False,
) -> Kernel:
    """Loads `module`, which was compiled from `trace`. Its source, its export and its pickle are
    made from that trace again when they are asked for."""
    constants, plan = computation.constant_values, partial(schedule_for, computation, trace, target)

    def source(kind: str) -> str:
        return source_of(computation, plan(), target, checked, kind)

    def export(folder: str | os.PathLike[str], name: str) -> None:
        from tensorsched.runtime.export import export

        emitted = emitted_for(computation, plan(), target, checked)
        export(folder, name, emitted, constants, target, single)

    kernel = load(module, constants, target, single=single, source=source)
    kernel._export, kernel._recipe = (
        export,
        partial(_recipe, computation, trace, target, single, checked),
    )
    return kernel


def _built_again(
    declaration: object,
    constants: Sequence[Values],
    instructions: Sequence[Sequence[Any]],
    trace: Trace | None,
    target: str,
    single: bool,
    checked: bool,
) -> Kernel:
    """An unpickled kernel. It is compiled for the machine that it arrives on, or is on its disk."""
    define_again(instructions)
    return _built(serial.outline(declaration, constants), trace, target, single, checked, False)


def _built(
    computation: Computation,
    trace: Trace | None,
    target: str,
    single: bool,
    checked: bool,
    log: records.Log,
) -> Kernel:
    inputs, outputs = [*map(Tensor, computation.inputs)], [*map(Tensor, computation.outputs)]
    schedule = None if trace is None else Schedule(outputs, trace=trace)
    results = outputs[0] if single else outputs
    return build(inputs, results, target=target, schedule=schedule, log=log, checked=checked)


def lower(
    inputs: Tensors,
    outputs: Tensors,
    *,
    target: str = "cpu",
    schedule: Schedule | None = None,
    log: records.Log = None,
) -> str:
    """The loops that `build` would compile, as text."""
    computation, chip = computation_of(inputs, outputs), resolve_target(target)
    if chip.gpu and computation.sizes:
        return build(inputs, outputs, target=target, schedule=schedule, log=log).source("loops")

    def loops(trace: Trace | None, plan: Callable[[], Schedule]) -> str:
        return source_of(computation, plan(), chip, False, "loops")

    if schedule is not None:
        return loops(None, lambda: schedule)
    return first_that_fits(computation, chip, log, loops)


def first_that_fits(
    computation: Computation,
    target: Target,
    log: records.Log,
    use: Callable[[Trace | None, Callable[[], Schedule]], _Result],
) -> _Result:
    """`use` gets a trace, or None for the default, and a way to make its schedule."""
    for record in records.find(computation, target, log)[:_RECORDS_TRIED]:
        try:
            return use(record.trace, partial(schedule_for, computation, record.trace, target))
        except ScheduleError as error:
            message = f"a tuning record was left out, since {error}"
            warnings.warn(message, records.LogWarning, stacklevel=3)
    return use(None, partial(schedule_for, computation, None, target))


def schedule_for(computation: Computation, trace: Trace | None, target: Target) -> Schedule:
    """`trace` replayed, or with None what the rules derive."""
    outputs = [*map(Tensor, computation.outputs)]
    if trace is not None:
        return Schedule(outputs, trace=trace)
    with NO_FORK:
        from tensorsched.sketch import derive

    return derive(outputs, target)[0]


def module_key(computation: Computation, trace: Trace | None, target: Target, checked: bool) -> str:
    """All that decides a module. Names are in its messages."""
    made = [array for each in computation.definitions for array in each.outputs]
    names = [array.name for array in (*computation.inputs, *computation.constants, *made)]
    names += [repr((x.name, x.lo, x.hi, x.typical)) for x in computation.sizes]
    if target != target.unsimulated:  # its code is for this machine
        names.append(resolve_target("cpu").feature_flags)
    parts = serial.key_of(computation), names, trace, repr(target), checked, defined_by_users()
    return json.dumps(parts)


def compile_module(
    computation: Computation, schedule: Schedule, target: Target, checked: bool = False
) -> Module:
    """Lower and compile, with no cache."""
    return emitted_for(computation, schedule, target, checked).compiled(target)


def emitted_for(
    computation: Computation,
    schedule: Schedule,
    target: Target,
    checked: bool = False,
    overlapping: Sequence[int] = (),
    facts: Collection[Expr] = (),
) -> "Emitted":
    with NO_FORK:
        from tensorsched.codegen.emit import emit

    dump = dumper(computation)

    def observe(name: str, program: Program) -> None:
        dump(f"{name}.txt", lambda: format_program(program))

    dump("schedule.txt", lambda: str(schedule))
    program = lower_program(
        computation, schedule, target, checked, observe, facts, bool(overlapping)
    )
    emitted = emit(program, target, overlapping)
    dump("emitted.ll", lambda: emitted.llvm_ir)
    if target == target.unsimulated:
        dump("optimized.ll", lambda: native.optimized_llvm(emitted.llvm_ir, target))
        dump("assembly.s", lambda: native.assembly(emitted.llvm_ir, target))
    return emitted


def dumper(computation: Computation) -> Callable[[str, Callable[[], str]], None]:
    root, steps = settings.dump_dir(), itertools.count()
    if root is None:
        return lambda name, text: None
    word = re.sub(r"\W", "_", computation.outputs[0].name, flags=re.ASCII)[:40]
    folder = root / f"{word}-{serial.key_of(computation)[:8]}"

    def dump(name: str, text: Callable[[], str]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{next(steps):02}-{name}").write_text(text() + "\n", "utf-8", "replace")
        except OSError as error:
            raise Error(
                f"cannot write to {str(folder)!r}: {error.strerror}. "
                "Set TENSORSCHED_DUMP to a writable folder, or unset it."
            ) from None

    return dump


def source_of(
    computation: Computation, schedule: Schedule, target: Target, checked: bool, kind: str
) -> str:
    with NO_FORK:
        from tensorsched.codegen.emit import emit

    if kind == "loops":
        return format_program(loop_nests(computation, schedule, target))
    if kind not in ("llvm", "asm", code := "ptx" if target.gpu else "asm"):
        raise ValueError(f'a kernel has no source {kind!r}. Ask for "loops", "llvm" or "{code}".')
    target = target.unsimulated
    llvm_ir = emit(lower_program(computation, schedule, target, checked), target).llvm_ir
    return (native.optimized_llvm if kind == "llvm" else native.assembly)(llvm_ir, target)
