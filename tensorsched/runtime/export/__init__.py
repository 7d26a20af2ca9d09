"""Ahead-of-time export: files that a C program links, and that `load` opens without compiling."""

from tensorsched.runtime.export.loading import load
from tensorsched.runtime.export.saving import export

__all__ = ["export", "load"]
