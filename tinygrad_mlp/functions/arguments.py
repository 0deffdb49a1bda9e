"""Reading the arguments that many functions share: dims, sizes and operands."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.tensor import Tensor, as_tensor

Dims: TypeAlias = int | Sequence[int] | None


def axis_of(dim: Any, ndim: int) -> int:
    """``dim`` counted from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    if type(dim) is int and -ndim <= dim < ndim:
        return dim % ndim
    if not hasattr(dim, "__index__") or isinstance(dim, bool):
        raise TypeError(f"dim must be one integer here, not {dim!r}.")
    axis, count = operator.index(dim), ndim or 1
    if not -count <= axis < count:
        raise np.exceptions.AxisError(  # both an IndexError and a ValueError
            f"dim {axis} is out of range for a tensor with {ndim} dimensions: "
            f"it must be from {-count} to {count - 1}."
        )
    return axis % count


def axes_in_order(dims: Any, ndim: int) -> tuple[int, ...]:
    """One or several distinct dims, counted from the front."""
    axes = tuple([axis_of(dim, ndim) for dim in listed(dims)])
    if len(set(axes)) < len(axes):
        raise ValueError(f"The dims {dims} name the same dimension twice.")
    return axes if ndim else ()


def axes_of(dims: Dims, ndim: int) -> tuple[int, ...]:
    """The sorted axes that a reduction over ``dims`` removes. None means all."""
    if type(dims) is int and -ndim <= dims < ndim:
        return (dims % ndim,)
    return tuple(range(ndim) if dims is None else sorted(axes_in_order(dims, ndim)))


def listed(value: Any) -> tuple[Any, ...]:
    """The items of a sequence, or the one value that stands in for it."""
    several = isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0
    return tuple(value) if several else (value,)


def integers(values: Sequence[Any], keyword: Any = None) -> tuple[int, ...]:
    """The integers of ``f(2, 3)``, ``f((2, 3))`` or ``f(size=(2, 3))``."""
    if keyword is not None:
        if values:
            raise TypeError("Give the sizes by position or by keyword, not both.")
        values = (keyword,)
    try:
        return tuple(map(operator.index, listed(values[0]) if len(values) == 1 else values))
    except TypeError:
        raise TypeError(f"Sizes and dims must be integers, but got {values}.") from None


def operand(value: Any) -> Any:
    """``value`` as a Tensor, unless it is a number, which must not decide the dtype."""
    return value if isinstance(value, int | float | np.generic) else as_tensor(value)


def floating(input: Any, dtype: Any = None) -> Tensor:
    """``input`` as a Tensor of floats. Integers get the default dtype."""
    x = as_tensor(input, dtype)
    return x if x.dtype.kind == "f" else x.astype(get_default_dtype())
