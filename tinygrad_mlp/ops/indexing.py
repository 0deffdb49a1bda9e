"""Reading and writing by index.

An ``index`` is a NumPy index tuple that holds an Ellipsis, so that even one element is a view.
Arrays within it are operands like any other; ``ARRAY`` marks where they go.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.ops import tuned
from tinygrad_mlp.ops.logic import masked
from tinygrad_mlp.ops.op import Array, Op, declare
from tinygrad_mlp.ops.reductions import widened

ARRAY = "array"
Index = tuple[Any, ...]


def fill(index: Index, arrays: Sequence[Array]) -> Index:
    """``index``, with ``arrays`` in place of its ``ARRAY`` markers."""
    if not arrays:
        return index
    remaining = iter(arrays)
    return tuple([next(remaining) if part == ARRAY else part for part in index])


@dataclass(eq=False, slots=True)
class Patch:
    """A sparse gradient: ``base`` with ``values`` put at ``index``, or zeros with them added."""

    base: Array | None
    values: Array
    arrays: Sequence[Array]
    index: Index
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self.values.dtype

    def dense(self) -> Array:
        """The whole array."""
        if self.base is None:
            return scatter(self.values, *self.arrays, index=self.index, shape=self.shape)
        return setitem(self.base, self.values, *self.arrays, index=self.index)

    def astype(self, dtype: Any) -> Array:
        """The same gradient in another dtype."""
        return self if self.dtype == dtype else self.dense().astype(dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense(), dtype)

    def applied(self, target: Array) -> Array:
        """``target``, after writing or adding the values in place."""
        if self.base is not None:
            target[fill(self.index, self.arrays)] = self.values
        elif type(target) is np.ndarray:
            _add_at(target, self.values, self.arrays, self.index)
        else:
            target[fill(self.index, self.arrays)] += self.values
        return target


def _flat_indices(shape: tuple[int, ...], arrays: Sequence[Array], index: Index) -> Array | None:
    """Many picks of single elements as positions on one axis, where NumPy is much faster."""
    if max([array.size for array in arrays]) < 1024 or index != (*[ARRAY] * len(shape), ...):
        return None
    flat, stride = None, 1
    for array, size in zip(arrays[::-1], shape[::-1], strict=True):
        # As unsigned, negative indices are huge, so one maximum checks both ends of the range.
        if array.dtype != np.int64 or not array.size or array.view(np.uint64).max() >= size:
            return None
        flat = array if flat is None else flat + array * stride
        stride *= size
    return flat


def _picked_axis(arrays: Sequence[Array], index: Index) -> int | None:
    """The axis of an index that is one array of positions, and takes all of the other axes."""
    is_plain = arrays[0].ndim and arrays[0].dtype == np.intp and index == along(len(index) - 2)
    return len(index) - 2 if is_plain else None


def _getitem(x: Array, *arrays: Array, index: Index) -> Array:
    if not arrays:
        return x[index]
    axis = _picked_axis(arrays, index)
    if axis is not None and axis < x.ndim and x.flags.c_contiguous and x.size:
        return x.take(arrays[0], axis)
    is_many = len(arrays) > 1 and x.flags.c_contiguous
    if is_many and (flat := _flat_indices(x.shape, arrays, index)) is not None:
        return x.take(flat)
    if not (arrays[0].ndim or any([array.ndim for array in arrays])):
        return x[fill(index, [array[()] for array in arrays])]  # scalars select a view
    # NumPy lays ``x[:, array]`` out by columns, and then a reshape of it would be no view.
    return np.asarray(x[fill(index, arrays)], order="C")


getitem = declare(
    "getitem",
    "index",
    _getitem,
    lambda g, out, x, *arrays, index: Patch(None, g, arrays, index, x.shape),
    promotion=None,
    view=True,
)


def numbered(shape: tuple[int, ...]) -> Array:
    """An array whose elements count up from 0."""
    return np.arange(math.prod(shape)).reshape(shape)


def _add_at(target: np.ndarray, values: Array, arrays: Sequence[Array], index: Index) -> None:
    """Add ``values`` at an index, in place. Repeated indices add up."""
    key, shape = fill(index, arrays), target.shape
    if not arrays:
        tuned.add_into(target[key], values)
    elif not any([array.ndim and array.dtype.kind != "b" for array in arrays]):
        target[key] += values
    elif _are_rows(target, values, arrays, index):
        tuned.add_rows(target, arrays[0].ravel(), values)
    elif 32 * values.size <= max(target.size, 1024):
        np.add.at(target, key, values)
    elif not target.flags.c_contiguous:
        target += _tuned_scatter(values, *arrays, index=index, shape=shape)
    else:  # np.add.at is many times faster on one flat axis
        flat = _flat_indices(shape, arrays, index)
        flat = numbered(shape)[key] if flat is None else flat
        if values.shape != flat.shape:
            values = np.broadcast_to(values, flat.shape)
        np.add.at(target.reshape(-1), flat.ravel(), values.ravel())


def _are_rows(target: np.ndarray, values: Array, arrays: Sequence[Array], index: Index) -> bool:
    """Whether ``values`` are whole rows of a contiguous target, at indices that count from 0."""
    if (
        values.size < tuned.LARGE
        or _picked_axis(arrays, index) != 0
        or not target.flags.c_contiguous
    ):
        return False
    fits = values.shape == arrays[0].shape + target.shape[1:] and values.size >= 4 * arrays[0].size
    return fits and arrays[0].view(np.uintp).max() < len(target)


def _scatter(values: Array, *arrays: Array, index: Index, shape: tuple[int, ...]) -> Array:
    out = widened(np.zeros(shape, values.dtype))  # a float16 total would stall at 2,048
    if arrays:
        np.add.at(out, fill(index, arrays), values)
    else:
        out[index] = values
    return out.astype(values.dtype, copy=False)


@tuned.instead_of(_scatter)
def _tuned_scatter(values: Array, *arrays: Array, index: Index, shape: tuple[int, ...]) -> Array:
    if arrays and values.dtype.char == "e":
        return _tuned_scatter(widened(values), *arrays, index=index, shape=shape).astype(np.float16)
    if arrays and values.size >= 16 * tuned.LARGE and (axis := _picked_axis(arrays, index)):
        before, after, picks = shape[:axis], shape[axis + 1 :], arrays[0]
        if axis < len(shape) and values.shape == before + picks.shape + after:  # as whole rows
            rows = values.reshape(math.prod(before), picks.size, -1).swapaxes(0, 1).copy()
            sizes = (shape[axis], *rows.shape[1:])
            total = _tuned_scatter(rows, picks.ravel(), index=along(0), shape=sizes)
            return total.swapaxes(0, 1).copy().reshape(shape)
    out = np.zeros(shape, values.dtype)
    if not arrays:
        tuned.copy_into(out[index], values)
    elif all([array.dtype.kind == "b" for array in arrays]):
        out[fill(index, arrays)] = values
    else:
        _add_at(out, values, arrays, index)
    return out


# Zeros of ``shape``, with ``values`` added at ``index``.
scatter: Op = declare(
    "scatter",
    "index",
    _tuned_scatter,
    lambda g, out, values, *arrays, index, shape: getitem(g, *arrays, index=index),
    promotion=None,
)


def places(sizes: tuple[int, ...], steps: tuple[int, ...], start: int = 0) -> Array:
    """Where each element lies, if neighbours along each axis are ``steps`` apart."""
    grids = zip(np.indices(sizes, np.int64, sparse=True), steps, strict=True)
    return np.asarray(sum((grid * step for grid, step in grids), start))


def along(axis: int) -> Index:
    """The index that holds one array, for this axis."""
    return (*[slice(None)] * axis, ARRAY, ...)


def _strided(x: Array, axis: int, sizes: tuple[int, ...], steps: tuple[int, ...]) -> Array:
    reach, overlaps = 0, False
    for step, size in sorted(zip(steps, sizes, strict=True)):
        overlaps |= size > 1 and step <= reach
        reach += (size - 1) * step
    if 0 not in sizes and (min(steps, default=0) < 0 or reach >= x.shape[axis]):
        raise IndexError(f"the strides {steps} reach outside the {x.shape[axis]} elements")
    shape = (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
    strides = (*x.strides[:axis], *[n * x.strides[axis] for n in steps], *x.strides[axis + 1 :])
    # NumPy's own writes to overlapping elements would come in no certain order.
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=not overlaps)


# A view in which one axis has become several, whose neighbours are ``steps`` elements apart.
strided = declare(
    "strided",
    "shape",
    _strided,
    lambda g, out, x, axis, sizes, steps: scatter(
        g, places(sizes, steps), index=along(axis), shape=x.shape
    ),
    expansion=lambda x, axis, sizes, steps: getitem(x, places(sizes, steps), index=along(axis)),
    promotion=None,
    view=True,
)


def _setitem(x: Array, values: Array, *arrays: Array, index: Index) -> Array:
    out = np.array(x)
    out[fill(index, arrays)] = values
    return out


@tuned.instead_of(_setitem)
def _tuned_setitem(x: Array, values: Array, *arrays: Array, index: Index) -> Array:
    out = np.array(x)
    if not arrays:
        tuned.copy_into(out[index], values)
    elif out.flags.c_contiguous and (flat := _flat_indices(x.shape, arrays, index)) is not None:
        out.reshape(-1)[flat] = values
    else:
        out[fill(index, arrays)] = values
    return out


def _written_rule(g: Array, out: Array, x: Array, _: Array, *arrays: Array, index: Index) -> Array:
    picked = getitem(g, *arrays, index=index)
    if all(array.dtype == bool or math.prod(array.shape) <= 1 for array in arrays):
        return picked.copy()  # the patch may change ``g``
    # Of several writes to one element only the last survives, and only it gets the gradient.
    turn = numbered(picked.shape)
    survivor = setitem(np.zeros(x.shape, np.int64), turn, *arrays, index=index)
    return masked(picked, getitem(survivor, *arrays, index=index) == turn)


# A copy of ``x``, with ``values`` written at ``index``.
setitem: Op = declare(
    "setitem",
    "index",
    _tuned_setitem,
    lambda g, out, x, values, *arrays, index: Patch(g, g.dtype.type(0), arrays, index, x.shape),
    _written_rule,
    promotion=None,
    hint="The values must broadcast to the shape of what the index selects.",
)


def _extreme_at(base: Array, values: Array, ids: Array, largest: bool) -> Array:
    stack = np.broadcast_shapes(base.shape[:-1], values.shape[:-1], ids.shape[:-1])
    out = np.broadcast_to(base, (*stack, base.shape[-1])).copy()
    flat, values = np.broadcast_arrays(ids + numbered(stack)[..., None] * base.shape[-1], values)
    (np.maximum if largest else np.minimum).at(out.reshape(-1), flat.ravel(), values.ravel())
    return out


# The largest or smallest of each element of ``base`` and the ``values`` whose ``ids`` point to it.
extreme_at = declare(
    "extreme_at",
    "stacked",
    _extreme_at,
    promotion=None,
    signature="(m),(n),(n)->(m)",
    kinds="ffi",
    settings={"largest": [False, True]},
    prepare=lambda base, values, ids: (base, values, ids % base.shape[-1]),
)


def _check_range(indices: Array, size: int, what: str) -> Array:
    if np.count_nonzero(outside := (indices < 0) | (indices >= size)):
        bad = indices[outside].flat[0]
        message = f"{what} {bad} is out of range: it must be from 0 to {size - 1}"
        if bad >= size:
            message += f". Count from 0, or make the layer's size {int(indices.max()) + 1}"
        raise IndexError(message)
    return indices.copy()


# The same integers, once it is certain that each is in ``range(size)``.
check_range = declare(
    "check_range",
    "elementwise",
    _check_range,
    promotion=None,
    kinds="i",
    settings={"size": [5], "what": ["index"]},
)
