"""Random computations with updates, over fixed shapes or sizes."""

import math

from tests.fuzz import sized
from tests.fuzz.programs import _using, random_stage
from tests.fuzz.values import EXACT, TYPES, Expressions, cast, held, widest

XOR = "ts.reducer(lambda a, b: a ^ b, 0)"
MOST_POINTS = 4000


def random_program(script, sizes):
    """With no `sizes`, all extents are numbers."""
    dice = script.dice

    def extent():
        return sized._extent(script, sizes) if sizes else dice.pick((*sized.FIXED, 0, 37, 70))

    def other_stage():
        return sized._stage(script, sizes) if sizes else random_stage(script)

    for _ in range(dice.between(1, 2)):
        shape = sized._fitted([extent() for _ in range(dice.pick((1, 1, 2, 2, 2, 3, 0)))])
        sized._given(script, shape, dice.weighted(TYPES))
    for last in reversed(range(dice.between(1, 4))):
        if last and dice.chance(35):
            other_stage()
        else:
            _update(script, extent, sized.SizedExpressions if sizes else Expressions)
    if dice.chance(25):
        other_stage()
    return True


def _update(script, extent, kind):
    dice = script.dice
    base = dice.pick(script.tensors) if dice.chance(25) else script.tensors[-1]
    axes, pending = {}, []

    def axis(size):
        axes[name := "ijmnpqr"[len(axes)]] = size
        return name

    for size in base.shape:
        form = dice.weighted({"whole": 4, "slice": 4, "data": 5, "colliding": 2, "fixed": 1})
        if form == "whole":
            pending.append(dice.pick(("{0}", "{0}", f"{size} - 1 - {{0}}")).format(axis(size)))
        elif form == "slice":
            step, start = dice.pick((1, 1, 1, 2, 3)), dice.below(3)
            count = f"ts.maximum(({size} - {start}) // {step}, 0)"
            length = max((size - start) // step, 0)
            length = sized.Extent(count, length) if isinstance(size, sized.Extent) else length
            pending.append(f"{axis(length)} * {step} + {start}")
        else:
            pending.append((form, size))
    while len(axes) < 4 and dice.chance(85 if not axes else 40):
        axis(extent() if math.prod(axes.values()) < MOST_POINTS // 70 else 2)
    axes = {name: axes[name] for name in dice.shuffled(axes)} if dice.chance(30) else axes
    values = kind(dice, [*script.tensors[-3:], base, script.tensors[0]], axes)
    indices = [each if isinstance(each, str) else _index(values, *each) for each in pending]

    dtype, points = base.dtype, math.prod(axes.values()) + 1
    can_add = dtype not in EXACT or (base.bound * 2 < EXACT[dtype] and 6 * points < EXACT[dtype])
    words = (None, None, None, "'max'", "ts.min", *["'add'"] * 3 * can_add)
    combine = dice.pick((*words, XOR, "'mul'") if dtype not in (*EXACT, "bool") else words)
    value = cast(_using(values, dtype), dtype)
    if combine == "'add'" and dtype in EXACT:
        value = held(value, EXACT[dtype] // (2 * points))
    bound = max(base.bound, value.bound) if dtype in EXACT else widest(dtype)
    bound = base.bound + points * value.bound if combine == "'add'" and dtype in EXACT else bound
    body = f"lambda {', '.join(axes)}: (({''.join(f'{x}, ' for x in indices)}), {value.text})"
    arguments = f"{base.name}, {tuple(axes.values())}, {body}, combine={combine}"
    script.declare("ts.update", arguments, bound)
    sized._keeping_shape(script, base.shape)


def _index(values, form, size):
    """An index that is an int64 is checked when the kernel runs, so it suits an empty axis too."""
    dice = values.dice
    if form == "colliding" and values.axes and size:
        axis = dice.pick(list(values.axes))
        return dice.pick((f"{axis} // 2 % {size}", f"({axis} + 1) % {size}"))
    if form == "fixed" and size:
        return dice.pick(("0", f"{size} - 1", f"{size} // 2"))
    source = dice.pick(values.sources)
    data = cast(values.read(source, plain=True), "int32").text
    reach = f"ts.maximum({size}, 1)"
    return dice.pick((*[f"{data} % {reach}"] * 6, f"{data} % {reach} - {size}", f"{data} % 9 - 4"))
