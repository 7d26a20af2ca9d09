"""Random expressions whose value no legal schedule can change.

Floats hold whole numbers (or NaN, or an infinity) and each carries a bound. Operands are shrunk
before a sum or product could round, so regrouping and fused multiply-adds are exact.
"""

import math
from dataclasses import dataclass

EXACT = {"float16": 2**11, "bfloat16": 2**8, "float32": 2**24, "float64": 2**53}
TYPES = {
    **{"float32": 12, "int32": 5, "float64": 2, "int64": 2, "int8": 2, "uint8": 2, "bool": 2},
    **{"float16": 1, "bfloat16": 1, "int16": 1, "uint16": 1, "uint32": 1, "uint64": 1},
}
# For a whole x up to MATH_BOUND these lie far from any half, so they round alike however computed.
MATH_BOUND = 8
MATH = (
    *(
        "ts.exp({} * 0.25)",
        "ts.expm1({} * 0.25)",
        "ts.tanh({} * 0.25) * 8",
        "ts.erf({} * 0.25) * 8",
    ),
    *("ts.log(abs({}) + 1) * 3", "ts.log1p(abs({})) * 3", "ts.sin({}) * 8", "ts.cos({}) * 8"),
    "ts.maximum(ts.log(abs({})) * 3, -8)",  # zero takes a branch of its own
)


@dataclass(frozen=True)
class Value:
    text: str
    dtype: str
    bound: int


def widest(dtype):
    return 1 if dtype == "bool" else 2 ** int(dtype.removeprefix("u").removeprefix("int"))


def made(text, dtype, bound):
    if dtype in EXACT:  # one that had to round may have rounded up
        return Value(text, dtype, bound if bound <= EXACT[dtype] else 2 * bound)
    return Value(text, dtype, bound if bound < widest(dtype) // 2 else widest(dtype))


def cast(value, dtype):
    if value.dtype == dtype:
        return value
    # A negative number wraps and an infinity saturates.
    wraps = dtype not in EXACT and (dtype[0] == "u" or value.dtype in EXACT)
    return made(f"{value.text}.astype({dtype!r})", dtype, widest(dtype) if wraps else value.bound)


def held(value, bound):
    """`value`, or if it is a float that may pass `bound`, a small number that depends on it."""
    if value.dtype not in EXACT or value.bound <= bound:
        return value
    return cast(Value(f"({value.text}.astype('int32') % 7 - 3)", "int32", 3), value.dtype)


def add(a, b, sign="+"):
    a, b = (held(each, EXACT.get(a.dtype, 0) // 2) for each in (a, b))
    bound = widest(a.dtype) if a.dtype[0] == "u" and sign == "-" else a.bound + b.bound
    return made(f"({a.text} {sign} {b.text})", a.dtype, bound)


def multiply(a, b):
    if a.bound * b.bound > EXACT.get(a.dtype, math.inf):
        a, b = (held(each, math.isqrt(EXACT[a.dtype])) for each in (a, b))
    return made(f"({a.text} * {b.text})", a.dtype, a.bound * b.bound)


def total(term, axes):
    count = max(math.prod(axes.values()), 1)
    term = held(term, EXACT["float64" if term.dtype == "float64" else "float32"] // count)
    return made(f"ts.sum({term.text}, axis=[{', '.join(axes)}])", term.dtype, term.bound * count)


class Expressions:
    """Expressions over `axes`, which maps names to extents, that read `sources`."""

    def __init__(self, dice, sources, axes):
        self.dice, self.sources, self.axes = dice, sources, axes

    def value(self, dtype, depth):
        dice = self.dice
        if depth == 0:
            return self.leaf(dtype)
        kind = dice.weighted({"add": 8, "multiply": 5, "choose": 4, "cast": 1, "other": 3})
        if kind == "cast":
            return cast(self.value(dice.weighted(TYPES), depth - 1), dtype)
        a, b = self.value(dtype, depth - 1), self.value(dtype, dice.below(depth))
        if kind == "choose":
            start = dice.pick(["ts.maximum(", "ts.minimum(", None, None])
            start = start or f"ts.where({self.condition()}, "
            return Value(f"{start}{a.text}, {b.text})", dtype, max(a.bound, b.bound))
        if dtype == "bool":
            return Value(f"({a.text} {dice.pick(['^', '| ~', '&', '=='])} {b.text})", dtype, 1)
        if kind == "other":
            return self._on_floats(a, b) if dtype in EXACT else self._on_integers(a, b)
        return add(a, b, dice.pick("+-")) if kind == "add" else multiply(a, b)

    def _on_integers(self, a, b):
        forms = ("{} ^ {}", "{} & ~{}", "{} // {}", "{} % {}", "{} << {}", "{} >> {}", "{} | -{}")
        longer = ("{} // 3 + {}", "{} % 5 - abs({})", "{} ** 2 + {}", "{} ** ({} & 17)")
        form = self.dice.pick(forms + longer)
        return Value(f"({form.format(a.text, b.text)})", a.dtype, widest(a.dtype))

    def _on_floats(self, a, b):
        dice = self.dice
        if dice.chance(50):
            wide = held(cast(a, "float64" if a.dtype == "float64" else "float32"), MATH_BOUND)
            rounded = Value(f"ts.rint({dice.pick(MATH).format(wide.text)})", wide.dtype, 8)
            return add(cast(rounded, a.dtype), b)
        # These round correctly, and never divide by a zero, whose sign a schedule may change.
        divided = f"{{}} {dice.pick(('/', '/', '//', '%'))} (abs({{}}) + 1)"
        inexact = dice.pick((divided, divided, "ts.sqrt(abs({})) - {}"))
        text = f"ts.{dice.pick(('floor', 'ceil', 'trunc', 'rint'))}({inexact})"
        return made(text.format(a.text, b.text), a.dtype, a.bound + b.bound)

    def condition(self):
        dice = self.dice
        relation = dice.pick(("<", ">=", "==", "!=", "<="))
        if self.axes and dice.chance(50):
            text, lowest, highest = self._affine(dice.pick(list(self.axes)))
            return f"({text} {relation} {dice.between(lowest, max(lowest, highest))})"
        return f"({self.read(dice.pick(self.sources)).text} {relation} {dice.between(0, 3)})"

    def leaf(self, dtype):
        dice = self.dice
        if self.axes and dice.chance(6):
            text, lowest, highest = self._affine(dice.pick(list(self.axes)))
            position = Value(f"({text}).astype('int64')", "int64", max(-lowest, highest, 1))
            return cast(position, dtype)
        return cast(self.read(dice.pick(self.sources)), dtype)

    def read(self, source, plain=False):
        """An element, kept inside the tensor by a guard, a clamp or a remainder."""
        indices, guards, unused = [], [], list(self.axes)
        for size in source.shape:
            if size and not plain and self.dice.chance(3):
                indices.append(self._gathered(size, guards))
                continue
            text, lowest, highest = self._index(size, unused, plain)
            mend = None if lowest >= 0 and highest < size else self.dice.below(4 if size else 1)
            if mend in (0, 1):
                guards += [f"({text} >= 0)"] * (lowest < 0) + [f"({text} < {size})"] * (
                    highest >= size
                )
            elif mend == 2:
                text = f"ts.minimum(ts.maximum({text}, 0), {size - 1})"
            elif mend == 3:
                text = f"({text}) % {size}"
            indices.append(text)
        text = f"{source.name}[{', '.join(indices) or '()'}]"
        if not all(source.shape):
            guards.append("False")
        if guards:
            fill = "False" if source.dtype == "bool" else self.dice.pick("01")
            text = f"ts.where({' & '.join(guards)}, {text}, {fill})"
        return Value(text, source.dtype, max(source.bound, 1))

    def _gathered(self, size, guards):
        data = cast(self.read(self.dice.pick(self.sources), plain=True), "int32").text
        if self.axes and self.dice.chance(20):
            return f"ts.where({data} > 0, {self.dice.pick(list(self.axes))} % {size}, {size - 1})"
        if self.dice.chance(40):
            guards.append(f"({data} >= {-size}) & ({data} < {size})")
            return data
        return f"{data} % {2 * size} - {size}"

    def _index(self, size, unused, plain):
        """Mostly along an axis of about that size that this read has not used yet."""
        dice = self.dice
        if not self.axes or (not unused and dice.chance(60)):
            position = dice.below(max(size, 1))
            return str(position), position, position
        near = sorted(unused or self.axes, key=lambda axis: abs(self.axes[axis] - size))
        axis = near[0] if dice.chance(85) else dice.pick(near)
        if axis in unused:
            unused.remove(axis)
        if plain or dice.chance(70 if self.axes[axis] == size else 20):
            return axis, 0, self.axes[axis] - 1
        return self._affine(axis)

    def _affine(self, axis):
        """An index expression of `axis` and perhaps another, with its least and greatest value."""
        dice, other = self.dice, self.dice.pick(list(self.axes)[::-1][:2])
        top, other_top = (max(self.axes[each] - 1, 0) for each in (axis, other))
        shift, n = dice.pick((1, -1, 2, 0, -2, 3)), dice.pick((2, 3, 4, 8))
        return dice.pick(
            [
                *[(f"{axis} + {shift}", shift, top + shift)] * 4,
                *[(f"{axis} + {other} - {n // 3}", -(n // 3), top + other_top - n // 3)] * 3,
                (f"{top} - {axis}", 0, top),
                (f"{axis} * {n} + {shift}", shift, top * n + shift),
                (f"{axis} * 2 + {other}", 0, top * 2 + other_top),
                (f"{axis} - {other}", -other_top, top),
                (f"({axis} + {shift}) // {n}", shift // n, (top + shift) // n),
                (f"({axis} + {shift}) % {n}", 0, n - 1),
                (f"({axis} + {other}) // {n} + {axis} % {n}", 0, (top + other_top) // n + n - 1),
                (f"{axis} * {other}", 0, top * other_top),
                (f"abs({axis} - {n})", 0, max(top - n, n)),
                (f"ts.where({axis} < {n}, {axis}, {other})", 0, max(top, other_top)),
            ]
        )
