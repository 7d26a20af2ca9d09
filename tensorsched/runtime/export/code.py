"""One object file: the kernels, the thread pool, and the functions of the header."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable

from tensorsched import limits
from tensorsched.codegen import heap
from tensorsched.codegen.module import UNFIT, Module, answer_count
from tensorsched.codegen.native import compile_object
from tensorsched.errors import names_its_error
from tensorsched.ir.stmt import FAULT_INDEX_BITS
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime import sources
from tensorsched.runtime.export import features, weights
from tensorsched.runtime.export.statuses import STATUSES, messages_of
from tensorsched.target import Target

_NO_SETUP = "define internal i64 @ts_setup(ptr, ptr, ptr) nounwind {\n  ret i64 0\n}"
# Far above any machine's memory, and low enough that sums of sizes do not wrap.
_MOST_BYTES = 1 << 52


def object_code(name: str, llvm_ir: str, module: Module, header: bytes, target: Target) -> bytes:
    """`llvm_ir` has the kernels of `module`, and `header` starts its weights file if it has one."""
    kernels = llvm_ir.replace("define i64 @ts_run(", f"define hidden i64 @{name}.entry(")
    kernels = kernels.replace("define i64 @ts_sizes(", f"define hidden i64 @{name}.sizes(")
    kernels = kernels.replace("define i64 @ts_setup(", "define internal i64 @ts_setup(")
    for declaration in heap.DECLARATIONS:  # The runtime has these too, and LLVM takes each once.
        kernels = kernels.replace(declaration, "")
    pool = sources.pool_source(target.arch, for_linker=True)
    runtime = [
        pool.replace("define void @ts_", "define internal void @ts_"),
        sources.memory_source(),
        _interface(name, module, header, target),
        "" if module.derived else _NO_SETUP,
    ]
    # These run before the processor is known to be fit, so only the kernels may use all of it.
    baseline = features.BASELINES[target.arch]
    portable = "\n".join(runtime).replace(" nounwind", f" nounwind {baseline}")
    text = "\n".join([portable, _tables(name, module, header, target), kernels])
    return compile_object(
        text, dataclasses.replace(target, feature_flags=features.checked_flags(target))
    )


def _interface(name: str, module: Module, header: bytes, target: Target) -> str:
    layout, arguments = weights.layout_of(module), range(len(module.inputs) + len(module.outputs))
    stores = (
        f"%slot{n} = getelementptr ptr, ptr %buffers, i64 {n}\n  store ptr %x{n}, ptr %slot{n}"
        for n in arguments
    )
    run = "sized_run" if module.sizes else "fixed_run"
    return sources.filled(
        *(f"export/{each}.ll" for each in ("model", run, "weights", target.arch)),
        name=name,
        parameters="".join(f", ptr %x{n}" for n in arguments),
        store_parameters="\n  ".join(stores),
        input_count=len(module.inputs),
        argument_count=len(arguments),
        buffer_count=len(arguments) + len(layout.places),
        arena_bytes=min(module.arena_bytes, _MOST_BYTES),
        thread_bytes=min(module.thread_bytes, _MOST_BYTES),
        most_bytes=_MOST_BYTES,
        size_count=len(module.sizes),
        answer_count=answer_count(module),
        most_axes=limits.RANK,
        unfit=UNFIT,
        huge_page=sources.HUGE_PAGE,
        large_arena=sources.LARGE_ARENA,
        has_weights="true" if header else "false",
        header_bytes=len(header),
        kept_bytes=layout.kept_bytes,
        setup_only_bytes=layout.setup_only_bytes,
        held_bytes=layout.held_bytes,
        file_bytes=len(header) + layout.kept_bytes + layout.setup_only_bytes,
        crc=weights.crc_in(header) if header else 0,
        probe_count=len(features.probes(target)),
        status_count=len(messages_of(module)),
        fault_count=len(module.faults),
        fault_index_bits=FAULT_INDEX_BITS,
        **STATUSES,
    )


def _tables(name: str, module: Module, header: bytes, target: Target) -> str:
    texts: dict[str, str] = {}

    def text(message: str) -> str:
        return texts.setdefault(message, f"@text{len(texts)}")

    def probe(lack: str, probe: features.Probe) -> str:
        message = (
            f"this machine lacks {lack}, which {name} needs since it was exported for "
            f"{target.cpu}. Export it for a target that this machine can run"
        )
        return f"{{{''.join(f'i32 {each}, ' for each in probe)}ptr {text(message)}}}"

    unknown = "this number is not a status"
    faults = [fault if names_its_error(fault) else f"an index {fault}" for fault in module.faults]
    places = (
        f"{{i1 {setup_only:d}, i64 {at}}}" for setup_only, at in weights.layout_of(module).places
    )
    tables = [
        *_argument_tables(module),
        _table("places", "%Place", places),
        _table("probes", "%Probe", (probe(*each) for each in features.probes(target))),
        _table("status_messages", "ptr", map(text, [*messages_of(module).values(), unknown])),
        _table("fault_messages", "ptr", map(text, [*faults, unknown])),
        _bytes("@weights_header", header),
        _crc_tables(),
    ]
    encoded = {symbol: each.encode("utf-8", "backslashreplace") for each, symbol in texts.items()}
    return "\n".join([*tables, *(_bytes(symbol, each + b"\0") for symbol, each in encoded.items())])


def _argument_tables(module: Module) -> list[str]:
    """With sizes, each call works out the bytes of its own arguments."""
    arguments = [(x, ELEMENT_TYPES[x.dtype].bytes) for x in (*module.inputs, *module.outputs)]
    if not module.sizes:
        return [_table("arguments", "%Argument", (_pair(x.bytes, item) for x, item in arguments))]
    return [
        _table("forms", "%Form", (_pair(len(x.shape), item) for x, item in arguments)),
        _table("ranges", "%Range", (_pair(x.least, x.most) for x in module.sizes)),
    ]


def _pair(first: int, second: int) -> str:
    return f"{{i64 {first}, i64 {second}}}"


def _table(symbol: str, row_type: str, rows: Iterable[object]) -> str:
    typed = [f"{row_type} {row}" for row in rows]
    return f"@{symbol} = private constant [{len(typed)} x {row_type}] [{', '.join(typed)}]"


def _bytes(symbol: str, data: bytes) -> str:
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'{symbol} = private constant [{len(data)} x i8] c"{escaped}"'


@functools.cache
def _crc_tables() -> str:
    """What each value of each byte of a word adds to a CRC."""
    words = (
        (value << 8 * place).to_bytes(8, "little") for place in range(8) for value in range(256)
    )
    return _table("crc_tables", "i32", (zlib.crc32(word) ^ zlib.crc32(bytes(8)) for word in words))
