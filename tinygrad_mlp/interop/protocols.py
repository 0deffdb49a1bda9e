"""The methods by which NumPy hands a call to a Tensor.

Derivative rules are NumPy expressions, so this is also how they are recorded for higher orders.
"""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import FLOATS, float64, local_default
from tinygrad_mlp.core.modes import grad_enabled
from tinygrad_mlp.core.tensor import Tensor, method
from tinygrad_mlp.functions.operators import KNOWN_TYPES, is_foreign
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.interop import array_functions, linalg, numerics, rearranging  # noqa: F401
from tinygrad_mlp.interop.graph_array import GraphArray
from tinygrad_mlp.interop.special import scipy_ufunc
from tinygrad_mlp.interop.table import FUNCTIONS, Unsupported, deliver
from tinygrad_mlp.interop.ufuncs import UFUNCS, call_ufunc
from tinygrad_mlp.support.tree import leaves, map_leaves

_TYPED = KNOWN_TYPES - {float}  # a function may convert its first operand before it sees the others


@method
def __array_ufunc__(self: Tensor, ufunc: np.ufunc, how: str, *inputs: Any, **kwargs: Any) -> Any:
    function = UFUNCS.get(ufunc)
    is_plain = function and how == "__call__" and not kwargs and self.dtype in FLOATS
    if is_plain and type(inputs[0]) in _TYPED and type(inputs[-1]) in KNOWN_TYPES:
        return function(*inputs)  # type: ignore[misc]
    kinds = map(type, (*inputs, *kwargs.get("out", ())))
    if any(hasattr(kind, "__array_ufunc__") and _goes_first(kind) for kind in kinds):
        return NotImplemented
    # ``np.sqrt(2) * t`` comes here too, and is PyTorch code, whose dtypes it keeps.
    token = local_default.set(None if isinstance(inputs[0], np.generic) else _float_of(self))
    try:
        return call_ufunc(function or scipy_ufunc(ufunc), ufunc, how, inputs, **kwargs)
    except Unsupported as error:
        return _without_gradient(error, getattr(ufunc, how), inputs, kwargs)
    finally:
        local_default.reset(token)


@method
def __array_function__(
    self: Tensor, function: Any, types: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    if not KNOWN_TYPES.issuperset(types) and any(map(_goes_first, types)):
        return NotImplemented
    token = local_default.set(_float_of(self))
    try:
        return _call_function(function, *args, **kwargs)
    except Unsupported as error:
        return _without_gradient(error, function, args, kwargs)
    finally:
        local_default.reset(token)


def _goes_first(kind: type) -> bool:
    return kind is GraphArray or is_foreign(kind)


def _float_of(x: Tensor) -> np.dtype:
    """What Python's floats become in a NumPy call on ``x``, and the mean of its integers."""
    return x.dtype if x.dtype.kind == "f" else float64


def _call_function(function: Any, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    ours = FUNCTIONS.get(function)
    if ours is None:
        raise Unsupported(_name(function))
    try:
        result = ours(*args, **kwargs)
    except TypeError:
        try:  # an argument that NumPy's function takes and ours does not
            inspect.signature(ours, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise Unsupported(f"{_name(function)} with these arguments ({error})") from None
        raise
    return result if out is None else deliver(result, out, _name(function))


def _name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)


def _without_gradient(error: Unsupported, function: Function, args: Any, kwargs: Any) -> Any:
    """What we lack, NumPy can do on the tensors' arrays, if no gradient is lost by that."""
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not tensors or (grad_enabled.get() and any(x.requires_grad for x in tensors)):
        raise error
    args, kwargs = map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, (args, kwargs))
    return function(*args, **kwargs)
