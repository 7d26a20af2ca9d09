"""Runs compiled modules: calling, memory, threads and the disk cache."""

from tensorsched.runtime.kernel import Kernel
from tensorsched.runtime.loader import load

__all__ = ["Kernel", "load"]
