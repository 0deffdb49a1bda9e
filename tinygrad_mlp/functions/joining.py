"""Joining tensors, cutting them up, and repeating or padding them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, stacked_data
from tinygrad_mlp.functions.arguments import Dims, axis_of, integers, listed
from tinygrad_mlp.functions.registry import public
from tinygrad_mlp.functions.shape import along, atleast_1d, atleast_2d, reshaped, unsqueeze
from tinygrad_mlp.ops import indexing
from tinygrad_mlp.ops import shape as ops

only_function = public(method=False)


def _tensors(tensors: Iterable[Any], name: str) -> list[Tensor]:
    xs = [x if type(x) is Tensor else as_tensor(x) for x in tensors]
    if not xs:
        raise ValueError(f"{name} needs at least one tensor.")
    return xs


@public("concat", "concatenate", method=False)
def cat(tensors: Iterable[Any], dim: int = 0) -> Tensor:
    """The tensors joined along a dimension that they have."""
    if isinstance(tensors, Tensor):
        raise TypeError("cat takes its tensors in one list: cat([a, b]).")
    xs = _tensors(tensors, "cat")
    shapes = {x._array.shape for x in xs}
    if (0,) in shapes and max(map(len, shapes)) > 1:
        # As in PyTorch, tensor([]) can start a result of any shape.
        xs = [x for x in xs if x._array.shape != (0,)]
    if () in shapes:
        raise ShapeError("cat cannot join 0-d tensors. Use stack.")
    return apply(ops.concatenate, *xs, axis=axis_of(dim, xs[0].ndim)).contiguous()


@only_function
@composite
def stack(tensors: Iterable[Any], dim: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new dimension."""
    xs = _tensors(tensors, "stack")
    if dim == 0 and (rows := stacked_data(xs)) is not None:
        return constant(rows)
    for i, x in enumerate(xs):
        if x._array.shape != xs[0]._array.shape:
            raise ShapeError(
                f"stack needs equal shapes: 0 has {xs[0].shape} and {i} has {x.shape}."
            )
    axis = axis_of(dim, xs[0].ndim + 1)
    return apply(ops.concatenate, *[unsqueeze(x, axis) for x in xs], axis=axis).contiguous()


@only_function
def hstack(tensors: Iterable[Any]) -> Tensor:
    """Vectors end to end, or matrices side by side."""
    xs = [atleast_1d(x) for x in _tensors(tensors, "hstack")]
    return cat(xs, 0 if xs[0].ndim == 1 else 1)


@public("row_stack", method=False)
def vstack(tensors: Iterable[Any]) -> Tensor:
    """Rows or matrices, one below the other."""
    return cat([atleast_2d(x) for x in tensors])


@only_function
def column_stack(tensors: Iterable[Any]) -> Tensor:
    """Columns or matrices, side by side."""
    return cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in map(as_tensor, tensors)], 1)


def _cut(x: Tensor, dim: int, edges: Iterable[int]) -> tuple[Tensor, ...]:
    before = (slice(None),) * axis_of(dim, len(x._array.shape))
    parts = itertools.starmap(slice, itertools.pairwise(map(operator.index, edges)))
    return tuple([apply(indexing.getitem, x, index=(*before, part, ...)) for part in parts])


def _positive(count: int, what: str) -> int:
    if count < 1:
        raise ValueError(f"{what} must be at least 1, not {count}.")
    return count


@public()
def split(
    tensor: Any, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    """Views of one size each (the last may be smaller), or of the listed sizes."""
    if (split_size is None) == (split_size_or_sections is None):
        raise TypeError("split needs one size, or one list of sizes.")
    x, sizes = as_tensor(tensor), split_size_or_sections if split_size is None else split_size
    total = x.size(dim)
    if not isinstance(sizes, Sequence):
        step = _positive(sizes, "The size of a split")
        return _cut(x, dim, [*range(0, total or 1, step), total])
    if sum(sizes) != total or min(sizes, default=0) < 0:
        raise ShapeError(
            f"split: the sizes {list(sizes)} must add up to {total}, that of dim {dim}."
        )
    return _cut(x, dim, itertools.accumulate(sizes, initial=0))


@public()
def chunk(input: Any, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most ``chunks`` views of one size (the last may be smaller)."""
    x = as_tensor(input)
    total = x.size(dim)
    size = math.ceil(total / _positive(chunks, "The number of chunks"))
    return _cut(x, dim, [*range(0, total, size), total] if size else [0] * (chunks + 1))


@public()
def tensor_split(input: Any, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """That many views of nearly equal size, or the views between the listed indices."""
    x, cuts = as_tensor(input), indices_or_sections
    if np.ndim(cuts) == 0:
        size, spare = divmod(x.size(dim), _positive(int(cuts), "The number of sections"))
        cuts = [i * size + min(i, spare) for i in range(1, cuts)]
    return _cut(x, dim, [0, *cuts, x.size(dim)])


@public()
def unbind(input: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Every slice along ``dim``."""
    x = as_tensor(input)
    return tuple(x.select(dim, i) for i in range(x.size(dim)))


@public()
@composite
def tile(input: Any, *counts: Any, dims: Any = None) -> Tensor:
    """Whole copies of the tensor, that many along each of the last dimensions."""
    x, times = as_tensor(input), integers(counts, dims)
    times = (1,) * (x.ndim - len(times)) + times
    pairs = list(zip(times, (1,) * (len(times) - x.ndim) + x.shape, strict=True))
    spaced = reshaped(x, tuple(size for _, n in pairs for size in (1, n)))
    copies = apply(ops.broadcast_to, spaced, shape=sum(pairs, ())).clone()
    return reshaped(copies, tuple(count * n for count, n in pairs))


@public(function=False)
def repeat(input: Tensor, *repeats: Any, axis: int | None = None) -> Tensor:
    """Whole copies, with a count for each dimension. With ``axis``, NumPy's repeat."""
    if axis is not None:
        return repeat_interleave(input, *repeats, dim=axis)  # type: ignore[misc]
    if len(integers(repeats)) < input.ndim:
        raise ShapeError(
            f"repeat of {input.shape} needs a count for each dimension. To repeat single "
            "elements, use repeat_interleave."
        )
    return tile(input, *repeats)


@public()
@composite
def repeat_interleave(
    input: Any, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each element several times in a row. Without ``dim``, the tensor is flattened first."""
    x = as_tensor(input).flatten() if dim is None else atleast_1d(input)
    axis = axis_of(dim or 0, x.ndim)
    counts = as_tensor(repeats)
    if counts.dtype.kind == "f" and counts.numel():
        raise TypeError(f"repeats must be integers, not {counts.dtype}.")
    return along(x, axis, constant(np.arange(x.shape[axis]).repeat(counts.tolist())))


@public()
@composite
def roll(input: Any, shifts: Any, dims: Dims = None) -> Tensor:
    """The elements moved along ``dims``. Those that fall off one end come in at the other."""
    x = as_tensor(input)
    if dims is None or not x.ndim:
        return reshaped(roll(x.flatten(), shifts, 0), x.shape)
    if len(listed(shifts)) != len(listed(dims)) or not listed(dims):
        raise ValueError(f"roll needs one shift for each dim, but got {shifts} and {dims}.")
    for shift, dim in zip(listed(shifts), listed(dims), strict=True):
        x = cat(_cut(x, dim, [0, -shift % (x.size(dim) or 1), x.size(dim)])[::-1], dim)
    return x


_BORDERS: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@only_function
@composite
def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """With a border: ``pad`` is (before, after) for the last dimension, then the one before it.

    ``mode`` is "constant", "reflect", "replicate" or "circular". Negative widths cut.
    """
    x, widths = as_tensor(input), integers((pad,))
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ShapeError(f"pad of {x.shape} needs up to {x.ndim} pairs of widths, not {widths}.")
    if mode != "constant" and (mode not in _BORDERS or value):
        raise ValueError(f'mode must be "constant" or, with no value, one of {list(_BORDERS)}.')
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * x.ndim][: x.ndim][::-1]
    borders = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode in ("reflect", "replicate"):  # as in PyTorch, these see what is then cut off
        return _cropped(pad_from_within(x, borders, _BORDERS[mode]), pairs)
    x = _cropped(x, pairs)
    if mode == "circular":
        return pad_from_within(x, borders, _BORDERS[mode])
    spans = list(zip(x.shape, borders, strict=True))
    shape = tuple(before + n + after for n, (before, after) in spans)
    inside = (*[slice(before, before + n) for n, (before, _) in spans], ...)
    border = apply(ops.broadcast_to, as_tensor(0 if value is None else value, x.dtype), shape=shape)
    return apply(indexing.setitem, border, x, index=inside)


def _cropped(x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
    """Without the elements that negative widths take off."""
    for axis, (before, after) in enumerate(pairs):
        if min(before, after) < 0:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    return x


def pad_from_within(x: Tensor, pairs: Sequence[Any], mode: Any) -> Tensor:
    """With a border of the tensor's own elements, chosen as ``np.pad`` chooses them."""
    if not np.any(pairs):
        return x.clone()
    for axis, pair in enumerate(pairs):
        if any(pair):
            x = along(x, axis, constant(np.pad(np.arange(x.shape[axis]), pair, mode)))
    return x


@public()
@composite
def diff(input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The differences between neighbours along ``dim``, taken ``n`` times."""
    if n < 0:
        raise ValueError(f"diff needs an order of at least 0, not {n}.")
    x = cat([part for part in (prepend, input, append) if part is not None], dim)
    axis = axis_of(dim, x.ndim)
    for _ in range(n):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later ^ earlier if x.dtype.kind == "b" else later - earlier
    return x
