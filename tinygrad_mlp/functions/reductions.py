"""Sums, means, norms and the like, over all dimensions or some."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import int64, is_numpy_call
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import stands_in_for_torch
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import Dims, axes_of, axis_of, floating
from tinygrad_mlp.functions.elementwise import isnan, where
from tinygrad_mlp.functions.matrices import matrix_norm
from tinygrad_mlp.functions.registry import public
from tinygrad_mlp.functions.shape import permuted, reshaped
from tinygrad_mlp.ops import Op, reductions, scans
from tinygrad_mlp.ops import softmax as softmax_ops
from tinygrad_mlp.ops.reductions import widened


def _reduce(op: Op, x: Tensor, dim: Dims, keepdim: bool, **settings: Any) -> Tensor:
    if x.dtype.char == "e" and op is not reductions.sum_:  # which widens by itself
        return _reduce(op, widened(x), dim, keepdim, **settings).astype(x.dtype)
    axes = axes_of(dim, x.ndim) or _no_dims(x, stands_in_for_torch())
    return apply(op, x, axis=axes, keepdims=bool(keepdim), **settings).contiguous()


def _no_dims(x: Tensor, as_in_torch: bool) -> tuple[int, ...]:
    """The axes that ``dim=()`` stands for: none in NumPy, and all in PyTorch."""
    return tuple(range(x.ndim)) if as_in_torch and not is_numpy_call() else ()


def reduced_shape(x: Tensor, axes: tuple[int, ...], keepdim: bool) -> tuple[int, ...]:
    """The shape that a reduction of ``x`` leaves."""
    return tuple([1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes])


def merged(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, int]:
    """``x`` with ``axes`` as a single axis, and which axis that is."""
    if len(axes) == 1:
        return x, axes[0]
    others = [i for i in range(x.ndim) if i not in axes]
    shape = (*reduced_shape(x, axes, False), math.prod([x.shape[i] for i in axes]))
    return reshaped(permuted(x, (*others, *axes)), shape), len(others)


def run_along(op: Op, x: Tensor, dim: int, **settings: Any) -> Tensor:
    """Apply an op that works along one dimension. A 0-d tensor counts as one element."""
    axis = axis_of(dim, x.ndim)
    if x.ndim:
        return apply(op, x, axis=axis, **settings).contiguous()
    return reshaped(apply(op, reshaped(x, (1,)), axis=axis, **settings), ())


def _summable(input: Any, dtype: Any) -> Tensor:
    """Integers and booleans add up in int64."""
    x = as_tensor(input, dtype)
    return x if x.dtype.kind == "f" else x.astype(int64)


@public()
def sum(input: Any, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum over ``dim``, or over everything."""
    return as_tensor(_reduce(reductions.sum_, _summable(input, dtype), dim, keepdim), dtype)


@public()
def mean(input: Any, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean over ``dim``, or over everything. That of booleans is the share that is true."""
    return as_tensor(_reduce(reductions.mean, as_tensor(input, dtype), dim, keepdim), dtype)


@public()
@composite
def nansum(input: Any, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum of the elements that are not NaN."""
    x = as_tensor(input)
    return sum(x.masked_fill(isnan(x), 0), dim, keepdim, dtype=dtype)


@public()
@composite
def nanmean(input: Any, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    x = floating(input, dtype)
    return (nansum(widened(x), dim, keepdim) / sum(~isnan(x), dim, keepdim)).astype(x.dtype)


@public()
@composite
def prod(input: Any, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The product over ``dim``, or over everything."""
    x = _summable(input, dtype)
    axes = axes_of(dim, x.ndim)
    product = run_along(scans.prod, *merged(widened(x), axes)).astype(x.dtype)
    return as_tensor(reshaped(product, reduced_shape(x, axes, keepdim)), dtype)


def _running(op: Op, input: Any, dim: int | None, dtype: Any) -> Tensor:
    x = _summable(input, dtype)
    result = run_along(op, widened(x.flatten() if dim is None else x), dim or 0)
    return result.astype(x.dtype if dtype is None else dtype)


@public(in_place=True)
def cumsum(input: Any, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """The running sum along ``dim``, or of the flattened tensor."""
    return _running(scans.cumsum, input, dim, dtype)


@public(in_place=True)
def cumprod(input: Any, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """The running product along ``dim``, or of the flattened tensor."""
    return _running(scans.cumprod, input, dim, dtype)


def _spread(
    op: Op, input: Any, dim: Any, unbiased: Any, keepdim: bool, *corrections: Any
) -> Tensor:
    if isinstance(dim, bool):  # PyTorch's var(input, unbiased)
        dim, unbiased = None, dim
    given = [float(choice) for choice in (unbiased, *corrections) if choice is not None]
    if len(given) > 1:
        raise TypeError(f"{op.name} takes only one of unbiased, correction and ddof.")
    return _reduce(op, as_tensor(input), dim, keepdim, correction=given[0] if given else 1.0)


@public()
def var(
    input: Any,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    ddof: float | None = None,
) -> Tensor:
    """The variance, divided by the count minus ``correction`` (or ``ddof``), by default 1."""
    return _spread(reductions.var, input, dim, unbiased, keepdim, correction, ddof)


@public()
def std(
    input: Any,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    ddof: float | None = None,
) -> Tensor:
    """The square root of ``var``. Where all the values are equal, its gradient is zero."""
    return _spread(reductions.std, input, dim, unbiased, keepdim, correction, ddof)


@public()
@composite
def norm(
    input: Any, p: Any = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """The ``p``-norm of the elements, as if they were one vector. By default the Euclidean."""
    x = floating(input, dtype)
    if getattr(p, "requires_grad", False):  # then no value of it is a special case
        return (abs(x) ** p).sum(dim, keepdim) ** (1 / p)
    if p in ("fro", 2, None):
        return _reduce(reductions.norm, x, dim, keepdim)
    if p == "nuc":
        return matrix_norm(x, p, tuple(range(x.ndim)) if dim is None else dim, keepdim)
    if isinstance(p, str):
        raise ValueError(f'The order of a norm must be a number, "fro" or "nuc", not {p!r}.')
    return _p_norm(widened(x), p, dim, keepdim).astype(x.dtype)


def _p_norm(x: Tensor, p: float, dim: Dims, keepdim: bool) -> Tensor:
    size = abs(x)
    if p in (0, 1) or not x.numel():
        return sum(size.sign() if p == 0 else size, dim, keepdim)
    extreme = reductions.amax if p > 0 else reductions.amin
    if math.isinf(p):
        return _reduce(extreme, size, dim, keepdim)
    # The norm is proportional to any scale, so a constant one changes no derivative.
    limits = np.finfo(x.dtype)
    scale = _reduce(extreme, size.detach(), dim, True).clamp(limits.tiny, limits.max)
    powers = where(size == 0, 0.0 if p > 0 else math.inf, (size / scale) ** p)
    total = sum(powers, dim, keepdim)
    return total ** (1 / p) * reshaped(scale, total.shape)


def check_not_empty(x: Tensor, axes: tuple[int, ...], name: str) -> None:
    """Raise if a reduction with no identity, such as ``max``, is over an empty axis."""
    if 0 in [x._array.shape[i] for i in axes]:
        raise ShapeError(f"{name} of {x.shape}: there is no element to choose along dims {axes}.")


def _extreme(op: Op, input: Any, dim: Dims, keepdim: bool) -> Tensor:
    x = as_tensor(input)
    axes = axes_of(dim, x.ndim) or _no_dims(x, True)
    check_not_empty(x, axes, op.name)
    return apply(op, x, axis=axes, keepdims=bool(keepdim)).contiguous()


@public()
def amax(input: Any, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest element. Ties share the gradient equally."""
    return _extreme(reductions.amax, input, dim, keepdim)


@public()
def amin(input: Any, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest element. Ties share the gradient equally."""
    return _extreme(reductions.amin, input, dim, keepdim)


@public()
@composite
def count_nonzero(input: Any, dim: Dims = None, *, keepdim: bool = False) -> Tensor:
    """How many elements are not zero."""
    return sum(as_tensor(input).bool(), dim, keepdim)


def _decide(op: Op, input: Any, dim: Dims, keepdim: bool, if_empty: bool) -> Tensor:
    x = as_tensor(input).bool()
    axes = axes_of(dim, x.ndim)
    if x.numel():
        return apply(op, x, axis=axes, keepdims=bool(keepdim)).contiguous()
    return x.new_full(reduced_shape(x, axes, keepdim), if_empty)


@public()
@composite
def any(input: Any, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return _decide(reductions.amax, input, dim, keepdim, False)


@public()
@composite
def all(input: Any, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero."""
    return _decide(reductions.amin, input, dim, keepdim, True)


@public()
def logsumexp(input: Any, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """``log(sum(exp(input)))``, without overflow."""
    return _reduce(softmax_ops.logsumexp, as_tensor(input), dim, keepdim)


@public()
def softmax(input: Any, dim: int, dtype: Any = None) -> Tensor:
    """``exp(input)``, scaled to add up to 1 along ``dim``. A row of -inf gives zeros."""
    return run_along(softmax_ops.softmax, as_tensor(input, dtype), dim)


@public()
def log_softmax(input: Any, dim: int, dtype: Any = None) -> Tensor:
    """The logarithm of ``softmax``, exact in the tails."""
    x = floating(input, dtype)
    return run_along(softmax_ops.log_softmax, widened(x), dim).astype(x.dtype)
