"""Writes the files of an export."""

import hashlib
import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tensorsched import system
from tensorsched.errors import Error
from tensorsched.runtime.entry import HostArray
from tensorsched.runtime.export import manifest, weights
from tensorsched.runtime.export.code import object_code
from tensorsched.runtime.export.header import check_name, header_text
from tensorsched.target import Target

if TYPE_CHECKING:
    from tensorsched.codegen.emit import Emitted


def export(
    folder: str | os.PathLike[str],
    name: str,
    emitted: "Emitted",
    constants: Sequence[HostArray],
    target: Target,
    single: bool,
) -> None:
    """Replaces an earlier export of this name, and no other file."""
    check_name(name)
    folder = Path(folder)
    # The manifest is moved first, so that the next export may replace what a killed one left.
    files = [name + manifest.SUFFIX, *(name + x for x in (".o", ".ptx", ".h", ".weights"))]
    files.append(f"lib{name}.so")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [file for file in files if os.path.lexists(folder / file)]
        if taken and files[0] not in taken:
            raise Error(
                f"{str(folder / taken[0])!r} exists and is not part of an export. Move it, or "
                "choose another folder or name."
            )
        with tempfile.TemporaryDirectory(prefix=f".{name}.", dir=folder) as draft:
            _write(Path(draft), name, emitted, constants, target, single)
            for file in files:
                if Path(draft, file).exists():
                    Path(draft, file).replace(folder / file)
                else:
                    (folder / file).unlink(missing_ok=True)
    except OSError as error:
        raise Error(
            f"cannot export to {str(folder)!r}: {error.strerror or error}. "
            "Give a writable folder with room."
        ) from None


def _write(
    folder: Path,
    name: str,
    emitted: "Emitted",
    constants: Sequence[HostArray],
    target: Target,
    single: bool,
) -> None:
    module = emitted.described()
    layout = weights.layout_of(module)
    header = weights.write(folder / f"{name}.weights", layout, constants) if constants else b""
    if target.gpu:
        code = emitted.compiled(target).code
    else:
        code = object_code(name, emitted.llvm_ir, module, header, target)
    described = manifest.Manifest(
        name=name,
        arch=target.arch,
        cpu=target.cpu,
        simulator=manifest.simulator_here() if target != target.unsimulated else None,
        single=single,
        module=module,
        code_sha256=hashlib.sha256(code).hexdigest(),
        weights_header=header,
        offsets=tuple(map(layout.file_offset, range(len(constants)))),
    )
    manifest.write(folder, described)
    (folder / described.code_file).write_bytes(code)
    if not target.gpu:
        (folder / f"{name}.h").write_text(header_text(name, module, target), "utf-8")
        _link(folder, name, target.arch)


def linker_for(arch: str) -> str | None:
    """A C compiler on the path that links for this architecture."""
    native = ["cc", "gcc", "clang"] if arch == system.architecture() else []
    found = next(filter(None, map(shutil.which, [*native, f"{arch}-linux-gnu-gcc"])), None)
    return found and os.path.abspath(found)


def _link(folder: Path, name: str, arch: str) -> None:
    if (linker := linker_for(arch)) is None:
        return
    library = f"lib{name}.so"
    command = [linker, "-shared", f"-Wl,-soname,{library}", "-o", library, f"{name}.o"]
    try:
        subprocess.run([*command, "-lm", "-pthread"], cwd=folder, capture_output=True, check=True)
        return
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip()
    except OSError as error:
        reason = error.strerror
    (folder / library).unlink(missing_ok=True)
    message = f"the export has no {library}, since {linker} failed: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
