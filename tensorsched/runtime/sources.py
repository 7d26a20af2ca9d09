"""The LLVM IR of the runtime itself, with the facts of one platform filled in."""

import string
from pathlib import Path

HUGE_PAGE = 2 << 20
# An arena of this size takes whole huge pages, on which a packed panel spreads evenly over the
# sets of the L2 cache.
LARGE_ARENA = HUGE_PAGE // 16
# The most memory that is kept for reuse after outputs and arenas are done with it.
SPARE_LIMIT = 512 << 20
# Where a Python object has its type. A free-threaded build has a longer header.
TYPE_OFFSET = object.__basicsize__ - 8

_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400  # NumPy's array flags

_ARCHITECTURES = {
    "x86_64": {"futex": 202, "relax": "call void @llvm.x86.sse2.pause()"},
    # `yield` takes no time on most Arm cores, and `isb` about as long as x86's `pause`.
    "aarch64": {"futex": 98, "relax": "call void @llvm.aarch64.isb(i32 15)"},
}


def pool_source(arch: str, *, for_linker: bool = False) -> str:
    """The thread pool, which defines `ts_parallel_for` and needs libc alone."""
    handlers = "ptr null, ptr null, ptr @forget_workers"
    # Only a linker finds glibc's pthread_atfork, which drops the handler when a library is closed.
    watch = (
        f"pthread_atfork({handlers})" if for_linker else f"__register_atfork({handlers}, ptr null)"
    )
    return filled("pool.ll", watch_forks=f"call i32 @{watch}", **_ARCHITECTURES[arch])


def memory_source() -> str:
    """The memory of outputs and arenas."""
    return filled("memory.ll", recycle_from=32 << 10, huge_page=HUGE_PAGE, spare_limit=SPARE_LIMIT)


def entry_source() -> str:
    """The call entry for this interpreter, with its memory."""
    return memory_source() + filled(
        "calling.ll",
        "arrays.ll",
        "entry.ll",
        "sized_entry.ll",
        "fingerprint.ll",
        large_arena=LARGE_ARENA,
        huge_page=HUGE_PAGE,
        huge_page_less_one=HUGE_PAGE - 1,
        type_offset=TYPE_OFFSET,
        input_flags=_C_CONTIGUOUS | _ALIGNED,
        output_flags=_C_CONTIGUOUS | _ALIGNED | _WRITEABLE,
    )


def filled(*files: str, **facts: object) -> str:
    """Files of this folder, with each `$name` replaced."""
    text = "".join((Path(__file__).parent / file).read_text("utf-8") for file in files)
    return string.Template(text).substitute(facts)
