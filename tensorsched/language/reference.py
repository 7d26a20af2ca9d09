"""The reference: a computation carried out by NumPy, with no schedule and no LLVM."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorsched.ir.expr import Buffer, Read
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import reads_in
from tensorsched.language.arguments import input_arrays, output_targets
from tensorsched.language.definition import Array, Computation, Definition
from tensorsched.language.elementwise import Values
from tensorsched.language.interpret import Interpreter, held_inside
from tensorsched.language.ranges import is_unbounded
from tensorsched.language.resizing import for_arguments
from tensorsched.language.stages import Grid, block_shape, blocks, compute_stage
from tensorsched.language.tensor import Tensor, computation_of

# Evaluating scattered elements costs about this many times more for each than evaluating a block.
_SCATTERED_COST = 4


def evaluate(
    inputs: Tensor | Sequence[Tensor], outputs: Tensor | Sequence[Tensor]
) -> Callable[..., Any]:
    """A function that is called like the built kernel, and computes with NumPy alone."""
    declared, several = computation_of(inputs, outputs), not isinstance(outputs, Tensor)

    def reference(*arrays: object, out: object = None) -> Any:
        computation = for_arguments(declared, arrays)
        targets = None if out is None else output_targets(computation.outputs, out)
        results = _run(computation, arrays, dict.fromkeys(computation.definitions))
        if targets:
            for target, result in zip(targets, results, strict=True):
                target[...] = result
            results = targets
        return tuple(results) if several else results[0]

    return reference


def sample(
    computation: Computation, arrays: Sequence[object], count: int, rng: np.random.Generator
) -> list[tuple[Values, Values]]:
    """Flat indices and values of about `count` elements of each output, its edges among them.

    Computes little more than those elements need.
    """
    picks = {output: _pick(output.shape, count, rng) for output in computation.outputs}
    return list(zip(picks.values(), values_at(computation, arrays, picks), strict=True))


def values_at(
    computation: Computation, arrays: Sequence[object], picks: Mapping[Array, Values]
) -> list[Values]:
    """Each output's elements at the flat indices that `picks` gives it."""
    results = _run(computation, arrays, _demands(computation, picks))
    pairs = zip(picks.values(), results, strict=True)
    return [result.reshape(-1)[flat] for flat, result in pairs]


def _run(
    computation: Computation, arrays: Sequence[object], demands: Mapping[Definition, Values | None]
) -> list[Values]:
    """The outputs. A stage is computed at the flat indices in `demands`, or everywhere for None."""
    memory: dict[Buffer, Values] = {a: a.data for a in computation.constants if a.data is not None}
    memory.update(zip(computation.inputs, input_arrays(computation.inputs, arrays), strict=True))
    last_reader = {array: each for each in computation.definitions for array in each.inputs}
    for definition in computation.definitions:
        flat = demands[definition]
        found = compute_stage(definition, _grid(definition, flat), memory)
        for output, values in zip(definition.outputs, found, strict=True):
            if flat is None:
                memory[output] = values
            else:
                memory[output] = np.zeros(output.shape, values.dtype)
                memory[output].put(flat, values)
        for array in definition.inputs:
            if last_reader[array] is definition and array not in computation.outputs:
                del memory[array]
    return [memory[output] for output in computation.outputs]


def _grid(definition: Definition, flat: Values | None) -> Grid:
    if flat is None:
        return Grid.over(definition.axes)
    return Grid([dict(zip(definition.axes, np.unravel_index(flat, definition.shape), strict=True))])


def _pick(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Values:
    size = math.prod(shape)
    if size <= max(count, 1):
        return np.arange(size)
    # Half of the points are moved onto the shape's faces, where faults at edges would show.
    faces = [(axis, end) for axis, n in enumerate(shape) if n > 1 for end in (0, n - 1)]
    points = rng.integers(shape, size=(max(count, 2 * len(faces)), len(shape)))
    for n, (axis, end) in enumerate(faces):
        points[n :: 2 * len(faces), axis] = end
    return np.union1d(np.ravel_multi_index(tuple(points.T), shape), [0, size - 1])


def _demands(
    computation: Computation, picks: Mapping[Array, Values]
) -> dict[Definition, Values | None]:
    """Which elements of each stage the picked ones need, found from consumers to producers."""
    needed = {each: np.zeros(each.output_shape, bool) for each in computation.definitions}
    for output, flat in picks.items():
        if output.producer and flat.size:
            needed[output.producer].put(flat, True)
    demands: dict[Definition, Values | None] = {}
    for definition in reversed(computation.definitions):
        marks = needed.pop(definition)
        few = np.count_nonzero(marks) * _SCATTERED_COST < marks.size
        scattered = few and definition.axes and not (definition.scan_var or definition.update)
        base = definition.update and definition.update.base
        if isinstance(base, Array) and base.producer:
            needed[base.producer][...] = True
        demands[definition] = np.flatnonzero(marks) if scattered else None
        grid = _grid(definition, demands[definition]) + Grid.over(definition.reduce_axes)
        for read in reads_in(definition.expressions):
            if isinstance(read.buffer, Array) and read.buffer.producer and read.buffer.size:
                _mark(read, grid, needed[read.buffer.producer])
    return demands


def _mark(read: Read, grid: Grid, needed: Values) -> None:
    is_data = any(v.dtype is not INDEX or is_unbounded(v) for v in read.vars)
    if is_data or any(each.reads for each in read.indices):
        needed[...] = True  # The indices come from data that is not computed yet.
        return
    grid = Grid(each for each in grid.dimensions if not read.vars.isdisjoint(each))
    positions = Interpreter(read.indices, grid.vars, {})
    for block in blocks(grid.shape, block_shape(grid.shape)):
        needed[held_inside(read, positions(*grid.coordinates(block)))] = True
