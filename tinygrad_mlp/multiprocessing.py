"""Python's own ``multiprocessing``. Unlike in PyTorch, a tensor that is sent is a copy."""

import multiprocessing
from typing import Any

__all__ = list(multiprocessing.__all__)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # such as __path__: this is no package
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(multiprocessing, name)
