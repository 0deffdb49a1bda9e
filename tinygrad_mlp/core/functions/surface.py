"""How a function becomes public, and the reading of arguments that all of them share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.tensor import Tensor, as_tensor

Function: TypeAlias = Callable[..., Any]
Dims: TypeAlias = int | Sequence[int] | None

FUNCTIONS: dict[str, Function] = {}
"""Every function of the top-level namespace, by name."""

_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "axis1": "dim1", "axis2": "dim2"}


def _spellings(function: Function) -> dict[str, str]:
    """Which of NumPy's keywords stand for one of the function's own."""
    code = getattr(function, "__wrapped__", function).__code__
    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {old: new for old, new in _SPELLINGS.items() if new in own and old not in own}


def with_keywords(function: Function) -> Function:
    """``function``, also taking ``out``, and NumPy's spellings of ``dim`` and ``keepdim``."""
    spellings = _spellings(function)
    special = {"out", *spellings}

    @functools.wraps(function)
    def spelled(*args: Any, **kwargs: Any) -> Any:
        if not kwargs or special.isdisjoint(kwargs):
            return function(*args, **kwargs)
        for old in spellings.keys() & kwargs.keys():
            if spellings[old] in kwargs:
                raise TypeError(f"{function.__name__} got both {old} and {spellings[old]}.")
            kwargs[spellings[old]] = kwargs.pop(old)
        out = kwargs.pop("out", None)
        result = function(*args, **kwargs)
        return result if out is None else write_out(out, result, function.__name__)

    return spelled


def write_out(out: Any, result: Any, name: str) -> Any:
    """Put ``result`` into the tensor, or the tensors, that the caller gave as ``out``."""
    if isinstance(out, tuple) and isinstance(result, tuple):
        return tuple(write_out(*pair, name) for pair in zip(out, result, strict=True))
    if not (isinstance(out, Tensor) and isinstance(result, Tensor)):
        raise TypeError(f"{name} needs one Tensor in out= for each of its results.")
    return assign(out, result, f"{name}(out=...)")


def public(
    *aliases: str, function: bool = True, method: bool = True, in_place: bool = False
) -> Callable[[Function], Function]:
    """Publish as ``tg.name(x)`` and ``x.name()``, and with ``in_place`` as ``x.name_()`` too."""

    def publish(plain: Function) -> Function:
        full = with_keywords(plain)
        for name in (plain.__name__, *aliases):
            if function:
                FUNCTIONS[name] = full
            if method:
                setattr(Tensor, name, full if _spellings(plain) else plain)
            if in_place:
                add_in_place(f"{name}_", full)
        return full

    return publish


def add_in_place(name: str, function: Function) -> None:
    """Add the method ``name``, which writes what ``function`` returns into the tensor."""

    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return assign(self, function(self, *args, **kwargs), name)

    in_place.__name__ = in_place.__qualname__ = name
    in_place.__doc__ = f"``{function.__name__}``, written into this tensor."
    setattr(Tensor, name, in_place)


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
    return x if x._array.dtype.kind == "f" else x.astype(get_default_dtype())
