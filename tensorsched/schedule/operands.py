"""`cache_operand`: computes a part of a reduction's term beforehand, as a stage of its own.

The part is named by the tensors that it reads, and by the type that must hold it exactly. In

    C[i, j] += A[i, k] * (float32(Q[j, k] & 15) * S[j, k // 32])

the tensors Q and S name the whole second factor, and Q with the type uint4 names `Q[j, k] & 15`.
So one primitive converts a panel once for many rows, and packs weights as narrowly as they are.

An integer whose range is narrow enough for the type, but lies elsewhere, is stored with an offset.
If it is a factor of a sum of products, the offset is taken out after the sum, and not in it:

    C[i, j] += A[i, k] * B[k, j]       P[i, k] = uint8(A[i, k] + 128)
                                       E[j] = 128 * sum of B[k, j]
                                       C[i, j] = (sum of P[i, k] * B[k, j]) - E[j]
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tensorsched.caching import cached_property
from tensorsched.errors import ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.bounds import Span, span
from tensorsched.ir.expr import ZERO, Buffer, Const, Expr, Read, Var, is_op
from tensorsched.ir.extents import larger
from tensorsched.ir.intervals import Interval
from tensorsched.ir.printer import quote
from tensorsched.ir.types import ELEMENT_TYPES, INDEX, UINT8, UINT16, UINT32, DType
from tensorsched.ir.walk import postorder, reads_in, replace_nodes, substitute
from tensorsched.language.definition import Array, Definition, definitions_of
from tensorsched.language.kinds import Reduction
from tensorsched.language.ranges import is_unbounded
from tensorsched.language.stored_values import BY_DEFINITION
from tensorsched.schedule.dataflow import new_stage
from tensorsched.schedule.layout import Digit, check_digits, source_indices
from tensorsched.schedule.state import State

# No tensor has this type. The elements along the layout's last axis share a word of the copy.
UINT4 = DType("uint4", "uint", 4)
_WORDS = {2: UINT8, 4: UINT16, 8: UINT32}
AS_IT_IS = "same"
STORED_TYPES = {UINT4.name: UINT4, **ELEMENT_TYPES}


@dataclass(frozen=True)
class Part:
    """A part of a stage's terms, which is stored as `expr + offset` in the type `dtype`."""

    stage: Definition
    expr: Expr
    dtype: DType
    offset: int = 0

    @cached_property
    def _positions(self) -> list[Expr]:
        """The index expressions through which the part depends on the stage's loops."""
        nodes = postorder([self.expr], lambda node: node.dtype is not INDEX or node.reads)
        args = dict.fromkeys(arg for node in nodes for arg in node.args)
        return [x for x in args if x.dtype is INDEX and x.vars and not x.reads]

    @cached_property
    def axes(self) -> list[Expr]:
        """What indexes the copy, in the order of the stage's own axes.

        `x[h + r]` gets one axis, and so does `s[k // 32]`. `q[k] * s[k // 32]` gets `k`.
        """
        moving: dict[Expr, None] = {}
        for position in self._positions:
            inside = index.separate(position, position.vars)[1]
            if inside.vars and index.mul(inside, -1) not in moving:
                moving[inside] = None
        uses = Counter(var for each in moving for var in each.vars)
        found = {x: None for x in moving if all(uses[var] == 1 for var in x.vars)}
        found |= {var: None for x in moving if x not in found for var in x.vars}
        order = {var: n for n, var in enumerate(self.stage.variables)}
        return sorted(found, key=lambda axis: min(map(order.__getitem__, axis.vars)))

    @cached_property
    def spans(self) -> list[Span]:
        return [Span(ZERO, x.extent) if isinstance(x, Var) else span(x, set()) for x in self.axes]

    @cached_property
    def array(self) -> Array:
        """The part as a tensor, before any layout."""
        names = "_".join(sorted(array.name for array in tensors_of(self.expr)))
        shape = tuple(larger(each.extent, 0) for each in self.spans)
        return Array(f"{names}.{self.dtype}", shape, self.dtype)

    @cached_property
    def stored_range(self) -> Interval:
        """What is known of an integer as it is read from the copy, which is padded with 0.

        Of a nibble, that is only what the mask says which takes it from its word.
        """
        lo, hi = (int(end) + self.offset for end in BY_DEFINITION.interval(self.expr))
        if self.dtype is UINT4:
            return Interval(0, (1 << max(hi, 1).bit_length()) - 1)
        return Interval(min(lo, 0), max(hi, 0))

    @cached_property
    def stack(self) -> tuple[Expr, int] | None:
        """The index and the extent of an axis along which a size picks one of several constants.

        A loop over layers reads its weights so. The copy then holds all of them, one after another
        along its first axis, so that it depends on no size and can be made before any call.
        """
        reads = reads_in([self.expr])
        pairs = (pair for x in reads for pair in zip(x.indices, x.buffer.shape, strict=True))
        picks = {(x, extent) for x, extent in pairs if x.is_of_sizes}
        if len(picks) != 1 or not self.axes:
            return None
        ((pick, extent),) = picks
        is_guarded = any(is_op(x, "select") and x.args[0].sizes for x in postorder([self.expr]))
        if is_guarded and not 0 <= pick.lo <= pick.hi < extent:
            return None  # The part has a value beyond the ends of the stack too.
        return (pick, extent) if all(_is_constant(x.buffer) for x in reads) else None

    def at(self, indices: Sequence[Expr], layer: Expr) -> Expr:
        """The part's value at an element of `array`, and at a place along its `stack`."""
        pairs = zip(self.axes, indices, self.spans, strict=True)
        values = {axis: index.add(position, each.start) for axis, position, each in pairs}
        variables = {axis: value for axis, value in values.items() if isinstance(axis, Var)}
        moved = {self.stack[0]: layer} if self.stack else {}
        for position in self._positions:
            outside, inside = index.separate(position, position.vars)
            if not inside.vars:  # Its variables have a single value.
                moved[position] = outside
            elif inside in values:
                moved[position] = index.add(outside, values[inside])
            elif (negated := index.mul(inside, -1)) in values:
                moved[position] = index.sub(outside, values[negated])
            else:
                (moved[position],) = substitute([position], variables)
        return replace_nodes([self.expr], moved)[0]


def _is_constant(array: Buffer) -> bool:
    """Whether it is a constant, or follows from constants alone."""
    assert isinstance(array, Array)
    stages = definitions_of([array])
    sources = [x for x in (array, *(x for each in stages for x in each.inputs)) if not x.producer]
    return all(x.data is not None for x in sources) and not any(each.sizes for each in stages)


def tensors_of(expr: Expr) -> list[Buffer]:
    return [*{x.buffer: None for x in postorder([expr]) if isinstance(x, Read)}]


def offset_into(values: Interval, dtype: DType) -> int | None:
    """The least offset that brings these integers into the type, if any does."""
    if values.hi - values.lo > dtype.highest - dtype.lowest:
        return None
    return int(max(dtype.lowest - values.lo, 0) + min(dtype.highest - values.hi, 0))


def find_part(stage: Definition, tensors: Collection[Buffer], dtype: DType | None) -> Part | None:
    """The largest part of the terms that reads these tensors alone, and that the type holds."""
    if stage.reduction is None:
        return None
    wanted, found = frozenset(tensors), None
    read: dict[Expr, frozenset[Buffer]] = {}
    for node, values in BY_DEFINITION.intervals(*stage.reduction.terms).items():
        own = [node.buffer] if isinstance(node, Read) else []
        read[node] = frozenset(own).union(*(read[arg] for arg in node.args))
        if read[node] != wanted or node.dtype is INDEX or not wanted:
            continue
        if dtype is None or dtype is node.dtype:
            found = Part(stage, node, node.dtype)
        elif node.dtype.is_integer and dtype.is_integer:
            offset = offset_into(values, dtype)
            found = found if offset is None else Part(stage, node, dtype, offset)
    return found


def why_not_cached(part: Part) -> str | None:
    if any(is_op(node, "checked") for node in postorder([part.expr])):
        return "it has an index that may be out of range, which only the terms may report"
    if any(map(is_unbounded, part.stage.reduce_axes)):
        return "the range of its terms comes from data"
    return None


def checked_part(stage: Definition, tensors: Sequence[Array], dtype: str) -> Part:
    names = ", ".join(quote(array.name) for array in tensors)
    problem = f"cannot cache the operand of {quote(stage.name)} that reads {names}"
    if stage.reduction is None:
        raise ScheduleError(f"{problem}: the stage is no reduction. Use cache_read.")
    if find_part(stage, tensors, None) is None:
        raise ScheduleError(
            f"{problem}: no part of the terms reads all of those and nothing else. List the "
            "tensors of one operand."
        )
    if (part := find_part(stage, tensors, STORED_TYPES.get(dtype))) is None:
        raise ScheduleError(
            f"{problem}: no part of it is known to fit {dtype}. Give a wider type, or show the "
            "range with & or with ts.minimum and ts.maximum."
        )
    if why := why_not_cached(part):
        raise ScheduleError(f"{problem}: {why}. Use cache_read.")
    return part


def cache_operand(
    state: State, stage: int, tensors: Sequence[Array], dtype: str, digits: Sequence[Digit]
) -> int:
    plan = state.plans[stage]
    definition, reduction = plan.definition, plan.definition.reduction
    part = checked_part(definition, tensors, dtype)
    assert reduction is not None
    check_digits(digits, part.array)
    copy = new_stage(state, _copy(part, digits), "local")
    stored = _read_back(part, copy.definition.outputs[0], digits)
    if part.offset and (other := other_factor(reduction, part.expr)):
        excess = _excess(state, definition, other, part.offset)
        (total,) = reduction.state
        results = substitute(definition.results, {total: make.op("sub", total, excess)})
        definition = replace(definition, results=results)
        terms: tuple[Expr, ...] = (make.op("mul", other, stored),)
    else:
        value = _plus(stored, -part.offset)
        terms = replace_nodes(reduction.terms, {part.expr: value})
    state.put(replace(plan, definition=replace(definition, kind=replace(reduction, terms=terms))))
    return copy.stage


def _plus(expr: Expr, number: int) -> Expr:
    return make.op("add", expr, Const(number, expr.dtype)) if number else expr


def _copy(part: Part, digits: Sequence[Digit]) -> Definition:
    array, dtype = part.array, part.dtype
    axes = tuple(Var(f"d{n}", digit.extent(array.shape)) for n, digit in enumerate(digits))
    source = source_indices(digits, axes, len(array.shape))
    layer: Expr = ZERO
    if part.stack:
        first, stacked = axes[0], Var("d0", part.stack[1] * axes[0].extent)
        source = substitute(source, {first: index.mod(stacked, first.extent)})
        axes, layer = (stacked, *axes[1:]), index.floordiv(stacked, first.extent)
    if dtype is UINT4:
        if len(axes) <= bool(part.stack) or axes[-1].extent not in _WORDS:
            raise ScheduleError(
                f"the layout of {quote(array.name)} must end with the 2, 4 or 8 elements that "
                "share a word, as lambda j, k: (k // 8, j, k % 8) does."
            )
        dtype = _WORDS[axes[-1].extent]
    # The offset is added in the wider type, where the sum is sure to have the right low bits.
    work = max(dtype, part.expr.dtype, key=lambda each: each.bits)
    value = make.cast(_plus(make.cast(part.at(source, layer), work), part.offset), dtype)
    value = make.select(make.within(source, array.shape), value, Const(0, dtype))
    if part.dtype is not UINT4:
        return Definition(array.name, axes, (value,))
    # Where the terms guard a read, the copy may hold any value. It must not spill into the next.
    value = make.op("and", value, Const(UINT4.highest, dtype))
    nibbles = (
        make.op("shl", *substitute([value], {axes[-1]: index.as_index(n)}), Const(4 * n, dtype))
        for n in range(axes[-1].extent)
    )
    return Definition(array.name, axes[:-1], (reduce(lambda a, b: make.op("or", a, b), nibbles),))


def _read_back(part: Part, copy: Array, digits: Sequence[Digit]) -> Expr:
    """The part plus its offset, in the part's own type."""
    indices = [index.sub(axis, x.start) for axis, x in zip(part.axes, part.spans, strict=True)]
    place = tuple(digit.of(indices) for digit in digits)
    if part.stack:
        before = index.mul(part.stack[0], digits[0].extent(part.array.shape))
        place = index.add(before, place[0]), *place[1:]
    if part.dtype is not UINT4:
        return make.cast(Read(copy, place), part.expr.dtype)
    shift = make.cast(index.mul(place[-1], 4), copy.dtype)
    mask = Const(part.stored_range.hi, copy.dtype)
    nibble = make.op("and", make.op("shr", Read(copy, place[:-1]), shift), mask)
    return make.cast(nibble, part.expr.dtype)


def factors_of(reduction: Reduction) -> tuple[Expr, ...]:
    """The two factors, if the reduction is a plain sum of products."""
    (term, *others), monoid = reduction.terms, reduction.monoid
    adds = is_op(monoid.combined[0], "add")
    adds = adds and {*monoid.combined[0].args} == {*monoid.left, *monoid.right}
    return term.args if adds and not others and is_op(term, "mul") else ()


def other_factor(reduction: Reduction, factor: Expr) -> Expr | None:
    others = [each for each in factors_of(reduction) if each is not factor]
    return others[0] if len(others) == 1 else None


def _excess(state: State, stage: Definition, other: Expr, offset: int) -> Read:
    """What the offset adds to each total. Integer sums wrap around, so this is always exact."""
    assert stage.reduction is not None
    used = [axis for axis in stage.axes if axis in other.vars]
    own = {axis: Var(axis.name, axis.extent) for axis in (*used, *stage.reduce_axes)}
    over = tuple(own[axis] for axis in stage.reduce_axes)
    sums = replace(stage.reduction, axes=over, terms=substitute([other], own))
    result = make.op("mul", sums.state[0], Const(offset, other.dtype))
    made = Definition(f"{stage.name}.excess", tuple(own[x] for x in used), (result,), kind=sums)
    return Read(new_stage(state, made, "global").definition.outputs[0], tuple(used))
