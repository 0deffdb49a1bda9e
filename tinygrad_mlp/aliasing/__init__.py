"""Making ``torch`` another name for this package. Only ``python -m tinygrad_mlp`` does that."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tinygrad_mlp
from tinygrad_mlp.aliasing import left_out
from tinygrad_mlp.support.locks import load

TORCH_VERSION = "2.13.0"
"""The release of PyTorch whose names this package follows."""


def stand_in_for_torch(eager: bool) -> None:
    """From now on, have ``import torch`` give this package."""
    sys.meta_path.insert(0, _TorchImporter())
    sys.excepthook = functools.partial(_report, sys.excepthook)
    # Programs choose their code by PyTorch's version, or refuse to run on an old one.
    tinygrad_mlp.__version__ = f"{TORCH_VERSION}+tinygrad.mlp.{tinygrad_mlp.__version__}"
    left_out.attach_to(tinygrad_mlp)
    if not eager:
        tinygrad_mlp.accelerate()


class _TorchImporter:
    """Answers for ``torch`` and its submodules with the very modules of this package."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] != "torch":
            return None
        if left_out.covers(name):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        ours = importlib.util.find_spec(_our_name(name))
        return ours and ModuleSpec(name, self, origin=ours.origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if left_out.covers(name):
            left_out.fill(module)
            return
        ours = sys.modules[name] = load(_our_name(name))  # what the import gives
        if name != "torch":  # which programs ask for private names, to see if it has them
            left_out.complete(ours, name)


def _our_name(name: str) -> str:
    return "tinygrad_mlp" + name.removeprefix("torch")


def _report(hook: Callable[..., Any], kind: Any, error: BaseException, traceback: Any) -> None:
    """Show an uncaught error. If it is about a name that this package lacks, say so."""
    if _is_missing_name(error):
        error.add_note(
            "Here torch is tinygrad_mlp, which lacks this name. "
            "docs/from-pytorch.md says what is left out."
        )
    hook(kind, error, traceback)


def _is_missing_name(error: BaseException) -> bool:
    if isinstance(error, ImportError):
        home = error.name
    elif isinstance(error, AttributeError):
        owner: Any = error.obj
        kind = owner if isinstance(owner, type) else type(owner)
        home = owner.__name__ if isinstance(owner, ModuleType) else kind.__module__
    else:
        return False
    return str(home).partition(".")[0] in ("torch", "tinygrad_mlp")
