"""Computations shaped like those that the sketches have rules for, with full and edge tiles.

Each function returns whether the result is exact.
"""

import math

from tests.fuzz.programs import random_stage
from tests.fuzz.values import Value, add, cast, multiply, total

SIZES = (8, 1, 2, 3, 5, 12, 16, 17, 23, 24, 31, 32, 33, 48, 50, 64, 65, 70, 97, 130)
LARGE = (128, 197, 256, 257, 384, 512, 768, 1021, 1024, 2048, 4100, 9000)
FLOATS = {"float32": 8, "float64": 1, "float16": 1, "bfloat16": 1}
# The type of a product's operands, and of their sum.
PRODUCTS = {
    **{("float32", "float32"): 10, ("float64", "float64"): 1, ("int32", "int32"): 1},
    **{("int8", "int32"): 2, ("uint8", "int32"): 1, ("int16", "int32"): 1},
    **{("bfloat16", "float32"): 1, ("float16", "float16"): 1},
}


def _sizes(script, count, most):
    dice, options = script.dice, SIZES + LARGE * (script.scale > 1)
    sizes = [dice.pick(options) for _ in range(count)]
    while math.prod(sizes) > most * script.scale:
        at = dice.below(count)
        sizes[at] = sizes[at] // 2 + sizes[at] % 2
    return sizes


def _element(tensor, indices):
    return Value(f"{tensor.name}[{', '.join(indices) or '()'}]", tensor.dtype, tensor.bound)


def _operand(script, axes, dtype, constant=20):
    """An element of a new tensor that has these axes."""
    bound = 127 if dtype in ("int8", "uint8", "int16") else 7
    return _element(script.given(axes.values(), dtype, bound, constant), axes)


def _epilogue(script):
    dice, last = script.dice, script.tensors[-1]
    if dice.chance(35):
        axes = dict(zip("ijmnpq", last.shape, strict=False))
        bias = _operand(script, dict(dice.shuffled(axes.items())[: dice.below(3)]), last.dtype)
        value = add(_element(last, axes), bias)
        text = f"ts.maximum({value.text}, {9 if last.dtype[0] == 'u' else -9})"
        script.compute(axes, Value(text, last.dtype, value.bound + 9))
    elif dice.chance(10) and math.prod(last.shape) < 3000:
        random_stage(script, last)
    return True


def contraction(script, types=PRODUCTS):
    dice = script.dice
    dtype, wide = dice.weighted(types)
    rows, columns, *depths = _sizes(script, dice.pick((3, 3, 3, 4)), 150_000)
    by_extremes = dice.chance(15)
    if by_extremes:  # enough reuse for the tests for NaN to be screened
        rows, columns = rows + 32, columns + 32
    batch = {"b": dice.between(1, 3)} if dice.chance(25) else {}
    left, right = ({} if dice.chance(8) else each for each in ({"i": rows}, {"j": columns}))
    inner = script.reduce_axes(depths)
    operands = []
    for axes in (batch | left | inner, (batch if dice.chance(70) else {}) | inner | right):
        order = dict(dice.shuffled(axes.items())) if dice.chance(30) else axes
        kind = "int8" if operands and dtype == "uint8" else dtype
        operands.append(cast(_operand(script, order, kind, 35 if operands else 5), wide))
    if by_extremes:
        both = dice.pick((add, add, multiply))(*operands)
        text = f"ts.{dice.pick(('min', 'max'))}({both.text}, axis=[{', '.join(inner)}])"
        script.compute(batch | left | right, Value(text, wide, both.bound))
    else:
        script.compute(batch | left | right, total(multiply(*operands), inner))
    return _epilogue(script)


def convolution(script, types=PRODUCTS):
    dice = script.dice
    dtype, wide = dice.weighted(types)
    rank, last = dice.pick((2, 2, 2, 1)), dice.chance(50)
    kernel = [dice.pick((3, 1, 2, 3, 5)) for _ in range(rank)]
    given, made, *image = _sizes(script, 2 + rank, 200_000 // math.prod(kernel))
    groups = dice.pick((1, 1, 1, 2, given))
    given, made = (1, dice.between(1, 2)) if groups == given else (given, made)
    stride, dilation, padding = dice.pick((1, 1, 2)), dice.pick((1, 1, 1, 2)), dice.below(3)
    image = [max(size, (k - 1) * dilation + 1) for size, k in zip(image, kernel, strict=True)]
    shape = [*image, given * groups] if last else [given * groups, *image]
    x = script.given([dice.between(1, 2), *shape], dtype, constant=0)
    options = f"stride={stride}, dilation={dilation}, layout={'NHWC' if last else 'NCHW'!r}"
    if dice.chance(12):
        options += f", padding={min(padding, min(kernel) // 2)}"
        script.declare("ops.max_pool", f"{x.name}, {kernel}, {options}", 2**32)
        return _epilogue(script)
    shape = [*kernel, given, made * groups] if last else [made * groups, given, *kernel]
    weight = script.given(shape, dtype, constant=50)
    options += f", padding={padding}, groups={groups}, out_dtype={wide!r}"
    script.declare(
        "ops.conv", f"{x.name}, {weight.name}, {options}", 98 * given * math.prod(kernel)
    )
    return _epilogue(script)


def narrow_product(script):
    """What a GPU's tensor cores take."""
    types = {("float16", "float32"): 1, ("bfloat16", "float32"): 1}
    return script.dice.pick((contraction, contraction, convolution))(script, types)


def reduction(script):
    dice = script.dice
    shape = _sizes(script, dice.pick((2, 2, 1, 3)), 12_000)
    if dice.chance(30):  # long enough to be summed in parts
        shape = dice.shuffled([dice.between(4000, 20_000), dice.between(1, 3)])
    x = script.given(shape, dice.weighted(FLOATS | {"int32": 2, "int8": 1}), constant=0)
    places = dice.shuffled(range(len(shape)))[: dice.between(1, len(shape))]
    inner = script.reduce_axes([shape[place] for place in places])
    whole = dict(zip("ijm", shape, strict=False))
    kept = {name: size for n, (name, size) in enumerate(whole.items()) if n not in places}
    renamed = dict(zip(places, inner, strict=True))
    term = _element(x, [renamed.get(n, name) for n, name in enumerate(whole)])
    function = dice.pick(("sum", "sum", "max", "argmax"))
    other = f"ts.{function}({term.text}, axis=[{', '.join(inner)}])"
    found = script.compute(
        kept, total(term, inner) if function == "sum" else Value(other, "", 2**15)
    )
    if dice.chance(50):
        script.compute(whole, add(_element(x, whole), cast(_element(found, kept), x.dtype), "-"))
    return True


def rows(script):
    dice = script.dice
    shape = _sizes(script, dice.pick((2, 2, 3, 1)), 12_000)
    x = script.given(shape, dice.weighted(FLOATS), constant=0)
    if dice.chance(40):
        normalized = shape[-dice.between(1, len(shape)) :]
        scales = [script.given(normalized, x.dtype).name for _ in range(dice.below(3))]
        arguments = ", ".join([x.name, str(normalized), *scales, "eps=1.0"])
        script.declare("ops.layer_norm", arguments, 0)
    else:
        function = dice.pick(("ops.softmax", "ops.softmax", "ops.log_softmax"))
        script.declare(function, f"{x.name}, dim={len(shape) - 1 - dice.below(len(shape))}", 0)
    return False


def attention(script):
    dice = script.dice
    queries, keys, width = _sizes(script, 3, 60_000)
    batch = [dice.between(1, 3) for _ in range(dice.below(3))]
    dtype, values = dice.weighted(FLOATS), dice.pick((width, width, 5, 24))
    shapes = [(queries, width), (keys, width), (keys, values)]
    arguments = [script.given([*batch, *each], dtype, 3, constant=5).name for each in shapes]
    if dice.chance(25):
        arguments.append(
            f"attn_mask={script.given((queries, keys), dice.pick(('bool', dtype))).name}"
        )
    arguments.append(f"is_causal={dice.chance(30)}, scale=0.0625")
    script.declare("ops.attention", ", ".join(arguments), 0)
    return False


def stencil(script):
    dice = script.dice
    shape = [size + 2 for size in _sizes(script, dice.pick((2, 2, 2, 1, 3)), 4000)]
    last = script.given(shape, dice.weighted({"float32": 4, "int32": 1, "uint8": 1}), constant=0)
    for _ in range(dice.pick((2, 1, 2, 3))):
        reach = [dice.pick((2, 0, 0, 1)) * (size > 2) for size in last.shape]
        if dice.chance(25):
            mode = dice.pick(("constant", "edge", "reflect", "wrap"))
            widths = [(n // 2, n - n // 2) for n in reach]
            last = script.declare("ops.pad", f"{last.name}, {widths}, mode={mode!r}", last.bound)
        axes = {name: size - n for name, size, n in zip("ijm", last.shape, reach, strict=False)}
        taps = [[0] * len(reach), reach, [dice.between(0, n) for n in reach]]
        first, second, third = (
            _element(last, [f"{name} + {n}" for name, n in zip(axes, tap, strict=True)])
            for tap in taps
        )
        last = script.compute(axes, add(add(first, second, "-"), add(third, first)))
    return True


def movement(script):
    dice = script.dice
    shape = _sizes(script, dice.pick((2, 2, 3, 4)), 12_000)
    x = script.given(shape, dice.pick(("float32", "float32", "int8", "float64", "int16")), 100, 0)
    order = dice.shuffled(range(len(shape)))[::-1]
    moved = script.declare("ops.transpose", f"{x.name}, {order}", x.bound)
    if dice.chance(30):
        script.declare("ops.reshape", f"{moved.name}, {[*dice.shuffled(shape)[1:], -1]}", x.bound)
    return _epilogue(script)


def gather(script):
    """Its indices may be out of range, and then both kernel and reference must raise."""
    dice = script.dice
    size, count, width = _sizes(script, 3, 12_000)
    table = script.given((size, width), dice.pick(("float32", "int64", "uint8")))
    bound = size - 1 + 2 * dice.chance(25)
    indices = script.given((count,), dice.pick(("int64", "int32", "int16")), bound, constant=0)
    if dice.chance(40):
        table = script.compute({"i": size, "j": width}, add(*[_element(table, "ij")] * 2))
    if dice.chance(30):
        inner = script.reduce_axes([count])
        term = _element(table, [_element(indices, inner).text, "j"])
        script.compute({"j": width}, total(term, inner))
    else:
        script.compute({"i": count, "j": width}, _element(table, [f"{indices.name}[i]", "j"]))
    return True


FAMILIES = {
    **{contraction: 7, convolution: 4, reduction: 3, rows: 2},
    **{attention: 2, stencil: 4, movement: 2, gather: 1},
}
