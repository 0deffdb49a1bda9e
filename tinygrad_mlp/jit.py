"""TorchScript, switched off, as ``PYTORCH_JIT=0`` does. For native code, see ``tg.compile``."""

from __future__ import annotations

from typing import Any, Final, TypeVar

__all__ = ["Final", "export", "ignore", "is_scripting", "is_tracing", "script", "unused"]

Code = TypeVar("Code")


def script(obj: Code) -> Code:
    """The function or module itself."""
    return obj


def ignore(drop: Any = False) -> Any:
    """A decorator, with or without brackets, that gives the function itself."""
    return drop if callable(drop) else script


def is_scripting() -> bool:
    """Always False."""
    return False


export = unused = script
is_tracing = is_scripting
