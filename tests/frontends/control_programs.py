"""Random NumPy functions with loops, branches and writes, jitted and compared with NumPy.

python -m tests.frontends.control_programs --count 5000

All values are integers, so results must be equal. A function that writes into an array which may or
may not be another one is refused by design, and those are counted apart.
"""

import linecache
import random
import warnings
from unittest import mock

import numpy as np

import tensorsched as ts
from tensorsched.graph import parallel_loops
from tests import campaigns

HEAD = """def bump(row, amount):
    if amount > 0:
        row += amount
        return 1
    for q in range(len(row)):
        row[q] -= q
    return amount

def f(a, b, u, v, k, m):
    N = len(u)
    w, z, s, t, n = np.zeros(N, np.int64), u.copy(), u[0], np.int64(1), 2
"""
REFUSALS = "may share memory", "Take a .copy()"
MOST_DEPTH, USUAL_LINES = 3, 7


class Writer:
    """`a` and `b` are N by N. `k` has indices below N, and so have `m` and `n`."""

    def __init__(self, rng):
        self.rng, self.lines, self.made = rng, [], 0
        self.indices, self.vectors = [], ["u", "v", "w", "z"]
        self.loops, self.share_of_own_rows = 0, rng.choice((0, 0, 0, 0.95))

    def pick(self, *forms):
        """One of the forms, with a new choice for each field in it."""
        return self.rng.choice(forms).format_map(self)

    def __getitem__(self, field):
        return getattr(self, field)()

    def I(self):  # noqa: E743
        """An index from 0 to N - 1."""
        own = [*self.indices] * 4
        return self.pick(
            *own, "0", "3", "m", "n", "k[{J}]", "({J} + {J}) % N", "N - 1 - {J}", "{J} // 2"
        )

    def J(self):
        return self.rng.choice([*self.indices * 3, "1", "m", "n"])

    def P(self):
        """A position, which may count from the end."""
        return self.pick(
            "{I}", "{I}", "{I}", "{J} - 1", "-1 - {J}", "max({J} - 2, 0)", "min({J} + 1, N - 1)"
        )

    def M(self):
        return self.rng.choice("ab")

    def V(self):
        return self.rng.choice(self.vectors)

    def R(self):
        """A view of N elements."""
        return self.pick("{V}", "{V}", "{V}", "{M}[{P}]", "{M}[:, {P}]", "{V}[::-1]", "{M}.T[{I}]")

    def E(self):
        return self.pick("{V}[{P}]", "{V}[{P}]", "{M}[{P}, {P}]", "{M}[{I}][{I}]")

    def C(self):
        """A cut of any length."""
        return self.pick(
            ":{I}",
            "{I}:",
            "{J}:{J} + 3",
            "{I}:{I}",
            "{J} + 1:",
            "{J}::2",
            "{I}::-1",
            "-{J}:",
            ":-1",
        )

    def S(self):
        """A scalar."""
        cut = self.C()
        return self.pick(
            *("{E}", "{E}", "{E}", "s", "t", "{J}", "2", "{E} + {E}", "{E} * {J} - s", "{E} // 3"),
            *("{R}[{C}].sum()", f"{{R}}[{cut}] @ {{R}}[{cut}]", "{R}.max()", "{R}[{J}:].argmin()"),
            *("max({E}, t)", "({E} if {T} else t)", "u[u > {E}].sum()", "len(v[v < {E}])"),
            "sum({V}[q] * q for q in range({J}))",
        )

    def T(self):
        """A test."""
        return self.pick(
            *(
                "{E} > 0",
                "{E} < {E}",
                "{E} % 2",
                "{J} % 3 == 0",
                "{J} < {J}",
                "{J} != {J}",
                "s > t",
            ),
            *("2 < {J} <= 9", "{J} > 2 and {E} > 0", "{E} > 3 or not {J}", "({R} > 7).any()"),
        )

    def O(self):  # noqa: E743
        return self.rng.choice(("=", "=", "+=", "-=", "^="))

    def swap(self):
        """Under a branch, a later write to either would be refused."""
        is_in_a_branch = any(x.lstrip().startswith(("if", "el")) for x in self.lines[-3:])
        return (
            "t = s"
            if is_in_a_branch and self.rng.random() < 0.7
            else self.pick("w, z = z, w", "u, v = v, u")
        )

    def simple(self):
        """NumPy's `=` misses an overlap of vectors with different strides, so those add 0."""
        cut, other, at = self.C(), self.C(), self.J()
        if self.indices and self.rng.random() < self.share_of_own_rows:
            row, value = (
                f"a[{self.indices[0]}",
                self.pick("b[{I}]", "v * {J}", "b[:, {P}][::-1]", "a[{J}]"),
            )
            forms = f"{row}] {{O}} {value} + 0", f"{row}, {cut}] {{O}} ({value})[{cut}].cumsum()"
            return self.pick(
                *forms, f"{row}, {{P}}] {{O}} {row}, {cut}].sum() + np.sort({value})[{{J}}]"
            )
        return self.pick(
            *("{E} {O} {S}",) * 5,
            *(
                "s {O} {S} + t",
                "t = {E} - s",
                "s, t = t, s + 1",
                "n = (n * 5 + {J}) % N",
                "n = int({E}) % N",
            ),
            *(f"{{R}}[{cut}] {{O}} {{R}}[{cut}] * 2 + {{S}}",) * 2,
            *(
                f"{{R}}[{at}:] {{O}} {{R}}[:N - {at}] + 0",
                f"{{R}}[:{at}] {{O}} {{R}}[N - {at}:] + 0",
            ),
            f"{{M}}[{cut}, {other}] {{O}} np.outer({{R}}[{cut}], {{R}}[{other}])",
            f"{{M}}[{cut}, {other}] {{O}} {{M}}[{other}, {cut}].T",
            *(
                "{R}[{C}] {O} {S}",
                "{M}[{P}] {O} {R} + {R}",
                "{M}[:, {P}] {O} {R} + 0",
                "{V} += {R}",
            ),
            *("{V}[1:-1] = {R}[2:] + {R}[:-2]", "{V}[:] = {M} @ {R} % 11", "{V}[k] {O} {R} + 0"),
            *("np.add.at({V}, k, {S})", "{V}[{R} > 0] {O} {S}", "{E}, {E} = {E}, {E}"),
            *("z = z + {R}", "z = {R}.copy()", "z = np.roll(z, {J})", self.swap()),
            *("t += bump({R}, {E})", "w[:len(u[u > 0])] = u[u > 0]"),
        )

    def block(self, depth):
        vectors = [*self.vectors]
        for n in range(self.rng.randint(1, 3)):
            if not n or len(self.lines) < USUAL_LINES:
                self.statement(depth)
        self.vectors = vectors

    def line(self, depth, text):
        self.lines.append("    " * (depth + 1) + text)

    def statement(self, depth):
        kinds = ["simple"] * (2 + 3 * depth) + ["name"] + ["jump"] * bool(depth)
        kinds += (["loop"] * 3 * (self.loops < 2) + ["branch"] * 2) * (
            depth < MOST_DEPTH and len(self.lines) < USUAL_LINES
        )
        kind, self.made = self.rng.choice(kinds), self.made + 1
        if kind == "simple":
            self.line(depth, self.simple())
        elif kind == "name":
            self.line(
                depth, f"x{self.made} = " + self.pick("{R}", "{R} + 1", "np.ones(N, np.int64)")
            )
            self.vectors.append(f"x{self.made}")
        elif kind == "jump":
            self.line(depth, f"if {self.T()}:")
            jumps = ["break", "continue"] * 2 * bool(self.loops)
            self.line(depth + 1, self.rng.choice([*jumps, "return s + 1, t, n, w + 0, z + 0"]))
        elif kind == "branch":
            for head in ("if {T}:", "elif {T}:", "else:")[:: self.rng.choice((1, 2, 3, 3))]:
                self.line(depth, self.pick(head))
                self.block(depth + 1)
        else:
            self.loop(depth, f"i{self.made}")

    def loop(self, depth, index):
        if self.rng.random() < 0.2:
            self.line(depth, f"{index} = {self.J()} // 2")
            self.line(depth, f"while {index} < N - 2{self.pick('', ' and ({T})')}:")
            self.line(depth + 1, f"{index} += {self.rng.randint(1, 2)}")
        else:
            ranges = "N", "N", "1, N", "N - 1, -1, -1", "{I}", "{I}, N", "0, N, 3", "3", "{J}, {J}"
            self.line(depth, f"for {index} in range({self.pick(*ranges)}):")
        self.indices.append(index)
        self.loops += 1
        self.block(depth + 1)
        self.loops -= 1
        self.indices.pop()

    def source(self):
        self.loop(0, "i") if self.rng.random() < 0.5 else self.block(0)
        self.statement(0)
        return HEAD + "\n".join([*self.lines, "    return s, t, n, w + 0, z + 0\n"])


def arguments(seed, size):
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-9, 10, shape) for shape in ((size, size), (size, size), size, size)]
    return [*arrays, rng.integers(size, size=size), int(rng.integers(size))]


def check(seed):
    """Gives "agreed", "refused", or "invalid" if NumPy itself raises an error for every call."""
    rng, names, file = random.Random(seed), {"np": np}, f"<program {seed}>"
    source, size = Writer(rng).source(), rng.choice((18, 21, 32, 40))
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names)
    options = rng.choice(({}, {}, {}, {}, {"dynamic": True}, {"passes": {"fusion": False}}))
    jitted = ts.jit(names["f"], log=False, **options)
    # These loops are too small for threads to share them, unless each step seems to be slow.
    with mock.patch.object(parallel_loops, "_cycles", lambda *_: 15_000 if seed % 2 else 1):
        return compared(names["f"], jitted, seed, size, options, source)


def compared(function, jitted, seed, size, options, source):
    outcome = "invalid"
    for call in range(3):
        grown = 3 * call * bool(options.get("dynamic"))
        ours, theirs = (arguments((seed, call), size + grown) for _ in range(2))
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = function(*theirs)
            except (IndexError, ValueError, OverflowError):
                continue
            try:
                for pair in zip([*jitted(*ours), *ours], [*expected, *theirs], strict=True):
                    np.testing.assert_array_equal(*pair)
            except Exception as error:
                if isinstance(error, ts.ComputeError) and any(x in str(error) for x in REFUSALS):
                    return "refused"
                error.add_note(
                    f"seed {seed}, call {call}, N {size}, {options}\n{source[len(HEAD) :]}"
                )
                raise
        outcome = "agreed"
    return outcome


if __name__ == "__main__":
    campaigns.run(check, campaigns.parser_for(__doc__, 5000).parse_args())
