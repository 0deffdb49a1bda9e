"""Spectral normalisation (Miyato et al., 2018), with the tensors ``_orig``, ``_u`` and ``_v``."""

from __future__ import annotations

from typing import Any, NamedTuple

from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.sampling import randn
from tinygrad_mlp.nn.functional.normalization import normalize
from tinygrad_mlp.nn.module import Module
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
from tinygrad_mlp.trace.hooks import setting_up

_PARTS = ("orig", "u", "v")


class PowerIteration(NamedTuple):
    """Estimates the largest singular value of a weight, from its vectors ``u`` and ``v``."""

    steps: int
    #: The axis of the weight's outputs.
    dim: int
    eps: float

    @classmethod
    def for_layer(cls, module: Module, steps: int, dim: int | None, eps: float) -> PowerIteration:
        """With the ``dim`` that suits the layer, if none is given."""
        if steps < 1:
            raise ValueError(f"n_power_iterations must be at least 1, not {steps}.")
        return cls(steps, int(getattr(module, "transposed", 0)) if dim is None else dim, eps)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.shape[self.dim], -1)

    def first_vectors(self, weight: Tensor) -> list[Tensor]:
        """A random ``u`` and ``v``."""
        sizes = self._matrix(weight).shape
        return [normalize(randn(n, dtype=weight.dtype), dim=0, eps=self.eps) for n in sizes]

    @no_grad()
    def improve(self, weight: Tensor, u: Tensor, v: Tensor, u_first: bool) -> None:
        """Move the vectors towards the first singular ones, in place."""
        matrix = self._matrix(weight)
        halves = [(v, matrix.T, u), (u, matrix, v)][:: -1 if u_first else 1]
        for target, mapping, source in halves * self.steps:
            assign(target, normalize(mapping @ source, dim=0, eps=self.eps))

    def normalised(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The weight over the estimate."""
        return weight / (u @ (self._matrix(weight) @ v))


class SpectralNorm(Recipe):
    """Computes the weight ``name``. As a pre-hook, it improves the estimate in training."""

    def __init__(self, name: str, iteration: PowerIteration) -> None:
        self.name, self.iteration = name, iteration

    def compute(self, module: Any) -> Tensor:
        """The weight."""
        return self.iteration.normalised(*parts_of(module, self.name, _PARTS))

    def __call__(self, module: Any, args: Any) -> None:
        """Get ready for a call of the module."""
        setting_up(lambda: vars(module).pop(self.name, None))
        if module.training:
            weight, u, v = parts_of(module, self.name, _PARTS)
            self.iteration.improve(weight, u, v, u_first=False)


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide a weight by its largest singular value, which each call in training estimates anew."""
    weight = own_parameter(module, name)
    recipe = SpectralNorm(name, PowerIteration.for_layer(module, n_power_iterations, dim, eps))
    u, v = recipe.iteration.first_vectors(weight)
    add_recipe(module, name, recipe)
    setattr(module, f"{name}_orig", weight)
    module.register_buffer(f"{name}_u", u)
    module.register_buffer(f"{name}_v", v)
    module.register_forward_pre_hook(recipe)
    vars(module)[name] = weight.detach()  # until the first call, so that initialisers reach it
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Make the weight a plain parameter again, with the value that it has now."""
    if not isinstance(recipe := recipe_of(module, name), SpectralNorm):
        raise ValueError(f"{type(module).__name__} has no spectral_norm of {name!r}.")
    weight, hooks = Parameter(recipe.compute(module)), module._forward_pre_hooks
    remove_recipe(module, name)
    for key in [key for key, hook in hooks.items() if hook is recipe]:
        del hooks[key]
    for part in _PARTS:
        delattr(module, f"{name}_{part}")
    module.register_parameter(name, weight)
    return module
