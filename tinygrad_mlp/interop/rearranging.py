"""NumPy's functions that only move elements about, or write them into an array."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.arguments import axes_in_order, axis_of
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.interop.graph_array import stand_in
from tinygrad_mlp.interop.table import deliver, enter, flat_if_none, means, on_values
from tinygrad_mlp.support.tree import leaves, rebuild


def rearranged(function: Function, *arrays: Any) -> Tensor:
    """``function(*arrays)``. It runs on the elements' positions, which says where each one goes."""
    xs = [as_tensor(x) for x in arrays]
    starts = itertools.accumulate([x.numel() for x in xs], initial=0)
    places = [
        np.arange(i, i + x.numel()).reshape(x.shape) for x, i in zip(xs, starts, strict=False)
    ]
    return tg.cat([x.flatten() for x in xs])[constant(np.array(function(*places)))]


def _moving(function: Function) -> Function:
    """For a function whose first argument is the array, and whose others only say what to do."""
    return lambda a, *args, **kwargs: rearranged(
        lambda places: on_values(function)(places, *args, **kwargs), a
    )


def _write(function: Function, target: Any, values: Any, change: Function) -> None:
    """Do to ``target`` what ``change(target, values)`` would do to an array."""

    def changed(places: np.ndarray, new: np.ndarray) -> np.ndarray:
        change(places, new)
        return places

    result = rearranged(changed, target, as_tensor(values, target.dtype))
    deliver(result, target, f"np.{function.__name__}")


@means(np.put)
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    _write(np.put, a, v, lambda a, v: on_values(np.put)(a, ind, v, mode))


@means(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    _write(np.putmask, a, values, lambda a, values: on_values(np.putmask)(a, mask, values))


@means(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    put = on_values(np.put_along_axis)
    _write(put, arr, values, lambda arr, values: put(arr, indices, values, axis))


@means(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    _write(np.fill_diagonal, a, val, lambda a, val: np.fill_diagonal(a, val, wrap))


@means(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    deliver(tg.where(where, src, dst), dst, "np.copyto")


@means(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    x, insert = as_tensor(arr), on_values(np.insert)
    return rearranged(lambda a, new: insert(a, obj, new, axis), x, as_tensor(values, x.dtype))


@means(np.block)
def _block(arrays: Any) -> Tensor:
    return rearranged(lambda *places: np.block(rebuild(arrays, places)), *leaves(arrays))


@means(np.rollaxis)
def _rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    axis, start = axis_of(axis, a.ndim), start + a.ndim if start < 0 else start
    return a.movedim(axis, start - (axis < start))


@means(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    np.lib.stride_tricks.sliding_window_view(np.broadcast_to(0, x.shape), window_shape, axis)
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim  # NumPy has checked them
    for each, size in zip(axes, np.atleast_1d(window_shape), strict=True):
        x = x.unfold(int(each), int(size), 1)
    return x


@means(np.rot90)
def _rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = axes_in_order(axes, m.ndim)
    for _ in range(k % 4):
        m = np.flip(m, second).transpose(first, second)  # type: ignore[assignment]
    return m[...]


@means(np.partition)
def _partition(a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Tensor:
    x, axis = flat_if_none(a, axis)
    # Within each part the order is NumPy's own choice, and ``argpartition`` may make another.
    ranks = on_values(np.partition)(x, kth, axis).argsort(axis).argsort(axis)
    return x.sort(axis).values.gather(axis, constant(ranks))


@means(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("np.select needs at least one condition, and one choice for each.")
    result = default
    for condition, choice in list(zip(condlist, choicelist, strict=True))[::-1]:
        result = tg.where(condition, choice, result)
    return result


@means(np.choose)
def _choose(a: Any, choices: Any) -> Tensor:
    index, *options = tg.broadcast_tensors(a, *choices)
    return tg.stack(options).gather(0, index.long()[None])[0]


@means(np.piecewise)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tensor:
    x, masks = as_tensor(x), as_tensor(condlist).bool()
    masks = masks[None] if masks.ndim == x.ndim else masks
    if len(funclist) not in (len(masks), len(masks) + 1):
        raise ValueError("np.piecewise needs one function for each condition, or one more.")
    result = tg.zeros_like(x)
    for mask, piece in zip([*masks, ~masks.any(0)], funclist, strict=False):
        if not callable(piece):
            result[mask] = piece
        elif mask.any():
            result[mask] = piece(stand_in(x[mask]), *args, **kw)
    return result


@means(np.apply_along_axis)
def _apply_along_axis(func1d: Function, axis: int, arr: Tensor, *args: Any, **kw: Any) -> Tensor:
    rows, axis = arr.movedim(axis, -1), axis_of(axis, arr.ndim)
    results = tg.stack(
        [func1d(stand_in(row), *args, **kw) for row in tg.atleast_2d(rows).flatten(0, -2)]
    )
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    new = range(arr.ndim - 1, results.ndim)
    return results.movedim(new, range(axis, axis + len(new)))


enter(
    {
        "delete": lambda arr, obj, axis=None: _moving(np.delete)(arr, obj, axis),
        "resize": _moving(np.resize),
        "compress": lambda condition, a, axis=None: rearranged(
            lambda places: on_values(np.compress)(condition, places, axis), a
        ),
        "extract": lambda condition, arr: tg.flatten(arr)[tg.flatten(condition).bool()],
    }
)
