"""Opening pickles of release 0.1.0, which name each class by the private file that defined it.

Such a path is answered with the public object of that name: by an empty module where the file is
gone, and by a module ``__getattr__`` where the file is still there.
"""

from __future__ import annotations

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tinygrad_mlp.support.locks import load

_TOP = ("tinygrad_mlp", "tinygrad_mlp.return_types", "tinygrad_mlp:Tensor")

#: Each folder of 0.1.0: the files in it that pickles name, and where their names are public.
_FOLDERS = [
    ("core", "dtypes errors modes node primitive random tensor", _TOP),
    ("core", "passes", ("tinygrad_mlp.autograd",)),
    ("core.functions", "casts contractions creation elementwise indexing joining", _TOP),
    ("core.functions", "reductions sampling shape sorting", _TOP),
    ("core.functions", "matrices products", ("tinygrad_mlp.linalg", *_TOP)),
    ("transforms", "checkpoint derivatives jacobians vmap", _TOP),
    ("compiler", "dispatch function native.threads", _TOP),
    ("nn", "containers loading mlp module parameter stateless", ("tinygrad_mlp.nn",)),
    ("nn.layers", "activations basic losses normalization windows", ("tinygrad_mlp.nn",)),
    ("nn.functional", "activations classes layers", ("tinygrad_mlp.nn.functional",)),
    ("nn.functional", "losses normalization windows", ("tinygrad_mlp.nn.functional",)),
    ("optim", "flat lbfgs optimizer rules", ("tinygrad_mlp.optim",)),
    ("training", "checkpoints history loop stopping", _TOP),
    ("training", "data", ("tinygrad_mlp.utils.data",)),
    ("sklearn", "estimators", ("tinygrad_mlp.sklearn",)),
]
_HOMES = {
    f"tinygrad_mlp.{folder}.{file}": homes
    for folder, files, homes in _FOLDERS
    for file in files.split()
}


def _resolve(name: str) -> Any:
    return load("pkgutil").resolve_name(name)


def _tensor(cls: Any, *state: Any) -> Any:
    tensor = object.__new__(cls)
    _resolve("tinygrad_mlp:Tensor").__setstate__(tensor, (*state, None))
    return tensor


def _compiled(function: Any, strict: bool, warn: bool) -> Any:
    return _resolve("tinygrad_mlp:compile")(function, strict=strict, warn=warn)


#: What has no public namesake, or has one that means something else.
_REPLACED = {
    "tinygrad_mlp.core.tensor._rebuild": _tensor,
    "tinygrad_mlp.compiler.function._compiled": _compiled,
    "tinygrad_mlp.optim.flat.FlatBuffers": tuple,  # a cache, which the optimiser makes anew
    "tinygrad_mlp.core.functions.shape.Size": "tinygrad_mlp.return_types:ElementCount",
    "tinygrad_mlp.core.functions.casts.cuda": "tinygrad_mlp:Tensor.cuda",
    "tinygrad_mlp.core.functions.elementwise._where": "tinygrad_mlp:Tensor.where",
}


def _find(path: str, name: str) -> Any:
    """What ``name`` in the module ``path`` of 0.1.0 is now."""
    if found := _REPLACED.get(f"{path}.{name}"):
        return _resolve(found) if isinstance(found, str) else found
    if not name.startswith("_"):
        for home in map(_resolve, _HOMES.get(path, ())):
            if name in getattr(home, "__all__", vars(home)):
                return getattr(home, name)
    raise AttributeError(f"module {path!r} has no attribute {name!r}")


def _redirect(module: ModuleType) -> None:
    vars(module).setdefault("__getattr__", functools.partial(_find, module.__name__))


def redirect_loaded_modules() -> None:
    """Have the files that are still there answer for the names that have left them."""
    for path in _HOMES:
        if module := sys.modules.get(path):
            _redirect(module)


class _RemovedModules:
    """An importer, asked after all the others, of the files and folders that are gone."""

    def find_spec(self, path: str, *_: Any) -> ModuleSpec | None:
        is_old = "." in path and any(f"{old}.".startswith(f"{path}.") for old in _HOMES)
        return ModuleSpec(path, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _redirect(module)


sys.meta_path.append(_RemovedModules())
