"""Random NumPy functions that write into arrays and their views, jitted and compared with NumPy.

python -m tests.frontends.write_programs --count 2000
"""

import random
import warnings

import numpy as np

import tensorsched as ts
from tests import campaigns

# Arrays are large enough for a write to a part of one to become an update.
SHAPES = ((20, 24), (24, 20), (6, 8, 10), (300,), (40, 9))
INDICES = 7


class Writer:
    """Writes a function line by line, and runs each line to see whether NumPy takes it."""

    def __init__(self, rng):
        self.rng, self.lines = rng, []
        shape, self.dtype = rng.choice(SHAPES), rng.choice(("int32", "int64", "int16"))
        self.shapes = {"a": shape, "b": shape, "c": rng.choice(SHAPES)}
        self.names = {"np": np, **self.arguments(0)}
        self.arrays = list(self.shapes)

    def arguments(self, seed, grown=0):
        rng = np.random.default_rng(seed)
        made = {
            name: rng.integers(-9, 9, [n + grown for n in shape]).astype(self.dtype)
            for name, shape in self.shapes.items()
        }
        return made | {"k": rng.integers(-3, 3, INDICES), "p": np.int64(rng.integers(-3, 3))}

    def key(self, name, kinds="ssssi"):
        rng, items = self.rng, []
        for _ in range(rng.randint(1, max(self.names[name].ndim, 1))):
            ends = rng.choice(("", "", 1, 2, -3)), rng.choice(("", "", -1, -2, 4))
            step = rng.choice(("", "", "", ":2", ":-1"))
            forms = {"s": f"{ends[0]}:{ends[1]}{step}", "i": str(rng.randint(-2, 2))}
            forms |= {"p": "p", "k": rng.choice(("k", "k", "k[::-1]", "[0, 2, 0, 1, 1, -1, 2]"))}
            items.append(forms[rng.choice(kinds)])
        return ", ".join(items)

    def operand(self, key):
        """Often the same part of an array, or one beside it."""
        rng, name = self.rng, self.rng.choice(self.arrays)
        shifted = key.replace("1:", ":-1", 1) if rng.random() < 0.5 else key.replace(":-1", "1:", 1)
        part = f"{name}[{rng.choice((key, key, shifted, self.key(name, 'sssip')))}]"
        forms = ("{}", "{}", "{} * 3 - 1", "{}[::-1]", "{}.T", "{}.max()", "{}[0]", "5")
        return rng.choice((*forms, "{}.sum(0, dtype=a.dtype)")).format(part)

    def statement(self):
        rng, name, new = self.rng, self.rng.choice(self.arrays), f"v{len(self.lines)}"
        key = self.key(name, rng.choice(("ssssi", "sssiii", "sspi", "sskkpi")))
        other, operator = rng.choice(self.arrays), rng.choice(("=", "=", "=", "+=", "*=", "^="))
        mask = f"{rng.choice((name, other))} {rng.choice(('<', '>'))} {rng.randint(-3, 3)}"
        ufunc = rng.choice(("add", "maximum", "subtract"))
        return rng.choice(
            (
                *[f"{name}[{key}] {operator} {self.operand(key)}"] * 8,
                f"{name} {rng.choice(('+=', '-='))} {rng.choice((other, '2', self.operand(':')))}",
                f"np.{ufunc}.at({name}, k, {self.operand('k')})",
                f"{name}[{mask}] {operator} {rng.choice(('3', f'{other}[{mask}] + 1'))}",
                f"{name}[({mask})[:, 0]] {operator} {other}[1]",
                f"{name}[0], {name}[p] = {name}[p].copy(), {name}[0].copy()",
                *[f"{new} = {name}[{key}]", f"{new} = {name}[{key}].copy()"] * 2,
                *(f"{new} = {name}.T", f"{new} = {name}.copy()", f"{new} = {name} + {other}"),
                f"{new} = np.zeros_like({name})",
            )
        )

    def add_line(self):
        for _ in range(30):
            line = self.statement()
            try:
                exec(line, self.names)
            except (ValueError, IndexError, TypeError, SyntaxError):
                continue
            self.lines.append(line)
            made = line.split()[0]
            if isinstance(self.names.get(made), np.ndarray) and made not in self.arrays:
                self.arrays.append(made)
            return

    def source(self):
        for _ in range(self.rng.randint(1, 7)):
            self.add_line()
        results = [name for name in self.arrays if self.rng.random() < 0.4]
        body = [*self.lines, f"return [{', '.join(results)}]"]
        return "def f(a, b, c, k, p):\n" + "".join(f"    {line}\n" for line in body)


def check(seed):
    rng = random.Random(seed)
    writer, names = Writer(rng), {"np": np}
    exec(source := writer.source(), names)
    usual = ({}, {}, {}, {"dynamic": True}, {"dynamic": True}, {"passes": {"fusion": False}})
    options = rng.choice((*usual * 2, {"target": "cuda-sim"}))
    jitted = ts.jit(names["f"], log=False, **options)
    for call in range(2):
        grown = 3 * call * bool(options.get("dynamic"))
        ours, theirs = (writer.arguments((seed, call), grown) for _ in range(2))
        if call and rng.random() < 0.3:
            ours["a"] = np.asfortranarray(ours["a"])
        try:
            expected = names["f"](**theirs)
        except (IndexError, ValueError):  # These indices or shapes do not suit the function.
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                found = jitted(*ours.values())
            pairs = zip([*found, *ours.values()], [*expected, *theirs.values()], strict=True)
            for result, right in pairs:
                np.testing.assert_array_equal(result, right, strict=True)
        except Exception as error:
            error.add_note(f"seed {seed}, call {call}, {writer.shapes}, {options}\n{source}")
            raise


if __name__ == "__main__":
    campaigns.run(check, campaigns.parser_for(__doc__, 2000).parse_args())
