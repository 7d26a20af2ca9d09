"""Reverse-mode differentiation of compute definitions.

The stages between some sources and some outputs are visited from last to first. By then each has
all the pieces of its outputs' cotangents. Its rule turns those into a cotangent for each read, and
`reads.py` turns that into pieces for the array that is read. All that this declares is ordinary
stages, which can be fused, scheduled, batched and differentiated again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tensorsched.errors import ComputeError
from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Read, Var, is_op
from tensorsched.ir.printer import quote
from tensorsched.ir.walk import checked_read, in_order, postorder, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.ranges import is_unbounded
from tensorsched.language.value import Value, as_value
from tensorsched.transforms import pieces, rules
from tensorsched.transforms.dependence import Stated, differentiable_operands, maker_of
from tensorsched.transforms.expressions import Cotangent, NotDifferentiable
from tensorsched.transforms.pieces import Piece, linear_terms
from tensorsched.transforms.ragged import flattened
from tensorsched.transforms.reads import transposed
from tensorsched.transforms.shifts import idle_maxima
from tensorsched.transforms.stages import axes_for, filled, widened


class Backward:
    """One backward pass. Arrays that depend on the `sources` are *active*.

    The *maker* of an array is what it is differentiated through: its stage, or a derivative that
    its operator has stated. A front end that has loops and branches adds those as makers too.
    """

    def __init__(self, sources: Sequence[Array]) -> None:
        self.sources = sources
        self.active = set(sources)
        self.idle: set[Array] = set()  # maxima whose cotangent `shifts.py` proves to be zero
        self.is_source = set(sources).__contains__
        self._pieces: defaultdict[Array, list[Piece]] = defaultdict(list)
        self._flat: dict[object, tuple[Var, dict[Var, Expr]]] = {}
        self._given: set[Array] = set()  # the caller's cotangents, which are in memory already

    def maker(self, array: Array) -> Any:
        return None if self.is_source(array) else maker_of(array)

    def operands(self, array: Array) -> Sequence[Array]:
        return differentiable_operands(maker) if (maker := self.maker(array)) else ()

    def gradients(
        self, seeds: Sequence[tuple[Array, Array]], earlier: Sequence[Array | None] = ()
    ) -> list[Array]:
        """The cotangent of each source, from pairs of an array and its cotangent.

        Each is added to the `earlier` total of that source, if there is one.
        """
        seeds = [*((x, y) for x, y in zip(self.sources, earlier, strict=False) if y), *seeds]
        self._given.update(cotangent for _, cotangent in seeds)
        self.through(seeds)
        totals = {each: self.take(each) for each in dict.fromkeys(self.sources)}
        return [totals[each] for each in self.sources]

    def through(self, seeds: Sequence[tuple[Array, Array]], stop: Collection[Array] = ()) -> None:
        """Passes cotangents back, as far as the sources or the arrays in `stop`."""

        def operands(array: Array) -> Sequence[Array]:
            return () if array in stop else self.operands(array)

        def makers(arrays: Sequence[Array]) -> list[Any]:
            wanted = (x for x in arrays if x in self.active and x not in stop)
            return [maker for x in wanted if (maker := self.maker(x))]

        roots, outputs = [array for array, _ in seeds], defaultdict[Any, list[Array]](list)
        arrays = in_order(roots, operands)
        self.idle |= idle_maxima(
            arrays, {*roots, *(x for x in arrays if x in stop)}, self.maker, operands
        )
        for array in arrays:
            if array not in self.idle and not self.active.isdisjoint(operands(array)):
                self.active.add(array)
        if not stop:
            self.group(roots)
        for array in arrays:
            if array in self.active and array not in stop:
                outputs[self.maker(array)].append(array)
        for array, cotangent in seeds:
            self.add(array, cotangent)
        order = in_order(
            makers(roots), lambda x: makers([z for y in outputs[x] for z in operands(y)])
        )
        for maker in reversed(order):
            if needed := [x for x in outputs[maker] if self._pieces.get(x)]:
                self.visit(maker, needed)

    def group(self, roots: Sequence[Array]) -> None:
        """Once the active arrays are known, a subclass may give several of them one maker."""

    def visit(self, maker: Any, outputs: Sequence[Array]) -> None:
        """Passes on the cotangents of these outputs of one maker."""
        seeds = {array: self._total(array) for array in outputs}
        try:
            if isinstance(maker, Stated):
                self._visit_stated(maker, rules.Seed(*seeds[maker.result], self))
            else:
                rules.apply(self, maker, {x: rules.Seed(*pair, self) for x, pair in seeds.items()})
        except NotDifferentiable as error:
            raise ComputeError(
                f"cannot differentiate {self.label(outputs[0])}, since {error}. Write it in "
                "another way, or pass its operand through ts.stop_gradient."
            ) from None

    def label(self, array: Array) -> str:
        return quote(array.name)

    def add(self, array: Array, cotangent: Array) -> None:
        if array in self.active:
            self._pieces[array].append(pieces.whole(cotangent))

    def take(self, array: Array) -> Array:
        """The sum of what an array has received so far, which it then forgets."""
        has_any = self._pieces.get(array)
        return self._total(array)[0] if has_any else filled(name_for(array), array)

    def has_cotangent(self, array: Array) -> bool:
        return bool(self._pieces.get(array))

    def _total(self, array: Array) -> tuple[Array, Array | None]:
        return pieces.total(array, self._pieces.pop(array), name_for(array), self._given)

    def is_active(self, node: Expr) -> bool:
        return isinstance(node, Read) and node.buffer in self.active

    def element(self, cotangent: Array, indices: Sequence[Expr]) -> Expr:
        """One element of a cotangent. If that is only a view which this pass has made, such as the
        broadcast that transposes a sum, its source is read instead, which is smaller to pad."""
        stage = cotangent.producer
        if cotangent not in self._given and stage and stage.is_map and _is_linear(stage.results[0]):
            return substitute(stage.results, dict(zip(stage.axes, indices, strict=True)))[0]
        return Read(cotangent, tuple(indices))

    def send(
        self, cotangents: Mapping[Expr, Cotangent], variables: Sequence[Var], within: Sequence[Expr]
    ) -> None:
        """Turns the cotangent of each read into pieces for the array that it reads.

        The reads run over `variables`, and the expressions `within` hold their checks of indices.
        """
        checks: defaultdict[Expr | None, list[Expr]] = defaultdict(list)
        for node in postorder(within, lambda node: node.reads):
            if is_op(node, "checked"):
                checks[checked_read(node)].append(node)
        for read, cotangent in cotangents.items():
            if isinstance(read, Read):
                found = checks[read]
                read, cotangent = self._through_views(read, cotangent)
                assert isinstance(read.buffer, Array)
                self._pieces[read.buffer] += self._pieces_of(read, cotangent, variables, found)

    def _pieces_of(
        self, read: Read, cotangent: Cotangent, variables: Sequence[Var], checks: Sequence[Expr]
    ) -> Iterator[Piece]:
        if axis := next((x for x in variables if is_unbounded(x) and x in read.vars), None):
            key = axis, cotangent.conditions
            self._flat[key] = self._flat.get(key) or flattened(*key, self.measure)
            point, places = self._flat[key]
            moved, value, *rest = substitute([read, cotangent.value, *checks, *key[1]], places)
            assert isinstance(moved, Read)
            cotangent = Cotangent(value, tuple(rest[len(checks) :]))
            variables = point, *(each for each in variables if each not in places)
            return self._pieces_of(moved, cotangent, variables, rest[: len(checks)])
        return transposed(read, cotangent, variables, checks, name_for(read.buffer))

    def measure(self, count: Array) -> int:
        """Makes an extent of a scalar that is computed from data. Only a trace can do that."""
        raise NotDifferentiable(
            "it reads along a range whose length comes from data, which takes a jitted function"
        )

    def _through_views(self, read: Read, cotangent: Cotangent) -> tuple[Read, Cotangent]:
        """Follows a read through views and padding, if its index then slides over their source.

        The cotangent goes straight to that source. None is then computed for a convolution's
        padding, nor for each tap of a `sliding_window_view`.
        """
        best = read, cotangent
        while _is_linear(read) and isinstance(read.buffer, Array):
            view = self.maker(read.buffer)
            if not isinstance(view, Definition) or not view.is_map or view.results[1:]:
                break
            (element,) = substitute(view.results, dict(zip(view.axes, read.indices, strict=True)))
            test: Expr | None = None
            if is_op(element, "select") and isinstance(element.args[2], Const):
                test, element, _ = element.args
            if not isinstance(element, Read) or not _is_linear(element):
                break
            inside = make.within(element.indices, element.buffer.shape)
            if test and {*make.conjuncts(test)} != {*make.conjuncts(inside)}:
                break
            read = element
            if any(len(each.vars) > 1 for each in read.indices):
                best = read, cotangent
            if test:
                break
        return best

    def _visit_stated(self, maker: Stated, seed: rules.Seed) -> None:
        axes, operands = axes_for(maker.result.shape), maker.derivative.operands
        g, reads = seed.at(axes), [Read(each, axes) for each in operands]
        given = g.value, Read(maker.result, axes), *reads
        parts = maker.derivative.pullback(*(Value(widened(each)) for each in given))
        for read, part in zip(reads, parts, strict=True):
            if self.is_active(read) and part is not None:
                value = make.cast(as_value(part)._expr, read.dtype)
                is_same = as_value(part)._expr is widened(g.value) and read.dtype is g.value.dtype
                self.send({read: g if is_same else Cotangent(value, g.conditions)}, axes, ())


def name_for(array: Any) -> str:
    return f"{array.name}.grad"


def _is_linear(node: Expr) -> bool:
    return isinstance(node, Read) and all(linear_terms(x) is not None for x in node.indices)
