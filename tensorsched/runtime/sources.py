"""The LLVM IR of the runtime itself, with the facts of one platform filled in."""

import string
from pathlib import Path

HUGE_PAGE = 2 << 20
# The most memory that is kept for reuse after outputs and arenas are done with it.
SPARE_LIMIT = 512 << 20

_C_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400  # NumPy's array flags

_ARCHITECTURES = {
    "x86_64": {"futex": 202, "relax": "call void @llvm.x86.sse2.pause()"},
    # `yield` takes no time on most Arm cores, and `isb` about as long as x86's `pause`.
    "aarch64": {"futex": 98, "relax": "call void @llvm.aarch64.isb(i32 15)"},
}


def pool_source(arch: str) -> str:
    """The thread pool, which defines `ts_parallel_for` and needs libc alone."""
    return _template("pool.ll").substitute(_ARCHITECTURES[arch])


def entry_source() -> str:
    """The call entry for this interpreter, with the memory of outputs and arenas."""
    return _template("memory.ll", "arrays.ll", "entry.ll").substitute(
        recycle_from=32 << 10,
        huge_page=HUGE_PAGE,
        spare_limit=SPARE_LIMIT,
        type_offset=object.__basicsize__ - 8,  # A free-threaded build has a longer header.
        input_flags=_C_CONTIGUOUS | _ALIGNED,
        output_flags=_C_CONTIGUOUS | _ALIGNED | _WRITEABLE,
    )


def _template(*names: str) -> string.Template:
    folder = Path(__file__).parent
    return string.Template("".join((folder / name).read_text("utf-8") for name in names))
