"""Gradient clipping. ``foreach`` makes no difference on a CPU."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.nn.arguments import (
    tensors_of,
)
from tinygrad_mlp.ops.reductions import widened


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in tensors_of(parameters) if p.grad is not None]


@no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements, as one vector."""
    parts, order = tensors_of(tensors), float(norm_type)
    if not parts:
        return as_tensor(0.0)
    total = as_tensor([widened(x).norm(order) for x in parts]).norm(order)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"The norm of the gradients is {total.item()}, so it cannot be clipped.")
    return total


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Scale gradients whose joint norm is ``total_norm`` to one of at most ``max_norm``."""
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, but is {max_norm}.")
    factor = np.minimum(max_norm / (total_norm + 1e-6), 1)
    for g in _gradients(parameters):
        assign(g, widened(g) * factor)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients to a joint norm of at most ``max_norm``. Return the old norm."""
    parameters = tensors_of(parameters)
    total = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


clip_grad_norm = clip_grad_norm_  # its name in older programs


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Limit each element of the gradients to ``±clip_value``."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must not be negative, but is {clip_value}.")
    for g in _gradients(parameters):
        assign(g, g.clamp(-clip_value, clip_value))
