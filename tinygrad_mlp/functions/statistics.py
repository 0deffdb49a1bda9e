"""Summaries of samples: spreads, covariances, histograms and integrals."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.arguments import Dims, axis_of, floating
from tinygrad_mlp.functions.joining import cat, stack
from tinygrad_mlp.functions.registry import public
from tinygrad_mlp.functions.shape import along, atleast_2d
from tinygrad_mlp.functions.sorting import Picked


class Extremes(NamedTuple):
    """What ``aminmax`` returns."""

    min: Tensor
    max: Tensor


@public()
@composite
def aminmax(input: Any, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    """The smallest and the largest element."""
    x = as_tensor(input)
    return Extremes(x.amin(dim, keepdim), x.amax(dim, keepdim))


@public(method=False)
@composite
def var_mean(
    input: Any,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """``var`` and ``mean``."""
    x = as_tensor(input)
    mean = x.mean(None if isinstance(dim, bool) else dim, keepdim)
    return x.var(dim, unbiased, keepdim, correction=correction), mean


@public(method=False)
@composite
def std_mean(
    input: Any,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """``std`` and ``mean``."""
    x = as_tensor(input)
    mean = x.mean(None if isinstance(dim, bool) else dim, keepdim)
    return x.std(dim, unbiased, keepdim, correction=correction), mean


@public()
@composite
def mode(input: Any, dim: int = -1, keepdim: bool = False) -> Picked:
    """The most frequent element along ``dim``, or the least of those, and its last index."""
    x = as_tensor(input)
    ranked = x.movedim(dim, -1).sort()
    values = ranked.values.detach()
    repeats = searchsorted(values, values, right=True) - searchsorted(values, values)
    last = repeats.argmax(-1, True) + repeats.amax(-1, True) - 1
    picks = [each.gather(-1, last).movedim(-1, dim) for each in ranked]
    return Picked(*[each if keepdim else each.squeeze(dim) for each in picks])


@public()
@composite
def cov(input: Any, *, correction: float = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    """The covariances of the rows. ``fweights`` count the columns, and ``aweights`` weight them."""
    x = atleast_2d(floating(input))
    if x.ndim > 2:
        raise ShapeError(f"cov needs a row for each variable, not the shape {x.shape}.")
    ones = x.new_ones(x.shape[1])
    counts, trust = (ones if w is None else as_tensor(w, x.dtype) for w in (fweights, aweights))
    weights = counts * trust
    total = weights.sum()
    centred = x - (x * weights).sum(1, True) / total
    freedom = total - correction * ((weights * trust).sum() / total)
    return ((centred * weights) @ centred.T / freedom.clamp_min(0)).squeeze()


@public()
@composite
def corrcoef(input: Any) -> Tensor:
    """Pearson's correlations of the rows."""
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)


@public(method=False)
@composite
def searchsorted(
    sorted_sequence: Any,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Tensor:
    """Where each value belongs in a sorted row: before equal ones, or with ``right`` after them."""
    edges, values = as_tensor(sorted_sequence).detach(), as_tensor(input).detach()
    if side not in (None, "right") and (side != "left" or right):
        raise ValueError(f'side is "left" or "right", and must agree with right, not {side!r}.')
    if not edges.ndim or (edges.ndim > 1 and edges.shape[:-1] != values.shape[:-1]):
        raise ShapeError(
            f"searchsorted of {values.shape} in {edges.shape}: the sequence must be a vector, or "
            "have a row for each row of values."
        )
    edges = edges if sorter is None else edges.gather(-1, sorter)
    rows = values.flatten() if edges.ndim == 1 else values
    size = edges.shape[-1]

    def is_passed(edge: Tensor, x: Tensor) -> Tensor:
        return (edge <= x if right or side == "right" else edge < x) | x.isnan()

    if size * rows.numel() <= 2**14:  # a few ops cost less than a few for each bit
        found = is_passed(edges[..., None, :], rows[..., None]).sum(-1)
    else:
        found = rows.new_zeros(rows.shape, dtype=np.int64)
        for bit in reversed(range(size.bit_length())):  # a binary search, for all at once
            further = (found + 2**bit).clamp_max(size)
            found = further.where(is_passed(edges.take_along_dim(further - 1, -1), rows), found)
    return found.reshape(values.shape).astype(np.int32 if out_int32 else np.int64)


@public(method=False)
def bucketize(
    input: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """The index of each element's bucket, between ``boundaries`` that are in order."""
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@public()
def histc(input: Any, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in equal bins from ``min`` to ``max``, or over all the data if those are equal."""
    x = floating(input)
    values = x._peek("histc")
    if min == max and values.size:
        min, max = values.min().item(), values.max().item()
    span = (min - 1, max + 1) if min == max else (min, max)
    return constant(np.histogram(values, bins, span)[0].astype(x.dtype))


@public(method=False)
@composite
def isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Which of ``elements`` are among ``test_elements``."""
    x, known = as_tensor(elements), as_tensor(test_elements).flatten().sort().values
    if not len(known):
        return x.new_full(x.shape, invert, dtype=bool)
    found = known[searchsorted(known, x).clamp_max(len(known) - 1)] == x
    return ~found if invert else found


@public()
def unique_consecutive(
    input: Any, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """The first element (or slice along ``dim``) of each run of equal ones."""
    given = as_tensor(input)
    x, axis = (given.flatten(), 0) if dim is None else (given, axis_of(dim, given.ndim))
    slices = np.moveaxis(x._peek("unique_consecutive"), axis, 0)
    is_first = np.ones(len(slices), bool)
    is_first[1:] = (slices[1:] != slices[:-1]).any(tuple(range(1, x.ndim)))
    starts = np.flatnonzero(is_first)
    inverse = (is_first.cumsum() - 1).reshape(given.shape if dim is None else -1)
    wanted = (inverse, return_inverse), (np.diff(starts, append=len(slices)), return_counts)
    extras = [constant(array) for array, asked in wanted if asked]
    values = x.take(constant(starts), axis)
    return (values, *extras) if extras else values


@public()
@composite
def logcumsumexp(input: Any, dim: int) -> Tensor:
    """``log(cumsum(exp(input)))``, without overflow."""
    x = floating(input)
    axis, reach = axis_of(dim, x.ndim), 1
    while x.ndim and reach < x.shape[axis]:  # each round doubles the elements that each has seen
        pairs = stack([along(x, axis, slice(reach, None)), along(x, axis, slice(-reach))])
        x, reach = cat([along(x, axis, slice(reach)), pairs.logsumexp(0)], axis), 2 * reach
    return x.clone() if reach == 1 else x


def _trapezoids(y: Any, x: Any, dx: float | None, dim: int) -> Tensor:
    if x is not None and dx is not None:
        raise TypeError("Give the points as x, or their spacing as dx, but not both.")
    heights = floating(y)
    axis = axis_of(dim, heights.ndim)
    widths: Any = 1 if dx is None else dx
    if x is not None:
        points = floating(x)
        if points.ndim == 1:
            points = points.reshape(-1, *[1] * (heights.ndim - 1 - axis))
        widths = points.diff(dim=axis - heights.ndim)
    return (along(heights, axis, slice(1, None)) + along(heights, axis, slice(-1))) * widths / 2


@public("trapz", method=False)
@composite
def trapezoid(y: Any, x: Any = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """The integral of ``y`` by the trapezoid rule, over the points ``x`` or steps of ``dx``."""
    return _trapezoids(y, x, dx, dim).sum(dim)


@public(method=False)
@composite
def cumulative_trapezoid(
    y: Any, x: Any = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """``trapezoid``, from the first point to each later one."""
    return _trapezoids(y, x, dx, dim).cumsum(dim)


@public()
@composite
def dist(input: Any, other: Any, p: float = 2) -> Tensor:
    """The ``p``-norm of ``input - other``."""
    return (as_tensor(input) - other).norm(p)


@public(in_place=True)
@composite
def renorm(input: Any, p: float, dim: int, maxnorm: float) -> Tensor:
    """Each slice along ``dim``, scaled down if its ``p``-norm is above ``maxnorm``."""
    x = floating(input)
    if x.ndim < 2 or not (0 < p <= math.inf and maxnorm >= 0):
        raise ValueError("renorm needs at least 2 dimensions, p > 0 and maxnorm >= 0.")
    norms = x.norm(p, [i for i in range(x.ndim) if i != axis_of(dim, x.ndim)], True)
    return x.contiguous() * (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1)
