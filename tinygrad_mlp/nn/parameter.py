"""The tensors that a module learns, and those that it only keeps."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.tensor import Tensor
from tinygrad_mlp.functions.construction import become, check_device, copy_of, unnamed


class Parameter(Tensor):
    """A leaf that ``Module.parameters()`` finds.

    It shares the memory of ``data`` if that is a Tensor, and copies anything else.
    """

    def __init__(
        self, data: Any = None, requires_grad: bool = True, name: str | None = None
    ) -> None:
        if isinstance(data, Tensor) and np.asarray(data._array).flags.writeable:
            become(self, unnamed(data.detach()), requires_grad, name)
        else:  # an expanded or read-only tensor could not be trained
            become(self, copy_of(() if data is None else data), requires_grad, name)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that is registered as a buffer when it is set as a module's attribute."""

    def __init__(self, data: Any = None, *, persistent: bool = True) -> None:
        is_tensor = isinstance(data, Tensor)
        become(
            self,
            unnamed(data.detach()) if is_tensor else copy_of(data if data is not None else ()),
            False,
            None,
        )
        self.persistent = persistent


def filled(shape: tuple[int, ...], value: float, device: Any, dtype: Any) -> np.ndarray:
    """The first values of a layer's parameter or buffer."""
    check_device(device)
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise ValueError(f"A layer's sizes must be whole numbers, zero or more, not {shape}.")
    return np.full(shape, value, get_default_dtype() if dtype is None else dtype)
