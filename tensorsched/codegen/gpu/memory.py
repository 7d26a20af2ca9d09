"""A thread's loads and stores. Neighbouring ones are joined, up to 16 aligned bytes."""

from collections.abc import Iterable, Sequence, Set

from tensorsched.codegen.module import Site
from tensorsched.codegen.text import Code, Val, literal, memory_type
from tensorsched.codegen.values import Values
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, Buffer, Const, Expr, Read, Var, is_op
from tensorsched.ir.stmt import Shared, Staged
from tensorsched.ir.types import BOOL
from tensorsched.lowering.gpu.shared_memory import ALIGNMENT, SWIZZLE_ROWS, position_of

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_SPACES = {GLOBAL: "global", SHARED: "shared", "ptr": "local"}
_LEAST_ASYNC_BYTES = 4

Row = tuple[Read, ...]  # One access, or the destination and the source of one copy.


def _flat(place: Read) -> tuple[Expr, int]:
    """The flat index without its constant, and that constant."""
    terms, shift = index.terms_of(position_of(place))
    return index.weighted_sum(terms.items()), shift


def _is_aligned(place: Read, count: int) -> bool:
    base, shift = _flat(place)
    return not any(n % count for n in (shift, *index.terms_of(base)[0].values()))


def runs_of(rows: Iterable[Row]) -> dict[Row, list[Row]]:
    """For each row, the run of neighbours with which it makes one access."""
    alike: dict[object, dict[int, Row]] = {}
    for row in rows:
        flat = [_flat(place) for place in row]
        start = flat[0][1]
        key = tuple(
            (x.buffer, x.mask, at[0], at[1] - start) for x, at in zip(row, flat, strict=True)
        )
        alike.setdefault(key, {})[start] = row
    runs: dict[Row, list[Row]] = {}
    for found in alike.values():
        for start, row in sorted(found.items()):
            count = ALIGNMENT // row[0].dtype.bytes
            while row not in runs:
                if count == 1 or (
                    all(start + n in found for n in range(count))
                    and all(_is_aligned(place, count) for place in row)
                ):
                    run = [found[start + n] for n in range(count)]
                    runs |= dict.fromkeys(run, run)
                count //= 2
    return runs


class ThreadMemory:
    """`sites` lists the places where the hook is called, and is None with the hook off."""

    values: Values

    def __init__(
        self, code: Code, pointers: dict[Buffer, Val], steady: Set[Var], hooked: bool
    ) -> None:
        """`steady` has the variables that keep their values throughout a thread."""
        self.code, self.pointers, self._steady = code, pointers, steady
        self.sites: list[Site] | None = [] if hooked else None
        self._numbers = {buffer: n for n, buffer in enumerate(pointers)}
        self._loads: dict[Row, list[Row]] = {}

    def address(self, place: Read) -> Val:
        """Adds first what is fixed for the thread, then what loops move, and last a constant.

        The first part then leaves the loops, and the last becomes part of the instruction.
        """
        buffer, (base, shift) = place.buffer, _flat(place)
        pointer, element = self.pointers[buffer], memory_type(place.dtype)
        if isinstance(buffer, Shared) and buffer.swizzle_bytes:
            # The swizzle leaves whole repeats alone, so only the rest goes through it.
            period = SWIZZLE_ROWS * buffer.swizzle_bytes // buffer.dtype.bytes
            terms = index.terms_of(base)[0].items()
            rest = index.weighted_sum(((x, n) for x, n in terms if n % period), shift % period)
            base, shift = index.sub(base, index.sub(rest, shift % period)), shift - shift % period
            pointer = self._moved(pointer, element, self._swizzled(rest, buffer))
        for part in index.separate(base, base.vars - self._steady):
            if not isinstance(part, Const):
                pointer = self._moved(pointer, element, self.values(part))
        return self.code.offset(pointer, element, shift)

    def _moved(self, pointer: Val, element: str, step: Val) -> Val:
        known = self.values.known
        if (pointer, element, step) not in known:
            known[pointer, element, step] = self.code.offset(pointer, element, step)
        return known[pointer, element, step]

    def _swizzled(self, position: Expr, buffer: Shared) -> Val:
        """Xors the number of a 16-byte piece with that of its 128-byte line."""
        code, known, plain = self.code, self.values.known, self.values(position)
        pieces = (buffer.swizzle_bytes - ALIGNMENT) // buffer.dtype.bytes
        if (plain, pieces) not in known:
            line = code.binary("and", code.binary("lshr", plain, 3), pieces)
            known[plain, pieces] = code.binary("xor", plain, line)
        return known[plain, pieces]

    def hook(
        self, kind: str, place: Read, address: Val, count: int, active: Val | None = None
    ) -> None:
        """Tells the simulator of an access, unless it is to a value that stays in a register."""
        start = self.pointers[place.buffer]
        if self.sites is None or (self._is_local(place) and isinstance(_flat(place)[0], Const)):
            return
        given = active or literal(1, "i1")
        self.code.do(f"call void @ts_access(i32 {len(self.sites)}, {given}, {start}, {address})")
        width, number = count * place.dtype.bytes, self._numbers[place.buffer]
        self.sites.append(Site(kind, _SPACES[start.element], number, width))

    def hook_sync(self, kind: str, buffer: Buffer | None = None) -> None:
        if self.sites is not None:
            self.code.do(f"call void @ts_meet(i32 {len(self.sites)})")
            self.sites.append(Site(kind, "", -1 if buffer is None else self._numbers[buffer], 0))

    def _is_local(self, place: Read) -> bool:
        return self.pointers[place.buffer].element == "ptr"

    def joinable(self, places: Iterable[Read]) -> list[Row]:
        return [(x,) for x in places if not self._is_local(x) and x.mask is not FALSE]

    def expect_loads(self, reads: Iterable[Read]) -> None:
        self._loads = runs_of(self.joinable(reads))

    def load(self, place: Read) -> Val:
        """Gives zero where the mask is false. Neighbours loaded with it are remembered."""
        run = [row[0] for row in self._loads.get((place,), [(place,)])]
        code, values, element = self.code, self.values, memory_type(place.dtype)
        whole = zero = Val("zeroinitializer", element, len(run) if len(run) > 1 else 0)
        if place.mask is not FALSE:
            allowed = None if place.mask is TRUE else values(place.mask)
            address, before = self.address(run[0]), code.block
            with code.only_if(allowed):
                self.hook("read", place, address, len(run))
                align = len(run) * place.dtype.bytes
                whole = code.let(f"load {zero.type}, {address}, align {align}", element, zero.lanes)
                inside = code.block
            if allowed:
                either = f"[{whole.text}, %{inside}], [{zero.text}, %{before}]"
                whole = code.let(f"phi {zero.type} {either}", element, zero.lanes)
        parts = [whole]
        if whole.lanes:
            parts = [code.let(f"extractelement {whole}, i32 {n}", element) for n in range(len(run))]
        if place.dtype is BOOL:
            parts = [code.compare("icmp ne", part, 0) for part in parts]
        for read, part in zip(run, parts, strict=True):
            values.remember(read, part)
        return parts[run.index(place)]

    def store(self, run: Sequence[Read], parts: Sequence[Val]) -> None:
        code, place, element = self.code, run[0], memory_type(run[0].dtype)
        if place.mask is FALSE:
            return
        whole, *others = parts = [code.convert("zext", part, element) for part in parts]
        if others:
            whole = Val("poison", element, len(parts))
            for n, part in enumerate(parts):
                whole = code.let(f"insertelement {whole}, {part}, i32 {n}", element, len(parts))
        address = self.address(place)
        with code.only_if(None if place.mask is TRUE else self.values(place.mask)):
            self.hook("write", place, address, len(run))
            code.do(f"store {whole}, {address}, align {len(run) * place.dtype.bytes}")

    def combine(self, operator: str, place: Read, value: Val) -> None:
        """An atomic "add", "max" or "min" into global memory."""
        if place.dtype.is_float:  # These two let a NaN win, as our own operators do.
            operator = {"max": "fmaximum", "min": "fminimum", "add": "fadd"}[operator]
        elif operator != "add" and not place.dtype.lowest:
            operator = f"u{operator}"
        address = self.address(place)
        with self.code.only_if(None if place.mask is TRUE else self.values(place.mask)):
            self.hook("atomic", place, address, 1)
            change = f'atomicrmw {operator} {address}, {value} syncscope("device") monotonic'
            self.code.let(change, value.element)

    def async_copies(self, stores: Iterable[tuple[Read, Expr]]) -> dict[Read, list[Row]]:
        """The stores that `cp.async` can do, which copy from global memory and pad with zeros."""
        rows: list[Row] = []
        for place, value in stores:
            tests = []
            while is_op(value, "select") and value.args[2] is Const(0, value.dtype):
                tests.append(value.args[0])
                value = value.args[1]
            is_copy = isinstance(place.buffer, Staged) and place.mask is not FALSE
            if (
                is_copy
                and isinstance(value, Read)
                and self.pointers[value.buffer].element == GLOBAL
            ):
                mask = make.all_of([*tests, value.mask])
                rows.append((place, Read(value.buffer, value.indices, mask)))
        runs = runs_of(rows).items()
        return {r[0]: run for r, run in runs if len(run) * r[0].dtype.bytes >= _LEAST_ASYNC_BYTES}

    def copy_async(self, run: Sequence[Row]) -> None:
        code, (place, source) = self.code, run[0]
        size, present = len(run) * place.dtype.bytes, self.values(source.mask)
        to, start = self.address(place), self.address(source)
        count = code.select(present, literal(size, "i32"), literal(0, "i32"))
        start = code.select(present, start, self.pointers[source.buffer])
        with code.only_if(None if place.mask is TRUE else self.values(place.mask)):
            self.hook("read", source, start, len(run), present)
            self.hook("copy", place, to, len(run))
            caches = "cg" if size == ALIGNMENT else "ca"  # Only a 16-byte copy may bypass L1.
            copy = f"llvm.nvvm.cp.async.{caches}.shared.global.{size}.s"
            code.do(f"call void @{copy}({to}, {start}, {count})")
