"""The operands of tensor cores: as words in each lane's registers, or as Hopper's descriptors.

A *line* is a row of the left operand or a column of the right one. An instruction takes 32 bytes of
terms from each line. It cuts the operand into matrices of 8 lines by 16 bytes, lines first, and
each matrix fills one register of each lane: lane `4 * g + t` has word `t` of line `g`.
"""

from dataclasses import dataclass

from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, ZERO, Const, Expr, Read, Var, is_op
from tensorsched.ir.stmt import Shared, Staged
from tensorsched.ir.types import FLOAT32, UINT32, UINT64
from tensorsched.ir.walk import substitute
from tensorsched.lowering.formula import Term
from tensorsched.lowering.gpu.shared_memory import ALIGNMENT, SWIZZLE_ROWS, row_of


def parts(values: Expr, count: int) -> list[Expr]:
    return [make.op("part", values, index.as_index(n)) for n in range(count)]


@dataclass(frozen=True)
class Operand:
    """`value` is a function of `line` and `term`. It counts as zero where `guard` is false."""

    value: Expr
    line: Var
    term: Var
    guard: Expr = TRUE

    def words(self, group: Var, pair: Var, neighbour: Var | None = None) -> list[Expr]:
        """The registers of the lane `4 * group + pair`.

        If the unrolled loop over `neighbour` leads to the next tile, one load may serve two tiles.
        """
        dtype = self.value.dtype
        count, found = 4 // dtype.bytes, []
        corners = [(x, k) for k in (0, 4 * count) for x in range(0, self.line.extent, 8)]
        loaded = self._load_matrices(index.weighted_sum([(group, 4), (pair, 1)]), neighbour)
        for n, (x, k) in enumerate(corners):
            terms = (index.weighted_sum([(pair, count)], k + side) for side in range(count))
            places = [{self.line: index.add(group, x), self.term: term} for term in terms]
            values = [substitute([self.value], at)[0] for at in places]
            word = loaded[n] if loaded else _packed(values)
            if dtype is FLOAT32:
                word = make.bitcast(make.op("pack.tf32", make.bitcast(word, FLOAT32)), UINT32)
            found.append(word if self.guard is TRUE else make.op("and", word, self._kept(places)))
        return found

    def _kept(self, places: list[dict[Var, Expr]]) -> Expr:
        """Ones in the bits of a word's elements that exist."""
        bits, zero = self.value.dtype.bits, Const(0, UINT32)
        kept: Expr = zero
        for n, at in enumerate(places):
            ones = Const(((1 << bits) - 1) << n * bits, UINT32)
            kept = make.op("or", kept, make.select(substitute([self.guard], at)[0], ones, zero))
        return kept

    def _load_matrices(self, lane: Expr, neighbour: Var | None) -> list[Expr] | None:
        """Uses `ldmatrix` if the terms, or 16-bit lines, are aligned runs in shared memory."""
        read, line, term = self.value, self.line, self.term
        if not isinstance(read, Read) or not isinstance(read.buffer, Shared):
            return None
        run = ALIGNMENT // read.dtype.bytes
        is_transposed = not _is_in_runs(read, term, run)
        if is_transposed and (read.dtype.bits != 16 or not _is_in_runs(read, line, run)):
            return None
        # Lane 8 * m + r names row r of matrix m.
        row, matrix, tall = index.mod(lane, 8), index.floordiv(lane, 8), line.extent // 8
        at: dict[Var, Expr] = {
            line: index.mul(index.mod(matrix, tall), 8),
            term: index.mul(index.mod(index.floordiv(matrix, tall), 2), run),
        }
        across = term if is_transposed else line
        at[across] = index.add(at[across], row)
        if neighbour:
            even = index.mul(index.floordiv(neighbour, 2), 2)
            at[neighbour] = index.add(even, index.floordiv(matrix, 2))
        # A row outside the buffer is never used, so any row that exists can stand in for it.
        inside, *indices = substitute([read.mask, *read.indices], at)
        slot = int(isinstance(read.buffer, Staged))
        indices[slot:] = (make.select(inside, each, ZERO) for each in indices[slot:])
        start = Read(read.buffer, tuple(indices))
        count = 4 if neighbour else 2 * tall
        name = "ldmatrix.trans" if is_transposed else "ldmatrix"
        words = parts(make.op(name, Const(count, UINT32), start), count)
        if not neighbour:
            return words
        is_even = index.less(index.mod(neighbour, 2), 1)
        return [make.select(is_even, words[n], words[n + 2]) for n in (0, 1)]

    def descriptor(self) -> Expr | str:
        """Tells `wgmma` where the operand is. If nothing can, gives the reason."""
        read, line, term = self.value, self.line, self.term
        is_shared = isinstance(read, Read) and isinstance(read.buffer, Shared)
        if not is_shared or not read.buffer.swizzle_bytes:  # type: ignore[attr-defined]
            return 'is no swizzled copy. Read it from cache_read(scope="shared"), and swizzle that'
        assert isinstance(read, Read) and isinstance(read.buffer, Shared)
        if read.mask is not TRUE or self.guard is not TRUE:
            return (
                "may be read past the end of its region, or of a loop over terms. Make those "
                f"multiples of {term.extent} terms and of the tile's columns"
            )
        row, column = row_of(read)[0], read.indices[-1]
        width = read.buffer.swizzle_bytes // read.dtype.bytes
        # Either terms run along a row and lines down a column, or the other way round. Terms take
        # a part of a panel, and lines whole panels.
        for along, down, unit in (term, line, term.extent), (line, term, width):
            steps = [[index.stride(x, var) for x in (row, column)] for var in (down, along)]
            if steps != [[1, 0], [0, 1]] or row.reads or column.reads:
                continue
            top, left, start = substitute([row, column, read], {line: ZERO, term: ZERO})
            if index.mod(top, SWIZZLE_ROWS).hi or index.mod(left, unit).hi or along.extent % unit:
                return (
                    f"is read in blocks that do not fit its swizzle. They must start at a multiple "
                    f"of {SWIZZLE_ROWS} rows, and take whole runs of {unit} elements of each"
                )
            return make.op("descriptor", Const(along is line, UINT64), start)
        return "is not read as a block of neighbouring rows and columns. Give the copy that layout"


def _is_in_runs(read: Read, along: Var, run: int) -> bool:
    """Whether each `run` steps of `along` read an aligned run, with one mask for all of it."""
    flat = index.flatten(read.indices, read.buffer.strides)
    tests = [x for x in make.conjuncts(read.mask) if along in x.vars]
    if flat.reads or read.mask.reads or not all(is_op(x, "nonneg") for x in tests):
        return False
    # Both `x >= 0` and `-1 - x >= 0` change where `x` crosses zero.
    edges = [x.args[0] for x in tests]
    edges = [x if index.stride(x, along) == 1 else index.sub(-1, x) for x in edges]
    return all(
        index.stride(x, along) == 1 and not index.mod(index.sub(x, along), run).hi
        for x in (flat, *edges)
    )


def _packed(values: list[Expr]) -> Expr:
    """One word of narrow elements, with the first in its lowest bits."""
    dtype = values[0].dtype
    if dtype.is_float and all(is_op(x, "cast") and x.args[0].dtype is FLOAT32 for x in values):
        return make.bitcast(make.op(f"pack.{dtype}", *(x.args[0] for x in values)), UINT32)
    word, *others = (Term(x).bits.cast(UINT32).expr for x in values)
    for n, each in enumerate(others, 1):
        word = make.op("or", word, make.op("shl", each, Const(n * dtype.bits, UINT32)))
    return word
