"""A call's arguments: from --input and --dim, and made up where those give no values."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer

import tensorsched as ts
from autotune.cli import arrays, terminal
from autotune.cli.dimensions import Range, ranges_in, refuse_unknown
from autotune.cli.workload import Spec, shape_in
from autotune.measure.inputs import (
    Values,
    aligned,
    example_inputs,
    has_ranges_from_inputs,
    plausible,
)
from autotune.measure.probes import probes_of
from tensorsched.codegen.module import parameters_of
from tensorsched.ir.expr import Buffer
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.arguments import size_sources
from tensorsched.language.definition import Computation
from tensorsched.language.resizing import specialized
from tensorsched.language.sizes import is_number

Sizes = tuple[int | str | None, ...]
MakeUp = Callable[[str, ts.Tensor, int], tuple[Values, str]]


class Slot(NamedTuple):
    """An input as it is declared. A size may be a name, and what is not declared is None."""

    name: str
    dtype: str | None
    shape: Sizes | None
    is_optional: bool = False

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.name}: {self.dtype or ''}[{','.join(map(str, sizes))}]"


@dataclass(frozen=True)
class Feed:
    """A call's arrays by name, in the order of its arguments."""

    arrays: dict[str, Values]
    made_up: dict[str, str]  # how each was made

    def report_made_up(self) -> None:
        if self.made_up:
            listed = ", ".join(f"{name} ({how})" for name, how in self.made_up.items())
            terminal.note(f"made-up inputs: {listed}. Give real ones with --input.")


def slot_of(name: str, array: Values) -> Slot:
    return Slot(name, array.dtype.name, array.shape)


def distinct(names: Iterable[str], role: str) -> list[str]:
    """Unique names for tensors. If any share a name, all are numbered, as in an export's header."""
    names = list(names)
    return names if len(set(names)) == len(names) else [f"{role}{n}" for n in range(len(names))]


def feed_computation(computation: Computation, spec: Spec) -> Feed:
    """A size has the value that a given input shows, or else its typical one."""
    names = distinct((each.name for each in computation.inputs), "input")

    def slots_of(inputs: Sequence[Buffer]) -> list[Slot]:
        pairs = zip(names, parameters_of(inputs), strict=True)
        return [Slot(name, each.dtype, each.shape) for name, each in pairs]

    given, sizes = _given(slots_of(computation.inputs), spec.inputs), {**probes_of(computation)[0]}
    if has_ranges_from_inputs(computation):
        pairs = zip(names, computation.inputs, strict=True)
        integers = [name for name, each in pairs if each.dtype.is_integer]
        if missing := [name for name in integers if not isinstance(given.get(name), np.ndarray)]:
            flags = " ".join(f"--input {shlex.quote(name)}=FILE.npy" for name in missing)
            raise ts.Error(
                "a reduction's range comes from the inputs' values, so integers cannot be made "
                f"up. Add {flags}."
            )
    for size in size_sources(computation.inputs, computation.distinct_sizes):
        shape = getattr(given.get(names[size.argument]), "shape", ())
        if size.axis < len(shape):
            sizes[size.name] = _in_range(size.name, shape[size.axis], Range(size.least, size.most))
    fixed = specialized(computation, sizes)
    examples = dict(zip(names, example_inputs(fixed, 0), strict=True))
    return _fed(slots_of(fixed.inputs), given, {}, lambda name, *_: (examples[name], "random"))


def calls_to_time(computation: Computation, spec: Spec, given: Feed) -> list[list[Values]]:
    """The arguments of each call that is timed: the given ones, or some for each probe."""
    if spec.inputs or not computation.sizes:
        return [[*given.arrays.values()]]
    return [example_inputs(specialized(computation, each), 0) for each in probes_of(computation)]


def feed(slots: Sequence[Slot], spec: Spec) -> Feed:
    """A dimension with a range has the size that a given input shows, or else its usual one."""
    given, ranges = _given(slots, spec.inputs), ranges_in(spec.dims)
    refuse_unknown(ranges, _size_names(slots))
    return _fed(slots, given, ranges, plausible)


def stand_in(slot: Slot, array: Values, ranges: Mapping[str, Range]) -> ts.Tensor | Values:
    """A placeholder if one of the input's dimensions has a range, and otherwise the array."""
    pairs = zip(slot.shape or [None] * array.ndim, array.shape, strict=True)
    shape = [ranges[x].extent(x) if isinstance(x, str) and x in ranges else n for x, n in pairs]
    return array if is_number(*shape) else ts.placeholder(shape, array.dtype, name=slot.name)


def _in_range(name: str, size: int, allowed: Range) -> int:
    if not allowed.least <= size <= allowed.most:
        raise ts.Error(f"--input makes {name!r} {size}, which is outside its range of {allowed}.")
    return size


def _fed(
    slots: Sequence[Slot],
    given: Mapping[str, Values | Slot],
    ranges: Mapping[str, Range],
    make_up: MakeUp,
) -> Feed:
    sizes = {name: each.least for name, each in ranges.items() if each.least == each.most}
    slots = [slot for slot in slots if slot.name in given or not slot.is_optional]
    found: dict[str, Values] = {}
    shaped: list[Slot] = []
    chosen = dict(sizes)
    for slot in slots:
        if (value := given.get(slot.name)) is None:
            shaped.append(slot)
            continue
        _check_shape(slot, value.shape, chosen)
        for declared, size in zip(slot.shape or (), value.shape or (), strict=False):
            if isinstance(declared, str) and isinstance(size, int):
                sizes.setdefault(declared, size)
                if declared in ranges:
                    chosen[declared] = _in_range(declared, size, ranges[declared])
        if isinstance(value, np.ndarray):
            found[slot.name] = _converted(slot, value)
        elif slot.dtype and value.dtype not in (None, slot.dtype):
            raise ts.Error(f"the input {slot.name!r} is {slot.dtype}. Give its shape alone.")
        else:
            shaped.append(value._replace(dtype=slot.dtype or value.dtype))
    made_up, sizes = {}, {name: each.usual for name, each in ranges.items()} | sizes
    for seed, slot in enumerate(_bound(shaped, sizes)):
        like = ts.placeholder(slot.shape, slot.dtype or "float32", name=slot.name)  # type: ignore[arg-type]
        found[slot.name], made_up[slot.name] = make_up(slot.name, like, seed)
    return Feed({slot.name: found[slot.name] for slot in slots}, made_up)


def _source_in(word: str, names: Iterable[str]) -> tuple[str | None, str]:
    """The name and the file or shape in `[NAME=]SOURCE`. Either may have an = of its own."""
    name = max((name for name in names if word.startswith(f"{name}=")), key=len, default=None)
    return (None, word) if name is None else (name, word[len(name) + 1 :])


def _given(slots: Sequence[Slot], words: Sequence[str]) -> dict[str, Values | Slot]:
    """Match the words to inputs. Those with no name go to the remaining inputs, in order."""
    names = [slot.name for slot in slots]
    known = f"The inputs are: {', '.join(map(str, slots)) or 'none'}."
    items: list[tuple[str | None, Values | Slot]] = []
    spare: list[str] = []
    for word in words:
        name, source = _source_in(word, names)
        if (shape := shape_in(source)) is not None:
            items.append((name, Slot("", shape[1], shape[0])))
            continue
        path = Path(source).expanduser()
        if name is None and "=" in word and not path.exists():
            raise _misuse(f"there is no input {word.partition('=')[0]!r}. {known}")
        if not path.is_file():
            raise ts.Error(
                f"there is no file {source!r}. Give --input a .npy or .npz file, or a shape "
                "such as 1x128."
            )
        if isinstance(content := arrays.read(path), np.ndarray):
            items.append((name, content))
        elif name is not None:
            raise _misuse(f"{source!r} names its own arrays. Give it without {name}=.")
        else:
            unnamed = [key for n in range(len(content)) if (key := f"arr_{n}") in content]
            items += [(None, content[key]) for key in unnamed if key not in names]
            items += [(key, array) for key, array in content.items() if key in names]
            spare += [key for key in content if key not in (*names, *unnamed)]
    given: dict[str, Values | Slot] = {}
    for name, value in sorted(items, key=lambda item: item[0] is None):
        name = name or next((each for each in names if each not in given), None)
        if name is None or name in given:
            raise _misuse(f"{name!r} is given twice." if name else f"too many are given. {known}")
        given[name] = value if isinstance(value, np.ndarray) else value._replace(name=name)
    if spare:
        unknown = f"there is no input for the arrays {', '.join(map(repr, spare))}."
        # Beside an input that has no value, a spare array is most likely a misspelling.
        if any(slot.name not in given and not slot.is_optional for slot in slots):
            raise ts.Error(f"{unknown} {known} Save each array under its input's name.")
        terminal.note(unknown)
    return given


def _misuse(message: str) -> Exception:
    return typer.BadParameter(message, param_hint="--input")


def _size_names(slots: Sequence[Slot]) -> list[str]:
    return list(dict.fromkeys(n for slot in slots for n in slot.shape or () if isinstance(n, str)))


def _with_sizes(slot: Slot, sizes: Mapping[str, int]) -> Slot:
    shape = slot.shape and tuple(sizes.get(n, n) if isinstance(n, str) else n for n in slot.shape)
    return slot._replace(shape=shape)


def _check_shape(slot: Slot, shape: Sizes | None, chosen: Mapping[str, int]) -> None:
    wanted = _with_sizes(slot, chosen)
    if wanted.shape is None or shape is None:
        return
    pairs = zip(wanted.shape, shape, strict=False)
    if len(shape) != len(wanted.shape) or any(n != m for n, m in pairs if isinstance(n, int)):
        cause = "" if wanted == slot else "with --dim, "
        raise ts.Error(f"{cause}the input is {wanted}, but --input gives the shape {list(shape)}.")


def _bound(slots: Sequence[Slot], sizes: Mapping[str, int]) -> list[Slot]:
    """Give each named size its number, or raise an error that lists the missing flags."""
    slots = [_with_sizes(slot, sizes) for slot in slots]
    nameless = [slot for slot in slots if slot.shape is None or None in slot.shape]
    flags = [
        f"--dim {shlex.quote(name)}=SIZE"
        for name in _size_names([slot for slot in slots if slot not in nameless])
    ]
    flags += [f"--input {shlex.quote(slot.name)}=SHAPE" for slot in nameless]
    if flags:
        unsized = [s for s in slots if s in nameless or _size_names([s])]
        raise ts.Error(
            f"some sizes are not known, in {', '.join(map(str, unsized))}. Add "
            f"{' '.join(flags)}, or give real inputs with --input FILE.npz."
        )
    return slots


def _converted(slot: Slot, array: Values) -> Values:
    """Floats may be rounded to another float. Any other conversion must keep every number."""
    dtype = ELEMENT_TYPES.get(slot.dtype or array.dtype.name)
    if dtype and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            result = array.astype(dtype.numpy, copy=False)
        rounds = dtype.is_float and array.dtype.kind == "f"
        if np.array_equal(*(map(np.isfinite, (result, array)) if rounds else (result, array))):
            if array.dtype.name != dtype.name:
                terminal.note(f"{slot.name} is converted from {array.dtype.name} to {dtype.name}.")
            return aligned(result)
    raise ts.Error(
        f"the input is {slot}, which cannot hold the {array.dtype} values that --input gives. "
        "Convert them with .astype(), and save them again."
    )
