"""What Linux says about this machine and about the share of it that this process may use."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tensorsched.errors import Error

_ROOT = Path("/")
_SIZE_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# Arm's extensions by LLVM's names, each with the entry of the auxiliary vector and the bit in it
# by which Linux reports that the processor has it.
ARM_FEATURE_BITS = {
    "fp-armv8": (_AT_HWCAP, 0),
    "neon": (_AT_HWCAP, 1),
    "crc": (_AT_HWCAP, 7),
    "lse": (_AT_HWCAP, 8),
    "fullfp16": (_AT_HWCAP, 10),
    "rdm": (_AT_HWCAP, 12),
    "rcpc": (_AT_HWCAP, 15),
    "dotprod": (_AT_HWCAP, 20),
    "sve": (_AT_HWCAP, 22),
    "fp16fml": (_AT_HWCAP, 23),
    "sve2": (_AT_HWCAP2, 1),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}


def architecture() -> str:
    """This machine's architecture: "x86_64" or "aarch64"."""
    machine = os.uname().machine if sys.platform == "linux" else None
    if machine not in ("x86_64", "aarch64") or sys.maxsize < 1 << 32:
        raise Error(
            "tensorsched compiles and runs kernels on 64-bit Linux, on x86-64 or AArch64; "
            f"this is {machine or sys.platform}. Use a Linux container or virtual machine."
        )
    return machine


def usable_cores() -> int:
    """How many cores the affinity mask and the cgroup quota together leave this process."""
    architecture()
    cores = len(os.sched_getaffinity(0))
    quota = cgroup_quota()
    # Rounding up would have the group throttled in every period.
    return cores if quota is None else max(1, min(cores, math.floor(quota)))


def cgroup_quota(root: Path = _ROOT) -> float | None:
    """The tightest processor quota, in cores, of this process's cgroup and its parents."""
    quotas = []
    for folder in _cgroup_folders(root):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        with contextlib.suppress(ValueError, ZeroDivisionError):  # "max", or no such files
            allowed, period = map(int, words)
            if allowed > 0:
                quotas.append(allowed / period)
    return min(quotas, default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    groups = {}  # The type of file system, to our place in its hierarchy.
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(place)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(place)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if not source or source[0] not in groups:
            continue
        if source[0] == "cgroup" and "cpu" not in source[-1].split(","):
            continue
        group, folder = groups[source[0]], root / mount[4].lstrip("/")
        yield folder
        # A container mounts only a subtree, and may not see its own place in it.
        if group.is_relative_to(mount[3]) and ".." not in group.parts:
            for part in group.relative_to(mount[3]).parts:
                folder /= part
                yield folder


@functools.cache
def cache_sizes(root: Path = _ROOT) -> dict[int, int]:
    """Bytes of data cache by level, for the levels that Linux reports."""
    sizes = {}
    for folder in (root / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, size = _read(folder / "level"), _read(folder / "size")
        if _read(folder / "type") != "Instruction":
            with contextlib.suppress(ValueError, KeyError):
                sizes[int(level)] = int(size[:-1]) * _SIZE_UNITS[size[-1]]
    return {level: size for level, size in sizes.items() if size > 0}


def chip_name() -> str:
    """The maker's name for the processor, or "" where Linux gives none, as on most Arm chips."""
    return " ".join(_first_processor().get("model name", "").split())


def arm_features() -> dict[str, bool]:
    """Whether this Arm processor has each of the `ARM_FEATURE_BITS`.

    /proc/cpuinfo lists them too, but under an emulator it may describe the machine outside.
    """
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {
        name: bool(getauxval(entry) >> bit & 1) for name, (entry, bit) in ARM_FEATURE_BITS.items()
    }


@functools.cache
def _first_processor() -> dict[str, str]:
    facts = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    return facts


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
