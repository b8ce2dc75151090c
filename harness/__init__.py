"""A reproducible multi-GPU regression harness for vLLM.

The names in `__all__` are public. Every module of this package is private.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "MachineError",
    "NotPassed",
    "Result",
    "RootCause",
    "Server",
    "UsageError",
    "diagnose",
    "run_scenario",
    "serve",
]

if TYPE_CHECKING:
    from harness.api import (
        MachineError,
        NotPassed,
        Result,
        RootCause,
        Server,
        UsageError,
        diagnose,
        run_scenario,
        serve,
    )
else:

    def __getattr__(name: str) -> object:
        """pytest imports this package in every project, so its names load on first use."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("harness.api"), name)
