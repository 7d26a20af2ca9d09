"""Opens an export in this process."""

import ctypes
import dataclasses
import hashlib
import os
import weakref
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_void_p
from functools import partial
from pathlib import Path
from typing import NoReturn

from tensorsched import system
from tensorsched.errors import Error
from tensorsched.pickling import recipe
from tensorsched.runtime import loader
from tensorsched.runtime.entry import make_plan, make_sized_plan
from tensorsched.runtime.export import manifest, weights
from tensorsched.runtime.export.manifest import Manifest
from tensorsched.runtime.export.statuses import STATUSES
from tensorsched.runtime.fallback import callable_for
from tensorsched.runtime.kernel import Kernel, signature_of
from tensorsched.runtime.linker import Library
from tensorsched.target import resolve_target


def load(folder: str | os.PathLike[str], *, name: str | None = None) -> Kernel:
    """The kernel that was exported to `folder`. `name` chooses among several.

    An export is machine code, so load only those that you trust.
    """
    return _loaded(Path(folder), name, None)


def _loaded(folder: Path, name: str | None, pickled: tuple[str, bytes] | None) -> Kernel:
    """A pickle names the folder, which must still hold the code and the weights that it saw."""
    try:
        saved = manifest.read(_manifest_in(folder, name))
        code = (folder / saved.code_file).read_bytes()
        if hashlib.sha256(code).hexdigest() != saved.code_sha256:
            raise Error(f"{saved.code_file} is damaged, or is another export's. Copy it again")
        identity = saved.code_sha256, saved.weights_header
        if pickled not in (None, identity):
            raise Error("it has changed since the pickled kernel was loaded. Open it with ts.load")
        opened = _for_gpu if saved.module.launches else _for_cpu
        kernel = opened(saved, code, folder / saved.weights_file)
        kernel._recipe = partial(recipe, _loaded, folder.absolute(), saved.name, identity)
        return kernel
    except OSError as error:
        reason = f"{error.strerror}: {error.filename!r}"
    except Error as error:
        reason = str(error)
    raise Error(f"cannot load the export in {str(folder)!r}: {reason}.")


def _manifest_in(folder: Path, name: str | None) -> Path:
    files = [file for file in sorted(os.listdir(folder)) if not file.startswith(".")]
    names = [file.removesuffix(manifest.SUFFIX) for file in files if file.endswith(manifest.SUFFIX)]
    if not names:
        raise Error(f"it has no file *{manifest.SUFFIX}. Give the folder that `export` wrote")
    if name is None and len(names) == 1:
        name = names[0]
    if name not in names:
        problem = "it holds several" if name is None else f"none is named {name!r}"
        raise Error(f"{problem}. Give as name= one of: {', '.join(names)}")
    return folder / f"{name}{manifest.SUFFIX}"


def _for_gpu(saved: Manifest, code: bytes, path: Path) -> Kernel:
    if saved.simulator and saved.simulator != manifest.simulator_here():
        raise Error("it is for the simulator of another release or processor. Export it again")
    placed = zip(saved.module.constants, saved.offsets, strict=True)
    return loader.load(
        dataclasses.replace(saved.module, code=code),
        weights.read(path, saved.weights_header, placed) if saved.weights_header else [],
        resolve_target(f"{'cuda-sim' if saved.simulator else 'cuda'}:{saved.cpu}"),
        single=saved.single,
        source=_refuse_source,
    )


def _for_cpu(saved: Manifest, code: bytes, path: Path) -> Kernel:
    """The export checks the processor and prepares its weights, and calls use our thread pool."""
    if saved.arch != system.architecture():
        raise Error(
            f"it is for {saved.arch}, and this machine is {system.architecture()}. "
            'Export it again with target="cpu"'
        )
    module, single, threads = saved.module, saved.single, resolve_target("cpu").threads
    model = _Model(saved.name, code, path, has_sizes=bool(module.sizes))
    buffers = model.handle[: len(module.tensors)]
    if module.sizes:
        plan = make_sized_plan(module, model.entry, model.sizing, buffers, threads, single=single)
    else:
        plan = make_plan(module, model.entry, buffers, threads, single=single)
    signature = signature_of(module.inputs, module.outputs, saved.cpu)
    return Kernel(callable_for(plan, module, keep=model), _refuse_source, signature)


class _Model:
    """What the export's `open` gives. It is closed with the last reference to this."""

    def __init__(self, name: str, code: bytes, path: Path, *, has_sizes: bool) -> None:
        symbols = [name + each for each in ("_open", "_close", "_message", ".entry")]
        # With one thread, the export's own pool never starts, and so never watches for forks.
        unused = ctypes.cast(ctypes.CDLL(None).abort, c_void_p).value or 0
        sizing = f"{name}.sizes"
        library = Library(code, symbols + [sizing] * has_sizes, {"pthread_atfork": unused})
        opening, closing, message, self.entry = map(library.address, symbols)
        self.sizing = library.address(sizing) if has_sizes else 0
        self.handle = POINTER(c_void_p)()
        status = CFUNCTYPE(c_int, c_void_p, c_char_p, c_int)(opening)(
            ctypes.byref(self.handle), os.fsencode(path), 1
        )
        if status == STATUSES["NO_MEMORY"]:
            raise MemoryError(f"there is no room for the weights of {name}")
        if status == STATUSES["UNREADABLE_WEIGHTS"]:
            open(path, "rb").close()  # whose error tells the cause
        if status:
            raise Error(CFUNCTYPE(c_char_p, c_int)(message)(status).decode())
        weakref.finalize(self, _close, closing, self.handle, library).atexit = False


def _close(closing: int, handle: object, library: Library) -> None:
    """`library` keeps the code loaded until then."""
    CFUNCTYPE(None, c_void_p)(closing)(handle)


def _refuse_source(kind: str) -> NoReturn:
    raise Error("a loaded kernel has no source. Ask the kernel that was exported.")
