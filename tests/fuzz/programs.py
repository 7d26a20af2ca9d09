"""Wholly random computations: several stages of every kind, over awkward sizes."""

import math
from dataclasses import replace

from tests.fuzz.values import EXACT, TYPES, Expressions, Value, add, cast, held, made, total, widest

SIZES = (2, 3, 1, 4, 5, 7, 8, 9, 11, 13, 16, 17, 19, 24, 31, 33, 37, 67)
MOST_POINTS = 6000
# Products of complex integers, whose two components depend on each other.
COUPLED = "ts.reducer(lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]), (1, 0))"


def random_program(script, small=False):
    dice = script.dice
    sizes = [0 if dice.chance(2) else dice.pick(SIZES[:10] if small else SIZES) for _ in range(3)]
    usual = dice.weighted(TYPES)
    for _ in range(dice.between(1, 3)):
        shape = fitted([dice.pick(sizes) for _ in range(dice.pick((2, 1, 2, 2, 3, 3, 1, 0, 4)))])
        dtype = dice.weighted(TYPES) if dice.chance(25) else usual
        wide = dtype not in EXACT and dice.chance(30)
        script.given(shape, dtype, widest(dtype) if wide else 7, constant=12)
    for _ in range(dice.pick((1, 1, 2, 2, 2) if small else (1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5))):
        random_stage(script)


def fitted(shape):
    while math.prod(shape) > MOST_POINTS:
        shape[shape.index(max(shape))] = max(shape) // 2 + 1
    return shape


def random_stage(script, main=None):
    """Add a stage that reads `main`, or else mostly the latest tensor."""
    dice = script.dice
    main = main or (dice.pick(script.tensors) if dice.chance(20) else script.tensors[-1])
    kind = dice.weighted({"map": 8, "reduce": 7, "scan": 2, "tuple": 1})
    shape, reduced = _shape_like(script, main.shape), []
    if kind == "reduce":
        for _ in range(dice.pick((1, 1, 1, 2))):
            own = shape and dice.chance(50)
            reduced.append(shape.pop(dice.below(len(shape))) if own else _window(script))
    sizes = fitted(shape + reduced)
    axes = dict(zip("ijmnpq", sizes[: len(shape)], strict=False))
    dtype = dice.weighted(TYPES) if dice.chance(15) else main.dtype
    sources = [main, main, *script.tensors[-3:], script.tensors[0]]
    plain = Expressions(dice, sources, axes)
    if kind == "reduce":
        values = _reduction(script, plain, script.reduce_axes(sizes[len(shape) :]), dtype)
        return script.compute(axes, *values)
    if kind == "scan" and axes and dtype != "bool":
        return _scan(script, plain, dtype)
    more = [plain.value(dice.weighted(TYPES), 1)] if kind == "tuple" else []
    return script.compute(axes, *more, _using(plain, dtype))


def _shape_like(script, shape):
    dice = script.dice
    shape = dice.shuffled(shape) if dice.chance(15) else list(shape)
    for axis, size in enumerate(shape):
        if dice.chance(25):
            shape[axis] = max(dice.pick((size - 2, size - 1, size + 2, size // 2, size * 2)), 1)
    if len(shape) < 3 and dice.chance(50 - 17 * len(shape)):
        shape.insert(dice.between(0, len(shape)), dice.pick(SIZES))
    return shape


def _window(script):
    known = [size for tensor in script.tensors for size in tensor.shape]
    return script.dice.pick((3, 2, 1, 5, *known[:4]))


def _using(expressions, dtype):
    """A value that is sure to read the first source."""
    dice = expressions.dice
    first = cast(expressions.read(expressions.sources[0]), dtype)
    if dice.chance(20):
        return first
    other = expressions.value(dtype, dice.pick((0, 0, 1, 1, 2)))
    return (
        Value(f"({first.text} ^ {other.text})", dtype, 1) if dtype == "bool" else add(first, other)
    )


def _reduction(script, outer, axes, dtype):
    dice = script.dice
    inner = type(outer)(dice, outer.sources, outer.axes | axes)
    term, over = _using(inner, dtype), f"axis=[{', '.join(axes)}]"
    kind = dice.weighted({"sum": 10, "extreme": 3, "position": 2, "own": 2, "nested": 1})
    if kind == "nested":
        deepest = script.reduce_axes([dice.between(1, 4)])
        below = _using(type(outer)(dice, outer.sources, inner.axes | deepest), dtype)
        term = add(term, total(below, deepest))
    if kind == "extreme":
        bound = term.bound if dtype in EXACT else widest(dtype)
        result = Value(f"ts.{dice.pick(('max', 'min'))}({term.text}, {over})", dtype, bound)
    elif kind == "position" and all(axes.values()):
        text = f"ts.{dice.pick(('argmax', 'argmin'))}({term.text}, {over})"
        result = Value(text, "int64", math.prod(axes.values()))
    elif kind == "own":
        dtype = "int32" if dtype in EXACT or dtype == "bool" else dtype
        odd, even = f"{cast(term, dtype).text} | 1", f"{inner.leaf(dtype).text} * 2"
        if dice.chance(60):
            pair = f"{COUPLED}(({odd}, {even}), {over})"
            first = Value(f"(both := {pair})[0]", dtype, widest(dtype))
            return first, replace(first, text="both[1]")
        function = dice.pick(("ts.prod", "ts.reducer(lambda a, b: a ^ b, 0)"))
        result = Value(f"{function}({odd}, {over})", dtype, widest(dtype))
    else:
        result = total(term, axes)
    return [add(result, outer.value(result.dtype, dice.below(2))) if dice.chance(30) else result]


def _scan(script, expressions, dtype):
    dice, axes = script.dice, expressions.axes
    dtype = "float32" if dtype in ("float16", "bfloat16") else dtype
    axis = dice.below(len(axes))
    along = list(axes)[axis]
    others = {name: size for name, size in axes.items() if name != along}
    steps = axes[along] + 1
    term = held(_using(expressions, dtype), 2**24 // steps)
    start = held(type(expressions)(dice, expressions.sources, others).leaf(dtype), 2**24 // steps)
    bound = steps * max(term.bound, start.bound) if dtype in EXACT else widest(dtype)
    if dice.chance(25):  # each component takes the other's previous value
        step, init, count = f"(last[1], last[0] + {term.text})", f"({start.text}, 1)", 2
    else:
        forms = ("{1} - {0}", "{0} + {1}", "ts.maximum({0} - 1, {1})")
        step, init, count = dice.pick(forms).format("last", term.text), start.text, 1
    arguments = (
        f"{tuple(axes.values())}, lambda last, {', '.join(axes)}: {step}, "
        f"axis={axis}, init=lambda {', '.join(others)}: {init}"
    )
    return script.declare("ts.scan", arguments, *[made("", dtype, bound + steps).bound] * count)
