"""Weight normalisation (Salimans and Kingma, 2016), with the parameters ``_g`` and ``_v``."""

from __future__ import annotations

from typing import Any

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.arguments import axis_of
from tinygrad_mlp.nn.parameter import Parameter
from tinygrad_mlp.nn.utils.computed import (
    M,
    Recipe,
    add_recipe,
    own_parameter,
    parts_of,
    recipe_of,
    remove_recipe,
)
from tinygrad_mlp.ops.logic import where


def norm_except(v: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along ``dim``. With None or -1, as in PyTorch, that of the whole."""
    if dim in (None, -1):
        return v.norm()
    axis = axis_of(dim, v.ndim)
    return v.norm(2, [i for i in range(v.ndim) if i != axis], True) if v.ndim > 1 else abs(v)


def with_length(g: Tensor, v: Tensor, dim: int | None) -> Tensor:
    """The direction of ``v``, with the length ``g``. Zeros stay zeros."""
    length = norm_except(v, dim)
    return v * (g / where(length == 0, 1, length))


class WeightNorm(Recipe):
    """Computes the weight ``name`` from ``name_g`` and ``name_v``."""

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, dim

    def compute(self, module: Any) -> Tensor:
        """The weight."""
        g, v = parts_of(module, self.name, "gv")
        return with_length(g, v, self.dim)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Learn a weight as a length for each slice along ``dim``, and a direction."""
    weight = own_parameter(module, name).detach()
    length = Parameter(norm_except(weight, dim))
    add_recipe(module, name, WeightNorm(name, dim))
    module.register_parameter(f"{name}_g", length)
    module.register_parameter(f"{name}_v", Parameter(weight))
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Make the weight a plain parameter again, with the value that it has now."""
    if not isinstance(recipe := recipe_of(module, name), WeightNorm):
        raise ValueError(f"{type(module).__name__} has no weight_norm of {name!r}.")
    weight = Parameter(recipe.compute(module))
    remove_recipe(module, name)
    for part in "gv":
        delattr(module, f"{name}_{part}")
    module.register_parameter(name, weight)
    return module
