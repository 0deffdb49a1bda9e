"""The names in which ``tinygrad_mlp.numpy`` differs from NumPy.

NumPy hands a call to a Tensor only if that is an argument. These also find Tensors in lists, and
make arrays that Tensors can be written into.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import default_dtype, float64
from tinygrad_mlp.core.tensor import Tensor, as_tensor, holds_tensors
from tinygrad_mlp.functions.conversion import is_differentiating
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.interop.graph_array import as_buffer, call, is_followed, unwrapped
from tinygrad_mlp.interop.protocols import FUNCTIONS  # which fills it
from tinygrad_mlp.interop.rearranging import rearranged
from tinygrad_mlp.support.tree import leaves

_BUFFERS = "zeros ones empty full eye identity zeros_like ones_like empty_like full_like"
_CONVERSIONS = "array asarray asanyarray ascontiguousarray"
_OF_SEQUENCES = "block choose column_stack concatenate dstack hstack multi_dot select stack vstack"


def _is_followed(data: Any) -> bool:
    """Whether ``data`` is or holds a tensor whose gradient or trace an array would lose."""
    parts = leaves(data) if holds_tensors(data) else [data]
    return any(isinstance(x, Tensor) and is_followed(x) for x in map(unwrapped, parts))


def _joined(data: Any, dtype: Any = None, *, ndmin: int = 0, copy: bool | None = None) -> Tensor:
    with default_dtype(float64):
        x = as_tensor(data, dtype)
    x = x.clone() if copy and x is data else x
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


def _conversion(function: Function) -> Function:
    @functools.wraps(function)
    def convert(object: Any = None, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        object = kwargs.pop("a", object)
        if not _is_followed(object):
            array = function(object, dtype, *args, **kwargs)
            is_new = array is not object and array.base is None
            return as_buffer(array) if is_new and is_differentiating() else array
        copy = kwargs.get("copy", function is np.array)
        return call(_joined, (object, dtype), {"ndmin": kwargs.get("ndmin", 0), "copy": copy})

    return convert


def _buffer(function: Function) -> Function:
    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        return as_buffer(function(*args, **kwargs))

    return make


def _filled(function: Function) -> Function:
    """``np.full`` or ``np.full_like``, whose value may be a tensor."""

    @functools.wraps(function)
    def fill(*args: Any, **kwargs: Any) -> Any:
        value = args[1] if len(args) > 1 else kwargs.get("fill_value")
        if not _is_followed(value):
            return function(*args, **kwargs)
        blank = np.zeros((), _joined(value).dtype)
        kwargs = {key: blank if key == "fill_value" else x for key, x in kwargs.items()}
        result = as_buffer(function(*args[:1], *[blank] * (len(args) > 1), *args[2:], **kwargs))
        result[...] = value
        return result

    return fill


def _taking_lists(function: Function) -> Function:
    joins = function.__name__ in _OF_SEQUENCES.split()

    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        first = next(x for x in leaves((args, kwargs)) if isinstance(x, Tensor))
        if not joins:
            args = tuple([_joined(x) if holds_tensors(x) else x for x in args])
        return first.__array_function__(function, (Tensor,), args, kwargs)

    @functools.wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if any(holds_tensors(x) and _is_followed(x) for x in args):
            return call(function, args, kwargs, on_tensors)
        return function(*args, **kwargs)

    return dispatch


class _Concatenator:
    """``np.r_`` or ``np.c_``."""

    def __init__(self, name: str) -> None:
        self._name = name  # the compiler could not prove NumPy's object pure

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        return call(self._join, items, {}) if _is_followed(items) else getattr(np, self._name)[key]

    def _join(self, *items: Any) -> Tensor:
        directive = items[:1] if isinstance(items[0], str) else ()
        parts = [np.r_[x] if isinstance(x, slice) else x for x in items[len(directive) :]]
        floats = [x.dtype for x in leaves(parts) if isinstance(x, Tensor) and x.dtype.kind == "f"]
        with default_dtype(floats[0] if floats else float64):
            return rearranged(
                lambda *places: getattr(np, self._name)[(*directive, *places)], *parts
            )


def names_for(module: ModuleType) -> dict[str, Any]:
    """The public names of ``numpy`` or ``numpy.linalg``, with ours in the place of some."""
    names = {name: x for name, x in vars(module).items() if name[0] != "_"}
    listed = set(map(id, FUNCTIONS))
    names |= {name: _taking_lists(x) for name, x in names.items() if id(x) in listed}
    if module is np:
        names |= {name: _filled(names[name]) for name in ("full", "full_like")}
        names |= {name: _buffer(names[name]) for name in _BUFFERS.split()}
        names |= {name: _conversion(names[name]) for name in _CONVERSIONS.split()}
        names |= {"r_": _Concatenator("r_"), "c_": _Concatenator("c_")}
    for name, x in names.items():
        if x is not vars(module)[name]:  # so that a pickle finds it
            x.__module__, x.__qualname__ = f"tinygrad_mlp.{module.__name__}", name
    return names
