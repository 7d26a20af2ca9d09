"""Loads and stores, each in the cheapest form that its address and its mask allow."""

import weakref
from collections.abc import Sequence
from functools import cache

from tensorsched.codegen import shuffles
from tensorsched.codegen.gathers import gathered_together, neighbouring_gathers
from tensorsched.codegen.interleaving import Weave, weaves_in
from tensorsched.codegen.lanes import Access, access_of
from tensorsched.codegen.permutes import load_nearby
from tensorsched.codegen.shuffles import aligned
from tensorsched.codegen.text import Code, Val, literals, memory_type
from tensorsched.codegen.unit import ZERO_BYTES, ZEROS, Unit
from tensorsched.codegen.values import Values
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Buffer, Expr, Read, is_op
from tensorsched.ir.extents import is_fixed
from tensorsched.ir.types import BOOL
from tensorsched.ir.walk import substitute


class Memory:
    """`pointers` has the start of each buffer in scope."""

    def __init__(self, unit: Unit, code: Code, pointers: dict[Buffer, Val]) -> None:
        self.code, self.target, self.pointers = code, unit.target, pointers
        # A cycle would keep the kernel's constants alive until the garbage collector ran.
        memory = weakref.proxy(self)
        self.values = Values(unit, code, lambda place: memory._load(place))
        self.streamed = False
        self._access_of = cache(access_of)  # A tile's totals recur in every statement.
        self._blocks: dict[Read, tuple[Access, Sequence[Read]]] = {}
        self._runs: dict[Read, Sequence[Read]] = {}
        self.weaves: dict[Read, Weave] = {}

    def address(self, buffer: Buffer, access: Access, shift: int = 0) -> Val:
        pointer, element = self.pointers[buffer], memory_type(buffer.dtype)
        for part in self.values.by_loop(access.base) if access.base is not ZERO else ():
            base, known = self.values(part), self.values.known
            if (pointer, element, base) not in known:
                known[pointer, element, base] = self.code.offset(pointer, element, base)
            pointer = known[pointer, element, base]
        return self.code.offset(pointer, element, access.shift + shift)

    def _mask(self, access: Access, *conditions: Expr) -> Val:
        mask = literals(access.active, "i1")
        for condition in conditions:
            if condition is not TRUE:
                mask = self.code.binary("and", self.values.spread(condition, mask.lanes), mask)
        return mask

    def _lane_addresses(self, buffer: Buffer, access: Access) -> Val:
        spread = self.values.spread(access.spread, len(access.active))
        return self.code.offset(self.address(buffer, access), memory_type(buffer.dtype), spread)

    def _has_masked_moves(self, size: int, storing: bool) -> bool:
        if self.target.has("avx512bw"):
            return True
        return self.target.has("avx") and size >= 4 and not storing

    def _load(self, place: Read) -> Val:
        value = self._load_bits(place)
        value = self.code.splat(value, self.values.lanes_of(place))
        return self.code.compare("icmp ne", value, 0) if place.dtype is BOOL else value

    def _load_bits(self, place: Read) -> Val:
        if place in self._blocks:
            return self._load_block(place)
        code, buffer, access = self.code, place.buffer, self._access_of(place, self.values.lane)
        element, size, lanes = memory_type(place.dtype), place.dtype.bytes, len(access.active)
        zeros = Val("zeroinitializer", element, lanes)
        if access.everywhere is FALSE or not any(access.active):
            return zeros._replace(lanes=0).like(0)

        def start(shift: int, allowed: Val | None = None) -> Val:
            pointer = self.address(buffer, access, shift)
            if allowed is None and access.everywhere is not TRUE:
                allowed = self.values(access.everywhere)
            return code.select(allowed, pointer, ZEROS) if allowed else pointer

        conditions = access.everywhere, access.varying
        if access.spread is ZERO:
            any_lane = None
            if access.varying is not TRUE:
                any_lane = code.across("or", self._mask(access, *conditions))
            return shuffles.load(code, start(0, any_lane), element, size, 0)
        if access.offsets and access.varying is TRUE:
            live = [x for x, on in zip(access.offsets, access.active, strict=True) if on]
            ragged = access.is_contiguous and len(live) & (len(live) - 1)
            span = max(live) - min(live) + 1
            fits = access.everywhere is TRUE or span * size <= ZERO_BYTES
            near = fits and span <= shuffles.WIDEST_SPAN * lanes
            if near and not (ragged and self._has_masked_moves(size, storing=False)):
                pairs = zip(access.offsets, access.active, strict=True)
                picks = [offset - min(live) if on else None for offset, on in pairs]
                given = code, start(min(live)), element, size, picks
                is_arm = self.target.arch == "aarch64"
                return (shuffles.repeated(*given) if is_arm else None) or shuffles.picked(*given)
            is_whole = all(access.active) and access.everywhere is TRUE
            if is_whole and (ways := shuffles.runs_in(access.offsets)):
                return shuffles.interleaved(code, start(0), element, size, access.offsets, ways)
        mask = self._mask(access, *conditions)
        is_masked = access.is_contiguous and self._has_masked_moves(size, storing=False)
        if not is_masked and (got := load_nearby(self.values, self.pointers, place, access, mask)):
            return got
        if access.offsets and access.is_contiguous:
            first = self.address(buffer, access, access.offsets[0])
            loaded = code.call("llvm.masked.load", zeros, aligned(first, size), mask, zeros)
            return _fenced(code, loaded, size) if self.target.has("avx512f") else loaded
        if not (run := self._runs.get(place)):
            return shuffles.gathered(code, self._lane_addresses(buffer, access), zeros, size, mask)
        pointers = self._lane_addresses(buffer, self._access_of(run[0], self.values.lane))
        return self._shared(
            place, run, gathered_together(code, pointers, zeros, size, mask, len(run))
        )

    def _shared(self, place: Read, reads: Sequence[Read], vectors: Sequence[Val]) -> Val:
        """Gives the vector for `place`, and remembers those that were loaded with it."""
        for read, vector in zip(reads, vectors, strict=True):
            if read is not place:
                is_bool = read.dtype is BOOL
                self.values.remember(
                    read, self.code.compare("icmp ne", vector, 0) if is_bool else vector
                )
        return vectors[reads.index(place)]

    def find_neighbouring_gathers(self, reads: Sequence[Read]) -> None:
        lane = self.values.lane
        from_data = [x for x in reads if any(lane in y.vars and _has_data(y) for y in x.indices)]
        self._runs = neighbouring_gathers({x: self._access_of(x, lane) for x in from_data})

    def find_transposes(self, reads: Sequence[Read]) -> None:
        """Finds strided reads of neighbouring columns. Loading those as a block and transposing
        it in registers is faster than one gather for each."""
        lane, self._blocks = self.values.lane, {}
        columns: dict[tuple[Buffer, Access], dict[int, Read]] = {}
        for read in reads:
            if all(index.stride(x, lane) == 0 for x in read.indices[:-1]) and (
                not read.indices or index.stride(read.indices[-1], lane) in (0, 1)
            ):
                continue
            access = self._access_of(read, lane)
            if access.base.reads or access.spread.reads or not any(access.active):
                continue
            if read.sizes or access.spread.sizes or access.base.sizes:
                is_strided = access.spread.sizes or (access.offsets and not access.is_contiguous)
                is_strided = is_strided and not read.mask.reads
            else:
                plain = access.everywhere is TRUE and access.varying is TRUE
                is_strided = plain and access.offsets and not access.is_contiguous
            if is_strided:
                columns.setdefault((read.buffer, access._replace(shift=0)), {})[access.shift] = read
        for (buffer, access), found in columns.items():
            if access.offsets and len(set(access.offsets)) < lane.extent:
                continue
            most = min(shuffles.BLOCK_BYTES // buffer.dtype.bytes, lane.extent)
            # A read with a short stride is better picked from whole vectors than from a part block.
            is_near = (
                access.offsets
                and abs(access.offsets[1] - access.offsets[0]) <= shuffles.WIDEST_SPAN
            )
            for shift, block in shuffles.neighbours(found, most).items():
                if not is_near or len(block) * buffer.dtype.bytes == shuffles.BLOCK_BYTES:
                    self._blocks |= dict.fromkeys(block, (access._replace(shift=shift), block))

    def _load_block(self, place: Read) -> Val:
        access, block = self._blocks[place]
        element, size = memory_type(place.dtype), place.dtype.bytes
        start = self.address(place.buffer, access)
        if access.offsets and access.everywhere is TRUE and access.varying is TRUE:
            spare = access.offsets[access.active.index(1)]
            pairs = zip(access.offsets, access.active, strict=True)
            rows = [(start, x if on else spare) for x, on in pairs]
        else:
            rows = [(self._row(start, element, access, n), 0) for n in range(len(access.active))]
        vectors = shuffles.transposed(self.code, rows, element, size, len(block))
        return self._shared(place, block, vectors)

    def _row(self, start: Val, element: str, access: Access, lane: int) -> Val:
        """One lane's address, where sizes decide it or its mask."""
        if not access.active[lane]:
            return ZEROS
        mask = make.op("and", access.everywhere, access.varying)
        offset, mask = substitute([access.spread, mask], {self.values.lane: index.as_index(lane)})
        pointer = self.code.offset(start, element, self.values(offset))
        return pointer if mask is TRUE else self.code.select(self.values(mask), pointer, ZEROS)

    def find_weaves(self, places: Sequence[Read]) -> None:
        """Finds the stores that can be interleaved, among some whose order does not matter."""
        lane = self.values.lane
        self.weaves = weaves_in([(each, self._access_of(each, lane)) for each in places])

    def store(self, place: Read, value: Val, streaming: bool) -> None:
        code, lane = self.code, self.values.lane
        lanes = value.lanes or self.values.lanes_of(place)
        value = code.splat(code.convert("zext", value, memory_type(place.dtype)), lanes)
        stores = [(self._access_of(place, lane), value)]
        if weave := self.weaves.get(place):
            stores = weave.add(code, place, value, lane, streaming)
        for access, vector in stores:
            self._store(place.buffer, access, vector, streaming)

    def _store(self, buffer: Buffer, access: Access, value: Val, streaming: bool) -> None:
        if access.everywhere is FALSE or not any(access.active):
            return
        code, size, lanes = self.code, buffer.dtype.bytes, value.lanes
        allowed = None if access.everywhere is TRUE else self.values(access.everywhere)
        with code.only_if(allowed), self.values.scope():
            if not lanes:
                code.do(f"store {value}, {self.address(buffer, access)}, align {size}")
            elif access.offsets and access.is_contiguous:
                first = self.address(buffer, access, access.offsets[0])
                self._store_vector(first, value, size, access, self._streams(buffer, streaming))
            else:
                pointers = aligned(self._lane_addresses(buffer, access), size)
                mask = self._mask(access, access.varying)
                code.do(f"call void @llvm.masked.scatter({value}, {pointers}, {mask})")

    def _streams(self, buffer: Buffer, streaming: bool) -> Expr:
        """A result whose sizes make it small in this call is better left in the caches."""
        if streaming and not is_fixed(buffer.bytes):
            return index.at_most(self.target.l3_bytes // 2, buffer.bytes)
        return TRUE if streaming else FALSE

    def _store_vector(
        self, first: Val, value: Val, size: int, access: Access, streams: Expr
    ) -> None:
        code, known = self.code, access.varying is TRUE
        if known and all(access.active) and streams is not FALSE and value.lanes * size >= 16:
            self._stream(first, value, size, streams)
        elif known and all(access.active):
            code.do(f"store {value}, {first}, align {size}")
        elif known and not self._has_masked_moves(size, storing=True):
            for start, width in _pieces(access.active):
                piece = shuffles.part(code, value, start, width)
                code.do(f"store {piece}, {code.offset(first, value.element, start)}, align {size}")
        elif (count := self._prefix(access)) and not self._has_masked_moves(size, storing=True):
            self._store_prefix(first, value, size, count)
        else:
            mask = self._mask(access, access.varying)
            if self.target.has("avx512f") and value.element in ("i8", "i16", "i32"):
                value = _fenced(code, value, size)
            code.do(f"call void @llvm.masked.store({value}, {aligned(first, size)}, {mask})")

    def _prefix(self, access: Access) -> Val | None:
        """If the mask holds in the first so many lanes, how many."""
        lane, count = self.values.lane, index.as_index(sum(access.active))
        if access.varying.reads or not all(access.active[: count.lo]):
            return None
        for part in make.conjuncts(access.varying):
            if not is_op(part, "nonneg") or index.stride(part.args[0], lane) != -1:
                return None
            count = index.minimum(count, index.weighted_sum([(part.args[0], 1), (lane, 1)], 1))
        return self.values(index.maximum(count, 0))

    def _store_prefix(self, first: Val, value: Val, size: int, count: Val) -> None:
        """Stores a piece for each bit of `count`, since a masked store is slow on some chips."""
        code, width = self.code, value.lanes
        with code.only_if(code.compare("icmp eq", count, width)):
            code.do(f"store {value}, {first}, align {size}")
        while width := width // 2:
            low, high = (shuffles.part(code, value, start, width) for start in (0, width))
            is_stored = code.compare("icmp ne", piece := code.binary("and", count, width), 0)
            with code.only_if(is_stored):
                code.do(f"store {low}, {first}, align {size}")
            value, first = code.select(is_stored, high, low), code.offset(first, low.element, piece)

    def _stream(self, first: Val, value: Val, size: int, streams: Expr) -> None:
        """A non-temporal store must be aligned. The caller's array may not be, so test it."""
        code, self.streamed = self.code, True
        width = min(value.lanes * size, self.target.vector_bytes)
        low_bits = code.binary("and", code.convert("ptrtoint", first, "i64"), width - 1)
        if streams is not TRUE:
            low_bits = code.select(self.values(streams), low_bits, low_bits.like(1))
        # LLVM would merge two stores to one place and drop the hint, unless one is volatile.
        with code.only_if(code.compare("icmp eq", low_bits, 0)):
            code.do(f"store {value}, {first}, align {width}, !nontemporal !{{i32 1}}")
        with code.only_if(code.compare("icmp ne", low_bits, 0)):
            code.do(f"store volatile {value}, {first}, align {size}")

    def prefetch(self, place: Read) -> None:
        pointer = self.address(place.buffer, self._access_of(place, self.values.lane))
        self.code.do(f"call void @llvm.prefetch({pointer}, i32 0, i32 3, i32 1)")


def _has_data(position: Expr) -> bool:
    return any(is_op(atom, "clamp") for atom in index.terms_of(position)[0])


def _fenced(code: Code, loaded: Val, size: int) -> Val:
    """Keeps a masked load or store an instruction of its own, at no cost.

    LLVM 22 folds a load into an AVX-512 instruction that has the same mask. To save a register
    copy, it may later take the load out again, without its mask, and so read past the end of the
    array. It also folds a truncation into a store, and then writes a single active lane too wide.
    """
    lanes = max(loaded.lanes, shuffles.BLOCK_BYTES // size)
    padded = code.shuffle(loaded, None, [min(n, loaded.lanes) for n in range(lanes)])
    floats = lanes * size // 4  # The fence takes no other type.
    bits = code.let(f"bitcast {padded} to <{floats} x float>", "float", floats)
    fenced = code.call("llvm.arithmetic.fence", bits, bits)
    restored = code.let(f"bitcast {fenced} to {padded.type}", loaded.element, lanes)
    return code.shuffle(restored, None, range(loaded.lanes))


def _pieces(active: Sequence[int]) -> list[tuple[int, int]]:
    """The active lanes as runs, each a power of two long."""
    found, start = [], 0
    while start < len(active):
        run = [*active[start:], 0].index(0)
        width = 1 << max(run.bit_length() - 1, 0)
        found += [(start, width)] if run else []
        start += width
    return found
