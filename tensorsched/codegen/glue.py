"""Emits the functions that run a sequence's steps. Each returns at the first fault.

The top level runs once in a call, so it is not optimised. Each outermost loop is a function of its
own, which is. Small kernels are inlined there, and small buffers are on its stack. LLVM then turns
a body of scalar steps into one tight loop, with its values in registers. A loop whose trips
threads share is a function too, and each run of it has its own temporaries, from the heap.
"""

import contextlib
import itertools
from collections import abc

from tensorsched.codegen import carrying, heap, tasks
from tensorsched.codegen.module import answer_count
from tensorsched.codegen.native import SCALAR_LOOPS
from tensorsched.codegen.sequence import NO_MEMORY, PlannedCall, Sequence, Uses
from tensorsched.codegen.sizing import any_is_too_large, values_of_sizes
from tensorsched.codegen.text import Code, Val, literal
from tensorsched.ir import control, index, make
from tensorsched.ir.control import ENDLESS, Branch, Loop, Measure, Region, Require, Step
from tensorsched.ir.expr import FALSE, Buffer, Expr, SizeVar
from tensorsched.ir.stmt import FAULT_INDEX_BITS

BUFFERS, _ARENA, _NULL = Val("%buffers", "ptr"), Val("%arena", "ptr"), Val("null", "ptr")
_POOL, _HEAP = Val("%pool", "ptr"), Val("%heap", "ptr")
_START, _STOP = Val("%start", "i64"), Val("%stop", "i64")
# Up to so many bytes, a part that cannot use the arena gets its scratch on the stack.
_STACK_SCRATCH = 4096
# LLVM's time grows faster than a function's length, and there is nothing to optimise.
_AS_WRITTEN = "noinline nounwind optnone"


class Glue:
    """One entry point and the functions that it needs. Its temporaries lie at `offsets` in the
    arena, and the arena of whichever part is running starts at `scratch`."""

    def __init__(
        self,
        sequence: Sequence,
        slots: abc.Mapping[Buffer, int],
        offsets: abc.Mapping[Buffer, int],
        scratch: int,
    ) -> None:
        self.sequence, self.slots, self.offsets, self.scratch = sequence, slots, offsets, scratch
        self.blocks = {x: n for n, block in enumerate(sequence.blocks) for x in block.offsets}
        # Each part numbers its faults from 1, so the number of faults in earlier parts is added.
        self.faults_before = [0, *itertools.accumulate(len(x.faults) for x in sequence.parts)]
        self.loops: list[str] = []
        # After the sequence's own blocks come the parts' scratch and a shared loop's temporaries.
        self.block_count = len(sequence.blocks) + 2

    def fault(self, error: str) -> int:
        number = self.faults_before[-1] + self.sequence.own_faults.index(error) + 1
        return number << FAULT_INDEX_BITS

    def entry(self, name: str, steps: abc.Sequence[Step]) -> str:
        sequence, writer, is_run = self.sequence, _Writer(self, is_loop=False), name == "ts_run"
        if is_run and sequence.sizes:
            names = [size.name for size in sequence.sizes]
            writer.values.load_sizes(writer.slot(len(self.slots)), names)
        writer.steps(steps)
        for output, descriptor in sequence.descriptors.items() if is_run else ():
            writer.describe(output, descriptor)
        writer.code.do("ret i64 0")
        given = f"{BUFFERS}, {_ARENA}, {_POOL}"
        if not is_run or not sequence.local_sizes:
            return f"define i64 @{name}({given}) {_AS_WRITTEN} {{\n{writer.code}\n}}"
        with heap.table(code := Code(), self.block_count) as table:
            fault = code.call("glue.run", literal(0), given, table)
        code.do(f"ret {fault}")
        texts = [
            f"define i64 @{name}({given}) {_AS_WRITTEN} {{\n{code}\n}}",
            f"define internal i64 @glue.run({given}, {_HEAP}) {_AS_WRITTEN} {{\n{writer.code}\n}}",
        ]
        loops = [SCALAR_LOOPS, *self.loops, carrying.EXCHANGE] if self.loops else []
        return "\n\n".join([*texts, *loops, heap.GROW, *heap.DECLARATIONS])


class _Writer:
    def __init__(self, glue: Glue, is_loop: bool) -> None:
        self._glue, self._sequence, self._is_loop = glue, glue.sequence, is_loop
        self.code = Code()
        self.values = values_of_sizes(self.code, _NULL, ())
        self._addresses: dict[Buffer, Val] = {}
        self._block_starts: dict[int, Val] = {}
        self._table: Val | None = None
        self._small_scratch: Val | None = None
        self._is_shared = False  # Whether several threads may run this function at once.

    def slot(self, number: int) -> Val:
        return self.code.let(f"load ptr, {self.code.offset(BUFFERS, 'ptr', number)}", "ptr")

    def _address(self, buffer: Buffer) -> Val:
        glue = self._glue
        if buffer in self._addresses:
            return self._addresses[buffer]
        if buffer in glue.slots:
            return self.slot(glue.slots[buffer])
        if (block := glue.blocks.get(buffer)) is not None:
            start, offset = self._block_starts[block], self._sequence.blocks[block].offsets[buffer]
        elif self._is_loop and carrying.is_small(buffer):
            return self._addresses.setdefault(buffer, self.code.alloca(buffer.bytes))
        else:
            start, offset = _ARENA, glue.offsets[buffer]
        return self.code.offset(start, "i8", self.values.extent(offset))

    def describe(self, output: Buffer, descriptor: Buffer) -> None:
        code, words = self.code, self._address(descriptor)
        heap.hand_over(code, _HEAP, self._glue.blocks[output], words)
        for n, extent in enumerate(output.shape, 2):
            code.do(f"store {self.values(index.as_index(extent))}, {code.offset(words, 'i64', n)}")

    def steps(self, steps: abc.Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Measure):
                self._bind(
                    step.size, self.code.let(f"load i64, {self._address(step.source)}", "i64")
                )
            elif isinstance(step, Require):
                self._fail_if(make.op("not", step.condition), step.error)
            elif isinstance(step, Region):
                self._region(step)
            else:
                self._call(step)

    def _fail_if(self, condition: Expr, error: str) -> None:
        if condition is not FALSE:
            self.code.return_if(self.values(condition), literal(self._glue.fault(error)))

    def _bind(self, size: SizeVar, value: Val) -> None:
        self.values.sizes[size.name] = value
        for n, block in enumerate(self._sequence.blocks):
            if block.size is size:
                self._fail_if(any_is_too_large(block.offsets), NO_MEMORY)
                self._block_starts[n] = self._reserve(n, self.values(index.as_index(block.bytes)))

    def _reserve(self, block: int, size: Val) -> Val:
        return heap.reserve(self.code, _HEAP, block, size, self._glue.fault(NO_MEMORY))

    def _call(self, call: PlannedCall) -> None:
        code, part = self.code, self._sequence.parts[call.part]
        pointers = [self._address(each) if each else _NULL for each in call.buffers]
        pointers += [self._size_table(tuple(call.sizes))] if call.sizes else []
        if self._is_loop:  # LLVM can do away with a table that only an inlined kernel sees.
            table = code.alloca(8 * len(pointers))
        else:
            calls = [*self._sequence.setup, *self._sequence.calls] if not self._table else []
            table = self._table or code.alloca(8 * max(len(x.buffers) + 1 for x in calls))
            self._table = table
        for place, pointer in enumerate(pointers):
            code.do(f"store {pointer}, {code.offset(table, 'ptr', place)}")
        is_local = self._is_shared or self._sequence.latest_size(call.sizes) is not None
        if is_local and part.most_scratch > _STACK_SCRATCH:
            scratch = self._scratch_for(call, pointers[-1])
        elif is_local and part.most_scratch:
            scratch = self._small_scratch = self._small_scratch or code.alloca(_STACK_SCRATCH)
        else:
            scratch = code.offset(_ARENA, "i8", self.values.extent(self._glue.scratch))
        fault = self._call_part(call.part, call.entry, table, scratch, _POOL)
        if part.faults:
            before = self._glue.faults_before[call.part] << FAULT_INDEX_BITS
            code.return_if(code.compare("icmp ne", fault, 0), code.binary("add", fault, before))

    def _call_part(self, number: int, entry: str, *args: Val) -> Val:
        is_inlined = self._is_loop and self._sequence.parts[number].is_inlined
        call = f"call i64 @part{number}.{entry}({', '.join(map(str, args))})"
        return self.code.let(call + " alwaysinline" * is_inlined, "i64")

    def _size_table(self, sizes: tuple[Expr, ...]) -> Val:
        code, known = self.code, self.values.known
        if sizes not in known or self._is_loop:
            known[sizes] = table = code.alloca(8 * len(sizes))
            for n, size in enumerate(sizes):
                code.do(f"store {self.values(size)}, {code.offset(table, 'i64', n)}")
        return known[sizes]

    def _scratch_for(self, call: PlannedCall, sizes: Val) -> Val:
        """The arena of a part whose needs follow local sizes, or that several threads call."""
        code, part = self.code, self._sequence.parts[call.part]
        shared, own = literal(part.arena_bytes), literal(part.thread_bytes)
        if call.sizes:
            answers = code.alloca(8 * answer_count(part))
            refusal = self._call_part(call.part, "ts_sizes", sizes, answers)
            code.return_if(
                code.compare("icmp ne", refusal, 0), literal(self._glue.fault(NO_MEMORY))
            )
            shared, own = (
                code.let(f"load i64, {code.offset(answers, 'i64', n)}", "i64") for n in (0, 1)
            )
        threads = code.let(f"load i64, {code.offset(_POOL, 'i64', 1)}", "i64")
        size = code.binary("add", shared, code.binary("mul", own, threads))
        return self._reserve(len(self._sequence.blocks), size)

    def _region(self, region: Region) -> None:
        self._copy_all(region.outputs, region.inits)
        if isinstance(region, Branch):
            self._branch(region)
        elif isinstance(region, Loop):
            is_shared = bool(region.least_shared) and not any(
                map(carrying.is_small, region.outputs)
            )
            if self._is_loop and not is_shared:
                self.loop(region, *map(self.values, region.expressions))
            else:
                self._call_loop(region, is_shared)

    def _copy_all(self, homes: abc.Sequence[Buffer], sources: abc.Sequence[Buffer | None]) -> None:
        for home, source in zip(homes, sources, strict=True):
            if source and source is not home:
                # At the top level, the two are one memory if the call has donated an argument.
                copy = carrying.copy if self._is_loop else carrying.copy_unless_same
                copy(self.values, self._address(home), self._address(source), home)

    @contextlib.contextmanager
    def _body(self) -> abc.Iterator[None]:
        """What a body binds is forgotten after it, or a later shared loop would be passed that."""
        sizes, starts = dict(self.values.sizes), dict(self._block_starts)
        with self.values.scope():
            yield
        self.values.sizes, self._block_starts = sizes, starts

    def _branch(self, branch: Branch) -> None:
        code = self.code
        *labels, after = map(code.name, ("then", "else", "after"))
        code.do(f"br {self.values(branch.expressions[0])}, label %{labels[0]}, label %{labels[1]}")
        for label, body in zip(labels, branch.bodies, strict=True):
            code.start(label)
            with self._body():
                self.steps(body.steps)
                self._copy_all(branch.outputs, body.results)
            code.do(f"br label %{after}")
        code.start(after)

    def loop(self, loop: Loop, start: Val, stop: Val) -> None:
        code, (body,) = self.code, loop.bodies
        moves = carrying.Carrying(self.values, loop.outputs, body.results, self._address)
        counter, (head, trip, after) = code.alloca(8), map(code.name, ("head", "trip", "after"))
        code.do(f"store {start}, {counter}")
        code.do(f"br label %{head}")
        code.start(head)
        position = code.let(f"load i64, {counter}", "i64")
        goes_on = code.compare("icmp slt" if loop.step > 0 else "icmp sgt", position, stop)
        goes_on = literal(1, "i1") if loop.expressions[1].lo >= ENDLESS else goes_on
        if loop.going is not None:
            going = code.let(f"load i8, {self._address(loop.outputs[loop.going])}", "i8")
            goes_on = code.binary("and", goes_on, code.compare("icmp ne", going, 0))
        code.do(f"br {goes_on}, label %{trip}, label %{after}")
        code.start(trip)
        with self._body():
            moved = moves.addresses()
            outside = {x: self._addresses.get(x) for x in moved}
            self._addresses |= moved
            self._bind(loop.index, position)
            self.steps(body.steps)
            moves.end_trip()
        self._addresses = {x: at for x, at in (self._addresses | outside).items() if at}
        code.do(f"store {code.binary('add nsw', position, loop.step)}, {counter}")
        code.do(f"br label %{head}")
        code.start(after)
        moves.end_loop()

    def _call_loop(self, loop: Loop, is_shared: bool) -> None:
        """Buffers that outlast a trip never overlap, which `noalias` tells LLVM."""
        glue, inner, uses = self._glue, _Writer(self._glue, is_loop=True), self._sequence.uses
        shared = dict.fromkeys(
            [*uses.lasting[loop], *(x for x in uses.of(loop) if x in glue.slots)]
        )
        own = {buffer: Val(f"%buffer{n}", "ptr") for n, buffer in enumerate(shared)}
        inner._addresses = {x: at for x, at in own.items() if not carrying.is_small(x)}
        inner._block_starts = {n: Val(f"%block{n}", "ptr") for n in self._block_starts}
        sizes = self.values.sizes
        inner.values.sizes = {name: Val(f"%size{n}", "i64") for n, name in enumerate(sizes)}
        parameters = [f"ptr noalias {x.text}" for x in (*own.values(), _ARENA)]
        parameters += map(str, [*inner._block_starts.values(), *inner.values.sizes.values()])
        parameters += [f"ptr noalias {_HEAP.text}", *map(str, (_POOL, _START, _STOP))]
        for buffer in filter(carrying.is_small, own):
            inner._addresses[buffer] = inner.code.alloca(buffer.bytes)
            carrying.copy(inner.values, inner._addresses[buffer], own[buffer], buffer)
        if is_shared:
            inner._take_own_temporaries(loop)
        # Where the bounds are the loop's own, LLVM can make use of what they are.
        inner.loop(loop, *((_START, _STOP) if is_shared else map(inner.values, loop.expressions)))
        for buffer in filter(carrying.is_small, loop.outputs):
            carrying.copy(inner.values, own[buffer], inner._addresses[buffer], buffer)
        inner.code.do("ret i64 0")
        name = f"glue.loop{len(glue.loops)}"
        head = f"define internal i64 @{name}({', '.join(parameters)}) #0"
        glue.loops.append(f"{head} {{\n{inner.code}\n}}")
        given = [*map(self._address, own), _ARENA, *self._block_starts.values(), *sizes.values()]
        bounds = [*map(self.values, loop.expressions)]
        if is_shared:
            task, fault = tasks.shared(
                self.code, name, given, _POOL, loop, bounds, glue.block_count
            )
            glue.loops.append(task)
        else:
            fault = self.code.call(name, literal(0), *given, _HEAP, _POOL, *bounds)
        self.code.return_if(self.code.compare("icmp ne", fault, 0), fault)

    def _take_own_temporaries(self, loop: Loop) -> None:
        """Those whose sizes the loop itself gives come from this run's heap anyway."""
        sequence, steps = self._sequence, Uses(loop.bodies[0].steps).steps
        bound = {control.size_bound_by(step) for step in control.steps_in([loop])} - {None}
        used = {x for step in steps for x in step if x not in self._addresses}
        own = {
            x
            for x in used
            if not carrying.is_small(x) and sequence.latest_size(x.shape) not in bound
        }
        offsets, end = sequence.placed(steps, own)
        start = (
            self._reserve(self._glue.block_count - 1, self.values(index.as_index(end)))
            if own
            else _NULL
        )
        self._addresses |= {
            x: self.code.offset(start, "i8", self.values.extent(n)) for x, n in offsets.items()
        }
        self._is_shared = True
