"""Chooses a run's devices: those that fit the request, and that all have the same chip."""

import re
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from autotune.cluster.roster import Cluster, WorkerDevice
from tensorsched.errors import Error
from tensorsched.graph.devices import DeviceSpec
from tensorsched.graph.placement import devices
from tensorsched.target import Target, resolve_target

POLL_SECONDS = 0.1
_MOST_LISTED = 8


@dataclass(frozen=True)
class DeviceRequest:
    """What `target=` and `device=` ask for together. `named` is a chip such as "cpu:znver3"."""

    spec: DeviceSpec
    named: Target | None

    @classmethod
    def of(cls, target: str, device: object) -> "DeviceRequest":
        if not isinstance(device, str | DeviceSpec | None):
            raise Error(f'device is {device!r}. Give a name such as "/job:gpu/GPU:0", or None.')
        given = device if isinstance(device, DeviceSpec) else DeviceSpec.from_string(device or "")
        named, implied = None, DeviceSpec(device_type=given.device_type or "CPU")
        # These stand for a worker's GPU, so they must not be looked for on this machine.
        if isinstance(target, str) and (gpu := re.fullmatch(r"cuda(?::([0-9]{1,3}))?", target)):
            implied = DeviceSpec(device_type="GPU", device_index=int(gpu[1]) if gpu[1] else None)
        elif target != "cpu":
            named = resolve_target(target)
            implied = DeviceSpec(device_type="GPU" if named.gpu else "CPU")
        spec = given.make_merged_spec(implied)
        if spec != implied.make_merged_spec(given):
            raise Error(
                f"target {target!r} cannot run on {given.to_string()}. Give one of the two."
            )
        return cls(spec, named)

    def __str__(self) -> str:
        return self.spec.to_string() + (f" for {self.named.name}" if self.named else "")

    def fits(self, spec: DeviceSpec, chip: Target) -> bool:
        if spec.make_merged_spec(self.spec) != spec:
            return False
        if self.named and self.named.gpu:
            return self.named.cpu == chip.cpu
        named = self.named or chip
        return named.arch == chip.arch and named.features <= chip.features

    def target_on(self, chip: Target) -> Target:
        if self.named and not self.named.gpu:
            return replace(self.named, threads=chip.threads)
        return chip

    def name_here(self) -> str:
        """The target that it stands for with no cluster."""
        own = [(spec, resolve_target(name)) for spec, name in devices("cpu")]
        for spec, chip in own:
            if self.fits(spec, chip):
                return self.target_on(chip).name
        names = ", ".join(spec.to_string() for spec, _ in own)
        raise Error(f"this machine cannot serve {self}: it has {names}. Give cluster= for others.")


def kind_of(device: WorkerDevice) -> Target:
    """Equal for devices whose times compare: in chip, instructions, caches and threads."""
    target = device.target
    if target.gpu is None:
        return target
    return replace(target, name="cuda", gpu=replace(target.gpu, device=None))


def choose_kind(cluster: Cluster, requested: DeviceRequest, patience: float) -> Target:
    """The commonest kind that fits, and the same one for as long as the connection lasts."""
    if requested not in cluster.kinds:
        fitting = _await_devices(cluster, requested, patience)
        counts = Counter(kind for _, kind in {(each.worker, kind_of(each)) for each in fitting})
        kind = min(counts, key=lambda each: (-counts[each], -each.threads, repr(each)))
        cluster.kinds[requested] = kind
    return cluster.kinds[requested]


def _await_devices(
    cluster: Cluster, requested: DeviceRequest, patience: float
) -> list[WorkerDevice]:
    end, present = time.monotonic() + patience, cluster.devices()
    if not cluster.link.workers:
        warn(f"the cluster has no workers yet. Waiting up to {patience:.0f} s for one.")
    while not (fitting := [each for each in present if requested.fits(each.spec, each.target)]):
        if (present or cluster.problems) and not cluster.unanswered:
            names = [f"{each.spec.to_string()}: {chip_of(each.target)}" for each in present]
            raise Error(
                f"no worker of the cluster can serve {requested}. It has:"
                f"{listed([*names, *explained(cluster.problems)])}"
            )
        if time.monotonic() > end:
            raise no_workers(cluster, requested, patience, cluster.problems)
        time.sleep(POLL_SECONDS)
        present = cluster.devices()
    return fitting


def no_workers(
    cluster: Cluster, requested: DeviceRequest, seconds: float, problems: Mapping[str, str]
) -> Error:
    return Error(
        f"no worker has been there to serve {requested} for {seconds:.0f} s. Start one with "
        f"`dask worker {cluster.link.address}`, and run again.{listed(explained(problems))}"
    )


def chip_of(target: Target) -> str:
    return target.chip if target.gpu else f"{target.chip} x{target.threads}"


def explained(problems: Mapping[str, str]) -> list[str]:
    return [f"worker {worker}: {problem}" for worker, problem in problems.items()]


def listed(lines: Iterable[str]) -> str:
    lines = list(lines)
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
    return "".join(f"\n  {line}" for line in lines)


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
