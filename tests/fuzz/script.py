"""A case is a Python script. It runs as it is written, so each line can build on those before."""

from dataclasses import dataclass

HEADER = """\
from contextlib import suppress
import tensorsched as ts
from tensorsched import ops
from tests.fuzz.check import check, random_array, sketch_point
"""


@dataclass(frozen=True)
class Declared:
    """A tensor of the script. Its finite elements are whole numbers, none larger than `bound`."""

    name: str
    shape: tuple
    dtype: str
    bound: int


class LineFailed(Exception):
    pass


class Script:
    def __init__(self, dice):
        self.dice = dice
        self.scale = 1  # how many times the usual work an operator may have
        self.lines = []
        self.names = {}
        self.tensors = []
        self.inputs = []
        exec(HEADER, self.names)

    def __str__(self):
        return HEADER + "".join(f"{line}\n" for line in self.lines)

    def run(self, line):
        self.lines.append(line)
        try:
            exec(line, self.names)
        except Exception as error:
            raise LineFailed from error

    def given(self, shape, dtype, bound=7, constant=20):
        """A new input or, in `constant` percent of cases, a constant."""
        number, shape = len(self.tensors), tuple(shape)
        made = Declared(f"X{number}", shape, dtype, bound)
        if self.dice.chance(constant):
            call = f"ts.constant(random_array({shape}, {dtype!r}, {bound}, {number})"
        else:
            call = f"ts.placeholder({shape}, {dtype!r}"
            self.inputs.append(made)
        self.run(f"{made.name} = {call}, name={made.name!r})")
        self.tensors.append(made)
        return made

    def declare(self, function, arguments, *bounds):
        """Call a function that gives one tensor for each of `bounds`. Returns the last."""
        names = [f"T{len(self.tensors) + n}" for n in range(len(bounds))]
        self.run(f"{', '.join(names)} = {function}({arguments}, name={names[0]!r})")
        for name, bound in zip(names, bounds, strict=True):
            tensor = self.names[name]
            self.tensors.append(Declared(name, tensor.shape, tensor.dtype, bound))
        return self.tensors[-1]

    def compute(self, axes, *values):
        """A stage over `axes`, which maps names to extents."""
        body = ", ".join(value.text for value in values)
        arguments = f"{tuple(axes.values())}, lambda {', '.join(axes)}: ({body})"
        return self.declare("ts.compute", arguments, *(value.bound for value in values))

    def reduce_axes(self, extents):
        axes = {f"k{len(self.lines)}_{n}": extent for n, extent in enumerate(extents)}
        for name, extent in axes.items():
            self.run(f"{name} = ts.reduce_axis({extent}, name={name!r})")
        return axes
