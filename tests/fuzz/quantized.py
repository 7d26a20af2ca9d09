"""Products of narrow operands, in many formats, with values at the ends of their ranges.

Scales are small whole numbers and the sums are short, so every float result is exact.
"""

from tests.fuzz.check import AT_THE_ENDS
from tests.fuzz.values import Value

# Limits that just suit an instruction which saturates, and some that just do not.
_CLIPS = (
    (-64, 64),
    (-65, 64),
    (-64, 65),
    (0, 127),
    (-8, 7),
    (-8, 9),
    (-16, 16),
    (-32, 33),
    (1, 16),
)


def _integer(script, names, shape, constant, packs):
    """An int32 element of 8-bit data. The last index may be one along which nibbles are packed."""
    dice, (*others, last) = script.dice, names
    if packs and dice.chance(45):
        tensor = script.given([*shape[:-1], -(-shape[-1] // 2)], "uint8", AT_THE_ENDS, constant)
        byte = f"{tensor.name}[{', '.join([*others, f'({last}) // 2'])}]"
        text = f"(({byte} >> (({last}) % 2 * 4).astype('uint8')) & 15).astype('int32')"
        return f"({text} - 8)" if dice.chance(50) else text
    order = dice.shuffled(range(len(names))) if dice.chance(40) else range(len(names))
    dtype = dice.pick(("int8", "uint8"))
    tensor = script.given([shape[n] for n in order], dtype, AT_THE_ENDS, constant)
    text = f"{tensor.name}[{', '.join(names[n] for n in order)}].astype('int32')"
    if dice.chance(45):
        return "ts.minimum(ts.maximum({}, {}), {})".format(text, *dice.pick(_CLIPS))
    return f"({text} - {dice.pick((128, 3))})" if dice.chance(15) else text


def _scale(script, names, shape, constant):
    tensor = script.given(shape, script.dice.pick(("float16", "float32", "bfloat16")), 1, constant)
    return f"{tensor.name}[{', '.join(names)}].astype('float32')"


def product(script, sizes=()):
    dice = script.dice
    rows = dice.pick(sizes) if sizes else dice.pick((1, 1, 2, 5, 13, 30, 50))
    columns, constant = dice.pick((8, 3, 16, 21, 48, 70, 136)), dice.pick((100, 100, 100, 0))
    block, blocks = dice.pick((32, 32, 16, 64, 8, 12)), dice.between(1, 4)
    axes, form = {"i": rows, "j": columns}, dice.pick(("whole", "blocks", "weights", "window"))
    if form == "window":
        channels, width = dice.pick((3, 8, 16, 21, 64)), dice.pick((7, 12))
        r, c = script.reduce_axes([3, channels])
        at = f"m + {r} - 1"
        x = _integer(script, ["i", at, c], [rows, width, channels], 0, packs=False)
        x = f"ts.where(({at} >= 0) & ({at} < {width}), {x}, {dice.pick((0, 5))})"
        w = _integer(script, ["j", r, c], [columns, 3, channels], constant, packs=True)
        axes, text = {"i": rows, "m": width, "j": columns}, f"ts.sum({x} * {w}, axis=[{r}, {c}])"
    elif form == "blocks":
        k, b = script.reduce_axes([block, blocks])
        x = _integer(script, ["i", f"m * {block} + {k}"], [rows, block * blocks], 0, packs=False)
        w = _integer(script, ["j", "m", k], [columns, blocks, block], constant, packs=True)
        dots = script.compute(axes | {"m": blocks}, Value(f"ts.sum({x} * {w}, {k})", "int32", 0))
        scales = _scale(script, ["i", b], [rows, blocks], 0)
        scales += " * " + _scale(script, ["j", b], [columns, blocks], constant)
        text = f"ts.sum({dots.name}[i, j, {b}].astype('float32') * {scales}, axis={b})"
    else:
        depth = block * blocks - dice.pick((0, 0, 1, 5))
        (k,) = script.reduce_axes([depth])
        w = _integer(script, ["j", k], [columns, depth], constant, packs=True)
        if form == "whole":
            x = _integer(script, ["i", k], [rows, depth], 0, packs=False)
        else:
            x = _scale(script, ["i", k], [rows, depth], 0)
            scale = _scale(script, ["j", f"{k} // {block}"], [columns, blocks], constant)
            w = dice.pick((f"({w}.astype('float32') * {scale})", f"{w}.astype('float32')", scale))
        text = f"ts.sum({x} * {w}, axis={k})"
    script.compute(axes, Value(text, "", 2**24))
    return True
