"""Normalisation over the batch, over features, or to unit length."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import no_grad
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.registry import with_keywords
from tinygrad_mlp.nn.arguments import floating
from tinygrad_mlp.nn.functional.precision import in_float32
from tinygrad_mlp.nn.functional.sliding import padded, windows_of
from tinygrad_mlp.ops.logic import where
from tinygrad_mlp.ops.reductions import deviations, mean_square, widened

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "normalize",
    "rms_norm",
]


def as_shape(sizes: int | Sequence[int]) -> tuple[int, ...]:
    """One size or several, as a tuple."""
    return tuple(map(int, sizes) if type(sizes) is tuple else np.atleast_1d(sizes).tolist())


def _prepared(
    layer: str, input: Any, start: int, sizes: tuple[int, ...] | None, **given: Any
) -> list[Any]:
    """The input in the dtype of the ``given`` tensors, and those lined up with axis ``start``."""
    tensors = {name: floating(value) for name, value in given.items() if value is not None}
    x = floating(input)
    if x.dtype != np.float16 or "weight" in tensors:  # float16 goes with float32 statistics
        x = floating(input, next(iter(tensors.values()), None))
    found = x._array.shape[start : None if start < 0 else start + 1]
    for wanted in [sizes, *(tensor._array.shape for tensor in tensors.values())]:
        if not found or wanted not in (None, found):
            place = "its last sizes" if start < 0 else "axis 1, after the batch,"
            raise ShapeError(
                f"{layer} got input of shape {x.shape}, but {place} must be {wanted}. "
                "Give the layer the size of what comes before it."
            )
    if start > 0 and x.ndim > 2:
        tensors = {k: t.reshape(found + (1,) * (x.ndim - 2)) for k, t in tensors.items()}
    return [x, *map(tensors.get, given)]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, like: Tensor) -> Tensor:
    """``x * weight + bias``, in the dtype of ``like``."""
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).astype(like.dtype).contiguous()


def _standardised(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor]:
    """``x`` with mean 0 and variance 1, and the variance that it had."""
    centred = deviations(widened(x), axis=axes)
    variance = mean_square(centred, axis=axes, keepdims=True)
    return centred * (1 / (variance + eps).sqrt()), variance


@composite
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel (axis 1).

    In training that uses the batch's own statistics, and moves the running ones towards them.
    """
    x, weight, bias, mean, variance = _prepared(
        "batch_norm", input, 1, None, weight=weight, bias=bias, mean=running_mean, var=running_var
    )
    if not training:
        if mean is None or variance is None:
            raise ValueError("batch_norm needs running_mean and running_var, or training=True.")
        standard = (widened(x) - mean) * (1 / (widened(variance) + eps).sqrt())
        return _affine(standard, weight, bias, x)

    count = x.shape[0] * math.prod(x.shape[2:])
    if count < 2:
        raise ValueError(
            f"batch_norm needs more than one value for each channel in training, but got shape "
            f"{x.shape}. Call model.eval() to predict; in training, drop a last batch of one row."
        )
    axes = (0, *range(2, x.ndim))
    standard, variance = _standardised(x, axes, eps)
    with no_grad():
        _move(running_mean, widened(x).mean(axes), momentum)
        _move(running_var, variance * (count / (count - 1)), momentum)
    return _affine(standard, weight, bias, x)


def _move(running: Any, new: Tensor, momentum: Any) -> None:
    """Move a running statistic, if there is one, towards that of this batch."""
    if running is not None:
        running = as_tensor(running)
        old = widened(running)
        assign(running, old + momentum * (new.reshape(old.shape) - old))


@composite
def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel (axis 1) of each sample, or else use the running statistics."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    x, weight, bias, *_ = _prepared(
        "instance_norm",
        input,
        1,
        None,
        weight=weight,
        bias=bias,
        mean=running_mean,
        var=running_var,
    )
    count, axes = math.prod(x.shape[2:]), tuple(range(2, x.ndim))
    if count < 2:
        raise ValueError(f"instance_norm needs several values in a channel, but got {x.shape}.")
    standard, variance = _standardised(x, axes, eps)
    if len(x) and not (running_mean is None and running_var is None):
        with no_grad():
            _move(running_mean, widened(x).mean((0, *axes)), momentum)
            _move(running_var, variance.mean(0) * (count / (count - 1)), momentum)
    return _affine(standard, weight, bias, x)


@composite
@in_float32
def local_response_norm(
    input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """``x / (k + alpha * mean(x²)) ** beta``, with the mean over ``size`` neighbouring channels."""
    x = floating(input)
    if x.ndim < 3:
        raise ShapeError(f"local_response_norm needs (batch, channels, ...), not {x.shape}.")
    squares = padded(x * x, (0, 0) * (x.ndim - 2) + (size // 2, (size - 1) // 2))
    (window,) = windows_of(1, size, 1, 1)
    return x / (k + alpha * window.cut(squares, 1, at=0).mean(0)) ** beta


@composite
def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Standardise each sample within each of ``num_groups`` runs of channels (axis 1)."""
    x, weight, bias = _prepared("group_norm", input, 1, None, weight=weight, bias=bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ShapeError(f"group_norm cannot split {x.shape[1]} channels into {num_groups} groups.")
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    return _affine(_standardised(groups, (2,), eps)[0].reshape(x.shape), weight, bias, x)


@composite
def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each sample over its last axes, whose sizes are ``normalized_shape``."""
    sizes = as_shape(normalized_shape)
    x, weight, bias = _prepared("layer_norm", input, -len(sizes), sizes, weight=weight, bias=bias)
    axes = tuple(range(x.ndim - len(sizes), x.ndim))
    return _affine(_standardised(x, axes, eps)[0], weight, bias, x)


@composite
def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor:
    """Divide each sample by its root mean square. ``eps`` defaults to the dtype's precision.

    For float16 that is float32's, as in PyTorch.
    """
    sizes = as_shape(normalized_shape)
    x, weight = _prepared("rms_norm", input, -len(sizes), sizes, weight=weight)
    wide = widened(x)
    power = mean_square(wide, axis=tuple(range(x.ndim - len(sizes), x.ndim)), keepdims=True)
    eps = float(np.finfo(wide.dtype).eps) if eps is None else eps
    return _affine(wide * (1 / (power + eps).sqrt()), weight, None, x)


@with_keywords
@composite
@in_float32
def normalize(input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """Scale to unit ``p``-norm along ``dim``."""
    x = floating(input)
    length = x.norm(p, dim, keepdim=True)
    return x / where(length < eps, eps, length)
