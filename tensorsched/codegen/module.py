"""A compiled computation: all that the runtime loads, caches or exports.

The object code defines `i64 @ts_run(ptr %buffers, ptr %arena, ptr %pool)`. If there are derived
buffers it also defines `@ts_setup`, with the same signature, which runs once at load and fills
them from the constants; its input and output slots are null.

- `%buffers` is an array of data pointers: inputs, outputs, constants, derived. Each is
  C-contiguous and aligned to its element, and outputs overlap nothing but their `donors`.
  Constants, derived buffers and outputs that the runtime allocates are aligned to 64 bytes.
- `%arena` is `arena_bytes + threads * thread_bytes` of scratch with arbitrary contents, aligned to
  64 bytes and exclusive to the call.
- `%pool` starts with `{ptr parallel_for, i64 threads}`.
  `void parallel_for(ptr pool, ptr task, ptr closure, i64 count)` calls
  `void task(ptr closure, i64 begin, i64 end, i64 slot)` over disjoint ranges that cover
  `[0, count)`. Tasks that run at once have different slots, all below `threads`. It is never
  nested, and `count` is at least 1.
- The result is 0, or a fault: its number in `faults`, counting from 1, in the top 16 bits and the
  offending index, signed, in the other 48.

With sizes, `%buffers` has one more slot, which points to an i64 for each of `sizes`. The module's
`arena_bytes` and `thread_bytes` are then those of `ts_setup`, and those of a call come from
`i64 @ts_sizes(ptr %sizes, ptr %answers)`. That writes those two, and then every extent of every
input and output, as i64. It returns 0, `TOO_LARGE`, or `UNFIT` for sizes that break a condition.

A graph's module only calls its kernels' modules, as `calls` lists, and imports the entry of part
`n` as `part{n}.ts_run`. Its setup is left to the runtime, which can free each weight as it goes.
In place of an output whose shape comes from data, it gives a descriptor of i64: memory from
`malloc` that the caller must free, the address of the elements within that, and then the extents.

For a GPU the code is PTX, or for its simulator an object, and `launches` tells what to start. Each
kernel takes a pointer for each of its `slots`, aligned to 16 bytes, then one to the fault word,
and then each of its `maps` by value: the 128 bytes, aligned to 64, of `cuTensorMapEncodeTiled`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorsched.ir.expr import Buffer
from tensorsched.ir.extents import is_fixed
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.arguments import SizeSource

TOO_LARGE, UNFIT = 1, 2


@dataclass(frozen=True)
class Parameter:
    """One buffer of a module. `dtype` is a NumPy name or "bfloat16".

    An extent that depends on sizes is its formula, as text for people to read.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ELEMENT_TYPES[self.dtype].bytes


def parameters_of(buffers: Iterable[Buffer]) -> tuple[Parameter, ...]:
    def described(shape: tuple[int, ...]) -> tuple[Any, ...]:
        return tuple([extent if is_fixed(extent) else str(extent) for extent in shape])

    return tuple(Parameter(x.name, described(x.shape), x.dtype.name) for x in buffers)


class Site(NamedTuple):
    """A place where a kernel calls the simulator: an access of `width` bytes, or a barrier or
    warp operator, at which threads synchronise."""

    kind: str
    space: str
    tensor: int  # A position among the launch's slots and then its own buffers, or -1.
    width: int


class TensorMap(NamedTuple):
    """How Hopper's bulk copies see a tensor. Each tuple starts with the contiguous axis.

    A copy moves one `box` of unsigned elements, with zeros for those outside `shape`.
    """

    tensor: int  # A position among the launch's slots.
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes, for each axis but the contiguous one.
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128.


@dataclass(frozen=True)
class Launch:
    """One kernel on a GPU, for the stage `name`. `slots` index the module's `tensors`."""

    name: str
    function: str
    blocks: int
    threads: int
    shared_bytes: int
    slots: tuple[int, ...]
    own: tuple[Parameter, ...]
    sites: tuple[Site, ...]
    maps: tuple[TensorMap, ...] = ()
    is_update: bool = False  # It writes into part of a tensor that an earlier launch has filled.


@dataclass(frozen=True)
class Launches:
    setup: tuple[Launch, ...]
    run: tuple[Launch, ...]
    temporaries: tuple[Parameter, ...]
    offsets: tuple[int, ...]  # Where each temporary starts in the arena.


class Call(NamedTuple):
    """A call of a part's entry point. `slots` index the caller's `tensors`, and -1 is null."""

    part: int
    entry: str
    slots: tuple[int, ...]


@dataclass(frozen=True)
class Calls:
    parts: tuple["Module", ...]
    setup: tuple[Call, ...]
    run: tuple[Call, ...]
    temporaries: tuple[Parameter, ...]
    offsets: tuple[int, ...]  # Where each temporary that `run` uses starts in the arena.


@dataclass(frozen=True)
class Module:
    """Object code, with what a caller must know to run it."""

    code: bytes
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    constants: tuple[Parameter, ...]
    derived: tuple[Parameter, ...]
    arena_bytes: int
    thread_bytes: int
    faults: tuple[str, ...]  # Each fault's message, which follows "index N".
    launches: Launches | None = None
    calls: Calls | None = None
    setup_only: tuple[int, ...] = ()  # The positions of the constants that `ts_run` never reads.
    # Where a call's sizes come from. A graph's part is told them, so it has -1 for each argument.
    sizes: tuple[SizeSource, ...] = ()
    condition: str = ""  # What `ts_sizes` asks of the sizes, as text for people to read.
    # For each output, the position of the input whose own memory a call passes for it, or -1.
    # A GPU's kernels write into that input, and the output itself is empty.
    donors: tuple[int, ...] = ()
    most_scratch: int = 0  # A bound on a call's scratch, at any sizes and with any threads.
    is_inlined: bool = False  # Such a part has no code, since that is in its graph's module.

    @property
    def entries(self) -> tuple[str, ...]:
        return "ts_run", *["ts_setup"] * bool(self.derived), *["ts_sizes"] * bool(self.sizes)

    def scratch_bytes(self, threads: int) -> int:
        """The size of a call's `%arena`."""
        return self.arena_bytes + threads * self.thread_bytes

    @property
    def tensors(self) -> tuple[Parameter, ...]:
        steps = self.launches or self.calls
        temporaries = steps.temporaries if steps else ()
        return *self.inputs, *self.outputs, *self.constants, *self.derived, *temporaries


def answer_count(module: Module) -> int:
    """How many numbers the module's `ts_sizes` writes."""
    return 2 + sum(len(each.shape) for each in (*module.inputs, *module.outputs))
