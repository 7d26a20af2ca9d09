"""How an export finds out, on the machine that runs it, whether its instructions are there."""

from typing import NamedTuple

from tensorsched.system import ARM_FEATURE_BITS
from tensorsched.target import Target


class Probe(NamedTuple):
    """The bits of `mask` must all be set in what `@capabilities` gives for the first three."""

    leaf: int
    subleaf: int
    register: int
    mask: int


def _bits(leaf: int, subleaf: int, register: int, bits: dict[str, int]) -> dict[str, Probe]:
    return {name: Probe(leaf, subleaf, register, 1 << bit) for name, bit in bits.items()}


_EAX, _EBX, _ECX, _EDX = range(4)
_APX = "egpr", "ndd", "nf", "ccmp", "cf", "zu", "ppx", "push2pop2"

# Every extension that LLVM selects instructions from. The first that is missing is the one named.
_PROBES = {
    "x86_64": {
        **_bits(1, 0, _ECX, {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20, "popcnt": 23}),
        **_bits(1, 0, _ECX, {"cx16": 13, "avx": 28}),
        **_bits(7, 0, _EBX, {"avx2": 5, "bmi": 3, "bmi2": 8}),
        **_bits(1, 0, _ECX, {"fma": 12, "f16c": 29, "movbe": 22}),
        **_bits(7, 0, _EBX, {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30}),
        **_bits(7, 0, _EBX, {"avx512vl": 31, "avx512ifma": 21}),
        **_bits(7, 0, _ECX, {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11}),
        **_bits(7, 0, _ECX, {"avx512bitalg": 12, "avx512vpopcntdq": 14}),
        **_bits(7, 0, _EDX, {"avx512fp16": 23}),
        **_bits(7, 1, _EAX, {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23}),
        **_bits(7, 1, _EDX, {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10}),
        **_bits(7, 1, _EDX, {"avx10.1": 19, **dict.fromkeys(_APX, 21)}),
        **_bits(0x24, 0, _EBX, {"avx10.2": 1}),
        **_bits(0x80000001, 0, _ECX, {"sahf": 0, "lzcnt": 5, "sse4a": 6}),
        **_bits(0x80000001, 0, _ECX, {"xop": 11, "fma4": 16, "tbm": 21}),
    },
    "aarch64": {
        name: Probe(entry, 0, 0, 1 << bit) for name, (entry, bit) in ARM_FEATURE_BITS.items()
    },
}
# Wide registers are usable only if the system saves them, as these bits of XCR0 tell.
_SAVED_STATE = {"avx": 0x6, "avx512f": 0xE0, "egpr": 1 << 19}

# What the checking code, and all else around the kernels, is compiled for. It asks before XGETBV.
BASELINES = {
    "x86_64": '"target-cpu"="x86-64" "target-features"="+xsave"',
    "aarch64": '"target-cpu"="generic" "target-features"="+neon"',
}


def probes(target: Target) -> list[tuple[str, Probe]]:
    """Each thing that the target's code needs, in words, and how to ask for it."""
    chip = [(name, probe) for name, probe in _PROBES[target.arch].items() if target.has(name)]
    system = [
        (f"the operating system's support for {name}", Probe(-1, 0, 0, mask))
        for name, mask in _SAVED_STATE.items()
        if target.has(name)
    ]
    return chip + system


def checked_flags(target: Target) -> str:
    """The target's flags, less what its `cpu` brings along that some of its kind lack."""
    # LLVM would turn exclusive ors into instructions of this optional extension.
    return f"{target.feature_flags},-sha3" if target.arch == "aarch64" else target.feature_flags
