"""Random programs, whose compiled gradients must agree with finite differences of plain NumPy.

python -m tests.transforms.programs --first 0 --count 3000

All is in float64. A program is compared along random directions, in which any wrong element shows.
Some run with sizes, under `vmap`, or differentiated twice. One whose differences do not converge
has a jump or a kink at its arguments. It is counted apart, and the next seed takes its place.
"""

import linecache
import random
import re
import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tensorsched as ts
from tensorsched.graph.ir import Graph
from tests import campaigns
from tests.transforms import pieces

SIZES = [1, 2, 3, 4, 5, 7, 9, 17]
MODES = ["plain"] * 5 + ["sizes", "sizes", "vmap of grad", "grad of vmap", "twice"]
LOOPING = (
    "stepped|recurrent|leapfrog|swept|branche|shrunk|searched|reduceat|> 0.1]"  # These take long.
)

# In a template, x, y and z are earlier values, and what stands in braces is drawn by `Writer`.
TEMPLATES = """
x.T | np.transpose(x, {order}) | x.reshape({reshaped}) | x.ravel() | x[..., None] | x[{slices}]
x[{slices}] | np.flip(x, {axis}) | np.roll(x, {small}, {axis}) | np.broadcast_to(x, (3, *x.shape))
np.diagonal(x, {small}) | np.tile(x, 2) | np.tril(x, {small}) | np.concatenate([x, y], {axis})
np.stack([x, y], {axis}) | np.repeat(x, 2, {axis}) | np.pad(x, {width}, mode={mode}) | np.diag(x)
x[{picks}] | x[..., {picks}] | sliding_window_view(x, 2, axis={axis}) | np.kron(x, y)
np.maximum(x, y) | np.minimum(x, 0.3) | np.abs(x) | np.clip(x, -0.4, 0.6) | np.fmax(x, y)
x.max({reduced}) | x.min({reduced}) | np.where(x > 0.1, y, z) | np.floor(x + 0.37) * y | x % 0.7
np.where(x > 0.1, np.log(x), y) | np.where(x < 0.2, y, np.sqrt(x - 0.1)[..., ::1] * y)
np.take_along_axis(y, x.argmax(-1, keepdims=True), -1) | np.copysign(x, y - 0.125) | np.sign(x) * y
np.sort(x, {axis}) | np.median(x, {axis}) | np.quantile(x, 0.3, {axis}) | x[x > 0.1].sum() * y
x + y | x - y | x * y | x * y | 2 - x | x * {constant} | x / (np.abs(y) + 1.5) | x ** 2 | x ** 3
(x * x + 0.5) ** np.tanh(y) | np.tanh(x) | np.exp(-x * x) | np.log1p(x * x) | np.expm1(np.sin(x))
np.sqrt(x * x + 0.5) | np.sin(x) + np.cos(y) | np.logaddexp(x, y) | np.sinh(x) | np.cosh(x)
np.arctan(x) | np.arctan2(x, y + 3) | np.arcsin(np.tanh(x) / 2) | np.arcsinh(x) | np.hypot(x, y + 9)
np.log2(x * x + 1) | np.cbrt(x * x + 1) | np.sinc(x) | np.tan(np.sin(x)) | np.diff(x, axis={axis})
x.sum({reduced}) | x.mean({reduced}) | x.var({reduced}) | np.tanh(x).prod({reduced})
np.cumsum(x, {axis}) | np.cumprod(np.cos(x), {axis}) | np.maximum.accumulate(x, {axis})
np.logaddexp.reduce(x, {axis}) | np.linalg.norm(x + 3) | np.convolve(x.ravel(), y.ravel()[:4])
x @ y | x @ y.T | x @ x.mT | x @ {weights} | np.outer(x, y) | np.trace(x) | softmax(x, {axis})
np.einsum("...ij,...kj->...ik", x, y) | softmax(x @ x.mT, -1) @ x | log_sum_exp(x, {axis})
x - log_sum_exp(x, {axis}) | x - x.max({axis}, keepdims=True) | np.interp(x, [-1, 0.2, 1], [1, 0, 2])
np.einsum("...ik,k->...i", sliding_window_view(x, 3, axis=-1)[..., ::{stride}, :], y.ravel()[:3])
op("conv", x[None], y[:, None] * x[:, :1, :1], stride={stride}, padding={width}, dilation={stride})
op("conv", x, y, stride={stride}, padding={width}) | op("conv", x, x[0, :, None, :2], groups=x.shape[1])
op("conv_transpose", x, y.swapaxes(0, 1), stride={stride}, dilation={stride})
op("max_pool", x, kernel_size=2, stride={stride}) | op("avg_pool", x, kernel_size=3, stride={stride}, padding=1)
op("softmax", x, dim={axis}) | op("log_softmax", x) | op("layer_norm", x, normalized_shape=x.shape[-1])
op("attention", x, y, y, is_causal={flag}) | op("gelu", x) | op("gelu", x, approximate="tanh")
op("silu", x) | op("sigmoid", x) | op("relu", x) | op("leaky_relu", x) | triangular(x)
indexed({seed}, x, y) | indexed({seed}, x, y) | indexed({seed}, x, y) | indexed({seed}, x, y)
indexed({seed}, x, y) | indexed({seed}, x, y) | indexed({seed}, x, y) | indexed({seed}, x, y)
stepped(x, y, 20) | recurrent(x, y) | leapfrog(x, y) | swept(x) | branched(x, y)
np.add.reduceat(x, [0, 1], {axis}) | np.maximum.reduceat(x, [0, 2, 1]) | branches_in_a_loop(x, y) | shrunk(x, y) | searched(x)
r = x.copy(); r[{slices}] = y.mean() | r = x.copy(); r[{slices}] *= r.sum() | r = x.copy(); r += y
r = x.copy(); r[1:] = r[:-1] * y[0] | r = x.copy(); r[{picks}] = y[0] | r = x.copy(); r[x > 0.1] = 1
r = x.copy(); np.add.at(r, {picks}, y[-1]) | r = x.copy(); view = r[::2]; r *= y; r = view
"""  # noqa: E501
TEMPLATES = [each for line in TEMPLATES.strip().splitlines() for each in line.split(" | ")]


class Kinked(Exception):
    """Finite differences say nothing about this program."""


class Writer:
    """Writes a line at a time, and keeps those that NumPy can run and that stay well-behaved."""

    def __init__(self, seed):
        self.dice, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.scope = {
            **vars(pieces),
            "__name__": __name__,
            "sliding_window_view": sliding_window_view,
        }
        self.values, self.lines = {}, []

    def constant(self, shape):
        self.scope[name := f"c{len(self.scope)}"] = self.rng.uniform(-1, 1, shape)
        return name

    def drawn(self, what, x):
        dice, shape = self.dice, np.shape(x) or (1,)
        axis = dice.randrange(-len(shape), len(shape))
        axes = dice.choice([None, axis, tuple(dice.sample(range(len(shape)), len(shape) // 2))])
        cuts = [":", ":", "1:", ":-1", "::2", "::-1", "1::3", "0", "-1", "None", "5:1:-2"]
        factor = dice.choice([n for n in range(1, 20) if np.size(x) % n == 0])
        return {
            "axis": lambda: axis,
            "reduced": lambda: f"axis={axes}, keepdims={dice.random() < 0.5}",
            "order": lambda: dice.sample(range(len(shape)), len(shape)),
            "reshaped": lambda: dice.choice([(-1, factor), (factor, 1, -1), (-1, shape[-1])]),
            "slices": lambda: ", ".join(dice.choices(cuts, k=dice.randint(1, len(shape)))),
            "picks": lambda: self.rng.integers(-1, 2, dice.choice([3, (2, 2)])).tolist(),
            "small": lambda: dice.randint(-2, 2),
            "width": lambda: dice.randint(0, 2),
            "stride": lambda: dice.randint(1, 3),
            "flag": lambda: dice.random() < 0.5,
            "seed": lambda: dice.randrange(10**6),
            "mode": lambda: repr(dice.choice(["constant", "edge", "reflect", "wrap"])),
            "constant": lambda: self.constant(shape[dice.randint(0, len(shape)) :]),
            "weights": lambda: self.constant((shape[-1], 5)),
        }[what]()

    def add_line(self):
        template, pool = self.dice.choice(TEMPLATES), list(self.values)
        if re.search(LOOPING, template) and self.dice.random() < 0.6:
            return
        name, x = f"v{len(pool)}", self.dice.choice(pool[-2:])
        names = {"r": name, "x": x, "y": self.dice.choice(pool), "z": self.dice.choice(pool)}
        line = re.sub(
            r"\{(\w+)\}|(?<![\w\"])[xyzr]\b",
            lambda m: str(self.drawn(m[1], self.values[x])) if m[1] else names[m[0]],
            template if template.startswith("r = ") else f"r = {template}",
        )
        scope = self.scope | self.values
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(line, scope)
        except (ValueError, TypeError, IndexError, AttributeError, ts.ComputeError):
            return
        value = scope[name]
        if 0 < value.size < 3000 and value.ndim <= 5 and np.abs(value).max() < 50:
            self.values[name] = value
            self.lines.append(line)


def program(seed):
    """The source of a scalar function, that function, and its arguments."""
    writer = Writer(seed)
    dice = writer.dice
    sizes = dice.choices(SIZES, k=3)
    for n in range(dice.randint(1, 3)):
        shape = dice.choice([sizes, sizes, sizes[1:], sizes[1:], sizes[2:], sizes[:0:-1], []])
        writer.values[f"a{n}"] = np.asarray(writer.rng.uniform(-1, 1, shape))
    arguments, length = dict(writer.values), dice.randint(2, 5)
    while len(writer.lines) < length:
        writer.add_line()
    read = "\n".join(line.partition(" = ")[2] for line in writer.lines)
    ends = [name for name in writer.values if name not in read and name not in arguments]
    ends = ends or [[*writer.values][-1]]
    loss = " + ".join(f"np.sum(np.sin({name} + 0.5))" for name in ends)
    source = "\n    ".join([f"def f({', '.join(arguments)}):", *writer.lines, f"return {loss}"])
    # Python's loops and branches become native only in a function whose source can be read.
    file = f"<program {seed}>"
    linecache.cache[file] = len(source), None, f"{source}\n".splitlines(keepends=True), file
    exec(compile(source, file, "exec"), writer.scope)
    return source, writer.scope["f"], [*arguments.values()]


def slope(function, arguments, direction):
    """By central differences with two steps, which must agree with each other."""

    def at(step):
        with warnings.catch_warnings(action="ignore"):
            moved = (np.asarray(x + step * d) for x, d in zip(arguments, direction, strict=True))
            return function(*moved)

    ends = {step: (at(-step), at(step)) for step in (1e-6, 3e-6)}
    fine, coarse = ((after - before) / (2 * step) for step, (before, after) in ends.items())
    bend = abs(sum(ends[1e-6]) - 2 * at(0.0)) / 1e-6
    if not (abs(fine - coarse) < 1e-6 * (1 + abs(fine)) and bend < 1e-2 * (1 + abs(fine))):
        raise Kinked
    return fine


def dot(first, second):
    return sum(np.sum(a * b) for a, b in zip(first, second, strict=True))


def runner(function, has_sizes, is_compiled):
    """The jitted function, or else its graph under the reference evaluator if it has no regions."""
    jitted = ts.jit(function, log=False, dynamic=has_sizes)

    def run(*arguments):
        graph = jitted._entry(jitted._signature(arguments, {}, [])).compiled._graph
        if is_compiled or not isinstance(graph, Graph):
            return jitted(*arguments)
        return ts.evaluate(*([*map(ts.Tensor, x)] for x in (graph.inputs, graph.outputs)))(
            *arguments
        )

    return run


def compare(function, arguments, mode, rng, is_compiled):
    def direction():
        return [rng.uniform(-1, 1, each.shape) for each in arguments]

    every, options = tuple(range(len(arguments))), (mode == "sizes", is_compiled)
    gradient, points = ts.grad(function, every), [arguments]
    if "vmap" in mode:
        points.append(
            [np.asarray(x * 0.9 + d / 9) for x, d in zip(arguments, direction(), strict=True)]
        )
    checks = [
        (n, d, slope(function, x, d))
        for n, x in enumerate(points)
        for d in (direction(), direction())
    ]
    if "vmap" in mode:
        summed = ts.grad(lambda *x: ts.vmap(function)(*x).sum(), every)
        batched = runner(ts.vmap(gradient) if mode == "vmap of grad" else summed, *options)
        found = [*zip(*batched(*map(np.stack, zip(*points, strict=True))), strict=True)]
    else:
        found = [(compiled := runner(gradient, *options))(*arguments)]
    if mode == "twice":  # The first derivative is checked too, so its differences are a reference.
        along, across = direction(), direction()
        checks.append((1, across, slope(lambda *x: dot(compiled(*x), along), arguments, across)))
        second = ts.grad(lambda *x: dot(gradient(*x), along), every)
        found.append(runner(second, *options)(*arguments))
    for n, d, wanted in checks:
        assert [(x.shape, x.dtype) for x in found[n]] == [(x.shape, x.dtype) for x in arguments]
        np.testing.assert_allclose(dot(found[n], d), wanted, rtol=1e-5, atol=1e-5)


def check(seed, is_compiled=True):
    source, function, arguments = program(seed)
    mode = MODES[seed % len(MODES)]
    try:
        with warnings.catch_warnings(action="ignore"):  # of functions that need fixed shapes
            compare(function, arguments, mode, np.random.default_rng(seed), is_compiled)
    except Exception as error:
        error.add_note(f"seed {seed}, {mode}, on {[x.shape for x in arguments]}:\n{source}")
        raise


def main():
    parser = campaigns.parser_for(__doc__, 3000)
    parser.add_argument(
        "--compile",
        type=int,
        default=1,
        metavar="N",
        help="of the programs with no loop or branch, compile one in N and evaluate the others",
    )
    options, kinked = parser.parse_args(), "had a kink"

    def outcome(seed):
        try:
            return check(seed, seed // len(MODES) % options.compile == 0)
        except Kinked:
            return kinked

    campaigns.run(outcome, options, uncounted=kinked)


if __name__ == "__main__":
    main()
