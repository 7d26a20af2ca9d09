"""Which kernels may write over an input, and the order that lets updates do so.

An element-wise kernel may, if each element of its outputs depends only on the same element of that
input. An update may write over its base, unless a point reads what another point writes. Either
does so only if no later kernel reads the input. So an update waits for the other readers of its
base, where they do not depend on it:

    b = update(a, row 3)                  c = sum(a)
    c = sum(a)                            b = update(a, row 3), in the memory of a
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.structure import array_of, can_fault
from tensorsched.ir.expr import Expr, Read
from tensorsched.ir.walk import in_order, reads_in, rewrite, substitute
from tensorsched.language.definition import Array, Definition, definitions_of
from tensorsched.language.overlaps import is_in_step, may_write_over, reshaped_from


def may_overwrite(
    kernel: FusedKernel, source: Array, output: Array, is_donated: bool = False
) -> bool:
    """Whether `output` can take the memory of `source`, whatever the kernel's schedule is.

    So can the epilogue of a reduction, as in `w -= rate * gradient`. That may then need scratch
    memory for its totals, so it does only where the source `is_donated`, which saves a copy.
    """
    if source.bytes != output.bytes or source.size != output.size or not kernel.may_run_in_place:
        return False
    if any(each.shape != output.shape for each in kernel.outputs):  # They are written in turn.
        return False
    *others, last = kernel.operators

    def is_simple(stage: Definition) -> bool:
        is_inner = stage.outputs[0] not in kernel.outputs
        return stage.is_map or (is_donated and is_inner and stage.reduction is not None)

    if not kernel.is_update:
        return all(is_simple(x) and not can_fault(x) for x in kernel.operators) and (
            _in_step_with(source, kernel.operators) is not None
        )
    assert last.update is not None
    if len(kernel.outputs) > 1:
        return False
    base, producers = last.update.base, {x: each for each in others for x in each.outputs}
    while base in producers and (copied := reshaped_from(producers[base])):
        base = copied
    exprs = _in_terms_of(source, last.expressions, others)
    if exprs is None:
        return False
    if base is source:
        return may_write_over(last, source, exprs)
    # The base is computed, and takes the source's memory before any point is written.
    is_read_late = any(read.buffer is source for read in reads_in(exprs))
    return not is_read_late and base in (_in_step_with(source, others) or ())


def _in_step_with(source: Array, stages: Sequence[Definition]) -> set[Array] | None:
    """The arrays that depend on `source`, if each element does only on the same one of that."""
    reached = {source}
    for stage in stages:
        if reached.isdisjoint(stage.inputs):
            continue
        reads = [read for read in reads_in(stage.results) if array_of(read) in reached]
        if not stage.is_map or not all(is_in_step(read, stage) for read in reads):
            return None
        reached.update(stage.outputs)
    return reached


def _in_terms_of(
    source: Array, exprs: Sequence[Expr], stages: Sequence[Definition]
) -> Sequence[Expr] | None:
    """`exprs` with the stages that depend on `source` written out, or None if one is no map."""
    reached = {source}
    for stage in stages:
        reached.update(() if reached.isdisjoint(stage.inputs) else stage.outputs)
    for stage in reversed(stages):
        reads = [read for read in reads_in(exprs) if read.buffer in stage.outputs]
        if not reads or stage.outputs[0] not in reached:
            continue
        if not stage.is_map:
            return None

        def written_out(node: Expr, stage: Definition = stage) -> Expr:
            if not isinstance(node, Read) or node.buffer not in stage.outputs:
                return node
            result = stage.results[stage.outputs.index(array_of(node))]
            return substitute([result], dict(zip(stage.axes, node.indices, strict=True)))[0]

        exprs = rewrite(exprs, written_out, lambda node: node.reads)
    return exprs


def with_hazards_stored(kernel: FusedKernel) -> list[FusedKernel]:
    """The kernel, after others for those operands of its update that keep it from being in place.

    Fusion looks for them with numbers in the place of sizes. It misses `a[i] += a[j]` if it happens
    to take one number for both.
    """
    *others, last = kernel.operators
    base = last.update and last.update.base
    if not isinstance(base, Array) or base not in kernel.reads or kernel.outputs[1:]:
        return [kernel]
    outside, kernels = set(kernel.reads), []
    for operand in () if may_overwrite(kernel, base, kernel.outputs[0]) else last.inputs:
        stages = definitions_of([operand], given=outside)
        if stages and stages[-1] in others and any(base in each.inputs for each in stages):
            kernels.append(FusedKernel(kernel.graph, stages, stages[-1].outputs))
            outside.update(stages[-1].outputs)
    rest = definitions_of(kernel.outputs, given=outside)
    return [*kernels, FusedKernel(kernel.graph, rest, kernel.outputs)]


def _replaced_inputs(kernel: FusedKernel) -> list[Array]:
    """The graph's inputs in whose memory a kernel could make results that nothing else reads."""
    graph = kernel.graph
    ends = [x for x in kernel.outputs if graph.uses[x] == 1 and x in graph.outputs]
    given = (x for x in kernel.reads if x.producer is None and x.data is None)
    return [x for x in given if any(may_overwrite(kernel, x, end, True) for end in ends)]


def _results_early(kernels: Sequence[FusedKernel]) -> Sequence[FusedKernel]:
    """Of several results, those with the shortest chains of kernels before them are made first.

    In a backward pass that is the last layer's gradient, which then frees that layer's arrays.
    """
    makers = {array: kernel for kernel in kernels for array in kernel.outputs}
    places, depths = {kernel: n for n, kernel in enumerate(kernels)}, dict[FusedKernel, int]()
    before = {
        x: sorted({makers[y] for y in x.reads if y in makers}, key=places.__getitem__)
        for x in kernels
    }
    for kernel in kernels:
        depths[kernel] = 1 + max((depths[each] for each in before[kernel]), default=0)
    read = {each for earlier in before.values() for each in earlier}
    ends = sorted((kernel for kernel in kernels if kernel not in read), key=depths.__getitem__)
    return in_order(ends, before.__getitem__) if ends[1:] else kernels


def readers_first(kernels: Sequence[FusedKernel]) -> list[FusedKernel]:
    """The kernels in an order that frees memory early. One that could overwrite an array, such as
    an update, is held back while that array has readers that could run."""
    kernels = _results_early(kernels)
    replaced = {kernel: _replaced_inputs(kernel) for kernel in kernels}
    if not any(kernel.is_update or replaced[kernel] for kernel in kernels):
        return list(kernels)
    made = {array for kernel in kernels for array in kernel.outputs}
    readers: defaultdict[Array, list[int]] = defaultdict(list)
    for n, kernel in enumerate(kernels):
        for array in kernel.reads:
            readers[array].append(n)
    unread = Counter({array: len(numbers) for array, numbers in readers.items()})
    missing = [len(made.intersection(kernel.reads)) for kernel in kernels]
    ready, held, order = [n for n, count in enumerate(missing) if not count], list[int](), []

    def must_wait(kernel: FusedKernel) -> bool:
        shared = (array for array in kernel.reads if unread[array] > 1)
        if kernel.is_update:
            return any(may_overwrite(kernel, x, kernel.outputs[0]) for x in shared)
        return any(unread[array] > 1 for array in replaced[kernel])

    while ready or held:
        if ready and must_wait(kernels[ready[0]]):
            heapq.heappush(held, heapq.heappop(ready))
            continue
        order.append(kernel := kernels[heapq.heappop(ready or held)])
        unread.subtract(kernel.reads)
        for n in (n for array in kernel.outputs for n in readers[array]):
            missing[n] -= 1
            if not missing[n]:
                heapq.heappush(ready, n)
        if held and not must_wait(kernels[held[0]]):
            heapq.heappush(ready, heapq.heappop(held))
    return order
