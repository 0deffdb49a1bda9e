"""NumPy's ufuncs on Tensors, and the dispatch of its other functions.

Derivative rules are NumPy expressions, so this is also how they are recorded for higher orders.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np

from tinygrad_mlp import functions as tg
from tinygrad_mlp.core.modes import active_trace, grad_enabled
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor, method
from tinygrad_mlp.functions.arguments import floating
from tinygrad_mlp.functions.indexing import added
from tinygrad_mlp.functions.registry import Function, write_out
from tinygrad_mlp.interop.array_functions import FUNCTIONS
from tinygrad_mlp.ops import TABLE

_SAME_NAME = """matmul square reciprocal exp2 floor ceil trunc fmod deg2rad rad2deg isnan isinf
    isfinite logical_and logical_or logical_xor logical_not"""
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
}

# SciPy's ufuncs are known by name, so that it need not be imported.
_SCIPY = {"expit": tg.sigmoid, "logit": tg.logit, "erf": tg.erf, "erfc": tg.erfc}

_REDUCTIONS: dict[Any, Function] = {
    np.add: FUNCTIONS[np.sum],
    np.multiply: FUNCTIONS[np.prod],
    np.maximum: FUNCTIONS[np.max],
    np.minimum: FUNCTIONS[np.min],
    np.logical_and: FUNCTIONS[np.all],
    np.logical_or: FUNCTIONS[np.any],
    np.logaddexp: tg.logsumexp,
}
_ACCUMULATIONS: dict[Any, Function] = {np.add: tg.cumsum, np.multiply: tg.cumprod}


def _unsupported(name: str) -> TypeError:
    return TypeError(
        f"{name} is not supported on Tensors. Build it from supported functions, wrap it with "
        "tg.primitive, or pass tensor.detach().numpy() if no gradient should flow."
    )


def _deliver(result: Tensor, out: Any, name: str) -> Any:
    """Write ``result`` into ``out``, unless it is an array and that would lose a gradient."""
    if not isinstance(out, np.ndarray):
        return write_out(out, result, name)
    if result.requires_grad and grad_enabled.get():
        raise RuntimeError(
            f"{name} cannot write into a NumPy array, as that would drop the gradient. Write "
            "a = a + t rather than a += t, or use t.detach()."
        )
    if trace := active_trace.get():
        trace.escape(f"{name} writes into a NumPy array")
    np.copyto(out, result._peek(name))
    return out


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
        raise _unsupported(f"{name} with {', '.join(rest)}=")
    result = function(*[x if dtype is None else as_tensor(x, dtype) for x in inputs])
    if where is not True:
        if out is None:
            raise TypeError(f"{name} with where= needs out=, for the elements that it leaves.")
        result = tg.where(where, result, out)
    return result if out is None or result.shape == out.shape else result.expand(out.shape).clone()


@method
def __array_ufunc__(self: Tensor, ufunc: np.ufunc, how: str, *inputs: Any, **kwargs: Any) -> Any:
    function = UFUNCS.get(ufunc) or _SCIPY.get(ufunc.__name__)
    if function is not None and how == "__call__" and not kwargs:
        return function(*inputs)
    name = f"np.{ufunc.__name__}" + ("" if how == "__call__" else f".{how}")
    out, *more = kwargs.pop("out", (None,))
    if function is None or more:
        raise _unsupported(name)
    if how == "__call__":
        result = _call(function, inputs, out, name, **kwargs)
    elif how == "outer":
        a, b = map(as_tensor, inputs)
        result = _call(function, (a.reshape(a.shape + (1,) * b.ndim), b), out, name, **kwargs)
    elif how == "reduce" and ufunc in _REDUCTIONS:
        result = _REDUCTIONS[ufunc](*inputs, **{"axis": 0, **kwargs})
    elif how == "accumulate" and ufunc in _ACCUMULATIONS:
        result = _ACCUMULATIONS[ufunc](*inputs, **{"axis": 0, **kwargs})
    elif how == "at" and ufunc is np.add:
        _deliver(added(as_tensor(inputs[0]), *inputs[1:]), inputs[0], name)
        return None
    else:
        raise _unsupported(name)
    return result if out is None else _deliver(result, out, name)


@method
def __array_function__(
    self: Tensor, function: Any, types: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    ours, out = FUNCTIONS.get(function), kwargs.pop("out", None)
    if ours is None:
        raise _unsupported(_name(function))
    try:
        result = ours(*args, **kwargs)
    except TypeError:
        try:  # an argument that NumPy's function takes and ours does not
            inspect.signature(ours, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise _unsupported(f"{_name(function)} with these arguments ({error})") from None
        raise
    return result if out is None else _deliver(result, out, _name(function))


def _name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
