"""Bringing the operands of an op to one dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import FLOATS, common_dtype, float32, float64, int64
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.ops.op import Op

_HALF_TINY, _HALF_MAX = 2.0**-14, 65504.0
_NUMBERS = (float, int)
_READY = (Tensor, int, float, np.generic)


class NeedsFloat32(Exception):
    """A number that is to meet float16 values would overflow or vanish as one of them."""


def in_float32(op: Op, operands: Sequence[Any], params: dict[str, Any]) -> Tensor:
    """The op's float16 result, by way of float32."""
    is_half = [isinstance(x, Tensor | np.ndarray) and x.dtype.char == "e" for x in operands]
    wide = [as_tensor(x, float32) if half else x for x, half in zip(operands, is_half, strict=True)]
    result: Tensor = op(*wide, **params)
    return result.astype(np.float16) if result.dtype in FLOATS else result


def promote(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    """The operands as Tensors and NumPy scalars, in the dtype that the op works in."""
    dtype: Any = None
    for x in operands:  # the commonest case, quickly: Tensors of one dtype
        if not isinstance(x, Tensor):
            break
        if dtype is None:
            dtype = x._array.dtype
        elif x._array.dtype is not dtype:
            break
    else:
        if dtype is float32 or dtype in FLOATS or op.promotion != "float":
            return operands
    if op.promotion is None:
        return [x if isinstance(x, Tensor) else as_tensor(x) for x in operands]
    if len(operands) == 2:
        x, y = operands
        if op.promoted:  # the next: floats, and their mask or labels
            if op.promoted.stop == 1 and dtype in FLOATS and isinstance(y, Tensor):
                return operands
        elif type(y) in _NUMBERS and dtype in FLOATS:  # or floats, and a number
            return x, _number(op, y, dtype)
        elif type(x) in _NUMBERS and isinstance(y, Tensor) and y._array.dtype in FLOATS:
            return _number(op, x, y._array.dtype), y
        elif type(y) is int and dtype is int64 and op.promotion == "common":  # or a count
            return x, np.int64(y)
    return _promote_in_full(op, operands)


def _number(op: Op, x: Any, dtype: np.dtype) -> Any:
    # An op that compares or selects must see the number as a float16 tensor would hold it.
    calculates = dtype.char == "e" and op.rules and not (op.kinks or op.promoted)
    if calculates and (0 < abs(x) < _HALF_TINY or _HALF_MAX < abs(x) < math.inf):
        raise NeedsFloat32
    return dtype.type(x)


def _promote_in_full(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    chosen = op.promoted or slice(None)
    dtypes = {x._array.dtype for x in operands[chosen] if isinstance(x, Tensor)}
    if len(dtypes) == 1 and dtypes <= FLOATS and all(isinstance(x, Tensor) for x in operands):
        return operands
    result: list[Any] = [x if isinstance(x, _READY) else as_tensor(x) for x in operands]
    for i in range(len(operands))[chosen] if float64 in dtypes else ():
        if isinstance(operands[i], list | tuple) and result[i].dtype in FLOATS:
            result[i] = as_tensor(operands[i], float64)  # not rounded to the default dtype first
    dtype = common_dtype(result[chosen], floating=op.promotion == "float")
    result[chosen] = [_cast(op, x, dtype) for x in result[chosen]]
    return [x if isinstance(x, Tensor | np.generic) else np.asarray(x)[()] for x in result]


def _cast(op: Op, x: Any, dtype: np.dtype) -> Any:
    if not isinstance(x, Tensor):
        return _number(op, x.item() if isinstance(x, np.generic) else x, dtype)
    return x if x._array.dtype == dtype else x.astype(dtype)
