"""The examples in the passes' docstrings and on the architecture page are what the code gives."""

import re
import textwrap
from pathlib import Path

import tensorsched as ts
from tensorsched.codegen import arena
from tensorsched.ir.expr import Buffer
from tensorsched.ir.types import UINT8
from tensorsched.lowering import partition, prefetch, reductions, storage, vectors
from tensorsched.schedule import regions

TARGET = "cpu:x86-64-v3"


def assert_shown(module, *texts):
    """The loop nests in the docstring are `texts`, but for the lists of arguments."""
    blocks = re.findall(r"(?<=\n\n)(?:    .*\n)+", module.__doc__)
    nests = [re.sub(r"(?m)^(input|output) .*\n", "", text) + "\n" for text in texts]
    assert [textwrap.dedent(block) for block in blocks] == nests


def lowered(A, C, s):
    return ts.lower([A], C, schedule=s, target=TARGET)


def doubled(shape):
    A = ts.placeholder(shape, name="A")
    body = (lambda i: A[i] * 2) if A.ndim == 1 else (lambda i, j: A[i, j] * 2)
    C = ts.compute(shape, body, name="C")
    return A, C, ts.Schedule(C)


def stencil(factor):
    A = ts.placeholder(34, name="A")
    P = ts.compute(34, lambda i: A[i] * 2, name="P")
    C = ts.compute(32, lambda i: P[i] + P[i + 2], name="C")
    s = ts.Schedule(C)
    return A, P, C, s, *s[C].split(*s[C].axes, factor)


def dumped(folder, name):
    (path,) = folder.glob(f"*/*-{name}")
    return path.read_text().removesuffix("\n")


def test_partition(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path))
    A, C, s = doubled(30)
    s[C].vectorize(s[C].split(*s[C].axes, 8)[1])
    ts.build([A], C, schedule=s, target=TARGET)
    assert_shown(partition, dumped(tmp_path, "nests.txt"), dumped(tmp_path, "partition.txt"))


def test_bounds_inference():
    A, P, C, s, io, _ = stencil(8)
    s[P].compute_at(s[C], io)
    assert_shown(regions, lowered(A, C, s))


def test_storage_folding():
    A, P, C, s, io, ii = stencil(32)
    s[P].compute_at(s[C], ii)
    before = lowered(A, C, s)
    s[P].store_at(s[C], io)
    assert_shown(storage, before, lowered(A, C, s))


def test_prefetch():
    A, C, s = doubled((64, 256))
    s[C].prefetch(A, s[C].axes[0])
    assert_shown(prefetch, str(s), lowered(A, C, s))


def test_vectors():
    A, C, s = doubled(24)
    s[C].vectorize(*s[C].axes)
    assert_shown(vectors, str(s), lowered(A, C, s))


def test_reductions():
    A, k = ts.placeholder((64, 8), name="A"), ts.reduce_axis(64)
    C = ts.compute(8, lambda j: ts.sum(A[k, j], axis=k), name="C")
    s = ts.Schedule(C)
    s[C].reorder(k, *s[C].axes)
    s[C].unroll(*s[C].axes)
    assert_shown(reductions, str(s), lowered(A, C, s))


def test_arena():
    A, B, C = (Buffer(name, (64,), UINT8) for name in "ABC")
    offsets, size = arena.place([[A], [A, B], [B, C], [C]], {})
    assert size == 128
    assert_shown(arena, ", ".join(f"{each.name} at {at}" for each, at in offsets.items()))


def test_the_architecture_page(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path))
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    *ours, assembly = re.findall(r"in `(\w+\.\w+)`.*\n\n```\w*\n((?s:.*?))\n```", page)
    assert len(ours) == 4
    for name, text in ours:
        assert text in dumped(tmp_path, name)
    # Registers and labels are LLVM's choice, so only the vector instructions are compared.
    for mnemonic in re.findall(r"\bv\w+", assembly[1]):
        assert mnemonic in dumped(tmp_path, assembly[0])
