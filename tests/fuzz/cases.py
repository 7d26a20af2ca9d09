"""A whole case: a computation, a schedule, a target and a check."""

from contextlib import suppress
from typing import NamedTuple

from tensorsched.target import resolve_target
from tests.export.toolchain import CHIPS, HOST
from tests.fuzz import quantized, sized, tiled, updates
from tests.fuzz.avx512 import AVX512_TARGETS
from tests.fuzz.bound import BoundSteps
from tests.fuzz.families import FAMILIES, narrow_product
from tests.fuzz.programs import random_program
from tests.fuzz.schedules import Steps
from tests.fuzz.script import LineFailed, Script

_TARGETS = {
    **{"cpu": 40, "cpu:x86-64": 25, "cpu:x86-64-v3": 15},
    **{"cpu:x86-64-v4": 15, "cpu:znver4": 5, "cpu:neoverse-n1": 15, "cpu:neoverse-v1": 5},
}
RUNNING = [name for name in _TARGETS if resolve_target(name).runs_here]
# Code that cannot run here is only compiled, which shows less.
TARGETS = {name: n if name in RUNNING else 1 for name, n in _TARGETS.items()}
KINDS = {"random": 10, "shaped": 4, "sketch": 6, "huge": 1}

GPU_KINDS = {"bound": 3, "gpu-sketch": 1}
SIZED_KINDS = {"sized": 3, "sized-sketch": 1}
UPDATE_KINDS = {"updates": 3, "updates-sketch": 1}
QUANTIZED_KINDS = {"quantized": 1, "quantized-sketch": 2}
ALL_KINDS = KINDS | GPU_KINDS | {"small": 10, "exported": 10, "avx512": 10} | SIZED_KINDS
GPU_UPDATE_KINDS = {"gpu-updates": 1, "gpu-updates-sketch": 1}
TILED_KINDS = {"tiled": 4, "tiled-sketch": 1}
ALL_KINDS |= UPDATE_KINDS | QUANTIZED_KINDS | GPU_UPDATE_KINDS | TILED_KINDS
SKETCHED = ("sketch", "huge", "gpu-sketch", "sized-sketch", "updates-sketch", "quantized-sketch")
SKETCHED += ("gpu-updates-sketch", "tiled-sketch")
_ON_GPU = GPU_KINDS | GPU_UPDATE_KINDS | TILED_KINDS
# Code for a named chip is only compiled, and assembled where ptxas is at hand.
GPU_TARGETS = {"cuda-sim": 20, "cuda-sim:sm_90": 14, "cuda-sim:sm_75": 4}
GPU_TARGETS |= {"cuda:sm_90": 1, "cuda:sm_75": 1}
TILED_TARGETS = {"cuda-sim": 14, "cuda-sim:sm_90": 24, "cuda:sm_90": 1, "cuda:sm_80": 1}
# An export is called from C: mostly for the other architecture, and then under qemu.
EXPORT_TARGETS = {name: 1 if resolve_target(name).arch == HOST else 5 for name in CHIPS}
# These kinds take the cases of the others that are run, and run them in another way.
_OWN_TARGETS = {"exported": EXPORT_TARGETS, "avx512": AVX512_TARGETS}


class Case(NamedTuple):
    script: str
    target: str
    is_run: bool  # or only compiled
    optimized: bool
    steps: list  # each primitive that was tried, and whether it was accepted


def make_case(dice, kind, percent_optimized=100):
    """A "random" program or one "shaped" like a real operator takes random steps.

    A "sketch" case is either of those, at a random point of its sketch. So is a "huge" one, which
    would take too long to check, and is only lowered. A "small" one is a cheap "random" one. The
    `GPU_KINDS` are the same for a GPU, and an "exported" case is any that is checked on a CPU.
    So is an "avx512" case, with fixed shapes, whose vectors LLVM splits for this machine. The
    `SIZED_KINDS` have symbolic sizes, and each kernel is called with several. The
    `UPDATE_KINDS` have updates, and a third of them sizes too. So do the `QUANTIZED_KINDS`,
    which are products of narrow operands. The `TILED_KINDS` run on a GPU's tensor cores.
    """
    script, tried, targets = Script(dice), [], GPU_TARGETS if kind in _ON_GPU else TARGETS
    targets = TILED_TARGETS if kind in TILED_KINDS else targets
    if way := kind if kind in _OWN_TARGETS else None:
        kinds = {x: KINDS[x] for x in KINDS if x != "huge"} | QUANTIZED_KINDS
        kind = dice.weighted(kinds | SIZED_KINDS if way == "exported" else kinds)
        targets = _OWN_TARGETS[way]
    target = dice.weighted(targets)
    is_run = way is not None or resolve_target(target).runs_here
    optimized = dice.chance(percent_optimized) or way == "exported" or not is_run
    with suppress(LineFailed):  # that line is the script's last, so running it reports the fault
        _write(script, kind, target, optimized, way, tried)
    return Case(str(script), target, is_run, optimized, tried)


def _write(script, kind, target, optimized, way, tried):
    dice, exact = script.dice, True
    script.scale = {"sketch": dice.pick((1, 8)), "huge": 2000, "bound": 0.2}.get(kind, 1)
    has_sizes = kind in SIZED_KINDS or (kind in UPDATE_KINDS | QUANTIZED_KINDS and dice.chance(33))
    sizes = sized.declare_sizes(script) if has_sizes else []
    if kind in UPDATE_KINDS | GPU_UPDATE_KINDS:
        exact = updates.random_program(script, sizes)
    elif kind in QUANTIZED_KINDS:
        exact = quantized.product(script, sizes)
    elif kind in TILED_KINDS:
        exact = tiled.program(script)
    elif sizes:
        exact = dice.weighted(sized.PROGRAMS)(script, sizes)
    elif kind in ("random", "small") or (kind in ("sketch", *GPU_KINDS) and dice.chance(30)):
        random_program(script, small=kind == "small")
    elif kind in GPU_KINDS and dice.chance(20):
        narrow_product(script)
    else:
        exact = dice.weighted(FAMILIES)(script)
    outputs = [each for each in script.tensors[:-1] if dice.chance(8 if each.name[0] == "T" else 1)]
    outputs = outputs if kind != "tiled" else []
    script.run(f"outputs = [{', '.join(each.name for each in [*outputs, script.tensors[-1]])}]")
    if kind in SKETCHED:
        tried.append(("sketch point", True))
        keeps_target = kind in _ON_GPU or way == "avx512" or (way and kind in QUANTIZED_KINDS)
        meant = target if keeps_target else dice.pick((target, target, *TARGETS))
        divisor = 1 if kind == "huge" else dice.pick((1, 8, 64))
        chip = f"cache_divisor={divisor}, threads={dice.pick((1, 2, 3, 16))}"
        knobs = f"seed={dice.below(256)}, percent={dice.pick((0, 30, 100, 100))}"
        script.lines.append(f"s = sketch_point(outputs, {meant!r}, {chip}, {knobs})")
    elif kind == "tiled":
        script.lines.append("from tests.fuzz.tiled import tiled_schedule")
        script.lines.append(f"s = tiled_schedule(outputs, {target!r}, seed={dice.below(2**20)})")
    else:
        (BoundSteps if kind in _ON_GPU else Steps)(script, resolve_target(target), tried).schedule()
    if kind == "huge":
        inputs = ", ".join(each.name for each in script.inputs)
        script.lines.append(f"ts.lower([{inputs}], outputs, schedule=s, {target=})")
        return
    inputs = ", ".join(f"({each.name}, {each.bound})" for each in script.inputs)
    checked, seed = (
        dice.chance(5 if kind == "small" else 20) and kind not in _ON_GPU,
        dice.below(256),
    )
    options = f"{target=}, {checked=}, {optimized=}, {seed=}, {exact=}"
    options += f", {way}=True" if way else ""
    options += f", calls={sized.calls(script, sizes)}" if sizes else ""
    script.lines.append(f"constructs = check([{inputs}], outputs, s, {options})")
