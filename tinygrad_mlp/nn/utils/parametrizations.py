"""Weight norm, spectral norm and orthogonality, as parametrizations."""

from __future__ import annotations

import functools
from typing import Any

from tinygrad_mlp import linalg
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.creation import eye
from tinygrad_mlp.functions.joining import cat, pad
from tinygrad_mlp.functions.sampling import randn
from tinygrad_mlp.nn.arguments import (
    check_choice,
)
from tinygrad_mlp.nn.functional.normalization import normalize
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.utils.computed import (
    M,
)
from tinygrad_mlp.nn.utils.parametrize import is_parametrized, register_parametrization
from tinygrad_mlp.nn.utils.spectral_norm import PowerIteration
from tinygrad_mlp.nn.utils.weight_norm import norm_except, with_length
from tinygrad_mlp.ops.logic import where

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]


def _tensor_of(module: Module, name: str) -> Tensor:
    if not isinstance(found := getattr(module, name, None), Tensor):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {name!r}.")
    return found


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return with_length(weight_g, weight_v, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except(weight, self.dim), weight


def _rename_old_keys(
    name: str, module: Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    for i, part in enumerate("gv"):
        if (old := f"{prefix}{name}_{part}") in state and is_parametrized(module, name):
            state[f"{prefix}parametrizations.{name}.original{i}"] = state.pop(old)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Learn a weight as a length for each slice along ``dim``, and a direction.

    The module also loads the state dicts of ``nn.utils.weight_norm``.
    """
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(functools.partial(_rename_old_keys, name))
    return module


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, iteration: PowerIteration) -> None:
        self.iteration = iteration
        if weight.ndim > 1:
            for name, vector in zip(("_u", "_v"), iteration.first_vectors(weight), strict=True):
                self.register_buffer(name, vector)
            iteration._replace(steps=15).improve(weight, self._u, self._v, u_first=True)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.iteration.eps)
        if self.training:
            self.iteration.improve(weight, self._u, self._v, u_first=True)
        return self.iteration.normalised(weight, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide a weight by its largest singular value, which each use in training estimates anew."""
    iteration = PowerIteration.for_layer(module, n_power_iterations, dim, eps)
    return register_parametrization(
        module, name, _SpectralNorm(_tensor_of(module, name), iteration)
    )


class _Orthogonal(Module):
    """``base`` times a rotation that is made from the lower triangle of the original."""

    base: Tensor

    def __init__(self, orthogonal_map: str) -> None:
        self.orthogonal_map = orthogonal_map
        self.register_buffer("base", None)

    def forward(self, original: Tensor) -> Tensor:
        x = _tall(original)
        rows, columns = x.shape[-2:]
        identity = eye(rows, dtype=x.dtype)
        if self.orthogonal_map == "householder":
            q = identity[:, :columns]
            for v in reversed((x.tril(-1) + q).split(1, -1)):
                q = q - v @ (v.mT @ q) * (2 / (v.mT @ v))
            q = q * x.diagonal(0, -2, -1).detach().trunc()[..., None, :]
        else:
            lower = pad(x.tril(), (0, rows - columns))
            skew = lower - lower.mT
            if self.orthogonal_map == "cayley":
                q = linalg.solve(identity - skew / 2, identity + skew / 2)[..., :columns]
            else:
                q = linalg.matrix_exp(skew)[..., :columns]
        return self.base @ q if x is original else (self.base @ q).mT

    def right_inverse(self, value: Tensor) -> Tensor:
        x = _tall(value)
        rows, columns = x.shape[-2:]
        q, r = linalg.qr(cat([x, randn(*x.shape[:-1], rows - columns, dtype=x.dtype)], -1))
        self.base = q * where(r.diagonal(0, -2, -1) < 0, -1, 1)[..., None, :]
        return -eye(*value.shape[-2:], dtype=x.dtype).expand(value.shape)


def _tall(x: Tensor) -> Tensor:
    return x.mT if x.shape[-2] < x.shape[-1] else x


def orthogonal(module: M, name: str = "weight", orthogonal_map: str | None = None) -> M:
    """Keep a weight's rows orthonormal, or its columns if there are fewer of those.

    ``orthogonal_map`` is "matrix_exp" (the default for a square weight), "cayley" or "householder".
    """
    weight = _tensor_of(module, name)
    if weight.ndim < 2:
        raise ShapeError(f"orthogonal needs a matrix or a stack of them, not shape {weight.shape}.")
    if orthogonal_map is None:
        orthogonal_map = "matrix_exp" if weight.shape[-2] == weight.shape[-1] else "householder"
    check_choice("orthogonal_map", orthogonal_map, ("matrix_exp", "cayley", "householder"))
    return register_parametrization(module, name, _Orthogonal(orthogonal_map), unsafe=True)
