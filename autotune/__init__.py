"""Searches for the fastest schedule of a computation on this machine."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Progress", "Result", "profile", "tune", "tune_model"]
_MODULES = {"profile": "models.profiler", "tune_model": "models.tuning"}

if TYPE_CHECKING:
    from autotune.models.profiler import profile
    from autotune.models.tuning import tune_model
    from autotune.search.loop import Progress
    from autotune.tuner import Result, tune
else:
    # Workers and most commands import this package too, and need none of the search.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'autotune' has no attribute {name!r}")
        return getattr(importlib.import_module(f"autotune.{_MODULES.get(name, 'tuner')}"), name)

    def __dir__() -> list[str]:
        return __all__
