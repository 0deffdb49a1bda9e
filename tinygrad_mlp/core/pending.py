"""``Pending``: an array whose shape is known, and whose values are computed when first needed.

Only replay (see ``lazy/``) makes these. One can stand wherever a read-only array does, so code that
knows nothing of it still gets the right values.
"""

from __future__ import annotations

import math
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tinygrad_mlp.core.modes import active_trace
from tinygrad_mlp.support.tree import map_leaves

SMALL = 2**14
"""An array of so few elements costs less to copy than ending a stretch does."""


class Layout(NamedTuple):
    """How an array lies in memory. It stands in for ``flags`` too."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    c_contiguous: bool
    f_contiguous: bool
    writeable: bool
    #: Whether it shares the memory of its op's first operand.
    is_view: bool

    @classmethod
    def of(cls, x: np.ndarray, is_view: bool = False) -> Layout:
        """The layout of an array."""
        flags = x.flags.c_contiguous, x.flags.f_contiguous, x.flags.writeable
        return cls(x.shape, x.dtype, x.strides, *flags, is_view)


class Pending(NDArrayOperatorsMixin):
    """The value in one ``slot`` of a ``stretch``. ``array`` is None until it has been computed."""

    __slots__ = ("__weakref__", "array", "dtype", "flags", "shape", "slot", "stretch")

    array: Any
    dtype: np.dtype
    flags: Layout
    shape: tuple[int, ...]
    slot: int
    stretch: Any

    def get(self) -> np.ndarray:
        """The values."""
        if (stretch := self.stretch) is not None:
            stretch.read(self)
        return self.array

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that ``isinstance`` takes it for the array that it will be
        return np.ndarray

    strides = property(attrgetter("flags.strides"))
    itemsize = property(attrgetter("dtype.itemsize"))
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.get())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.get(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(computed, args), **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_leaves(computed, (args, kwargs))
        return function(*args, **kwargs)


def _forward(name: str) -> None:
    if name.startswith("_"):
        setattr(Pending, name, lambda self, *args: getattr(self.get(), name)(*args))
    elif name not in vars(Pending):
        setattr(Pending, name, property(lambda self: getattr(self.get(), name)))


_SPECIAL = "getitem contains iter bool int float index repr str format reduce_ex"
for _name in dir(np.ndarray):
    if not _name.startswith("_") or _name.strip("_") in _SPECIAL.split():
        _forward(_name)


def computed(x: Any) -> Any:
    """The array that a Pending stands for. Anything else is itself."""
    return x.get() if type(x) is Pending else x


def is_waiting(x: Any) -> bool:
    """Whether reading an array would end a stretch."""
    return type(x) is Pending and getattr(x.stretch, "replayer", None) is not None


def settle(tensor: Any) -> Any:
    """Give a tensor its real array, and return that."""
    array = tensor._array
    if type(array) is Pending:
        pending, array = array, array.get()
        trace = active_trace.get()
        while trace is not None and not trace.policy.may_wait:
            trace = trace.outer
        # Unless a trace knows it by the Pending, or another thread has written to it meanwhile.
        if trace is None and tensor._array is pending:
            tensor._array = array
    return array
