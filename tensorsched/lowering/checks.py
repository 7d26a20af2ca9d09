"""The checked build: every access is tested against its buffer, and fresh memory is poisoned."""

from dataclasses import replace

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, ZERO, Buffer, Const, Expr, Op, Read, Var
from tensorsched.ir.stmt import (
    Accumulator,
    Block,
    For,
    Nest,
    Program,
    Report,
    Stmt,
    Store,
    block,
    expressions,
    loop,
    map_children,
    remake,
    statements_in,
)
from tensorsched.ir.types import INT64
from tensorsched.ir.walk import postorder, rewrite, substitute
from tensorsched.language.interpret import out_of_range
from tensorsched.lowering.faults import either, fault_word, report


def add_checks(program: Program) -> Program:
    codes = {message: code for code, message in enumerate(program.faults, 1)}

    def check(stmt: Stmt, lane: Var | None = None) -> Stmt:
        if isinstance(stmt, Store | Report):
            return _check_accesses(stmt, lane, codes)
        if isinstance(stmt, Block):
            fresh = [_poison(each) for each in stmt.buffers if not isinstance(each, Accumulator)]
            return block([*fresh, *(check(part, lane) for part in stmt.body)], stmt.buffers)
        lane = stmt.var if isinstance(stmt, For) and stmt.kind == "vectorized" else lane
        return map_children(stmt, lambda part: check(part, lane))

    def with_poison(nest: Nest) -> Nest:
        stores = [part for part in statements_in(nest.body) if isinstance(part, Store)]
        written = dict.fromkeys(place.buffer for store in stores for place in store.places)
        fresh = [
            _poison(buffer)
            for buffer in written
            if nest.arguments.get(buffer, buffer) in shared and not nest.is_update
        ]
        return replace(nest, body=block([*fresh, check(nest.body)]))

    shared = {*program.outputs, *program.derived, *program.temporaries}
    program = program.with_nests(with_poison)
    return replace(program, faults=tuple(codes))


def _check_accesses(stmt: Stmt, lane: Var | None, codes: dict[str, int]) -> Stmt:
    words: list[Expr] = []

    def guarded(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        buffer, mask = node.buffer, node.mask
        for axis, (position, size) in enumerate(zip(node.indices, buffer.shape, strict=True)):
            inside = make.within([position], [size])
            escapes = make.op("and", node.mask, make.op("not", inside))
            if escapes is not FALSE:
                code = codes.setdefault(out_of_range(buffer.name, axis, size), len(codes) + 1)
                words.append(fault_word(escapes, code, make.cast(position, INT64)))
                mask = make.op("and", mask, inside)
        return Read(buffer, node.indices, mask)

    safe = remake(stmt, rewrite(expressions(stmt), guarded, lambda node: node.reads), ())
    word = either(words)
    for node in postorder(expressions(stmt)):
        if lane and isinstance(node, Op) and node.name.startswith("@"):
            word = _by_lane(word, node.args[1], lane)
    return block([report(word), safe])


def _by_lane(word: Expr, wide: Expr, lane: Var) -> Expr:
    """Rewrites a fault word over an instruction's `wide` lanes as one over the loop's lanes.

    Each of the loop's lanes reports the faults of its own group of terms.
    """
    assert isinstance(wide, Var)
    group = wide.extent // lane.extent
    places = (index.add(index.mul(lane, group), n) for n in range(group))
    return either([substitute([word], {wide: place})[0] for place in places])


def _poison(buffer: Buffer) -> Stmt:
    """Fills a buffer with a telltale value, so that reading before writing shows in the result."""
    value = Const(float("nan") if buffer.dtype.is_float else 0x5A5A5A5A5A5A5A5A, buffer.dtype)
    flat = Var("poisoned", buffer.size)
    pairs = zip(buffer.strides, buffer.shape, strict=True)
    indices = tuple(index.mod(index.floordiv(flat, a or 1), n or 1) for a, n in pairs)
    return loop(
        flat, ZERO, index.as_index(buffer.size), "serial", Store((Read(buffer, indices),), (value,))
    )
