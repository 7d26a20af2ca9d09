"""Sums of products: matmul and einsum."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorsched.errors import ComputeError
from tensorsched.language import Tensor, Value
from tensorsched.language.sizes import typical_of
from tensorsched.ops import checks
from tensorsched.ops.elements import (
    Index,
    broadcast_read,
    result_type,
    running_over,
    stage,
    sum_of_products,
    working_type,
)

# As in NumPy. Choosing the order of the pairs takes cubic time.
_MOST_OPERANDS = 64


class Labelled(NamedTuple):
    tensor: Tensor
    labels: Sequence[str]


def batch_labels(count: int, used: int | None = None) -> list[str]:
    """Names for `count` leading axes, or for the last `used` of them."""
    return [f"b{n}" for n in range(0 if used is None else count - used, count)]


def contract(
    operands: Sequence[Labelled],
    kept: Sequence[str],
    sizes: Mapping[str, int],
    dtype: str,
    name: str,
) -> Tensor:
    """One stage: the product of the operands, summed over the labels that are not kept."""
    labels = [label for each in operands for label in each.labels]
    summed = running_over({label: sizes[label] for label in labels if label not in kept})

    def element(at: dict[str, Index]) -> Value:
        at |= summed
        factors = [broadcast_read(t, [at[label] for label in own]) for t, own in operands]
        return sum_of_products(factors, summed.values(), dtype).astype(dtype)

    return stage({label: sizes[label] for label in kept}, element, name)


def matmul(a: Tensor, b: Tensor, /, *, out_dtype: object = None, name: str = "matmul") -> Tensor:
    """`a @ b` by NumPy's rules: leading axes broadcast, and a 1-D operand is a vector."""
    checks.tensors("matmul", a=a, b=b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2:][0]:
        raise ComputeError(
            f"matmul cannot multiply the shapes {a.shape} and {b.shape}. The last size of the "
            "first must equal the last but one of the second, or its only one."
        )
    batch = checks.broadcast([a.shape[:-2], b.shape[:-2]], "matmul's leading sizes")
    sizes = dict(zip(batch_labels(len(batch)), batch, strict=True))
    if a.ndim > 1:
        sizes["i"] = a.shape[-2]
    if b.ndim > 1:
        sizes["j"] = b.shape[-1]
    operands = [
        Labelled(x, [*batch_labels(len(batch), x.ndim - 2), *labels] if x.ndim > 1 else ["k"])
        for x, labels in ((a, "ik"), (b, "kj"))
    ]
    dtype = result_type("matmul", [a, b], out_dtype)
    return contract(operands, list(sizes), sizes | {"k": a.shape[-1]}, dtype, name)


def einsum(
    subscripts: str, /, *operands: Tensor, out_dtype: object = None, name: str = "einsum"
) -> Tensor:
    """NumPy's einsum. More than two operands are contracted in pairs, smallest result first."""
    if not 1 <= len(operands) <= _MOST_OPERANDS:
        raise ComputeError(f"einsum takes 1 to {_MOST_OPERANDS} operands, got {len(operands)}.")
    checks.tensors("einsum", **{f"operand {n}": x for n, x in enumerate(operands, 1)})
    pending, output = _parse(subscripts, operands)
    sizes, dtype = _sizes(pending), result_type("einsum", operands, out_dtype)
    steps = itertools.count()

    def outliving(group: Sequence[int]) -> list[str]:
        elsewhere = set(output).union(*(x.labels for n, x in enumerate(pending) if n not in group))
        own = dict.fromkeys(label for n in group for label in pending[n].labels)
        return [label for label in own if label in elsewhere]

    def merge(*group: int) -> Labelled:
        kept, label = outliving(group), f"{name}.part{next(steps)}"
        parts = [pending[n] for n in group]
        return Labelled(contract(parts, kept, sizes, working_type(dtype), label), kept)

    # Summing what only one operand has before the product saves a factor of its size.
    for n, each in enumerate(pending if len(pending) > 1 else ()):
        if any(typical_of(sizes[label]) > 1 for label in set(each.labels) - set(outliving([n]))):
            pending[n] = merge(n)
    while len(pending) > 2:
        pairs = itertools.combinations(range(len(pending)), 2)
        first, second = min(
            pairs, key=lambda p: math.prod(typical_of(sizes[x]) for x in outliving(p))
        )
        pending[first] = merge(first, second)
        del pending[second]
    return contract(pending, output, sizes, dtype, name)


def _parse(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[Labelled], list[str]]:
    """The labels of each operand and of the result, with every ellipsis written out."""
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    left, arrow, right = text.partition("->")
    terms = [re.findall(r"\.\.\.|.", term, re.DOTALL) for term in (*left.split(","), right)]
    for term in terms:
        if term.count("...") > 1 or not all(re.fullmatch(r"[A-Za-z]|\.\.\.", x) for x in term):
            raise ComputeError(
                f"einsum cannot read the subscripts {subscripts!r}. Write letters, and at most "
                'one "..." for each operand, as in "...ik,kj->...ij".'
            )
    *terms, output = terms
    if len(terms) != len(operands):
        raise ComputeError(f"{subscripts!r} names {len(terms)} operands, got {len(operands)}.")
    spare = [x.ndim - len(t) + t.count("...") for x, t in zip(operands, terms, strict=True)]
    for x, term, count in zip(operands, terms, spare, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ComputeError(
                f"einsum's subscripts {''.join(term)!r} do not fit the shape {x.shape}. "
                "Give one letter for each axis."
            )
    counts = Counter(label for term in terms for label in term if label != "...")
    if not arrow:
        output = ["...", *sorted(label for label, count in counts.items() if count == 1)]
    known = {*counts, "..."}.issuperset(output) and len(set(output)) == len(output)
    if not known or (max(spare) and "..." not in output):
        raise ComputeError(
            f"einsum cannot give the result {right!r}. Name letters of the operands, each once, "
            'and "..." if it stands for any of their axes.'
        )

    def written_out(term: Sequence[str], count: int) -> list[str]:
        return [y for x in term for y in (batch_labels(max(spare), count) if x == "..." else x)]

    labels = map(written_out, terms, spare)
    return list(map(Labelled, operands, labels)), written_out(output, max(spare))


def _sizes(operands: Sequence[Labelled]) -> dict[str, int]:
    """A size of 1 broadcasts between operands, but not along one operand's diagonal."""
    sizes: dict[str, int] = {}
    for tensor, labels in operands:
        own: dict[str, int] = {}
        for label, size in zip(labels, tensor.shape, strict=True):
            known = sizes.get(label, 1)
            joint = checks.broadcast_extent(known, size)
            if own.setdefault(label, size) != size or joint is checks.MISFIT:
                raise ComputeError(
                    f"einsum's index {label if len(label) == 1 else '...'} has the size {size} "
                    f"in the shape {tensor.shape}, and {known} before that. Make them equal."
                )
            sizes[label] = joint
    return sizes
