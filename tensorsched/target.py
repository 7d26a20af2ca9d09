"""What a chip offers: its instructions, registers, caches and cores."""

import dataclasses
import functools
import re

import llvmlite.binding as llvm

from tensorsched import driver, settings, system
from tensorsched.errors import DeviceError, Error


@dataclasses.dataclass(frozen=True)
class Gpu:
    capability: int
    """90 for sm_90."""
    multiprocessors: int
    shared_bytes: int
    """The most that one block can have."""
    device: int | None = None
    """The driver's number for it, if it is in this machine."""
    simulated: bool = False


@dataclasses.dataclass(frozen=True)
class Target:
    """A processor to compile for. Its `repr` is the same in every process, so it can be a key."""

    name: str
    arch: str
    cpu: str
    """LLVM's name for the processor."""
    features: frozenset[str] = dataclasses.field(repr=False)
    feature_flags: str
    """What LLVM is told beside `cpu`; a virtual machine may hide features that `cpu` implies."""
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    threads: int
    chip: str
    """The identity under which tuning records are kept."""
    gpu: Gpu | None = None

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda" if self.gpu else f"{self.arch}-unknown-linux-gnu"

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        if self.gpu:
            return 255  # a thread's
        return 32 if self.has("avx512f") or self.arch == "aarch64" else 16

    @property
    def unsimulated(self) -> "Target":
        """The GPU that a simulator stands for; any other target itself."""
        if self.gpu is None:
            return self
        return dataclasses.replace(self, gpu=dataclasses.replace(self.gpu, simulated=False))

    @property
    def threads_here(self) -> int:
        """Those that a call uses on this machine. `threads` are what loops are divided for."""
        return self.threads if self.name == "cpu" else min(self.threads, system.usable_cores())

    @property
    def runs_here(self) -> bool:
        if self.gpu:
            return self.gpu.simulated or self.gpu.device is not None
        return self.arch == _host().arch and self.features <= _host().features


# The features that compiled kernels can come to use, by LLVM's names.
_V1 = "cmov cx8 sse sse2"
_V2 = f"{_V1} cx16 popcnt sse3 ssse3 sse4.1 sse4.2"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_ICELAKE = f"{_V4} avx512vnni avx512vbmi avx512vbmi2 avx512ifma avx512bitalg avx512vpopcntdq gfni"
_SAPPHIRE = f"{_ICELAKE} avx512bf16 avx512fp16 avxvnni"
_ZEN4 = f"{_ICELAKE} avx512bf16 sse4a"
_ARMV8 = "fp-armv8 neon"
_N1 = f"{_ARMV8} crc lse rcpc rdm dotprod fullfp16"
_V1_ARM = f"{_N1} bf16 i8mm fp16fml sve"

# Features, then KiB of L1, L2 and L3 in a typical part.
_NAMED = {
    "x86-64": (_V1, 32, 256, 8192),
    "x86-64-v2": (_V2, 32, 256, 8192),
    "x86-64-v3": (_V3, 32, 256, 8192),
    "x86-64-v4": (_V4, 32, 1024, 32768),
    "haswell": (_V3, 32, 256, 8192),
    "skylake": (_V3, 32, 256, 8192),
    "alderlake": (f"{_V3} avxvnni gfni", 48, 1280, 24576),
    "skylake-avx512": (_V4, 32, 1024, 32768),
    "cascadelake": (f"{_V4} avx512vnni", 32, 1024, 32768),
    "icelake-server": (_ICELAKE, 48, 1280, 49152),
    "sapphirerapids": (_SAPPHIRE, 48, 2048, 65536),
    "znver2": (f"{_V3} sse4a", 32, 512, 16384),
    "znver3": (f"{_V3} sse4a", 32, 512, 32768),
    "znver4": (_ZEN4, 32, 1024, 32768),
    "znver5": (f"{_ZEN4} avxvnni", 48, 1024, 32768),
    "armv8-a": (_ARMV8, 32, 512, 4096),
    "cortex-a72": (f"{_ARMV8} crc", 32, 512, 1024),
    "cortex-a76": (_N1, 64, 512, 2048),
    "neoverse-n1": (_N1, 64, 1024, 32768),
    "neoverse-n2": (f"{_V1_ARM} sve2", 64, 1024, 32768),
    "neoverse-v1": (_V1_ARM, 64, 1024, 32768),
    "neoverse-v2": (f"{_V1_ARM} sve2", 64, 2048, 32768),
}

# By compute capability: multiprocessors in a typical part, and KiB of shared memory for a block.
_GPUS = {75: (40, 64), 80: (108, 163), 86: (82, 99), 89: (128, 99), 90: (132, 227)}
_GPU_NAME = re.compile(r"cuda(?::([0-9]{1,3})|(-sim)?(?::sm_([0-9]{2}))?)")


def resolve_target(name: str) -> Target:
    """The target that a user's string stands for, with the threads that are set now."""
    if isinstance(name, str) and name.startswith("cuda"):
        return _gpu_named(name)
    if name == "cpu":
        target = _host()
    elif isinstance(name, str) and name.startswith("cpu:") and name[4:] in _NAMED:
        target = _named(name[4:])
    else:
        known = ", ".join(f"cpu:{cpu}" for cpu in _NAMED)
        raise Error(
            f"unknown target {name!r}. Use cpu for this machine, or one of: {known}. "
            "For a GPU, use cuda."
        )
    cores = system.usable_cores()
    threads = settings.num_threads() or cores
    # A named chip may be another machine's, with more cores than this one.
    return dataclasses.replace(target, threads=min(cores, threads) if name == "cpu" else threads)


def _named(cpu: str) -> Target:
    names, l1, l2, l3 = _NAMED[cpu]
    features = frozenset(names.split())
    return Target(
        name=f"cpu:{cpu}",
        arch="aarch64" if "neon" in features else "x86_64",
        cpu="generic" if cpu == "armv8-a" else cpu,
        features=features,
        feature_flags=_flags(dict.fromkeys(features, True)),
        l1_bytes=l1 << 10,
        l2_bytes=l2 << 10,
        l3_bytes=l3 << 10,
        threads=1,
        chip=cpu,
    )


def _gpu_named(name: str) -> Target:
    match = _GPU_NAME.fullmatch(name)
    if not match or int(match[3] or 80) not in _GPUS:
        raise Error(
            f"unknown target {name!r}. Use cuda for this machine's GPU, cuda:1 for its second, "
            "cuda-sim for the simulator, or either word with one of: "
            f"{', '.join(f':sm_{each}' for each in _GPUS)}."
        )
    number, simulated, model = match.groups()
    if simulated or model:
        capability = int(model or 80)
        count, kib = _GPUS[capability]
        gpu, chip = Gpu(capability, count, kib << 10, None, bool(simulated)), f"sm_{capability}"
    else:
        gpu, chip = _installed_gpu(int(number or 0))
    # The driver compiles an older chip's PTX for a newer one.
    cpu = f"sm_{max(each for each in _GPUS if each <= gpu.capability)}"
    features = frozenset(["fma", "f16c", *(["mma", "cp.async"] if gpu.capability >= 80 else [])])
    if gpu.capability == 90:  # Code that uses these is for sm_90a, which no later chip loads.
        features |= {"wgmma", "cp.async.bulk"}
    caches = gpu.shared_bytes, 4 << 20, 4 << 20
    return Target(name, "nvptx64", cpu, features, "+ptx78", *caches, 1, chip, gpu)


def _installed_gpu(number: int) -> tuple[Gpu, str]:
    driver.check_device(number)
    name, about = (
        driver.binding().name(number),
        functools.partial(driver.binding().attribute, number),
    )
    capability = 10 * about("COMPUTE_CAPABILITY_MAJOR") + about("COMPUTE_CAPABILITY_MINOR")
    if capability < min(_GPUS):
        raise DeviceError(
            f"GPU {number}, a {name}, is sm_{capability}. Use sm_{min(_GPUS)} or later."
        )
    count, shared = about("MULTIPROCESSOR_COUNT"), about("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return Gpu(capability, count, shared, number), f"{name} (sm_{capability})"


@functools.cache
def _host() -> Target:
    arch, cpu = system.architecture(), llvm.get_host_cpu_name()
    # LLVM detects few of an Arm processor's features, so those come from Linux.
    enabled = system.arm_features() if arch == "aarch64" else dict(llvm.get_host_cpu_features())
    if cpu == "generic" and arch == "x86_64":
        cpu = "x86-64"
    typical = _NAMED.get(cpu, _NAMED["x86-64"])[1:]
    l1, l2, l3 = (system.cache_sizes().get(i + 1, kib << 10) for i, kib in enumerate(typical))
    maker = system.chip_name()
    return Target(
        name="cpu",
        arch=arch,
        cpu=cpu,
        features=frozenset(feature for feature, on in enabled.items() if on),
        feature_flags=_flags(enabled),
        l1_bytes=l1,
        l2_bytes=l2,
        l3_bytes=l3,
        threads=1,
        chip=f"{maker} ({cpu})" if maker else f"{arch} ({cpu})",
    )


def _flags(enabled: dict[str, bool]) -> str:
    flags = sorted(("+" if on else "-") + feature for feature, on in enabled.items())
    if enabled.get("avx512f"):
        flags.append("-prefer-256-bit")  # LLVM's tuning for Intel would halve our vectors.
    return ",".join(flags)
