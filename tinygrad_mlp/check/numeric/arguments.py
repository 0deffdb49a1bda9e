"""The arguments of the function under test: their names, and their values as arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tinygrad_mlp.check.layer_names import is_module
from tinygrad_mlp.core.dtypes import to_array
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.support import tree
from tinygrad_mlp.support.signatures import positional_parameters


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    """A tuple or list of arguments as it is, and anything else as the only one."""
    return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)


def argument_names(fn: Any, args: tuple[Any, ...]) -> list[str]:
    """A name for each argument, after the function's own parameters."""
    names = [p.name for p in positional_parameters(fn)][: len(args)]
    return names + [f"input {i}" for i in range(len(names), len(args))]


def labelled(fn: Any, args: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """Each leaf of the arguments, with its name and subscripts."""
    named = zip(args, argument_names(fn, args), strict=True)
    return [pair for each in named for pair in tree.labelled_leaves(*each)]


def with_arrays(x: Any) -> Any:
    """Nested inputs, with floats, lists of floats and DataFrames turned into arrays."""
    kinds = set(map(type, tree.leaves(x))) if isinstance(x, list) else set()
    if isinstance(x, float | np.floating) or (kinds - {int} and kinds <= {int, float, np.float64}):
        return np.array(x, np.float64)
    if isinstance(x, tree.CONTAINERS):
        return tree.like(x, [(key, with_arrays(item)) for key, item in tree.items(x)])
    is_ready = isinstance(x, Tensor) or type(x) is np.ndarray
    return to_array(x) if hasattr(x, "__array__") and not is_ready else x


def is_instance(x: Any, module: str, *path: str) -> bool:
    """Whether ``x`` is of a class in a library, which is not imported for the purpose."""
    kind: Any = sys.modules.get(module)
    for name in path:
        kind = getattr(kind, name, None)
    return isinstance(kind, type) and isinstance(x, kind)


def is_torch(x: Any) -> bool:
    """Whether ``x`` is a tensor of PyTorch's."""
    return is_instance(x, "torch", "Tensor")


def to_numpy(x: Any) -> Any:
    """A tensor, ours or PyTorch's, as an array. Anything else is itself."""
    if is_torch(x):
        return x.detach().cpu().numpy()
    return np.array(x._array) if isinstance(x, Tensor) else x


def modules_of(fn: Any, args: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """The Modules that are the function or among its arguments, with their labels."""
    holders = [("", getattr(fn, "__self__", fn)), *labelled(fn, args)]
    return [(label, x) for label, x in holders if is_module(x)]


def parameters_of(models: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Their parameters that require grad, with names that tell them apart."""
    return [
        (f"{label}.{name}" if len(models) > 1 and label else name, x)
        for label, model in models
        for name, x in model.named_parameters()
        if x.requires_grad
    ]
