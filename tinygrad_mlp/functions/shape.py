"""Views: the same elements in another shape or order."""

from __future__ import annotations

import math
from typing import Any, overload

import numpy as np

from tinygrad_mlp.core.dtypes import reinterpreted
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.scopes import composite
from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.core.views import apply_view
from tinygrad_mlp.functions.arguments import Dims, axes_in_order, axes_of, axis_of, integers
from tinygrad_mlp.functions.registry import Function, public
from tinygrad_mlp.ops import shape as ops

only_method = public(function=False)


class ElementCount(int):
    """``x.size`` counts the elements, as in NumPy. ``x.size()`` is the shape, as in PyTorch."""

    shape_: tuple[int, ...]

    @overload
    def __call__(self, dim: int) -> int: ...
    @overload
    def __call__(self, dim: None = None) -> Size: ...
    def __call__(self, dim: int | None = None) -> Any:
        """The shape, or the size of one dimension."""
        if dim is None:
            return Size(self.shape_)
        if not self.shape_:
            raise IndexError("A 0-d tensor has no dimensions to give the size of.")
        return self.shape_[axis_of(dim, len(self.shape_))]


def _size(x: Tensor) -> ElementCount:
    """``x.size()`` is the shape, as in PyTorch; ``x.size`` counts the elements, as in NumPy."""
    size = ElementCount(math.prod(shape := x._array.shape))
    size.shape_ = shape
    return size


@public("nelement")
def numel(input: Any) -> int:
    """The number of elements."""
    return math.prod(as_tensor(input)._array.shape)


@public("ndimension", function=False)
def dim(input: Tensor) -> int:
    """The number of dimensions."""
    return input.ndim


def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """``x`` in a shape that is known to fit, with no op if it has that shape."""
    return x if x._array.shape == shape else apply(ops.reshape, x, shape=shape)


def permuted(x: Tensor, axes: Any) -> Tensor:
    """``x`` with its axes in a valid new order, with no op if they are in that order."""
    axes = tuple(axes)
    return x if axes == tuple(range(x.ndim)) else apply(ops.transpose, x, axes=axes)


@public()
def reshape(input: Any, *sizes: Any, shape: Any = None) -> Tensor:
    """The elements in a new shape, in which one size may be -1. A view where that is possible."""
    x = as_tensor(input)
    return apply(ops.reshape, x, shape=_fitted(x, integers(sizes, shape)))


def _fitted(x: Tensor, wanted: tuple[int, ...]) -> tuple[int, ...]:
    """The shape ``wanted``, with its -1 worked out, if it holds the elements of ``x``."""
    count, known = math.prod(x._array.shape), math.prod(wanted)
    new = wanted
    if wanted.count(-1) == 1 and known < 0:
        new = tuple([count // -known if n == -1 else n for n in wanted])
    if math.prod(new) != count or (new and min(new) < 0):
        raise ShapeError(
            f"reshape of {x.shape} to {wanted}: the new shape must hold the same {count} "
            "elements. One size may be -1, if the others determine it."
        )
    return new


@only_method
def view(input: Tensor, *sizes: Any, size: Any = None, dtype: Any = None) -> Tensor:
    """The same elements in a new shape, or the same bytes as a ``dtype``, with no history.

    A write to either tensor reaches the other.
    """
    if len(sizes) == 1 and isinstance(sizes[0], np.dtype):
        dtype = sizes[0]
    if dtype is not None:
        return as_tensor(reinterpreted(input.detach().numpy(), dtype))
    return apply_view(ops.reshape, input, shape=_fitted(input, integers(sizes, size)))


@only_method
def view_as(input: Tensor, other: Any) -> Tensor:
    """A view in the shape of ``other``."""
    return view(input, other.shape)


@only_method
def reshape_as(input: Tensor, other: Any) -> Tensor:
    """The elements in the shape of ``other``."""
    return reshape(input, other.shape)


@public()
def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """The dimensions from ``start_dim`` to ``end_dim`` merged into one."""
    x = as_tensor(input)
    start, stop = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    if start >= stop:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}.")
    old = x._array.shape
    return reshaped(x, (*old[:start], math.prod(old[start:stop]), *old[stop:]))


@public()
def ravel(input: Any) -> Tensor:
    """All the elements in one dimension. A view if they are contiguous."""
    return flatten(as_tensor(input).contiguous())


@public()
def unflatten(input: Any, dim: int, sizes: Any) -> Tensor:
    """One dimension split into several."""
    x = as_tensor(input)
    axis = axis_of(dim, x.ndim)
    return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@public()
def squeeze(input: Any, dim: Dims = None) -> Tensor:
    """Without the dimensions of size 1: all of them, or those among ``dim``."""
    x = as_tensor(input)
    axes = axes_of(dim, x.ndim)
    kept = [n for i, n in enumerate(x._array.shape) if n != 1 or i not in axes]
    return apply(ops.reshape, x, shape=tuple(kept))


@public()
def unsqueeze(input: Any, dim: int) -> Tensor:
    """With a new dimension of size 1 at ``dim``."""
    x = as_tensor(input)
    axis, old = axis_of(dim, x.ndim + 1), x._array.shape
    return apply(ops.reshape, x, shape=(*old[:axis], 1, *old[axis:]))


@public()
def permute(input: Any, *order: Any, dims: Any = None) -> Tensor:
    """The dimensions in a new order."""
    x = as_tensor(input)
    axes = axes_in_order(integers(order, dims), x.ndim)
    if len(axes) != x.ndim:
        raise ShapeError(f"permute of {x.shape} needs all {x.ndim} dims, but got {len(axes)}.")
    return apply(ops.transpose, x, axes=axes)


@public("swapdims")
def swapaxes(input: Any, axis0: int, axis1: int) -> Tensor:
    """With two dimensions exchanged."""
    x = as_tensor(input)
    a, b = axis_of(axis0, x.ndim), axis_of(axis1, x.ndim)
    axes = [b if i == a else a if i == b else i for i in range(x.ndim)]
    return apply(ops.transpose, x, axes=tuple(axes))


@public()
def transpose(input: Any, dim0: Any = None, dim1: int | None = None, *more: int) -> Tensor:
    """With two dimensions exchanged. Given none, a tuple or more than two, as in NumPy."""
    x = as_tensor(input)
    if more:
        return permute(x, dim0, dim1, *more)
    if dim1 is not None:
        return swapaxes(x, dim0, dim1)
    if dim0 is not None:
        return permute(x, dim0)
    return _reversed_axes(x)


@public()
def t(input: Any) -> Tensor:
    """The transpose of a matrix. Vectors and numbers stay as they are."""
    x = as_tensor(input)
    if x.ndim > 2:
        raise ShapeError(f"t() needs at most 2 dimensions, not {x.shape}. Use .mT or transpose.")
    return transpose(x)


def _reversed_axes(x: Tensor) -> Tensor:
    """With the order of all dimensions reversed."""
    return apply(ops.transpose, x, axes=tuple(range(x.ndim))[::-1])


def _matrix_transpose(x: Tensor) -> Tensor:
    """With the last two dimensions exchanged."""
    n = x.ndim
    if n < 2:
        raise ShapeError(f".mT needs at least 2 dimensions, but the shape is {x.shape}.")
    return apply(ops.transpose, x, axes=(*range(n - 2), n - 1, n - 2))


@public("moveaxis")
def movedim(input: Any, source: Dims, destination: Dims) -> Tensor:
    """With some dimensions moved to new places, and the others in their old order."""
    x = as_tensor(input)
    old, new = axes_in_order(source, x.ndim), axes_in_order(destination, x.ndim)
    if len(old) != len(new):
        raise ValueError(f"movedim needs one destination for each of {source}, not {destination}.")
    axes = [i for i in range(x.ndim) if i not in old]
    for place, axis in sorted(zip(new, old, strict=True)):
        axes.insert(place, axis)
    return apply(ops.transpose, x, axes=tuple(axes))


@public()
def broadcast_to(input: Any, size: Any) -> Tensor:
    """A view, stretched along new dimensions and those of size 1. -1 keeps a size."""
    x, wanted = as_tensor(input), integers((size,))
    old = (-1,) * (len(wanted) - x.ndim) + x._array.shape
    new = tuple([had if n == -1 else n for had, n in zip(old, wanted, strict=False)])
    return apply(
        ops.reshape if new == x._array.shape and len(wanted) == x.ndim else ops.broadcast_to,
        x,
        shape=new,
    )


@only_method
def expand(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """The same as ``broadcast_to``."""
    return broadcast_to(input, integers(sizes, size))


@only_method
def expand_as(input: Tensor, other: Any) -> Tensor:
    """A view, stretched to the shape of ``other``."""
    return broadcast_to(input, other.shape)


@public(method=False)
def broadcast_tensors(*tensors: Any) -> tuple[Tensor, ...]:
    """Views of all the tensors, stretched to one shape."""
    xs = [as_tensor(x) for x in tensors]
    shape = np.broadcast_shapes(*[x.shape for x in xs])
    return tuple(broadcast_to(x, shape) for x in xs)


def _at_least(ndim: int, tensors: tuple[Any, ...]) -> Any:
    if len(tensors) == 1 and isinstance(tensors[0], Tensor) and tensors[0].ndim >= ndim:
        return tensors[0]
    results = []
    for x in map(as_tensor, tensors):
        shape = (1,) * (min(ndim, 2) - x.ndim) + x.shape
        results.append(reshaped(x, shape + (1,) * (ndim - len(shape))))
    return results[0] if len(results) == 1 else tuple(results)


@public(method=False)
def atleast_1d(*tensors: Any) -> Any:
    """Each tensor with at least one dimension."""
    return _at_least(1, tensors)


@public(method=False)
def atleast_2d(*tensors: Any) -> Any:
    """Each tensor with at least two dimensions. A vector becomes a row."""
    return _at_least(2, tensors)


@public(method=False)
def atleast_3d(*tensors: Any) -> Any:
    """Each tensor with at least three dimensions. A matrix gains a last one."""
    return _at_least(3, tensors)


def along(x: Tensor, axis: int, key: Any) -> Tensor:
    """``x`` indexed on one axis."""
    return x[(*[slice(None)] * axis, key)]


@public()
def select(input: Any, dim: int, index: int) -> Tensor:
    """One slice along ``dim``, without that dimension."""
    x = as_tensor(input)
    return along(x, axis_of(dim, x.ndim), index)


@public()
def narrow(input: Any, dim: int, start: int, length: int) -> Tensor:
    """``length`` slices along ``dim``, from ``start`` on."""
    x = as_tensor(input)
    size = x.size(dim)
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise IndexError(f"narrow: {length} elements from {start} do not fit in a size of {size}.")
    return along(x, axis_of(dim, x.ndim), slice(first, first + length))


@public()
@composite
def flip(input: Any, *several: Any, dims: Dims = None) -> Tensor:
    """A copy, with the order reversed along ``dims``."""
    if not several and dims is None:
        raise TypeError("flip needs the dims to reverse.")
    return flipped(as_tensor(input), integers(several, dims)).clone()


def flipped(x: Tensor, dims: Dims) -> Tensor:
    """A view, with the order reversed along ``dims``, or along all dimensions."""
    axes = axes_of(dims, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else None) for i in range(x.ndim))]


@public()
@composite
def diagonal(input: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two dimensions, as the last dimension."""
    x = as_tensor(input)
    first, second = axes_in_order((dim1, dim2), x.ndim)
    x = permuted(x, [*(i for i in range(x.ndim) if i not in (first, second)), first, second])
    row, column = max(-offset, 0), max(offset, 0)
    length = max(0, min(x.shape[-2] - row, x.shape[-1] - column))
    if x.shape[-2:] != (length, length):
        x = x[..., row : row + length, column : column + length]
    return apply(ops.diagonal, x)


@only_method
def stride(input: Tensor, dim: int | None = None) -> Any:
    """How many elements apart neighbours lie in memory, along each dimension or along ``dim``."""
    steps = tuple([n // input.dtype.itemsize for n in input._array.strides])
    return steps if dim is None else steps[dim]


_GETTERS: dict[str, Function] = {"size": _size, "T": _reversed_axes, "mT": _matrix_transpose}
_GETTERS |= {"H": _reversed_axes, "mH": _matrix_transpose}  # no number is complex
for _name, _getter in _GETTERS.items():
    setattr(Tensor, _name, property(_getter))
