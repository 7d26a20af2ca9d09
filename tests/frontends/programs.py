"""Random NumPy programs, which must give NumPy's answers when they are jitted.

python -m tests.frontends.programs --first 0 --count 5000
"""

import random
import re
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tensorsched as ts
from tensorsched.graph.passes import PASSES
from tests import campaigns

SWITCHABLE = [name for name in PASSES if name != "mixed_precision"]
TYPES = ["float32"] * 8 + [
    "float64",
    "float64",
    "float16",
    "int32",
    "int64",
    "int8",
    "uint8",
    "bool",
]
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33]
LARGEST_VALUE, LARGEST_SIZE = 300, 20_000

# In a template, x, y and z are earlier values, and what stands in braces is drawn by `Writer`.
# These give the same bits wherever their operands do.
MOVES = """
x.T | np.transpose(x, {order}) | np.swapaxes(x, {axis}, {axis}) | np.moveaxis(x, {axis}, 0)
x.reshape({reshaped}) | x.reshape({reshaped}) | x.ravel() | np.squeeze(x) | x[..., None]
x[{slices}] | x[{slices}] | x[{slices}] | np.flip(x, {axis}) | np.roll(x, {small}, {axis})
np.broadcast_to(x, (3, *x.shape)) | np.diagonal(x, {small}) | np.tile(x, 2) | np.tril(x, {small})
np.concatenate([x, y], {axis}) | np.concatenate([x, x[{slices}], x], None)
np.stack([x, y], {axis})
np.repeat(x, 2, {axis}) | np.pad(x, 1, mode={mode}) | np.array_split(x, 2, {axis})[1]
x[{picks}] | x[..., {picks}] | x[{picks}, ..., 0] | np.take(x, {picks}, 0) | x[0, None, {picks}]
np.maximum(x, y) | np.minimum(x, {number}) | np.abs(x) | -x | -(-x) | np.clip(x, 0, 2)
x.max({reduced}) | x.min({reduced}) | x * 1 | x - 0 | x / 4 | np.zeros_like(x) + y
np.fmax(x, y) | np.maximum(x, {constant}) | sliding_window_view(x, 2, axis={axis})
"""
# These jump, so they take only operands whose bits are certain.
STEPS = """
x > y | x <= {number} | x == y | np.where(x > 0, y, z) | np.where(x, y, {number}) | np.sign(x)
np.floor(x) | np.ceil(x) | np.rint(x) | np.abs(x).astype({dtype}) | x // 3 | x % 3
x // (y * y + 1)
x.argmax({axis}) | x.argmin() | x.any({reduced}) | x.all({reduced}) | np.logical_xor(x, y)
x & y | x ^ 5 | ~x | x << 2 | x >> 1 | np.count_nonzero(x, {axis}) | np.copysign(x, y - 0.125)
x[np.abs(y).astype("int64") % len(x)] | np.take_along_axis(x, x.argmax(-1, keepdims=True), -1)
"""
# These round.
SMOOTH = """
x + y | x - y | x * y | x + y | x * {number} | {number} - x | x + {constant} | x * {constant}
x / (np.abs(y) + 1.5) | x ** 2 | x ** 3 | np.square(x) | np.tanh(x) | np.exp(-np.abs(x) * 0.5)
np.log(np.abs(x) + 1.5) | np.sqrt(np.abs(x) + 0.5) | np.sin(x) + np.cos(y) | np.logaddexp(x, y)
np.sinh(np.tanh(x)) | np.cosh(np.sin(x)) | np.log2(x * x + 1.5) | np.diff(x, axis={axis})
x.sum({reduced}) | x.mean({reduced}) | x.var({reduced}) | np.tanh(x).prod({reduced})
x.sum({same}) + (x * x).sum({same}) | x - x.mean({axis}, keepdims=True) | np.cumsum(x, {axis})
x @ y | x @ y.T | x @ x.mT | x @ {weights} | np.dot(x, y) | np.outer(x, y) | np.trace(x)
np.einsum("...ij,...kj->...ik", x, y) | np.tensordot(x, x, ([0], [0]))
np.linalg.norm(x * 0.5 + 0.1)
softmax(x * 0.25, {axis}) | np.tanh(x @ x.mT) + x @ x.mT | sum_and_difference(x * 1.0, x * 0.5)[1]
(x @ {weights} - {columns}) * {columns} | x + np.exp(constant({constant}, x) / 4) * 2
softmax(x @ x.mT * 0.125, -1) @ x
np.maximum(conv(x, {filters}) * {channels} + {channels}, 0) | conv(conv(x, {filters}), {mixers})
"""
# These change a copy, r.
WRITES = """
r[{slices}] = {number} | r[{slices}] *= 2 | r += y | r[::-1] = x | r.T[0] = 1 | r[1:] = r[:-1]
r[x > 0] = 1 | np.multiply(r, y, out=r) | view = r[::2]; r -= 1; r = view
"""


def _listed(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" | ")]


KINDS = {"move": MOVES, "step": STEPS, "smooth": SMOOTH, "write": WRITES}
TEMPLATES = [(kind, each) for kind, text in KINDS.items() for each in _listed(text)]


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def constant(array, like):
    return ts.constant(array) if isinstance(like, ts.Tensor) else array


def sum_and_difference(a, b):
    if isinstance(a, ts.Tensor):
        return ts.compute(a.shape, lambda *i: (a[i] + b[i], a[i] - b[i]))
    return a + b, a - b


def conv(x, weights):
    """Over the last two of three axes."""
    if isinstance(x, ts.Tensor):
        return ts.ops.conv(x[None], ts.constant(weights), padding=weights.shape[-1] // 2)[0]
    margin = weights.shape[-1] // 2
    padded = np.pad(x, [(0, 0), (margin, margin), (margin, margin)])
    if len(x) != weights.shape[1]:
        raise ValueError("the channels differ")
    return np.einsum(
        "chwij,ocij->ohw", sliding_window_view(padded, weights.shape[2:], (1, 2)), weights
    )


@dataclass
class Program:
    source: str
    function: object
    arguments: list
    tolerance: float
    templates: set


class Writer:
    """Writes a line at a time, and keeps those that NumPy can run and that stay well-behaved."""

    def __init__(self, seed):
        self.dice, self.rng = random.Random(seed), np.random.default_rng(seed)
        helpers = softmax, constant, conv, sum_and_difference, sliding_window_view
        self.scope = {"np": np, **{each.__name__: each for each in helpers}}
        self.values, self.certain, self.lines, self.templates = {}, set(), [], set()
        self.largest, self.precision = 1.0, 1e-12

    def array(self, shape, dtype):
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        whole = self.rng.integers(0 if dtype == "uint8" else -8, 9, shape)
        return np.asarray(whole / 4 if "float" in dtype else whole).astype(dtype)

    def constant(self, shape, dtype="float32"):
        name = f"c{len(self.scope)}"
        self.scope[name] = self.array(shape, dtype)
        return name

    def drawn(self, what, x):
        dice, shape = self.dice, np.shape(x) or (1,)
        axis = dice.randrange(-len(shape), len(shape))
        axes = dice.choice(
            [None, axis, axis, tuple(dice.sample(range(len(shape)), len(shape) // 2))]
        )
        cuts = [":", ":", "1:", ":-1", "::2", "::-1", "1::3", "0", "-1", "None", "5:1:-2", "2:2"]
        factor = dice.choice([n for n in range(1, 20) if np.size(x) % n == 0])
        return {
            "axis": lambda: axis,
            "same": lambda: "-1",
            "reduced": lambda: f"axis={axes}, keepdims={dice.random() < 0.5}",
            "order": lambda: dice.sample(range(len(shape)), len(shape)),
            "reshaped": lambda: dice.choice([(-1, factor), (factor, 1, -1), (-1, shape[-1])]),
            "slices": lambda: ", ".join(dice.choices(cuts, k=dice.randint(1, len(shape)))),
            "picks": lambda: self.rng.integers(-1, 2, dice.choice([3, (2, 2)])).tolist(),
            "small": lambda: dice.randint(-2, 2),
            "number": lambda: dice.choice([0, 1, 2, 0.5, 1.5, "np.float32(0.25)", "np.int8(3)"]),
            "mode": lambda: repr(dice.choice(["constant", "edge", "reflect", "wrap"])),
            "dtype": lambda: repr(dice.choice([t for t in TYPES if "8" not in t])),
            "constant": lambda: self.constant(shape[dice.randint(0, len(shape)) :]),
            "weights": lambda: self.constant((shape[-1], 5)),
            "columns": lambda: self.constant(5),
            "filters": lambda: self.constant((4, shape[0], 3, 3)) + " / 8",
            "mixers": lambda: self.constant((3, 4, 1, 1)),
            "channels": lambda: self.constant((4, 1, 1)),
        }[what]()

    def add_line(self):
        kind, template = self.dice.choice(TEMPLATES)
        pool = [name for name in self.values if kind != "step" or name in self.certain]
        recent = self.dice.choice(pool[-2:])
        chosen = {"x": recent, "y": self.dice.choice(pool), "z": self.dice.choice(pool)}
        if "x > 0" in template and recent not in self.certain:
            return
        name, used = f"v{len(self.values)}", set()

        def filled(match):
            if match[1]:
                return str(self.drawn(match[1], self.values[recent]))
            used.add(chosen.get(match[0], recent))
            return chosen.get(match[0], name)

        text = f"r = x.copy(); {template}" if kind == "write" else f"r = {template}"
        line = re.sub(r"\{(\w+)\}|(?<![\w\"])[xyzr]\b", filled, text)
        scope = self.scope | self.values
        try:
            with warnings.catch_warnings(action="error"):
                exec(line, scope)
        except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, Warning):
            return
        value = scope[name]
        is_float = value.dtype.kind == "f"
        largest = float(np.abs(value).max(initial=0)) if is_float else 0
        if value.size > LARGEST_SIZE or value.ndim > 5 or not largest < LARGEST_VALUE:
            return
        if not is_float and not used <= self.certain:
            return
        self.values[name], self.largest = value, max(self.largest, largest)
        self.lines.append(line)
        self.templates.add(template)
        if used <= self.certain and (kind in ("move", "step") or not is_float):
            self.certain.add(name)
        constants = [self.scope[x] for x in re.findall(r"\bc\d+", line)]
        for each in value, *constants, *(self.values[x] for x in used):
            if each.dtype.kind == "f":
                self.precision = max(self.precision, float(np.finfo(each.dtype).eps))


def program(seed):
    writer = Writer(seed)
    dice = writer.dice
    sizes = dice.choices(SIZES, k=3)
    for n in range(dice.randint(1, 3)):
        shape = dice.choice([sizes, sizes, sizes[1:], sizes[1:], sizes[2:], sizes[:0:-1], []])
        writer.values[f"a{n}"] = writer.array(shape, dice.choice(TYPES))
    arguments = dict(writer.values)
    writer.certain.update(arguments)
    for _ in range(length := dice.randint(2, 8)):
        for _ in range(20):
            if len(writer.lines) < length:
                writer.add_line()
    names = list(writer.values)
    results = {names[-1]: None, **dict.fromkeys(dice.sample(names, min(2, len(names) - 1)))}
    lines = [f"def f({', '.join(arguments)}):", *writer.lines, f"return [{', '.join(results)}]"]
    source = "\n    ".join(lines)
    exec(source, writer.scope)
    tolerance = writer.largest * min(writer.precision * 300, 0.05)
    return Program(source, writer.scope["f"], [*arguments.values()], tolerance, writer.templates)


def assert_agree(results, case):
    for found, wanted in zip(results, case.function(*case.arguments), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        slack = case.tolerance if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(found, wanted, rtol=0, atol=slack)


def check(seed, **options):
    """With all passes on, and with one off."""
    case = program(seed)
    for passes in {}, {random.Random(seed).choice(SWITCHABLE): False}:
        try:
            jitted = ts.jit(case.function, passes=passes, log=False, **options)
            assert_agree(jitted(*case.arguments), case)
        except Exception as error:
            given = ", ".join(f"{each.dtype}{list(each.shape)}" for each in case.arguments)
            error.add_note(f"seed {seed}, passes={passes}, on {given}:\n{case.source}")
            raise


if __name__ == "__main__":
    campaigns.run(check, campaigns.parser_for(__doc__, 5000).parse_args())
