"""Rearrangements that are made of others: turns, windows, blocks and tables of indices."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.core.views import apply_view
from tinygrad_mlp.functions.arguments import axes_in_order, axis_of, integers
from tinygrad_mlp.functions.creation import factory, leaf, meshgrid
from tinygrad_mlp.functions.elementwise import as_mask
from tinygrad_mlp.functions.joining import cat, pad, stack, tensor_split
from tinygrad_mlp.functions.registry import public
from tinygrad_mlp.functions.shape import atleast_2d, atleast_3d, broadcast_tensors
from tinygrad_mlp.ops.indexing import ARRAY, getitem, places, strided
from tinygrad_mlp.ops.logic import checked


@public()
def fliplr(input: Any) -> Tensor:
    """A copy, with the columns in reverse order."""
    return as_tensor(input).flip(1)


@public()
def flipud(input: Any) -> Tensor:
    """A copy, with the rows in reverse order."""
    return as_tensor(input).flip(0)


@public()
@composite
def rot90(input: Any, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    """A copy, turned ``k`` times by a right angle from the first of ``dims`` to the second."""
    x = as_tensor(input)
    first, second = axes_in_order(dims, x.ndim)
    for _ in range(k % 4):
        x = x.flip(second).transpose(first, second)
    return x.clone()


@public(method=False)
def dstack(tensors: Any) -> Tensor:
    """The tensors joined along the third dimension, which they get if they lack it."""
    return cat([atleast_3d(x) for x in tensors], 2)


@public()
def split_with_sizes(input: Any, split_sizes: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of the listed sizes."""
    return as_tensor(input).split(list(split_sizes), dim)


def _split_evenly(x: Tensor, cuts: Any, dim: int) -> tuple[Tensor, ...]:
    parts = tensor_split(x, cuts, dim)
    if np.ndim(cuts) == 0 and x.size(dim) % cuts:
        raise ShapeError(f"A size of {x.size(dim)} has no {cuts} equal parts. Use tensor_split.")
    return parts


@public()
def hsplit(input: Any, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """``tensor_split`` of the columns, or of a vector. A number of parts must divide the size."""
    x = as_tensor(input)
    return _split_evenly(x, indices_or_sections, 0 if x.ndim == 1 else 1)


@public()
def vsplit(input: Any, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """``tensor_split`` of the rows. A number of parts must divide the size."""
    return _split_evenly(as_tensor(input), indices_or_sections, 0)


@public(function=False)
@composite
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of each ``step``-th window along ``dimension``, with its elements in a last one."""
    axis, length = axis_of(dimension, input.ndim), input.size(dimension)
    if not 0 <= size <= length or step < 1:
        raise ShapeError(f"unfold: windows of {size}, {step} apart, do not fit a size of {length}.")
    sizes = (length - size) // step + 1, size
    return apply(strided, input, axis=axis, sizes=sizes, steps=(step, 1)).movedim(axis + 1, -1)


@public()
@composite
def as_strided(input: Any, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    """A view of the elements that these strides reach in memory. All must be those of ``input``."""
    x, sizes, strides = as_tensor(input), integers((size,)), integers((stride,))
    if len(sizes) != len(strides):
        raise ShapeError(f"as_strided needs a stride for each of the sizes {sizes}, not {strides}.")
    start = 0 if storage_offset is None else storage_offset - x.storage_offset()
    last = start + sum([(n - 1) * step for n, step in zip(sizes, strides, strict=True)])
    if x.is_contiguous() and min(start, last, *strides) >= 0 and last < x.numel() and all(sizes):
        return apply(strided, x.view(-1)[start:], axis=0, sizes=sizes, steps=tuple(strides))
    x = in_memory_order(x)
    own, wanted = places(x.shape, x.stride()).ravel(), places(sizes, strides, start)
    if min(strides, default=0) < 0 or not np.isin(wanted, own).all():
        raise IndexError(f"as_strided reaches memory outside the tensor's {x.numel()} elements.")
    unit = int(own[1]) if len(own) > 1 else 1
    if unit > 0 and np.array_equal(own, unit * np.arange(len(own))):
        steps = tuple(stride // unit for stride in strides)
        return apply(strided, x.view(-1)[start // unit :], axis=0, sizes=sizes, steps=steps)
    order = own.argsort()  # with gaps between its rows, each element has to be picked
    picks = np.unravel_index(order[own.searchsorted(wanted, sorter=order)], x.shape)
    return apply_view(getitem, x, *map(constant, picks), index=(*[ARRAY] * x.ndim, ...))


def in_memory_order(x: Tensor) -> Tensor:
    """A view whose axes go from the longest stride to the shortest."""
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))


@public(method=False)
@composite
def block_diag(*tensors: Any) -> Tensor:
    """A matrix with the given ones along its diagonal, and zeros elsewhere."""
    blocks = [atleast_2d(x) for x in tensors]
    if any(block.ndim > 2 for block in blocks):
        raise ShapeError("block_diag takes numbers, vectors and matrices.")
    edges = list(itertools.accumulate([block.shape[1] for block in blocks], initial=0))
    spans = zip(blocks, itertools.pairwise(edges), strict=True)
    return cat([pad(block, (start, edges[-1] - stop)) for block, (start, stop) in spans])


@public()
def diagflat(input: Any, offset: int = 0) -> Tensor:
    """The matrix that has all the elements of ``input`` on a diagonal."""
    return as_tensor(input).flatten().diag(offset)


@public(in_place=True)
@composite
def masked_scatter(input: Any, mask: Any, source: Any) -> Tensor:
    """``input``, with the elements of ``source``, in order, where ``mask`` is true."""
    x, chosen = broadcast_tensors(input, as_mask(mask, "masked_scatter"))
    values, counts = as_tensor(source, x.dtype).flatten(), chosen.cumsum().reshape(x.shape)
    demand = "masked_scatter needs an element of source for each true one in mask"
    counts = checked(counts, counts <= len(values), demand=demand)
    return pad(values, (1, 0))[counts].where(chosen, x)


@public(method=False)
@composite
def cartesian_prod(*tensors: Any) -> Tensor:
    """A row for each way to take one element from each vector."""
    columns = [grid.flatten() for grid in meshgrid(*tensors)]
    return columns[0].clone() if len(columns) == 1 else stack(columns, 1)


@public(method=False)
def combinations(input: Any, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose ``r`` elements of a vector."""
    x = as_tensor(input)
    if x.ndim != 1:
        raise ShapeError(f"combinations needs a vector, not the shape {x.shape}.")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    rows = list(choose(range(len(x)), r))
    return x[constant(np.array(rows, np.int64).reshape(len(rows), r))]


@public(method=False)
@composite
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    """A column for each of the first ``N`` powers of a vector, the highest first."""
    values = as_tensor(x)
    if values.ndim != 1:
        raise ShapeError(f"vander needs a vector, not the shape {values.shape}.")
    powers = np.arange(len(values) if N is None else N)
    return values[:, None] ** constant(powers if increasing else powers[::-1].copy())


@public()
def argwhere(input: Any) -> Tensor:
    """The position of each element that is not zero, one row each."""
    return as_tensor(input).nonzero()


@public(method=False)
@composite
def unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    """Positions in a flattened tensor of this shape, as an index for each dimension."""
    flat, sizes = as_tensor(indices), integers((shape,))
    return tuple(flat // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes))


@factory
def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: Any = None, **options: Any
) -> Tensor:
    """The rows, and the columns, of the elements of a matrix that ``tril`` keeps."""
    return leaf(constant(np.array(np.tril_indices(row, offset, col), dtype)), **options)


@factory
def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: Any = None, **options: Any
) -> Tensor:
    """The rows, and the columns, of the elements of a matrix that ``triu`` keeps."""
    return leaf(constant(np.array(np.triu_indices(row, offset, col), dtype)), **options)


@public(method=False)
def broadcast_shapes(*shapes: Any) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    return Size(np.broadcast_shapes(*shapes))
