"""The methods and attributes of NumPy's arrays, as functions of a Tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.arguments import integers
from tinygrad_mlp.functions.registry import Function

_AS_FUNCTIONS = """all any argmax argmin argpartition argsort choose conj conjugate cumprod cumsum
    diagonal dot max mean min nonzero prod put ravel repeat round searchsorted squeeze std sum
    swapaxes take trace var"""


def _astype(
    x: Tensor,
    dtype: Any,
    order: str = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tensor:
    np.empty(0, x.dtype).astype(dtype, casting=casting)  # which raises if that is not allowed
    return x.to(dtype=np.dtype(dtype), copy=copy)


def _item(x: Tensor, *index: Any) -> Any:
    is_flat = len(index) == 1 and not isinstance(index[0], tuple)
    return (x.flatten() if is_flat else x)[index[0] if len(index) == 1 else index].item()


def _in_place(function: Function) -> Function:
    return lambda x, *args, **kwargs: x.__setitem__(..., function(x, *args, **kwargs))


METHODS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_FUNCTIONS.split()},
    "astype": _astype,
    "clip": lambda x, min=None, max=None, out=None: np.clip(x, min, max, out=out),
    "compress": lambda x, condition, axis=None: np.compress(condition, x, axis),
    "copy": lambda x, order="C": x.clone(),
    "fill": _in_place(lambda x, value: value),
    "flatten": lambda x, order="C": np.ravel(x, order).clone(),  # type: ignore[attr-defined]
    "item": _item,
    "partition": _in_place(np.partition),
    "reshape": lambda x, *shape, order="C": np.reshape(x, integers(shape), order=order),
    "sort": _in_place(np.sort),
    "transpose": lambda x, *axes: x.permute(*axes) if axes and axes[0] is not None else x.T,
}

ATTRIBUTES: dict[str, Function] = {
    "T": np.transpose,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
    "flat": lambda x: x.view(-1),
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: x.numel() * x.dtype.itemsize,
}
