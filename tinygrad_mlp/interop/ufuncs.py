"""NumPy's ufuncs on Tensors, with their keywords and methods."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.arguments import floating, operand
from tinygrad_mlp.functions.indexing import added
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.interop.table import Unsupported, deliver
from tinygrad_mlp.ops import TABLE


def _cube_root(x: Any) -> Tensor:
    return tg.where(x < 0, -((-x) ** (1 / 3)), x ** (1 / 3))


_LN2 = math.log(2)
_SAME_NAME = """matmul square reciprocal exp2 floor ceil trunc fmod deg2rad rad2deg isnan isinf
    isfinite logical_and logical_or logical_xor logical_not signbit"""
UFUNCS: dict[Any, Function] = {
    **{op.ufunc: functools.partial(apply, op) for op in TABLE.values() if op.ufunc},
    **{getattr(np, name): getattr(tg, name) for name in _SAME_NAME.split()},
    np.positive: tg.clone,
    np.conjugate: tg.clone,
    np.radians: tg.deg2rad,
    np.degrees: tg.rad2deg,
    np.fabs: lambda x: abs(floating(x)),
    np.float_power: lambda x, y: as_tensor(x, np.float64) ** as_tensor(y, np.float64),
    np.divmod: lambda x, y: (tg.floor_divide(x, y), tg.remainder(x, y)),
    np.fmax: lambda x, y: tg.where(tg.isnan(x), y, tg.where(tg.isnan(y), x, tg.maximum(x, y))),
    np.fmin: lambda x, y: tg.where(tg.isnan(x), y, tg.where(tg.isnan(y), x, tg.minimum(x, y))),
    np.vecdot: lambda x, y: tg.einsum("...i,...i->...", x, y),
    np.cbrt: _cube_root,
    np.logaddexp2: lambda x, y: tg.logaddexp(operand(x) * _LN2, operand(y) * _LN2) / _LN2,
    np.ldexp: lambda x, n: floating(x) * tg.exp2(as_tensor(n, floating(x).dtype)),
    np.modf: lambda x: (tg.frac(floating(x)), tg.trunc(floating(x))),
    np.heaviside: lambda x, y: tg.where(tg.eq(x, 0), y, (floating(x).sign() + 1) / 2),
}

_REDUCTIONS: dict[Any, Function] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_and: np.all,
    np.logical_or: np.any,
    np.logaddexp: tg.logsumexp,
}
_ACCUMULATIONS: dict[Any, Function] = {
    np.add: tg.cumsum,
    np.multiply: tg.cumprod,
    np.maximum: lambda x, axis: tg.cummax(x, axis).values,
    np.minimum: lambda x, axis: tg.cummin(x, axis).values,
    np.logaddexp: lambda x, axis: tg.logcumsumexp(x, axis),
}


def call_ufunc(
    function: Function | None, ufunc: np.ufunc, how: str, inputs: Any, **kwargs: Any
) -> Any:
    """The method ``how`` of a ufunc, which on Tensors is ``function``."""
    name = f"{'np.' if hasattr(np, ufunc.__name__) else ''}{ufunc.__name__}"
    name += "" if how == "__call__" else f".{how}"
    out, *more = kwargs.pop("out", (None,))
    if function is None or more:
        raise Unsupported(name)
    if how == "__call__":
        result = _call(function, inputs, out, name, **kwargs)
    elif how == "outer":
        a, b = map(as_tensor, inputs)
        result = _call(function, (a.reshape(a.shape + (1,) * b.ndim), b), out, name, **kwargs)
    elif how == "reduce" and ufunc in _REDUCTIONS:
        result = _REDUCTIONS[ufunc](*inputs, **{"axis": 0, **kwargs})
    elif how == "accumulate" and ufunc in _ACCUMULATIONS:
        result = _ACCUMULATIONS[ufunc](*inputs, **{"axis": 0, **kwargs})
    elif how == "at" and ufunc in (np.add, np.subtract):
        target, key, values = inputs
        values = values if ufunc is np.add else -as_tensor(values, target.dtype)
        deliver(added(as_tensor(target), key, values), target, name)
        return None
    else:
        raise Unsupported(name)
    return result if out is None else deliver(result, out, name)


def _call(
    function: Function,
    inputs: Any,
    out: Any,
    name: str,
    dtype: Any = None,
    where: Any = True,
    **rest: Any,
) -> Tensor:
    """A ufunc's call, with its keywords."""
    if rest:
        raise Unsupported(f"{name} with {', '.join(rest)}=")
    result = function(*[x if dtype is None else as_tensor(x, dtype) for x in inputs])
    if where is not True:
        if out is None:
            raise TypeError(f"{name} with where= needs out=, for the elements that it leaves.")
        result = tg.where(where, result, out)
    return result if out is None or result.shape == out.shape else result.expand(out.shape).clone()
