"""Links object code into this process."""

import weakref
from collections.abc import Iterable, Mapping

import llvmlite.binding as llvm

from tensorsched.errors import Error


class Library:
    """Object code that is ready to run, and is unloaded with the last reference to this."""

    def __init__(
        self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None
    ) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # A linker keeps some kilobytes of every library it ever held, so each has its own.
        linker = llvm.create_lljit_compiler(use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        try:
            self._symbols = builder.link(linker, "code")
        except RuntimeError as error:
            raise Error(f"cannot load compiled code into this process: {error}") from None
        self._unload = weakref.finalize(self, _unload, self._symbols, linker)
        self._unload.atexit = False  # Daemon threads may still be running the code.
        self._linker = linker

    def address(self, name: str) -> int:
        return int(self._symbols[name])

    def keep_for_ever(self) -> None:
        """Keeps the code loaded even while the interpreter shuts down."""
        self._unload.detach()
        self._symbols.detach()
        self._linker.detach()


def _unload(symbols: llvm.orcjit.ResourceTracker, linker: llvm.orcjit.LLJIT) -> None:
    symbols.close()
    linker.close()
