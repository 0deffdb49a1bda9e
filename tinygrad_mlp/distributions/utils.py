"""Small tools for writing a distribution."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.dtypes import common_dtype
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import operand
from tinygrad_mlp.ops.logic import checked
from tinygrad_mlp.support.locks import cached_property

__all__ = ["broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits"]

T = TypeVar("T")

lazy_property = cached_property


class derived(Generic[T]):
    """A property that an instance may set for itself.

    It is computed on each use, so it follows a parameter that an optimiser changes.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        own = vars(instance).get(self.compute.__name__)  # which a lookup through super() skips
        return self.compute(instance) if own is None else own


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Numbers and tensors as tensors of one shape and one floating dtype."""
    given = [operand(value) for value in values]
    dtype = common_dtype(given, floating=True)
    tensors = [as_tensor(value, dtype) for value in given]
    shape = np.broadcast_shapes(*[x.shape for x in tensors])
    return tuple([x if x.shape == shape else x.expand(shape) for x in tensors])


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities, kept one rounding error away from 0 and 1."""
    eps = float(np.finfo(probs.dtype).eps)
    return probs.clamp(eps, 1 - eps)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """Log odds if ``is_binary``, and otherwise log probabilities. Both are finite."""
    p = clamp_probs(probs)
    return p.log() - (-p).log1p() if is_binary else p.log()


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The sigmoid if ``is_binary``, and otherwise the softmax over the last dimension."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def given_once(owner: object, **choices: Any) -> tuple[str, Any]:
    """The name and the value of the one choice that is not None."""
    given = [(name, value) for name, value in choices.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"{type(owner).__name__} needs exactly one of {', '.join(choices)}.")
    return given[0]


def require(holds: Any, demand: str) -> None:
    """Raise a ValueError unless all of ``holds`` is true. Compiled code checks it too."""
    holds = as_tensor(holds)
    checked(holds, holds, demand=demand)


def weighted(weight: Tensor, logarithm: Tensor) -> Tensor:
    """``weight * logarithm``, where an outcome of no weight counts 0 even if it is impossible."""
    return weight * tg.where((weight == 0) & (abs(logarithm) == math.inf), 0.0, logarithm)


def sum_rightmost(x: Tensor, count: int) -> Tensor:
    """The sum over the last ``count`` dimensions."""
    return x.sum(tuple(range(-count, 0))) if count else x


# PyTorch's private names, which public code imports.
_sum_rightmost = sum_rightmost


def _standard_normal(shape: tuple[int, ...], dtype: Any, device: Any = None) -> Tensor:
    return tg.randn(shape, dtype=dtype, device=device)
