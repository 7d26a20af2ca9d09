"""Gradients of random nested loops, branches and writes, against finite differences of NumPy.

python -m tests.transforms.control_programs --count 500

These are the programs of `tests/frontends/control_programs.py`, rewritten to work on floats.
"""

import linecache
import random
import re
import warnings
from unittest import mock

import numpy as np

import tensorsched as ts
from tensorsched.graph import parallel_loops
from tests import campaigns
from tests.frontends.control_programs import REFUSALS, Writer
from tests.transforms import programs

SIZE = 18  # Shorter loops are unrolled.
FOR_FLOATS = {
    "int64": "float64",
    r"\] // 3": "] / 3",
    r"\] % 2|\] > 3": "] > 0.3",
    "> 7": "> 0.9",
    "% 11": "/ 11",
    r"\^= (.*)": r"*= np.cos(\1)",
}
# The indices come as floats too, halfway between whole numbers, and get a gradient of 0.
LOSS = """
def loss(a, b, u, v, k):
    given = a.copy(), b.copy(), u.copy(), v.copy()
    results = f(*given, k.astype("int64"), int(k[0]))
    return sum([np.arcsinh(x + 0.3).sum() for x in (*results, *given)])
"""
SKIPPED = "skipped, for a kink or an error in NumPy, or refused by design"


def check(seed):
    source, names, file = Writer(random.Random(seed)).source(), {"np": np}, f"<program {seed}>"
    for old, new in FOR_FLOATS.items():
        source = re.sub(old, new, source)
    linecache.cache[file] = len(source + LOSS), None, (source + LOSS).splitlines(True), file
    exec(compile(source + LOSS, file, "exec"), names)
    rng, mode = np.random.default_rng(seed), programs.MODES[seed % len(programs.MODES)]
    arguments = [rng.uniform(-1, 1, x) for x in ((SIZE, SIZE), (SIZE, SIZE), SIZE, SIZE)]
    arguments.append(rng.integers(SIZE, size=SIZE) + 0.5)
    # Threads share such small loops only if each step seems to be slow.
    cycles = mock.patch.object(parallel_loops, "_cycles", lambda *_: 15_000 if seed % 3 else 1)
    with cycles, warnings.catch_warnings(action="ignore"):
        try:
            names["loss"](*arguments)
        except (IndexError, ValueError, OverflowError):
            return SKIPPED
        try:
            programs.compare(names["loss"], arguments, mode, rng, is_compiled=True)
        except programs.Kinked:
            return SKIPPED
        except Exception as error:
            if isinstance(error, ts.ComputeError) and any(x in str(error) for x in REFUSALS):
                return SKIPPED
            error.add_note(f"seed {seed}, {mode}:\n{source[source.index('def f') :]}")
            raise
    return "agreed"


if __name__ == "__main__":
    campaigns.run(check, campaigns.parser_for(__doc__, 500).parse_args(), uncounted=SKIPPED)
