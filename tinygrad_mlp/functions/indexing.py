"""Picking elements by position, and putting them in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.mutation import assign, split_index
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, method
from tinygrad_mlp.functions.arguments import axis_of
from tinygrad_mlp.functions.elementwise import as_mask
from tinygrad_mlp.functions.registry import public
from tinygrad_mlp.functions.shape import along, atleast_1d, broadcast_tensors, reshaped
from tinygrad_mlp.ops import indexing, logic
from tinygrad_mlp.ops.elementwise import difference
from tinygrad_mlp.ops.shape import concatenate


def _whole_numbers(index: Any, name: str) -> Tensor:
    positions = as_tensor(index)
    if positions.dtype.kind not in "iu" and positions.numel():
        raise TypeError(f"{name} needs integer indices, not {positions.dtype}. Use .long().")
    return positions if positions.dtype.kind in "iu" else positions.long()


def _checked(index: Any, size: int, name: str) -> Tensor:
    positions = _whole_numbers(index, name)
    return apply(indexing.check_range, positions, size=size, what=f"{name} index")


def places(index: Tensor, axis: int, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """The key of ``take_along_axis``: ``index`` on ``axis``, and a range on each other axis."""
    last = len(shape) - 1
    return tuple(
        [
            index if i == axis else constant(np.arange(n).reshape(n, *[1] * (last - i)))
            for i, n in enumerate(shape)
        ]
    )


def picked(x: Tensor, key: tuple[Tensor, ...]) -> Tensor:
    """``x[key]``, for a key that is known to be made of integer tensors."""
    return apply(indexing.getitem, x, *key, index=(indexing.ARRAY,) * len(key) + (...,))


def _key(x: Tensor, dim: int, index: Any, name: str) -> tuple[Tensor, ...]:
    axis = axis_of(dim, x.ndim)
    positions = atleast_1d(_checked(index, x.shape[axis], name))
    sizes = enumerate(zip(positions.shape, x.shape, strict=False))
    if positions.ndim != x.ndim or any(n > room and i != axis for i, (n, room) in sizes):
        raise ShapeError(
            f"{name} of {x.shape} with an index of {positions.shape}: the index needs as many "
            "dimensions, and may be larger only along dim. Try unsqueeze."
        )
    return places(positions, axis, positions.shape)


@public()
@composite
def gather(input: Any, dim: int, index: Any) -> Tensor:
    """The elements that ``index`` picks along ``dim``, in the shape of ``index``."""
    x, index = atleast_1d(input), as_tensor(index)
    return reshaped(picked(x, _key(x, dim, index, "gather")), index.shape)


@public()
@composite
def take_along_dim(input: Any, indices: Any, dim: int | None = None) -> Tensor:
    """As ``gather``, but the other dimensions broadcast, and indices may be negative."""
    x, index = as_tensor(input), _whole_numbers(indices, "take_along_dim")
    if dim is None:
        return x.flatten()[index.flatten()]
    if index.ndim != x.ndim:
        raise ShapeError(
            f"take_along_dim of {x.shape} needs {x.ndim}-d indices, not {index.shape}."
        )
    return x[places(index, axis_of(dim, x.ndim), x.shape)]


@public()
@composite
def index_select(input: Any, dim: int, index: Any) -> Tensor:
    """The slices along ``dim`` that a vector of indices picks."""
    x = atleast_1d(input)
    return x[_slices(x, dim, index, "index_select")]


def _slices(x: Tensor, dim: int, index: Any, name: str) -> tuple[Any, ...]:
    axis = axis_of(dim, x.ndim)
    positions = atleast_1d(_checked(index, x.shape[axis], name))
    if positions.ndim > 1:
        raise ShapeError(f"{name} needs a vector of indices, not the shape {positions.shape}.")
    return (*[slice(None)] * axis, positions)


@public()
def take(input: Any, index: Any, axis: int | None = None) -> Tensor:
    """The elements at ``index`` of the flattened tensor, or the slices along ``axis``."""
    x = as_tensor(input).flatten() if axis is None else as_tensor(input)
    positions = _whole_numbers(index, "take")
    taken = along(x, axis_of(axis or 0, x.ndim), positions)
    return taken if positions.ndim else taken.clone()


@public()
def masked_select(input: Any, mask: Any) -> Tensor:
    """A vector of the elements where ``mask`` is true."""
    x, keep = broadcast_tensors(input, as_mask(mask, "masked_select"))
    return x[keep]


def _written(x: Tensor, key: Any, values: Any) -> Tensor:
    index, arrays = split_index(key)
    return apply(indexing.setitem, x, as_tensor(values, x.dtype), *arrays, index=index).contiguous()


def added(x: Tensor, key: Any, values: Any) -> Tensor:
    """``x`` with ``values`` added at ``key``. Repeated places get all of theirs."""
    index, arrays = split_index(key)
    values = as_tensor(values, x.dtype)
    return x.contiguous() + apply(indexing.scatter, values, *arrays, index=index, shape=x.shape)


def _source(src: Any, index: Any, dtype: np.dtype) -> Tensor:
    """The corner of ``src`` that ``index`` covers."""
    values, shape = as_tensor(src, dtype), as_tensor(index).shape
    if not values.ndim or values.shape == shape:
        return values
    if values.ndim != len(shape) or np.less(values.shape, shape).any():
        raise ShapeError(f"A src of shape {values.shape} does not cover an index of {shape}.")
    return values[tuple(map(slice, shape))]


@public(in_place=True)
@composite
def scatter(input: Any, dim: int, index: Any, src: Any = None, *, value: Any = None) -> Tensor:
    """``input``, with ``src`` written where ``gather`` would read. The last write wins."""
    if (src is None) == (value is None):
        raise TypeError("scatter needs either src or value.")
    x = atleast_1d(input)
    values = _source(value if src is None else src, index, x.dtype)
    return reshaped(_written(x, _key(x, dim, index, "scatter"), values), np.shape(input))


@public(in_place=True)
@composite
def scatter_add(input: Any, dim: int, index: Any, src: Any) -> Tensor:
    """``input``, with ``src`` added where ``gather`` would read."""
    x = atleast_1d(input)
    result = added(x, _key(x, dim, index, "scatter_add"), _source(src, index, x.dtype))
    return reshaped(result, np.shape(input))


@public(in_place=True)
@composite
def scatter_reduce(
    input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Tensor:
    """``input``, with the "sum", "prod", "mean", "amax" or "amin" of all that goes to each place.

    ``src`` goes where ``gather`` would read. A place's own element takes part if ``include_self``,
    and stays as it is if nothing goes there.
    """
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        raise ValueError(f'reduce must be "sum", "prod", "mean", "amax" or "amin", not {reduce!r}.')
    x = atleast_1d(input)
    own, everywhere = x.flatten(), constant(np.arange(x.numel()))
    ids = picked(everywhere.reshape(x.shape), _key(x, dim, index, "scatter_reduce"))
    values = _source(src, index, x.dtype).expand(ids.shape).flatten()
    most, ids = ids.size(dim) + 1, ids.flatten()
    if include_self:
        ids, values = concatenate(everywhere, ids, axis=0), concatenate(own, values, axis=0)
    counts = added(ids.new_zeros(own.shape), ids, 1)
    if reduce == "prod":
        result = _products(own, ids, values, most)
    elif reduce in ("amax", "amin"):
        result = _extremes(own, ids, values, reduce == "amax")
    else:
        result = added(own.new_zeros(own.shape), ids, values)
    if reduce == "mean":
        rounding = None if x.dtype.kind == "f" else "floor"
        result = result.div(counts.clamp_min(1), rounding_mode=rounding).astype(x.dtype)
    return reshaped(result.where(counts > 0, own), np.shape(input))


def _products(own: Tensor, ids: Tensor, values: Tensor, most: int) -> Tensor:
    """Sort the values into runs of at most ``most``, and multiply along each run by doubling."""
    ids, order = ids.sort()
    values, positions = values[order], constant(np.arange(len(ids)))
    for bit in range((most - 1).bit_length()):
        in_run = (ids.roll(2**bit) == ids) & (positions >= 2**bit)
        values = values * values.roll(2**bit).where(in_run, values.new_ones(()))
    return _written(own, ids, values)  # the last of each run wins


def _extremes(own: Tensor, ids: Tensor, values: Tensor, largest: bool) -> Tensor:
    """The extreme of each group, whose gradient the values that tie for it share."""
    best = apply(indexing.extreme_at, _written(own, ids, values), values, ids, largest=largest)
    if values.dtype.kind != "f":
        return best
    wins = (values == best[ids]) | values.isnan()
    ties = added(ids.new_zeros(own.shape), ids, wins)
    shared = added(own.new_zeros(own.shape), ids, (values / ties[ids]).where(wins, 0))
    return shared + difference(best, shared.detach())  # which takes out the division's rounding


@public(in_place=True)
@composite
def index_add(input: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Tensor:
    """``input``, with ``alpha * source`` added where ``index_select`` would read."""
    x = as_tensor(input)
    values = as_tensor(source, x.dtype)
    scaled = values if type(alpha) is int and alpha == 1 else values * alpha
    return added(x, _slices(x, dim, index, "index_add"), scaled)


@public(in_place=True)
@composite
def index_copy(input: Any, dim: int, index: Any, source: Any) -> Tensor:
    """``input``, with ``source`` written where ``index_select`` would read."""
    x = as_tensor(input)
    return _written(x, _slices(x, dim, index, "index_copy"), source)


@public(in_place=True)
def index_fill(input: Any, dim: int, index: Any, value: Any) -> Tensor:
    """``input``, with ``value`` written where ``index_select`` would read."""
    return index_copy(input, dim, index, value)


@public(in_place=True)
@composite
def index_put(input: Any, indices: Any, values: Any, accumulate: bool = False) -> Tensor:
    """``input``, with ``values`` written or added at ``input[indices]``."""
    return (added if accumulate else _written)(as_tensor(input), tuple(indices), values)


@public()
def nonzero(input: Any, *, as_tuple: bool = False) -> Any:
    """The position of each element that is not zero: one row each, or one vector a dimension."""
    values = as_tensor(input)._peek("nonzero")
    if as_tuple:
        return tuple(map(constant, np.atleast_1d(values).nonzero()))
    return constant(np.argwhere(values))


def _below(x: Tensor, diagonal: int, name: str) -> np.ndarray:
    if x.ndim < 2:
        raise ShapeError(f"{name} needs at least 2 dimensions, but the shape is {x.shape}.")
    return np.tri(x.shape[-2], x.shape[-1], diagonal, dtype=bool)


@public(in_place=True)
@composite
def tril(input: Any, diagonal: int = 0) -> Tensor:
    """Each matrix, with zeros above the given diagonal."""
    x = as_tensor(input)
    return apply(logic.masked, x, constant(_below(x, diagonal, "tril"))).contiguous()


@public(in_place=True)
@composite
def triu(input: Any, diagonal: int = 0) -> Tensor:
    """Each matrix, with zeros below the given diagonal."""
    x = as_tensor(input)
    return apply(logic.masked, x, constant(~_below(x, diagonal - 1, "triu"))).contiguous()


@public()
@composite
def diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices that have the last dimension of ``input`` on a diagonal, and zeros elsewhere."""
    x = as_tensor(input)
    count = x.size(-1)
    size = count + abs(offset)
    start = offset if offset >= 0 else -offset * size
    index = (..., slice(start, start + count * (size + 1), size + 1))
    flat = apply(indexing.scatter, x, index=index, shape=(*x.shape[:-1], size * size))
    return flat.unflatten(-1, (size, size)).movedim((-2, -1), (dim1, dim2))


@public()
@composite
def diag(input: Any, diagonal: int = 0) -> Tensor:
    """The diagonal of a matrix, or the matrix that has a vector as its diagonal."""
    x = as_tensor(input)
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag needs a vector or a matrix, not {x.shape}. Try diagonal.")
    return diag_embed(x, diagonal) if x.ndim == 1 else x.diagonal(diagonal).clone()


@public()
@composite
def trace(input: Any) -> Tensor:
    """The sum of the diagonal of a matrix."""
    x = as_tensor(input)
    if x.ndim != 2:
        raise ShapeError(f"trace needs a matrix, not {x.shape}. Try diagonal(...).sum(-1).")
    return x.diagonal().sum()


@method
def fill_diagonal_(self: Tensor, fill_value: Any) -> Tensor:
    """Write ``fill_value`` wherever all the indices are equal."""
    steps = constant(np.arange(min(self.shape)))
    return assign(self, _written(self, (steps,) * self.ndim, fill_value), "fill_diagonal_")
