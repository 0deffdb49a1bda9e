"""NumPy's reductions, shapes and sorting in terms of ours, with NumPy's arguments and meaning."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import axes_in_order, axes_of, listed
from tinygrad_mlp.functions.joining import pad_from_within
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.functions.shape import flipped
from tinygrad_mlp.interop.table import Unsupported, enter, flat_if_none, means, on_values, same_name


def _total(ours: Function) -> Function:
    return lambda a, axis=None, dtype=None, *, keepdims=False: ours(a, axis, keepdims, dtype=dtype)


def _choice(ours: Function) -> Function:
    return lambda a, axis=None, *, keepdims=False: (
        ours(tg.unsqueeze(a, 0), 0) if axis == () else ours(a, axis, keepdim=keepdims)
    )


def _spread(ours: Function) -> Function:
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        correction: float | None = None,
    ) -> Tensor:
        freedom = ddof if correction is None else correction
        return ours(as_tensor(a, dtype), axis, keepdim=keepdims, correction=freedom)

    return spread


def _joining(ours: Function) -> Function:
    return lambda tup, *, dtype=None, casting="same_kind": as_tensor(ours(tup), dtype)


def _filled(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    return as_tensor(a).new_full(a.shape if shape is None else shape, fill_value, dtype=dtype)


@means(np.where)
def _where(condition: Any, *branches: Any) -> Any:
    return tg.where(as_tensor(condition).bool(), *branches)


@means(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return tg.clone(a) if low is None and high is None else tg.clamp(a, low, high)


@means(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return tg.mean(a, axis, keepdims)
    x, w = as_tensor(a), as_tensor(weights)
    if w.shape != x.shape:
        if w.ndim != 1 or not isinstance(axis, int) or len(w) != x.size(axis):
            raise ShapeError(f"Weights of shape {w.shape} fit neither {x.shape} nor its axis.")
        w = w.reshape(-1, *[1] * (x.ndim - 1)).movedim(0, axis)
    return (x * w).sum(axis, keepdims) / w.sum(axis, keepdims)


@means(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C") -> Tensor:
    if order not in ("C", "F"):
        raise ValueError(f'On a Tensor, order must be "C" or "F", not {order!r}.')
    return tg.reshape(a, shape) if order == "C" else tg.reshape(a.T, listed(shape)[::-1]).T


@means(np.squeeze)
def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    if axis is not None and any(a.shape[i] != 1 for i in axes_of(axis, a.ndim)):
        raise ShapeError(f"np.squeeze of {a.shape}: axis {axis} does not have size 1.")
    return a.squeeze(axis)


@means(np.expand_dims)
def _expand_dims(a: Tensor, axis: Any) -> Tensor:
    for new in sorted(axes_in_order(axis, a.ndim + len(listed(axis)))):
        a = a.unsqueeze(new)
    return a


@means(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    return as_tensor(tg.cat([flat_if_none(a, axis)[0] for a in arrays], axis or 0), dtype)


@means(np.split)
def _split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if np.ndim(indices_or_sections) == 0 and ary.size(axis) % indices_or_sections:
        raise ShapeError(
            f"np.split cannot cut {ary.size(axis)} into {indices_or_sections} equal parts."
        )
    return list(ary.tensor_split(indices_or_sections, axis))


@means(np.roll)
def _roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return a.roll(sum(listed(shift)))
    shifts, axes = np.broadcast_arrays(listed(shift), listed(axis))
    return a.roll(shifts.tolist(), axes.tolist())


@means(np.pad)
def _pad(
    array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    pairs = np.broadcast_to(pad_width, (array.ndim, 2))
    if (pairs < 0).any():
        raise ValueError(f"np.pad needs widths of at least 0, not {pad_width}.")
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return pad_from_within(array, pairs.tolist(), mode)
    if mode != "constant":
        raise Unsupported(f"np.pad with mode={mode!r}")
    if np.ndim(constant_values) == 0:
        return tg.pad(array, pairs[::-1].ravel().tolist(), value=constant_values)
    values = as_tensor(constant_values, array.dtype).expand(array.ndim, 2)
    for axis, (before, after) in enumerate(pairs):
        later = [0, 0] * (array.ndim - 1 - axis)
        array = tg.pad(array, [*later, before, 0], value=values[axis, 0])
        array = tg.pad(array, [*later, 0, after], value=values[axis, 1])
    return array


@means(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = as_tensor(a)
    edge = x.narrow(axis, 0, 1).shape if x.size(axis) else x.shape
    ends = [
        end if end is None or np.ndim(end) else x.new_zeros(edge) + end for end in (prepend, append)
    ]
    return tg.diff(x, n, axis, *ends)


@means(np.argsort)
def _argsort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: Any = None
) -> Tensor:
    return tg.argsort(*flat_if_none(a, axis))  # a stable sort will do for every kind


@means(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: Any = None) -> Tensor:
    return tg.sort(*flat_if_none(a, axis)).values


@means(np.unique)
def _unique(
    ar: Tensor, *, return_inverse: bool = False, return_counts: bool = False, axis: Any = None
) -> Any:
    return tg.unique(ar, True, return_inverse, return_counts, axis)


_QUESTIONS = (
    "allclose array_equal array_equiv argwhere flatnonzero nonzero searchsorted digitize isin "
    "argpartition nanargmax nanargmin unravel_index array2string array_str array_repr "
    "shares_memory may_share_memory lexsort ix_ ravel_multi_index iscomplex isreal "
    "diag_indices_from tril_indices_from triu_indices_from"
)

_CHOICES = "amax amin argmax argmin any all count_nonzero"

_BY_NAME: dict[str, Function] = {
    **same_name("atleast_1d atleast_2d atleast_3d column_stack isclose bincount"),
    **{name: on_values(getattr(np, name)) for name in _QUESTIONS.split()},
    **{name: _total(ours) for name, ours in same_name("sum mean prod nansum nanmean").items()},
    **{name: _choice(ours) for name, ours in same_name(_CHOICES).items()},
    "max": _choice(tg.amax),
    "min": _choice(tg.amin),
    "var": _spread(tg.var),
    "std": _spread(tg.std),
    "ptp": _choice(lambda *args, **kwargs: tg.amax(*args, **kwargs) - tg.amin(*args, **kwargs)),
    "cumsum": lambda a, axis=None, dtype=None: tg.cumsum(a, axis, dtype=dtype),
    "cumprod": lambda a, axis=None, dtype=None: tg.cumprod(a, axis, dtype=dtype),
    "median": lambda a, axis=None, *, keepdims=False: tg.quantile(a, 0.5, axis, keepdims),
    "quantile": lambda a, q, axis=None, *, keepdims=False: tg.quantile(a, q, axis, keepdims),
    "percentile": lambda a, q, axis=None, *, keepdims=False: tg.quantile(
        a, as_tensor(q, np.float64) / 100, axis, keepdims
    ),
    "round": lambda a, decimals=0: tg.round(a, decimals),
    "around": lambda a, decimals=0: tg.round(a, decimals),
    "nan_to_num": lambda x, *, nan=0.0, posinf=None, neginf=None: tg.nan_to_num(
        x, nan, posinf, neginf
    ),
    "isposinf": lambda x: x == np.inf,
    "isneginf": lambda x: x == -np.inf,
    "real": lambda val: val,
    "real_if_close": lambda a, tol=100: a,
    "imag": lambda val: tg.zeros_like(val),
    "angle": lambda z, deg=False: tg.atan2(0.0, z.detach()) * (180 / np.pi if deg else 1),
    "fix": lambda x: tg.trunc(x),
    "iscomplexobj": lambda x: False,
    "isrealobj": lambda x: True,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: a.numel() if axis is None else a.size(axis),
    "result_type": lambda *xs: np.result_type(
        *[x.dtype if isinstance(x, Tensor) else x for x in xs]
    ),
    "copy": lambda a, order="K": a.clone(),
    "astype": lambda x, dtype, copy=True: x.to(dtype=dtype, copy=copy),
    "full_like": _filled,
    "zeros_like": lambda a, dtype=None, *, shape=None: _filled(a, 0, dtype, shape=shape),
    "empty_like": lambda a, dtype=None, *, shape=None: _filled(a, 0, dtype, shape=shape),
    "ones_like": lambda a, dtype=None, *, shape=None: _filled(a, 1, dtype, shape=shape),
    "ravel": lambda a, order="C": _reshape(a, a.numel(), order),
    "transpose": lambda a, axes=None: tg.transpose(a, axes),
    "matrix_transpose": lambda x: x.mT,
    "swapaxes": lambda a, axis1, axis2: tg.swapaxes(a, axis1, axis2),
    "moveaxis": lambda a, source, destination: tg.movedim(a, source, destination),
    "broadcast_to": lambda array, shape: tg.broadcast_to(array, shape),
    "broadcast_arrays": tg.broadcast_tensors,
    "meshgrid": lambda *xi, indexing="xy": tuple(
        grid.clone() for grid in tg.meshgrid(xi, indexing=indexing)
    ),
    "flip": lambda m, axis=None: flipped(m, axis),
    "fliplr": lambda m: flipped(m, 1),
    "flipud": lambda m: flipped(m, 0),
    "stack": lambda arrays, axis=0, *, dtype=None: as_tensor(tg.stack(arrays, axis), dtype),
    "hstack": _joining(tg.hstack),
    "vstack": _joining(tg.vstack),
    "dstack": lambda tup: tg.cat([tg.atleast_3d(a) for a in tup], 2),
    "append": lambda arr, values, axis=None: _concatenate([arr, values], axis),
    "array_split": lambda ary, indices_or_sections, axis=0: list(
        tg.tensor_split(ary, indices_or_sections, axis)
    ),
    "hsplit": lambda ary, indices_or_sections: _split(
        ary, indices_or_sections, min(ary.ndim - 1, 1)
    ),
    "vsplit": lambda ary, indices_or_sections: _split(ary, indices_or_sections, 0),
    "dsplit": lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2),
    "tile": lambda A, reps: tg.tile(A, reps),
    "repeat": lambda a, repeats, axis=None: tg.repeat_interleave(a, repeats, axis),
    "take": lambda a, indices, axis=None: tg.take(a, indices, axis),
    "take_along_axis": lambda arr, indices, axis=-1: tg.take_along_dim(arr, indices, axis),
    "tril": lambda m, k=0: tg.tril(m if m.ndim > 1 else m.expand(len(m), -1), k),
    "triu": lambda m, k=0: tg.triu(m if m.ndim > 1 else m.expand(len(m), -1), k),
    "diag": lambda v, k=0: v.diagonal(k) if v.ndim == 2 else tg.diag(v, k),
    "diagonal": lambda a, offset=0, axis1=0, axis2=1: tg.diagonal(a, offset, axis1, axis2),
    "trace": lambda a, offset=0, axis1=0, axis2=1: tg.diagonal(a, offset, axis1, axis2).sum(-1),
    "diagflat": lambda v, k=0: tg.flatten(v).diag(k),
}
enter(_BY_NAME)
