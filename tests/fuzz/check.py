"""What a case's script calls: inputs, sketch points, and the comparison with the reference."""

import contextlib
import ctypes
import dataclasses
import functools
import json
import mmap
import random
import re
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import ml_dtypes
import numpy as np

import tensorsched as ts
from benchmarks.ptxas import PTXAS, assemble
from tensorsched.codegen import emit, native
from tensorsched.ir.extents import evaluated, sizes_in
from tensorsched.language.definition import definitions_of
from tensorsched.lowering import pipeline
from tensorsched.sketch import derive
from tensorsched.target import resolve_target
from tests.export.toolchain import call
from tests.fuzz.avx512 import split_vectors

# The fuzzer's cases run in a process of their own, which pytest does not set up.
pipeline.VERIFY = True

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
# Wider than any vector loop's reach past an end.
_GUARD_BYTES = 16 * mmap.PAGESIZE
_POISON = 0xDB
# The emitter's less common paths, and what each leaves in its text.
CONSTRUCTS = {
    "masked load": "@llvm.masked.load",
    "masked store": "@llvm.masked.store",
    "gather": "@llvm.masked.gather",
    "scatter": "@llvm.masked.scatter",
    "streaming store": "!nontemporal",
    "prefetch": "@llvm.prefetch",
    "instruction": "@instruction",
    "rare branch": "= phi <",
    "threads": "@task",
    "work on constants": "@ts_setup",
}
GPU_CONSTRUCTS = {
    "barrier": "call void @sim.barrier",
    "shuffle": "call i32 @sim.shfl",
    "asynchronous copy": "call void @sim.cp.async.c",
    "mma": "= call {float, float, float, float} @sim.mma",
    "ldmatrix": "= call {i32, i32, i32, i32} @sim.ldmatrix",
}
TILED_CONSTRUCTS = {
    "pipeline of 3 or more": "call void @sim.cp.async.wait.group(i32 1)",
    "softmax in registers": "= call float @sim.ex2",
    "8-bit mma": "= call {i32, i32, i32, i32} @sim.mma",
    "TF32": "= call i32 @sim.f2tf32",
    "wgmma": "wgmma.mma_async",
    "wgmma left in flight": "wgmma.wait_group.sync.aligned 1",
    "bulk copy": "cp.async.bulk",
}


def _pairs_instruction():
    """A user's own instruction, in portable code, so that every target has one to run."""
    a, b, r = ts.placeholder((4, 2)), ts.placeholder((4, 2)), ts.reduce_axis(2)
    llvm = """%p = fmul <8 x float> %x0, %x1
        %even = shufflevector <8 x float> %p, <8 x float> %p, <4 x i32> <i32 0, i32 2, i32 4, i32 6>
        %odd = shufflevector <8 x float> %p, <8 x float> %p, <4 x i32> <i32 1, i32 3, i32 5, i32 7>
        %both = fadd <4 x float> %even, %odd
        %r = fadd <4 x float> %total, %both
        ret <4 x float> %r"""
    meaning = ts.compute(4, lambda n: ts.sum(a[n, r] * b[n, r], axis=r))
    return ts.instruction([a, b], meaning, name="pairs", llvm=llvm)


PAIRS = _pairs_instruction()


# With this bound, most arrays of bytes hold only the ends of their type's range.
AT_THE_ENDS = 255


def random_array(shape, dtype, bound, seed, special=False):
    """Whole numbers up to `bound` in size; with `special`, floats get a NaN or an infinity."""
    rng = np.random.default_rng(seed)
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if "int" in dtype:
        info = np.iinfo(dtype)
        ends = max(-bound, info.min), min(bound, info.max)
        if bound == AT_THE_ENDS and (choices := [ends, ends[:1], ends[1:], ()][rng.integers(4)]):
            return np.asarray(rng.choice(choices, shape), dtype)
        return np.asarray(rng.integers(*ends, shape, dtype, endpoint=True))
    array = np.asarray(rng.integers(-bound, bound + 1, shape)).astype(dtype)
    if special and array.size:
        array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return array


def sketch_point(outputs, target, *, cache_divisor, threads, seed, percent):
    """A derived schedule with `percent` of its knobs at random. Small caches make small blocks."""
    rng, chip = random.Random(seed), resolve_target(target)
    caches = {
        name: getattr(chip, name) // cache_divisor for name in ("l1_bytes", "l2_bytes", "l3_bytes")
    }

    def choose(knob):
        return rng.choice(knob.options) if rng.randrange(100) < percent else knob.default

    if chip.gpu:  # few multiprocessors make large tiles
        gpu = dataclasses.replace(chip.gpu, multiprocessors=threads)
        return derive(outputs, dataclasses.replace(chip, gpu=gpu), choose)[0]
    return derive(outputs, dataclasses.replace(chip, threads=threads, **caches), choose)[0]


class Guarded:
    """A poisoned array that touches unmapped memory at one end, and more poison at the other."""

    def __init__(self, like, at_end):
        size = like.nbytes
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD_BYTES), np.uint8)
        inside = whole[_GUARD_BYTES:-_GUARD_BYTES]
        inside[:] = _POISON
        for offset in (0, _GUARD_BYTES + room):
            assert _protect(whole.ctypes.data + offset, _GUARD_BYTES, 0) == 0
        own, self._slack = (
            (inside[room - size :], inside[: room - size])
            if at_end
            else (inside[:size], inside[size:])
        )
        self.array = own.view(like.dtype).reshape(like.shape)

    def is_intact(self):
        return bool((self._slack == _POISON).all())


def _build(tensors, outputs, optimized, **options):
    """The kernel, and its `CONSTRUCTS`. No case comes twice, so the disk cache is left out."""
    found = []

    def compile_object(llvm_ir, target):
        marks = CONSTRUCTS | GPU_CONSTRUCTS | TILED_CONSTRUCTS
        found.extend(name for name, mark in marks.items() if mark in llvm_ir)
        if optimized:
            return native.compile_object(llvm_ir, target)
        # LLVM's quick selector would fold a scalar load into a blend that reads 16 bytes.
        unfolded = re.sub(r"= load (float|double),", r"= load volatile \1,", llvm_ir)
        return native.compile_as_written(unfolded, target)

    with (
        patch.object(sys.modules["tensorsched.builder"], "cached_module", lambda key, make: make()),
        patch.object(emit, "compile_object", compile_object),
    ):
        return ts.build(tensors, outputs, **options), found


def check(
    inputs,
    outputs,
    schedule,
    *,
    target="cpu",
    checked=False,
    optimized=True,
    seed=0,
    exact=True,
    exported=False,
    avx512=False,
    calls=({},),
):
    """Build, and compare with `ts.evaluate` twice. `inputs` pairs each tensor with its bound.

    Gives the names of the `CONSTRUCTS` in the code. `calls` has the sizes of each pair of calls.
    """
    tensors = [tensor for tensor, _ in inputs]
    if seed % 4 == 0:
        replayed = ts.Schedule(outputs, trace=json.loads(json.dumps(schedule.trace)))
        assert str(replayed) == str(schedule), "the trace replays as another schedule"
        schedule = replayed
    options = {"schedule": schedule, "target": target, "checked": checked}
    # An export compiles the kernel again, and always optimises it.
    with split_vectors() if avx512 else contextlib.nullcontext():
        kernel, constructs = _build(tensors, outputs, optimized and not exported, **options)
    if exported:
        with tempfile.TemporaryDirectory() as folder:
            kernel.export(folder)
            helpers = re.findall(rb"\0(__[a-z]+\d)\0", Path(folder, "kernel.o").read_bytes())
            assert not helpers, f"the object needs a compiler's own library, for {helpers}"
            from_c = functools.partial(call, folder, "kernel", target)
            for sizes in calls:
                _run_twice(from_c, inputs, outputs, seed, exact, sizes)
    elif avx512 or resolve_target(target).runs_here:
        for sizes in calls:
            _run_twice(kernel, inputs, outputs, seed, exact, sizes, _weights_error(schedule))
    elif target.startswith("cuda:") and PTXAS:
        assemble(kernel.source("ptx"), target.removeprefix("cuda:"))
    return constructs


def _weights_error(schedule):
    """A softmax on tensor cores rounds its weights to 16 bits. Its values are 3 at most."""
    plans = schedule._state.plans.values() if schedule else ()
    types = [
        x.instruction.name for x in plans if x.instruction and len(x.definition.kind.state) > 1
    ]
    return max((3 * 2.0 ** (-8 if "bfloat" in name else -11) for name in types), default=0)


def _shape_at(tensor, sizes):
    return [evaluated(x, {s: sizes[s.name] for s in sizes_in([x])}) for x in tensor._array.shape]


def _run_twice(kernel, inputs, outputs, seed, exact, sizes=None, slack=0):
    reference = ts.evaluate([tensor for tensor, _ in inputs], outputs)
    # The second run has other data, so it cannot pass on what the first left in scratch memory.
    for at_end in (True, False):
        special = exact and not at_end and seed % 3 == 0
        arrays = [
            random_array(_shape_at(tensor, sizes), tensor.dtype, bound, (seed, n, at_end), special)
            for n, (tensor, bound) in enumerate(inputs)
        ]
        given = [Guarded(array, at_end) for array in arrays]
        for place, array in zip(given, arrays, strict=True):
            place.array[...] = array
        results = [Guarded(np.empty(_shape_at(x, sizes), x.dtype), at_end) for x in outputs]
        wanted = _outcome(reference, arrays, None)
        got = _outcome(kernel, [x.array for x in given], tuple(x.array for x in results))
        assert all(x.is_intact() for x in given + results), "memory beside an array was written"
        for place, array in zip(given, arrays, strict=True):
            assert place.array.tobytes() == array.tobytes(), "an input was written"
        # An element that no output needs may or may not raise.
        if isinstance(wanted, IndexError):
            is_needed = any(x.array.size for x in results)
            assert isinstance(got, IndexError) or not is_needed, f"nothing reports that {wanted}"
        elif isinstance(got, IndexError):
            if not _has_a_bad_write(inputs, outputs, arrays, sizes):
                raise got
        else:
            for tensor, result, right in zip(outputs, results, wanted, strict=True):
                _compare(tensor.name, result.array, right, exact, slack)


def _has_a_bad_write(inputs, outputs, arrays, sizes):
    """The reference skips an update that is empty, or that no output needs at these sizes."""
    stages = definitions_of(x._array for x in outputs)
    updates = [ts.Tensor(x.outputs[0]) for x in stages if x.update]
    if not updates or any(0 in _shape_at(x, sizes) for x in updates):
        return bool(updates)
    every = ts.evaluate([tensor for tensor, _ in inputs], updates)
    return isinstance(_outcome(every, arrays, None), IndexError)


def _outcome(function, arrays, out):
    try:
        return function(*arrays, out=out)
    except IndexError as error:
        return error


def _compare(name, got, wanted, exact, slack=0):
    if got.dtype == bool:
        got, wanted = got.view(np.uint8), wanted.view(np.uint8)
    with np.errstate(all="ignore"):
        same = (got == wanted) | ((got != got) & (wanted != wanted))
        if not exact and got.dtype.kind not in "iu":
            # The work is float32 on numbers below 100, with one rounding to the result's type.
            tolerance = 1e-4 + 2 * float(ml_dtypes.finfo(got.dtype).eps)
            same = np.isclose(
                got.astype(float), wanted.astype(float), tolerance, 2e-4 + slack, True
            )
    if not same.all():
        at = tuple(np.argwhere(~same)[0].tolist())
        raise AssertionError(
            f"wrong answer: {name}{list(at)} is {got[at]} and should be {wanted[at]}; "
            f"{np.count_nonzero(~same)} of {same.size} elements differ"
        )
