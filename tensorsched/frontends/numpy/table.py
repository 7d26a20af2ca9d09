"""Writes the table of traced functions in docs/jit.md."""

from tensorsched.frontends.numpy.formulas import SUPPORTED
from tensorsched.frontends.numpy.functions import KINDS
from tensorsched.frontends.numpy.indexing import COMBINERS
from tensorsched.frontends.numpy.reductions import FOLDS

_OF_SCIPY = {"erf", "expit"}


def text() -> str:
    rows = {
        "Ufuncs": SUPPORTED - _OF_SCIPY,
        "SciPy's ufuncs": _OF_SCIPY,
        "Ufuncs with `reduce`, `reduceat` and `accumulate`": {each.__name__ for each in FOLDS},
        "Ufuncs with `at`": {each.__name__ for each in COMBINERS},
        **{kind: set(table) for kind, table in KINDS.items()},
    }
    lines = [f"| {kind} | `{' '.join(sorted(names))}` |\n" for kind, names in rows.items()]
    return "| Kind | Functions |\n|---|---|\n" + "".join(lines)


if __name__ == "__main__":
    print(text(), end="")
