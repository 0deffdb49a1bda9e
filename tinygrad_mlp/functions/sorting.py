"""Functions of the order of the elements: extremes, ranks and sorting."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.core.modes import stands_in_for_torch
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.arguments import Dims, axes_of, axis_of, floating
from tinygrad_mlp.functions.indexing import picked, places
from tinygrad_mlp.functions.reductions import check_not_empty, merged, reduced_shape, run_along
from tinygrad_mlp.functions.registry import Function, public
from tinygrad_mlp.functions.shape import reshaped
from tinygrad_mlp.ops import Op, reductions, scans


class Picked(NamedTuple):
    """The values and indices that ``max``, ``sort``, ``topk`` and the like return."""

    values: Tensor
    indices: Tensor


def _pick(x: Tensor, indices: Tensor, dim: int, keepdim: bool = True) -> Picked:
    if not x.ndim:
        return Picked(x.clone(), indices)
    axis = axis_of(dim, x.ndim)
    values = picked(x, places(indices, axis, x.shape))
    return Picked(*[each if keepdim else each.squeeze(axis) for each in (values, indices)])


def _position(op: Op, input: Any, dim: int | None, keepdim: bool) -> Tensor:
    x = as_tensor(input)
    axes = axes_of(None if dim is None else axis_of(dim, x.ndim), x.ndim)
    check_not_empty(x, axes, op.name)
    return reshaped(run_along(op, *merged(x, axes)), reduced_shape(x, axes, keepdim))


@public()
def argmax(input: Any, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest element along ``dim``, or in the flattened tensor."""
    return _position(reductions.argmax, input, dim, keepdim)


@public()
def argmin(input: Any, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along ``dim``, or in the flattened tensor."""
    return _position(reductions.argmin, input, dim, keepdim)


def _extreme(name: str, x: Tensor, dim: Any, keepdim: bool, axis: Dims, other: Any) -> Any:
    if (isinstance(dim, Tensor | np.ndarray) or hasattr(dim, "__as_tensor__")) and other is None:
        dim, other = None, dim
    if sum(choice is not None for choice in (dim, axis, other)) > 1:
        raise TypeError(f"{name} takes only one of dim, axis and other.")
    if other is not None:
        return getattr(x, f"{name}imum")(other)
    if isinstance(axis, int) and stands_in_for_torch():
        dim = axis
    if dim is None:
        return getattr(x, f"a{name}")(axis, keepdim)
    return _pick(x, getattr(x, f"arg{name}")(dim, True), dim, keepdim)


@public()
@composite
def max(
    input: Any, dim: Any = None, keepdim: bool = False, *, axis: Dims = None, other: Any = None
) -> Any:
    """The largest element; with ``dim``, (values, indices); with a tensor, ``maximum``.

    With ``axis`` it gives the values alone, as NumPy does.
    """
    return _extreme("max", as_tensor(input), dim, keepdim, axis, other)


@public()
@composite
def min(
    input: Any, dim: Any = None, keepdim: bool = False, *, axis: Dims = None, other: Any = None
) -> Any:
    """The smallest element, in all the forms of ``max``."""
    return _extreme("min", as_tensor(input), dim, keepdim, axis, other)


@public()
@composite
def cummax(input: Any, dim: int) -> Picked:
    """The largest element so far along ``dim``, and its index. Of equals, the last counts."""
    x = as_tensor(input)
    return _pick(x, run_along(scans.running_leader, x, dim, largest=True), dim)


@public()
@composite
def cummin(input: Any, dim: int) -> Picked:
    """The smallest element so far along ``dim``, and its index. Of equals, the last counts."""
    x = as_tensor(input)
    return _pick(x, run_along(scans.running_leader, x, dim, largest=False), dim)


@public()
def argsort(input: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The indices that sort along ``dim``. Equal elements always keep their order."""
    return run_along(scans.argsort, as_tensor(input), dim, descending=bool(descending), count=None)


@public()
@composite
def sort(input: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Picked:
    """The sorted elements and their indices. NaN counts as the largest."""
    x = as_tensor(input)
    return _pick(x, argsort(x, dim, descending), dim)


def _check_rank(x: Tensor, k: int, dim: int, lowest: int) -> None:
    size = x.size(dim) if x.ndim else 1
    if not lowest <= k <= size:
        raise ValueError(f"k must be from {lowest} to {size}, the size of dim {dim}, not {k}.")


@public()
@composite
def topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    """The ``k`` largest or smallest elements along ``dim`` and their indices, always in order."""
    x = as_tensor(input)
    _check_rank(x, k, dim, 0)
    return _pick(x, run_along(scans.argsort, x, dim, descending=bool(largest), count=int(k)), dim)


@public()
@composite
def kthvalue(input: Any, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    """The ``k``-th smallest element along ``dim``, counting from 1, and its index."""
    x = as_tensor(input)
    _check_rank(x, k, dim, 1)
    order = argsort(x, dim)
    return _pick(x, order.narrow(dim, k - 1, 1) if x.ndim else order, dim, keepdim)


@public()
@composite
def median(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two. With ``dim``, (values, indices)."""
    x = as_tensor(input)
    check_not_empty(x, axes_of(dim, x.ndim), "median")
    if dim is None:  # as in max(), ties share the gradient
        middle = median(x.detach().flatten(), 0).values
        return x.masked_fill(x > middle, -math.inf).amax() if x.dtype.kind == "f" else middle
    middle = kthvalue(x, ((x.size(dim) if x.ndim else 1) + 1) // 2, dim, True).indices
    missing = x.isnan()
    return _pick(x, missing.argmax(dim, True).where(missing.any(dim, True), middle), dim, keepdim)


_PLACES: dict[str, Function] = {
    "linear": lambda place: place,
    "lower": lambda place: place.floor(),
    "higher": lambda place: place.ceil(),
    "nearest": lambda place: place.round(),
    "midpoint": lambda place: (place.floor() + place.ceil()) / 2,
}


@public()
@composite
def quantile(
    input: Any, q: Any, dim: Dims = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value below which the share ``q`` of the elements lies.

    Between two elements it is "linear", or takes the "lower", "higher", "nearest" or "midpoint".
    """
    if interpolation not in _PLACES:
        raise ValueError(f"interpolation must be one of {list(_PLACES)}, not {interpolation!r}.")
    x, shares = floating(input), as_tensor(q, np.float64)
    axes = axes_of(dim, x.ndim)
    check_not_empty(x, axes, "quantile")
    if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"q must be a number or a vector of numbers from 0 to 1, not {q}.")
    ranked = sort(*(pair := merged(x, axes))).values.movedim(pair[1], 0)
    place = _PLACES[interpolation](shares * (len(ranked) - 1))
    weight = place.frac().astype(x.dtype).reshape(shares.shape + (1,) * (ranked.ndim - 1))
    low, high = ranked[place.long()], ranked[place.ceil().long()]
    between = low.lerp(high, weight).where(weight != 0, low)
    result = ranked[-1].where(ranked[-1].isnan(), between)
    return reshaped(result, shares.shape + reduced_shape(x, axes, keepdim))


@public()
def unique(
    input: Any,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements (or slices along ``dim``), always in order."""
    x = as_tensor(input)
    axis = None if dim is None else axis_of(dim, x.ndim)
    _, first, *rest = np.unique(x._peek("unique"), True, True, True, axis, equal_nan=False)
    wanted = zip(rest, (return_inverse, return_counts), strict=True)
    extras = [constant(array) for array, asked in wanted if asked]
    values = x.take(constant(first), axis)
    return (values, *extras) if extras else values


@public()
@composite
def bincount(input: Any, weights: Any = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2, ... occurs, or the sum of its weights."""
    x = as_tensor(input)
    counts = constant(np.bincount(x._peek("bincount"), minlength=minlength))
    if weights is None:
        return counts
    weights = floating(weights)
    return weights.new_zeros(counts.shape).index_add(0, x, weights)
