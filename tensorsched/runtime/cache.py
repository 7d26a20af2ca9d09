"""The disk cache of compiled modules.

An entry is one file: a SHA-256 of its name and the rest, a line of JSON, and the object code.
Entries are spread over shards that each keep to an equal part of the limit, so that storing one
scans one small folder and loading one scans nothing.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import stat
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite

from tensorsched import limits, settings
from tensorsched.codegen.module import (
    Call,
    Calls,
    Launch,
    Launches,
    Module,
    Parameter,
    Site,
    TensorMap,
)
from tensorsched.language.arguments import SizeSource

_FORMAT = 1
_SHARDS = 64
_DIGEST_BYTES = 32
_PARAMETER_LISTS = ("inputs", "outputs", "constants", "derived")

_warned_of: set[Path] = set()


def cached_module(key: str, make: Callable[[], Module]) -> Module:
    """The module that this compiler stored under `key`, or else the one that `make` gives."""
    if (module := stored_module(key)) is not None:
        return module
    module, folder, name = make(), settings.cache_dir(), _name(key)
    try:
        with _shard(folder, name) as shard:
            _write(shard, name, encode_module(module))
    except OSError as error:
        if folder not in _warned_of:
            _warned_of.add(folder)
            warnings.warn(
                f"cannot keep compiled code in {str(folder)!r}: {error.strerror or error}. Builds "
                "will be slower; set TENSORSCHED_CACHE_DIR to a writable folder of your own.",
                RuntimeWarning,
                stacklevel=2,
            )
    return module


def stored_module(key: str) -> Module | None:
    # Whatever keeps an entry from being read also shows when it is written, and is reported then.
    with contextlib.suppress(OSError), _shard(settings.cache_dir(), name := _name(key)) as shard:
        return _read(shard, name)
    return None


def _name(key: str) -> str:
    return hashlib.sha256(_FINGERPRINT + key.encode("utf-8", "surrogatepass")).hexdigest()


@contextlib.contextmanager
def _shard(folder: Path, name: str) -> Iterator[int]:
    """The descriptor of an entry's folder. Paths could be redirected after they were checked."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with (
        _private_folder(str(folder / f"code-{os.geteuid()}"), None) as own,
        _private_folder(f"{int(name[:4], 16) % _SHARDS:02}", own) as shard,
    ):
        yield shard


@contextlib.contextmanager
def _private_folder(path: str, parent: int | None) -> Iterator[int]:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700, dir_fd=parent)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"other users can write to its folder {Path(path).name!r}")
        yield descriptor
    finally:
        os.close(descriptor)


def _read(shard: int, name: str) -> Module | None:
    with open(name, "rb", opener=_opener(shard)) as file:
        digest, body = file.read(_DIGEST_BYTES), file.read()
        if digest != _digest(name, body):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves what it has.
            _mark_used(file.fileno())
    return decode_module(body)


def _write(shard: int, name: str, body: bytes) -> None:
    # Evicting first may free a full disk. A killed writer's draft ages out like any entry.
    _evict(shard, limits.CACHE_BYTES // _SHARDS - _DIGEST_BYTES - len(body))
    draft = f"{name}.{os.urandom(8).hex()}"
    try:
        with open(draft, "xb", opener=_opener(shard)) as file:
            file.write(_digest(name, body) + body)
            file.flush()
            _mark_used(file.fileno())
        with contextlib.suppress(FileNotFoundError):  # Another process evicted the draft.
            os.replace(draft, name, src_dir_fd=shard, dst_dir_fd=shard)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=shard)


def _evict(shard: int, room: int) -> None:
    """Keeps the most recently used entries that fit in `room` bytes."""
    entries = []
    for name in os.listdir(shard):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=shard, follow_symlinks=False)
            entries.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(name, dir_fd=shard)


def _mark_used(descriptor: int) -> None:
    now = time.time_ns()  # The file system's own clock is too coarse to order entries.
    os.utime(descriptor, ns=(now, now))


def _opener(shard: int) -> Callable[[str, int], int]:
    return lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=shard)


def _digest(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


def encode_module(module: Module) -> bytes:
    codes = [each.code for each in (module, *(module.calls.parts if module.calls else ()))]

    def plain(value: Any) -> object:
        if isinstance(value, bytes):
            return len(value)
        return vars(value) if dataclasses.is_dataclass(value) else int(value)

    return b"".join([json.dumps(module, default=plain).encode(), b"\n", *codes])


def decode_module(body: bytes) -> Module:
    stream = io.BytesIO(body)
    return _module(json.loads(stream.readline()), stream)


def _module(fields: dict[str, Any], codes: io.BytesIO) -> Module:
    fields["code"] = codes.read(fields["code"])
    for key in _PARAMETER_LISTS:
        fields[key] = _parameters(fields[key])
    fields["faults"], fields["setup_only"] = tuple(fields["faults"]), tuple(fields["setup_only"])
    fields["donors"] = tuple(fields["donors"])
    fields["sizes"] = tuple(SizeSource(*each) for each in fields["sizes"])
    if plan := fields["launches"]:
        setup, run = (tuple(map(_launch, plan[key])) for key in ("setup", "run"))
        temporaries = _parameters(plan["temporaries"])
        fields["launches"] = Launches(setup, run, temporaries, tuple(plan["offsets"]))
    if plan := fields["calls"]:
        parts = tuple([_module(each, codes) for each in plan["parts"]])
        setup_calls, run_calls = (tuple(map(_call, plan[key])) for key in ("setup", "run"))
        temporaries = _parameters(plan["temporaries"])
        fields["calls"] = Calls(parts, setup_calls, run_calls, temporaries, tuple(plan["offsets"]))
    return Module(**fields)


def _call(fields: list[Any]) -> Call:
    part, entry, slots = fields
    return Call(part, entry, tuple(slots))


def _parameters(listed: list[dict[str, Any]]) -> tuple[Parameter, ...]:
    return tuple(Parameter(each["name"], tuple(each["shape"]), each["dtype"]) for each in listed)


def _launch(fields: dict[str, Any]) -> Launch:
    fields["slots"], fields["own"] = tuple(fields["slots"]), _parameters(fields["own"])
    fields["sites"] = tuple(Site(*each) for each in fields["sites"])
    fields["maps"] = tuple(
        TensorMap(tensor, size, tuple(shape), tuple(strides), tuple(box), swizzle)
        for tensor, size, shape, strides, box, swizzle in fields["maps"]
    )
    return Launch(**fields)


def _fingerprint(package: Path) -> bytes:
    """Changes whenever the compiler may have: with its place, its files or its LLVM."""
    facts: list[object] = [_FORMAT, llvmlite.__version__]
    for folder, folders, files in os.walk(package):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for path in sorted(f"{folder}/{file}" for file in files if file.endswith((".py", ".ll"))):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                facts.append((path, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(ascii(facts).encode()).digest()


# Taken at import, so that an upgrade under a running process cannot mislabel that process's code.
_FINGERPRINT = _fingerprint(Path(__file__).parents[1])
