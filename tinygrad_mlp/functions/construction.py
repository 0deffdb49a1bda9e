"""Making a tensor from data: the constructor, ``tg.tensor`` and ``tg.from_numpy``."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import get_default_dtype
from tinygrad_mlp.core.errors import check_device
from tinygrad_mlp.core.modes import grad_enabled, no_grad, stands_in_for_torch
from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.tensor import Tensor, as_tensor, holds_tensors, method
from tinygrad_mlp.functions.conversion import check_cut
from tinygrad_mlp.support.tree import leaves, map_leaves


def become(new: Tensor, source: Tensor, requires_grad: bool, name: str | None) -> Tensor:
    """Give a new instance the memory and history of ``source``, which nobody else may hold."""
    new._array, new._node, new._alias = source._array, source._node, None
    if source._alias is not None:
        storage, path, base = source._alias
        storage.join(new, path, base)
    if requires_grad:
        new.requires_grad = True
    if name is not None:
        new.name = name
    return new


def copy_of(data: Any, dtype: Any = None, as_leaf: bool = False) -> Tensor:
    """A tensor with a copy of ``data``, and with no history or name.

    A list of tensors loses its gradients unasked, unless the copy is wanted ``as_leaf``.
    What a transform passes in the place of an array keeps its history.
    """
    source = as_tensor(map_leaves(_as_number, data) if holds_tensors(data) else data, dtype)
    if source._alias is None and source._node is None and source is not data:
        return source
    is_cut = source.requires_grad and grad_enabled.get()
    if is_cut and hasattr(data, "__as_tensor__"):
        if not as_leaf:  # the function sees an array, and so cannot mean to leave a graph
            return source.clone()
        check_cut(source)
    if (
        is_cut
        and not as_leaf
        and isinstance(data, list | tuple)
        and any(map(_awaits_backward, leaves(data)))
    ):
        check_cut(source)
    with no_grad():
        return unnamed(source.clone())


def _awaits_backward(item: Any) -> bool:
    return getattr(item, "requires_grad", False) and not as_tensor(item)._leaf().is_spent


def _as_number(item: Any) -> Any:
    """As in PyTorch, a tensor of one element in a list counts as a number, whatever its shape."""
    is_wrapped = isinstance(item, Tensor) and item.ndim and item.numel() == 1
    return item.reshape(()) if is_wrapped else item


def unnamed(x: Tensor) -> Tensor:
    """Clear the name of ``x``, a tensor with no history, and return it."""
    x._node = None
    return x


@method
def __init__(
    self: Tensor,
    *data: Any,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    name: str | None = None,
) -> None:
    check_device(device)
    values = data[0] if data else ()
    if isinstance(values, Tensor) and len(data) == 1 and dtype is None and not requires_grad:
        become(self, values.view_as(values), False, name)
        return
    if isinstance(values, np.ndarray) and dtype is None and stands_in_for_torch():
        become(self, from_array(values, get_default_dtype()), requires_grad, name)
        return
    if type(values) is Size and len(data) == 1:
        values = np.zeros(values, get_default_dtype())
    elif len(data) > 1 or (type(values) is int and not requires_grad):
        if not all(isinstance(size, int | np.integer) for size in data):
            raise TypeError("Tensor takes sizes, or its values in one list: Tensor([1.0, 2.0]).")
        values = np.zeros(data, get_default_dtype())
    elif dtype is None and isinstance(values, int | list | tuple):
        dtype = get_default_dtype()
    become(self, copy_of(values, dtype, requires_grad), requires_grad, name)


@method
def as_subclass(self: Tensor, cls: type[Tensor]) -> Tensor:
    """A view of another class, with the same history."""
    return become(object.__new__(cls), self.view_as(self), False, None)


def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Tensor:
    return become(object.__new__(cls), unnamed(data.detach()), require_grad, None)


def _init_subclass(cls: type[Tensor], **options: Any) -> None:
    """As in PyTorch, our ``__init__`` leaves alone what a subclass's ``__new__`` has made."""
    super(Tensor, cls).__init_subclass__(**options)
    inherited = cls.__init__

    def unless_made(self: Tensor, *args: Any, **kwargs: Any) -> None:
        if not hasattr(self, "_array"):
            inherited(self, *args, **kwargs)

    is_ours = inherited.__module__.partition(".")[0] == "tinygrad_mlp"
    if "__new__" in vars(cls) and "__init__" not in vars(cls) and is_ours:
        cls.__init__ = unless_made  # type: ignore[assignment,method-assign]


Tensor._make_subclass = staticmethod(_make_subclass)  # type: ignore[attr-defined]  # for __new__
Tensor.__init_subclass__ = classmethod(_init_subclass)  # type: ignore[assignment,method-assign]


def tensor(
    data: Any,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    name: str | None = None,
    *,
    pin_memory: bool = False,
) -> Tensor:
    """A new leaf with a copy of ``data``: numbers, nested lists, an array or a DataFrame.

    Arrays keep their dtype, and Python floats get the default one.
    """
    check_device(device)
    return become(object.__new__(Tensor), copy_of(data, dtype, requires_grad), requires_grad, name)


def from_array(array: np.ndarray, dtype: np.dtype) -> Tensor:
    """What ``FloatTensor`` and its kin make of an array. A PyTorch program gets its memory."""
    is_shared = array.dtype == dtype and array.flags.writeable and stands_in_for_torch()
    return as_tensor(array) if is_shared else tensor(array, dtype)


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor that shares the array's memory."""
    if not isinstance(array, np.ndarray | np.generic):
        raise TypeError(f"from_numpy needs an array, not {type(array).__name__}. Use tg.tensor.")
    return as_tensor(np.asanyarray(array))
