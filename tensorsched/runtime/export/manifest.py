"""The JSON file that describes an export. Every release reads each version that was ever written.

Its fields are spelled out here, so that a change to `Module` cannot change the format.
"""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from tensorsched.codegen.module import Launch, Launches, Module, Parameter, Site, TensorMap
from tensorsched.errors import Error
from tensorsched.language.arguments import SizeSource

SUFFIX = ".tensorsched.json"
_FORMAT, _VERSION = "tensorsched export", 3
_MOST_BYTES = 1 << 26
_SIZE_FIELDS = "name", "least", "most", "argument", "axis"
_MAP_FIELDS = "tensor", "element_bytes", "shape", "strides", "box", "swizzle_bytes"
_Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Manifest:
    name: str
    arch: str
    cpu: str
    simulator: str | None  # for "cuda-sim", what tells the simulator that the code was made for
    single: bool
    module: Module  # without its code
    code_sha256: str
    weights_header: bytes  # empty if there are no constants
    offsets: tuple[int, ...]  # of each constant in the weights file

    @property
    def code_file(self) -> str:
        return self.name + (".ptx" if self.arch == "nvptx64" and not self.simulator else ".o")

    @property
    def weights_file(self) -> str:
        return f"{self.name}.weights"


def write(folder: Path, manifest: Manifest) -> None:
    module = manifest.module
    fields = {
        "format": _FORMAT,
        "version": _least_version(module),
        "name": manifest.name,
        "arch": manifest.arch,
        "cpu": manifest.cpu,
        "simulator": manifest.simulator,
        "single": manifest.single,
        "inputs": _listed(module.inputs),
        "outputs": _listed(module.outputs),
        "constants": _listed(module.constants),
        "derived": _listed(module.derived),
        "arena_bytes": int(module.arena_bytes),
        "thread_bytes": int(module.thread_bytes),
        "faults": module.faults,
        "launches": _launches_fields(module.launches) if module.launches else None,
        "code_sha256": manifest.code_sha256,
        "weights_header": manifest.weights_header.hex(),
        "offsets": manifest.offsets,
    }
    if module.sizes:
        fields["sizes"] = [{key: getattr(x, key) for key in _SIZE_FIELDS} for x in module.sizes]
        fields["condition"] = module.condition
    fields["sha256"] = _checksum(fields)
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value, default=int)}" for key, value in fields.items()
    )
    (folder / (manifest.name + SUFFIX)).write_text("{\n" + ",\n".join(lines) + "\n}\n", "ascii")


def _least_version(module: Module) -> int:
    """Version 2 adds sizes and 3 tensor maps. An export with neither opens in every release."""
    launches = (*module.launches.setup, *module.launches.run) if module.launches else ()
    return 3 if any(each.maps for each in launches) else 2 if module.sizes else 1


def read(path: Path) -> Manifest:
    fields = _verified(path)
    module = Module(
        code=b"",
        inputs=_parameters(fields["inputs"]),
        outputs=_parameters(fields["outputs"]),
        constants=_parameters(fields["constants"]),
        derived=_parameters(fields["derived"]),
        arena_bytes=fields["arena_bytes"],
        thread_bytes=fields["thread_bytes"],
        faults=tuple(fields["faults"]),
        launches=_launches(fields["launches"]) if fields["launches"] else None,
        sizes=tuple(
            SizeSource(**{key: each[key] for key in _SIZE_FIELDS})
            for each in fields.get("sizes", ())
        ),
        condition=fields.get("condition", ""),
    )
    return Manifest(
        **{
            key: fields[key]
            for key in ("name", "arch", "cpu", "simulator", "single", "code_sha256")
        },
        module=module,
        weights_header=bytes.fromhex(fields["weights_header"]),
        offsets=tuple(fields["offsets"]),
    )


def _verified(path: Path) -> _Fields:
    if path.stat().st_size > _MOST_BYTES:
        raise Error(f"{path.name} is larger than {_MOST_BYTES >> 20} MiB, so it is no manifest")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"{path.name} is not JSON ({error}). Copy it again") from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise Error(f"{path.name} does not describe an export. Copy it again")
    if isinstance(version := fields.get("version"), int) and version > _VERSION:
        raise Error(
            f"it has version {version} of the format, and this tensorsched reads up to version "
            f"{_VERSION}. Upgrade tensorsched"
        )
    if fields.pop("sha256", None) != _checksum(fields):
        raise Error(f"{path.name} is damaged or was edited: it fails its checksum. Copy it again")
    return fields


def _checksum(fields: _Fields) -> str:
    """Of the values, so that other line ends or spacing do no harm."""
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"), default=int)
    return hashlib.sha256(text.encode()).hexdigest()


def _listed(parameters: tuple[Parameter, ...]) -> list[_Fields]:
    return [{"name": each.name, "shape": each.shape, "dtype": each.dtype} for each in parameters]


def _parameters(listed: list[_Fields]) -> tuple[Parameter, ...]:
    return tuple(Parameter(each["name"], tuple(each["shape"]), each["dtype"]) for each in listed)


def _launches_fields(plan: Launches) -> _Fields:
    return {
        "setup": [*map(_launch_fields, plan.setup)],
        "run": [*map(_launch_fields, plan.run)],
        "temporaries": _listed(plan.temporaries),
        "offsets": plan.offsets,
    }


def _launches(fields: _Fields) -> Launches:
    setup, run = (tuple(map(_launch, fields[key])) for key in ("setup", "run"))
    return Launches(setup, run, _parameters(fields["temporaries"]), tuple(fields["offsets"]))


def _launch_fields(launch: Launch) -> _Fields:
    maps = [{key: getattr(each, key) for key in _MAP_FIELDS} for each in launch.maps]
    return {
        "name": launch.name,
        "function": launch.function,
        "blocks": launch.blocks,
        "threads": launch.threads,
        "shared_bytes": launch.shared_bytes,
        "slots": launch.slots,
        "own": _listed(launch.own),
        "sites": [(site.kind, site.space, site.tensor, site.width) for site in launch.sites],
        **({"maps": maps} if maps else {}),
        **({"is_update": True} if launch.is_update else {}),
    }


def _launch(fields: _Fields) -> Launch:
    return Launch(
        **{key: fields[key] for key in ("name", "function", "blocks", "threads", "shared_bytes")},
        slots=tuple(fields["slots"]),
        own=_parameters(fields["own"]),
        sites=tuple(Site(*each) for each in fields["sites"]),
        maps=tuple(map(_tensor_map, fields.get("maps", ()))),
        is_update=fields.get("is_update") is True,
    )


def _tensor_map(fields: _Fields) -> TensorMap:
    axes: _Fields = {key: tuple(fields[key]) for key in ("shape", "strides", "box")}
    return TensorMap(**{key: fields[key] for key in _MAP_FIELDS} | axes)


def simulator_here() -> str:
    """Code for the simulator needs the same calls into it, and the same processor."""
    from tensorsched.codegen.gpu.simulated import BASIC_IMPORTS
    from tensorsched.target import resolve_target

    return hashlib.sha256(
        repr((BASIC_IMPORTS, resolve_target("cpu").feature_flags)).encode()
    ).hexdigest()
