"""TorchScript, switched off, as ``PYTORCH_JIT=0`` does. For native code, see ``tg.compile``."""

from __future__ import annotations

from typing import Any, Final, TypeVar

from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.support.absent import absent_from

__all__ = ["Final", "export", "ignore", "is_scripting", "is_tracing", "script", "unused"]

Code = TypeVar("Code")


class ScriptModule(Module):
    """A plain module."""


def script(obj: Code) -> Code:
    """The function or module itself."""
    return obj


def ignore(drop: Any = False) -> Any:
    """A decorator, with or without brackets, that gives the function itself."""
    return drop if callable(drop) else script


def trace(func: Code, example_inputs: Any = None, *args: Any, **options: Any) -> Code:
    """The function or module itself."""
    return func


def annotate(the_type: Any, the_value: Code) -> Code:
    """The value itself."""
    return the_value


def is_scripting() -> bool:
    """Always False."""
    return False


export = unused = script_method = script
is_tracing = is_scripting
__getattr__ = absent_from("jit")
