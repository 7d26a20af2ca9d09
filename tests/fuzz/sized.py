"""Random computations with symbolic sizes, and with reductions over ranges of their own.

An extent is an `Extent`: an int, its largest value in any call, that prints as its formula.
"""

import math
from dataclasses import replace

from tests.fuzz.programs import _reduction, _scan, _using
from tests.fuzz.values import EXACT, TYPES, Expressions, Value, add, cast, multiply, total

LARGEST = 41
VALUES = (0, 1, 2, 3, 5, 7, 8, 9, 16, 17, 24, 33, LARGEST)
FIXED = (2, 3, 1, 4, 5, 8, 11, 16, 19, 32)
MOST_POINTS = 150_000
FORMULAS = (
    *("{0} + 1", "{0} + 2", "{0} - 1", "{0} - 2", "{0} * 2", "{0} // 2", "({0} + 3) // 4"),
    *("{0} + {1}", "{0} + 3 - {1}", "ts.minimum({0}, {1})", "ts.maximum({0}, 3)", "{0} % 5"),
    "ts.minimum({0}, 6)",
)


class Extent(int):
    def __new__(cls, text, largest=LARGEST):
        extent = super().__new__(cls, largest)
        extent.text = text
        return extent

    def __repr__(self):
        return self.text

    __str__ = __repr__

    def __format__(self, specification):
        return self.text


def declare_sizes(script):
    """Each stands alone in an input that nothing need read."""
    dice, sizes = script.dice, []
    for name in ("N", "M", "K")[: dice.pick((1, 2, 2, 3))]:
        typical = dice.pick((None, None, None, 1, 8, 30))
        most = dice.pick((None, None, None, LARGEST, 64))
        script.run(f"{name} = ts.size({name!r}, {typical=}, {most=})")
        sizes.append(Extent(name))
    _given(script, sizes, "int8")
    return sizes


def calls(script, sizes):
    """The sizes of each call. Every size is 0 in one and 1 in another."""
    dice = script.dice
    drawn = [{size.text: dice.pick(VALUES[1:]) for size in sizes} for _ in range(2)]
    drawn.append({size.text: dice.pick(VALUES[-4:]) for size in sizes})
    return drawn + [dice.pick(drawn) | {size.text: n} for size in sizes for n in (0, 1)]


def _given(script, shape, dtype, bound=7):
    is_fixed = not any(isinstance(extent, Extent) for extent in shape)
    return script.given(shape, dtype, bound, constant=40 if is_fixed else 0)


def _keeping_shape(script, shape, count=1):
    """The script records what the new tensors' shapes are, and a later line needs their text."""
    script.tensors[-count:] = [replace(x, shape=tuple(shape)) for x in script.tensors[-count:]]


def _extent(script, sizes):
    dice = script.dice
    if dice.chance(30):
        return dice.pick(FIXED)
    if dice.chance(80):
        return dice.pick(sizes)
    text = dice.pick(FORMULAS).format(dice.pick(sizes), dice.pick(sizes))
    return Extent(f"ts.maximum({text}, 0)", 2 * LARGEST)


def _fitted(shape):
    while math.prod(shape) > MOST_POINTS:
        shape[shape.index(max(shape))] = 2
    return shape


class SizedExpressions(Expressions):
    """No index is known to be inside its tensor, unless it is an axis of that very extent."""

    def read(self, source, plain=False):
        dice, indices, guards, unused = self.dice, [], [], list(self.axes)
        for size in source.shape:
            same = [x for x in unused if repr(self.axes[x]) == repr(size)]
            if same and (plain or dice.chance(80)):
                unused.remove(axis := dice.pick(same))
                indices.append(axis)
                continue
            text = self._affine(dice.pick(list(self.axes)))[0] if self.axes else f"{size} // 2"
            mend = dice.below(20)
            if mend == 0 and not plain:
                data = cast(self.read(dice.pick(self.sources), plain=True), "int32").text
                text = f"{data} % 4 - 2"
                guards.append(f"({size} > 1)")
            elif mend < 12:
                guards += [f"({text} >= 0)", f"({text} < {size})"]
            else:
                guards.append(f"({size} > 0)")
                clamped = f"ts.minimum(ts.maximum({text}, 0), {size} - 1)"
                text = clamped if mend < 17 else f"({text}) % {size}"
            indices.append(text)
        text = f"{source.name}[{', '.join(indices) or '()'}]"
        if guards:
            fill = "False" if source.dtype == "bool" else dice.pick("01")
            text = f"ts.where({' & '.join(guards)}, {text}, {fill})"
        return Value(text, source.dtype, max(source.bound, 1))

    def _affine(self, axis):
        dice, extent = self.dice, self.axes[axis]
        other = dice.pick(list(self.axes))
        width = f"ts.maximum({self.axes[other]}, 1)"
        if dice.chance(65):
            return super()._affine(axis)
        reach = 2 * (int(extent) + 1) * (int(self.axes[other]) + 1)
        forms = (
            f"{extent} - 1 - {axis}",
            f"{axis} * {self.axes[other]} + {other}",
            f"({axis} - 2) // {width}",
            f"({axis} + {other}) % {width}",
            f"{axis} + {self.axes[other]} - 1",
        )
        return dice.pick(forms), -reach, reach


def random_program(script, sizes):
    dice = script.dice
    usual = dice.weighted(TYPES)
    for _ in range(dice.between(1, 3)):
        shape = _fitted([_extent(script, sizes) for _ in range(dice.pick((2, 1, 2, 2, 3, 0)))])
        _given(script, shape, dice.weighted(TYPES) if dice.chance(20) else usual)
    for _ in range(dice.pick((1, 1, 2, 2, 2, 3, 3, 4))):
        _stage(script, sizes)
    return True


def _stage(script, sizes):
    dice, before = script.dice, len(script.tensors)
    main = dice.pick(script.tensors[1:]) if dice.chance(20) else script.tensors[-1]
    kind = dice.weighted({"map": 7, "reduce": 7, "range": 3, "scan": 2, "reshape": 2})
    shape = dice.shuffled(main.shape) if dice.chance(15 + 70 * (kind == "reshape")) else main.shape
    if kind == "reshape":
        flat = Extent(" * ".join(map(repr, shape)) or "1", math.prod(shape))
        shape = [flat] if dice.chance(40) and flat < 2000 else shape
        script.declare("ops.reshape", f"{main.name}, {list(shape)}", main.bound)
        return _keeping_shape(script, shape)
    shape = [_extent(script, sizes) if dice.chance(15) else extent for extent in shape]
    if len(shape) < 3 and dice.chance(50 - 17 * len(shape)):
        shape.insert(dice.between(0, len(shape)), _extent(script, sizes))
    reduced = []
    for _ in range(dice.pick((1, 1, 1, 2)) if kind == "reduce" else 0):
        own = shape and dice.chance(60)
        reduced.append(shape.pop(dice.below(len(shape))) if own else _extent(script, sizes))
    extents = _fitted([*shape, *reduced, *[LARGEST] * (kind == "range")])
    axes = dict(zip("ijmnpq", extents[: len(shape)], strict=False))
    sources = [main, main, *script.tensors[-3:]]
    plain = SizedExpressions(dice, sources, axes)
    if kind == "reduce":
        over = script.reduce_axes(extents[len(shape) :])
        script.compute(axes, *_reduction(script, plain, over, main.dtype))
    elif kind == "range" and axes and max(axes.values()) < 200:
        script.compute(axes, _over_a_range(plain, main.dtype))
    elif kind == "scan" and axes and main.dtype != "bool":
        _scan(script, plain, main.dtype)
    else:
        script.compute(axes, _using(plain, main.dtype))
    _keeping_shape(script, axes.values(), len(script.tensors) - before)


def _over_a_range(outer, dtype):
    dice, axes = outer.dice, outer.axes
    axis, other = dice.pick(list(axes)), dice.pick(list(axes))
    data = cast(outer.read(dice.pick(outer.sources), plain=True), "int32").text
    start, extent = dice.pick(
        (
            *[("0", f"{axis} + 1"), ("0", axis), (axis, f"{axes[axis]} - {axis}")] * 2,
            *[(f"{axis} - 1", "3"), (other, f"{axis} - {other}"), ("0", f"{axis} // 2 - 1")],
            *[("0", f"{data} % 7 - 1"), (f"{data} % 3", f"{data} % 40"), (axis, f"{data} % 4")],
        )
    )
    reach = Extent("41 + 0", 2 * max(axes.values()) + 50)  # No tensor has this extent.
    term = _using(SizedExpressions(dice, outer.sources, axes | {"r": reach}), dtype)
    if dice.chance(30):
        text, bound = f"ts.max({term.text}, axis=[r])", term.bound if dtype in EXACT else 2**64
    else:
        found = total(term, {"r": reach})
        text, bound = found.text, found.bound
    return Value(f"(lambda r: {text})(ts.reduce_axis({extent}, {start}))", dtype, bound)


def _product(script, sizes):
    dice = script.dice
    rows, columns, depth = (_extent(script, sizes) for _ in range(3))
    dtype = dice.pick(("float32", "float32", "float32", "int32", "float64"))
    axes = {"b": dice.pick((2, *sizes))} if dice.chance(25) and rows * columns < 2000 else {}
    axes |= {"i": rows, "j": columns}
    over = script.reduce_axes([depth])
    (k,), operands = over, []
    for names in [*axes.keys() - {"j"}, k], [k, "j"]:
        names = dice.shuffled(sorted(names)) if dice.chance(30) else sorted(names, key="bikj".find)
        x = _given(script, [(axes | over)[name] for name in names], dtype)
        operands.append(Value(f"{x.name}[{', '.join(names)}]", dtype, x.bound))
    result = total(multiply(*operands), over)
    if dice.chance(30):
        bias = _given(script, [columns], dtype)
        result = add(result, Value(f"{bias.name}[j]", dtype, bias.bound))
    script.compute(axes, result)
    return True


def _convolution(script, sizes):
    dice = script.dice
    batch, kernel, channels = dice.pick((1, 1, 2)), dice.pick((3, 1, 2, 3)), dice.pick((1, 3, 8))
    spatial, last = [_extent(script, sizes) for _ in range(dice.pick((2, 1, 2)))], dice.chance(60)
    shape = [batch, *spatial, channels] if last else [batch, channels, *spatial]
    x = _given(script, shape, "float32")
    options = f"stride={dice.pick((1, 1, 2))}, layout={'NHWC' if last else 'NCHW'!r}"
    padding = dice.pick((kernel // 2, "same")) if set(spatial) <= {LARGEST} else "same"
    if dice.chance(20):
        script.declare("ops.max_pool", f"{x.name}, {kernel}, {padding=}, {options}", 2**32)
        return True
    groups, filters = dice.pick(((1, 8), (1, 19), (channels, channels)))
    taps = [kernel] * len(spatial)
    shape = [*taps, channels // groups, filters] if last else [filters, channels // groups, *taps]
    weight = _given(script, shape, "float32")
    arguments = f"{x.name}, {weight.name}, {padding=}, {groups=}, {options}"
    script.declare("ops.conv", arguments, 10_000)
    return True


def _rows(script, sizes):
    dice = script.dice
    shape = _fitted([_extent(script, sizes) for _ in range(dice.pick((2, 2, 3, 1)))])
    x = _given(script, shape, "float32")
    if dice.chance(40):
        script.declare("ops.layer_norm", f"{x.name}, {shape[-dice.between(1, 2) :]}, eps=1.0", 0)
    else:
        function = dice.pick(("ops.softmax", "ops.softmax", "ops.log_softmax"))
        script.declare(function, f"{x.name}, dim={len(shape) - 1 - dice.below(len(shape))}", 0)
    return False


def _attention(script, sizes):
    dice = script.dice
    queries, keys, width = (_extent(script, sizes) for _ in range(3))
    batch = [dice.between(1, 3) for _ in range(dice.below(2))]
    shapes = (queries, width), (keys, width), (keys, dice.pick((width, 8, 24)))
    names = [script.given([*batch, *each], "float32", 3, constant=0).name for each in shapes]
    script.declare(
        "ops.attention", f"{', '.join(names)}, is_causal={dice.chance(50)}, scale=0.0625", 0
    )
    return False


def _movement(script, sizes):
    dice = script.dice
    shape = _fitted([_extent(script, sizes) for _ in range(dice.pick((2, 2, 3)))])
    x = _given(script, shape, dice.pick(("float32", "float32", "int8", "float64")), 100)
    if dice.chance(30):
        x = script.declare("ops.pad", f"{x.name}, {dice.pick((1, (0, 2)))}", x.bound)
    script.declare("ops.transpose", f"{x.name}, {dice.shuffled(range(len(shape)))[::-1]}", x.bound)
    return True


PROGRAMS = {random_program: 12, _product: 4, _convolution: 2, _rows: 2, _attention: 2, _movement: 1}
