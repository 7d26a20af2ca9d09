"""Emits the code for memory whose size is known only during a call.

Each block has three words in a table: what `malloc` gave, the aligned start, and the capacity. A
block only grows, so a loop soon stops allocating. Its contents are lost when it grows.
"""

import contextlib
from collections.abc import Iterator

from tensorsched.codegen.text import Code, Val, literal

_WORDS, _RAW, _START, _CAPACITY = 3, 0, 1, 2
DECLARATIONS = [
    "declare ptr @malloc(i64)",
    "declare void @free(ptr)",
    "declare i32 @madvise(ptr, i64, i32)",
]
# Fresh pages cost a fault each, so a block of 4 MiB or more is aligned for huge pages, and asks for
# them with MADV_HUGEPAGE, which is 14. Growing at least twofold keeps the number of rounds small.
GROW = """define internal i1 @glue.grow(ptr %block, i64 %bytes) noinline nounwind cold {
  %start = getelementptr i64, ptr %block, i64 1
  %capacity = getelementptr i64, ptr %block, i64 2
  %old = load ptr, ptr %block
  call void @free(ptr %old)
  %had = load i64, ptr %capacity
  %twice = shl i64 %had, 1
  %wanted = call i64 @llvm.smax.i64(i64 %bytes, i64 %twice)
  %is_large = icmp sge i64 %wanted, 4194304
  %alignment = select i1 %is_large, i64 2097152, i64 64
  %padded = add i64 %wanted, %alignment
  %raw = call ptr @malloc(i64 %padded)
  %address = ptrtoint ptr %raw to i64
  %back = sub i64 0, %address
  %low = sub i64 %alignment, 1
  %gap = and i64 %back, %low
  %aligned = getelementptr i8, ptr %raw, i64 %gap
  store ptr %raw, ptr %block
  store ptr %aligned, ptr %start
  store i64 %wanted, ptr %capacity
  %has_memory = icmp ne ptr %raw, null
  %advises = and i1 %has_memory, %is_large
  br i1 %advises, label %advise, label %done
advise:
  %ignored = call i32 @madvise(ptr %aligned, i64 %wanted, i32 14)
  br label %done
done:
  ret i1 %has_memory
}"""


def _word(code: Code, table: Val, block: int, word: int) -> Val:
    return code.offset(table, "i64", _WORDS * block + word)


@contextlib.contextmanager
def table(code: Code, blocks: int) -> Iterator[Val]:
    """A table of empty blocks, which are freed afterwards."""
    words = code.alloca(8 * _WORDS * blocks)
    code.do(f"store [{_WORDS * blocks} x i64] zeroinitializer, {words}")
    yield words
    for block in range(blocks):
        raw = code.let(f"load ptr, {_word(code, words, block, _RAW)}", "ptr")
        with code.only_if(code.compare("icmp ne", raw, Val("null", "ptr"))):
            code.do(f"call void @free({raw})")


def reserve(code: Code, table: Val, block: int, size: Val, fault: int) -> Val:
    """The block's start, once it holds `size` bytes. If it cannot, the code returns `fault`."""
    capacity = code.let(f"load i64, {_word(code, table, block, _CAPACITY)}", "i64")
    with code.only_if(code.compare("icmp sgt", size, capacity), unlikely=True):
        has_grown = code.call("glue.grow", literal(0, "i1"), _word(code, table, block, _RAW), size)
        code.return_if(code.binary("xor", has_grown, 1), literal(fault))
    return code.let(f"load ptr, {_word(code, table, block, _START)}", "ptr")


def hand_over(code: Code, table: Val, block: int, descriptor: Val) -> None:
    """Write the block's first two words to `descriptor`. Whoever reads that must free it."""
    for word in _RAW, _START:
        pointer = code.let(f"load ptr, {_word(code, table, block, word)}", "ptr")
        code.do(f"store {pointer}, {code.offset(descriptor, 'i64', word)}")
    code.do(f"store ptr null, {_word(code, table, block, _RAW)}")
