"""The tensors that a module learns, and those that it only keeps."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.construction import become, check_device, copy_of, unnamed
from tinygrad_mlp.support.absent import absent


class Parameter(Tensor):
    """A leaf that ``Module.parameters()`` finds.

    It shares the memory of ``data`` if that is a Tensor, and copies anything else. A subclass may
    give the values to ``__new__``, as in PyTorch, or to ``__init__``.
    """

    def __new__(cls, data: Any = None, requires_grad: Any = True, *args: Any, **more: Any) -> Self:
        """Take a subclass's values, if it passes them on or its first argument looks like them."""
        self = super().__new__(cls)
        is_passed_on = cls.__new__ is not Parameter.__new__ and data is not None
        is_values = isinstance(data, Tensor) and data.dtype.kind == "f"
        if cls is not Parameter and (is_passed_on or is_values):
            Parameter.__init__(self, data, requires_grad is not False)
        return self

    def __init__(
        self, data: Any = None, requires_grad: bool = True, name: str | None = None
    ) -> None:
        if data is None and hasattr(self, "_array"):  # from __new__
            return
        if isinstance(data, Tensor) and np.asarray(data._array).flags.writeable:
            become(self, unnamed(data.detach()), requires_grad, name)
        else:  # an expanded or read-only tensor could not be trained
            become(self, copy_of(() if data is None else data, as_leaf=True), requires_grad, name)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that is registered as a buffer when it is set as a module's attribute."""

    def __init__(self, data: Any = None, *, persistent: bool = True) -> None:
        values = (
            data
            if isinstance(data, Tensor)
            else copy_of(() if data is None else data, as_leaf=True)
        )
        become(self, unnamed(values.detach()), False, None)
        self.persistent = persistent


UninitializedParameter = absent("nn.UninitializedParameter")  # a lazy layer's have the size 0


def filled(shape: tuple[int, ...], value: float, device: Any, dtype: Any) -> np.ndarray:
    """The first values of a layer's parameter or buffer."""
    check_device(device)
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise ValueError(f"A layer's sizes must be whole numbers, zero or more, not {shape}.")
    return np.full(shape, value, get_default_dtype() if dtype is None else dtype)
