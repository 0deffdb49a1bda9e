"""New tensors. Each factory takes ``dtype``, ``device``, ``requires_grad`` and ``name``."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import common_dtype, dtype_or_default, to_array
from tinygrad_mlp.core.errors import ShapeError, check_device
from tinygrad_mlp.core.mutation import assign
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant, method
from tinygrad_mlp.functions.arguments import integers
from tinygrad_mlp.functions.construction import tensor
from tinygrad_mlp.functions.registry import Function, public
from tinygrad_mlp.functions.shape import broadcast_tensors

factory = public(method=False)


def leaf(
    x: Tensor,
    *,
    device: Any = None,
    requires_grad: bool = False,
    name: str | None = None,
    layout: Any = None,
    memory_format: Any = None,
    pin_memory: bool = False,
) -> Tensor:
    """Apply the options that every factory takes. The last three change nothing on a CPU."""
    check_device(device)
    if name is not None:
        x.name = name
    return x.requires_grad_() if requires_grad else x


def new_shape(sizes: tuple[Any, ...], size: Any = None) -> tuple[int, ...]:
    """The shape that a factory was asked for."""
    shape = integers(sizes, size)
    if shape and min(shape) < 0:
        raise ShapeError(f"A tensor cannot have a negative size, as in {shape}.")
    return shape


@factory
def full(size: Any, fill_value: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    """A tensor with ``fill_value`` everywhere."""
    value, shape = as_tensor(fill_value, dtype), new_shape((size,))
    if isinstance(fill_value, int | float | np.generic):
        return leaf(constant(np.full(shape, value._array)), **options)
    return leaf(value.expand(shape).clone(), **options)


@public("empty", method=False)
def zeros(*sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    """A tensor of zeros."""
    return leaf(constant(np.zeros(new_shape(sizes, size), dtype_or_default(dtype))), **options)


@factory
def ones(*sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    """A tensor of ones."""
    return leaf(constant(np.ones(new_shape(sizes, size), dtype_or_default(dtype))), **options)


@factory
def scalar_tensor(s: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    """A 0-d tensor, of the default dtype unless another is given."""
    return full((), s, dtype=dtype_or_default(dtype), **options)


@factory
def asarray(obj: Any, *, dtype: Any = None, copy: bool | None = None, **options: Any) -> Tensor:
    """A tensor on the memory of ``obj`` if that is possible, or with ``copy`` on its own."""
    x = as_tensor(obj, dtype)
    return leaf(x.clone() if copy else x.view_as(x), **options)


@factory
def eye(n: int, m: int | None = None, *, dtype: Any = None, **options: Any) -> Tensor:
    """The identity matrix, with ``n`` rows and ``m`` (or ``n``) columns."""
    return leaf(constant(np.eye(n, m, dtype=dtype_or_default(dtype))), **options)


def _number(x: Any) -> Any:
    if isinstance(x, Tensor) and x.requires_grad:
        raise TypeError("The bounds of a range pass no gradient. Use .item(), or scale the range.")
    return x.item() if isinstance(x, Tensor | np.generic) else x


@factory
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, **options: Any
) -> Tensor:
    """The numbers from ``start`` up to but not including ``end``. One argument is the end."""
    bounds = [_number(x) for x in ((0, start, step) if end is None else (start, end, step))]
    if bounds[2] == 0 or not all(map(math.isfinite, bounds)):
        raise ValueError(f"arange needs finite bounds and a step that is not 0, but got {bounds}.")
    dtype = common_dtype(bounds, floating=False) if dtype is None else dtype
    return leaf(constant(to_array(np.arange(*bounds), dtype)), **options)


def inclusive_range(
    start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **options: Any
) -> Tensor:
    """PyTorch's older ``range``: as ``arange``, but of floats, and including ``end``."""
    count = math.floor(_number((end - start) / step)) + 1
    return arange(
        start, start + (count - 0.5) * step, step, dtype=dtype_or_default(dtype), **options
    )


@factory
def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    """``steps`` evenly spaced numbers, from ``start`` to ``end``."""
    points = np.linspace(_number(start), _number(end), steps)
    return leaf(constant(points.astype(dtype_or_default(dtype))), **options)


@factory
def logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, **options: Any
) -> Tensor:
    """``base`` to the power of ``linspace(start, end, steps)``."""
    points = np.logspace(_number(start), _number(end), steps, base=_number(base))
    return leaf(constant(points.astype(dtype_or_default(dtype))), **options)


@factory
def meshgrid(*tensors: Any, indexing: str | None = "ij") -> tuple[Tensor, ...]:
    """The coordinates of a grid. With "xy", the first vector runs along the columns."""
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tuple(tensors[0])
    if indexing not in ("ij", "xy", None):
        raise ValueError(f'indexing must be "ij" or "xy", not {indexing!r}.')
    count = len(tensors)
    axes = [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else range(count)
    lines = [as_tensor(x).flatten() for x in tensors]
    pairs = zip(lines, axes, strict=True)
    return broadcast_tensors(*[x.reshape(len(x), *[1] * (count - 1 - axis)) for x, axis in pairs])


def add_like(make: Function) -> None:
    """Publish ``<make>_like``, which takes its shape and dtype from a tensor."""

    def like(input: Any, *args: Any, dtype: Any = None, **options: Any) -> Tensor:
        x = as_tensor(input)
        return make(x.shape, *args, dtype=x.dtype if dtype is None else dtype, **options)

    like.__name__ = like.__qualname__ = f"{make.__name__}_like"
    like.__doc__ = f"``{make.__name__}``, with the shape and dtype of ``input``."
    public(*["empty_like"] * (make is zeros), method=False)(like)


def _add_new(name: str, make: Function) -> None:
    def new(self: Tensor, *args: Any, dtype: Any = None, **options: Any) -> Tensor:
        return make(*args, dtype=self.dtype if dtype is None else dtype, **options)

    new.__name__ = new.__qualname__ = f"new_{name}"
    new.__doc__ = f"``{name}``, with the dtype of this tensor."
    method(new)


for _make in (zeros, ones, full):
    add_like(_make)
    _add_new(_make.__name__, _make)
_add_new("empty", zeros)
_add_new("tensor", tensor)


@method
def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    """Write ``src`` into this tensor, broadcast to its shape and cast to its dtype."""
    return assign(self, as_tensor(src, self.dtype).expand(self.shape).clone(), "copy_")


@method
def fill_(self: Tensor, value: Any) -> Tensor:
    """Write ``value`` everywhere."""
    if np.ndim(value):
        raise ShapeError(f"fill_ needs one number, not the shape {np.shape(value)}. Use copy_.")
    return assign(self, full(self.shape, value, dtype=self.dtype), "fill_")


@method
def zero_(self: Tensor) -> Tensor:
    """Write zeros everywhere."""
    return assign(self, zeros(self.shape, dtype=self.dtype), "zero_")


@method
def apply_(self: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element by what a Python function makes of it."""
    if self.requires_grad:
        raise RuntimeError("apply_ passes no gradient. Use it on x.detach(), or use ops.")
    values = list(map(callable, self.flatten().tolist()))
    return assign(self, tensor(values, self.dtype).reshape(self.shape), "apply_")
