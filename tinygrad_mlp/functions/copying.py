"""Copies and pickles of tensors. They are leaves, and share memory as PyTorch's do."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from tinygrad_mlp.core.modes import active_trace
from tinygrad_mlp.core.storage import Storage, alias_of, follower, on_array
from tinygrad_mlp.core.tensor import Tensor, method
from tinygrad_mlp.functions.construction import become, copy_of, unnamed


@method
def __reduce__(self: Tensor) -> tuple[Any, ...]:
    """Pickles and deep copies are leaves, with the values, name and ``.grad``."""
    array = np.array(self._peek("Copying"))
    grad = self.grad if self._node and self._node.retains_grad else None
    attributes = vars(self) or None
    return object.__new__, (type(self),), (array, self.requires_grad, self.name, grad, attributes)


@method
def __setstate__(self: Tensor, state: Any) -> None:
    attributes = state  # a pickle of 0.1.0 sets these in a step of their own
    if isinstance(state, tuple):
        array, requires_grad, name, grad, attributes = state
        become(self, copy_of(array), requires_grad, name)
        if grad is not None:
            self.grad = grad
    if attributes:
        self.__dict__.update(attributes)


@method
def __copy__(self: Tensor) -> Tensor:
    """A new leaf on the same memory."""
    twin = become(object.__new__(type(self)), unnamed(self.detach()), self.requires_grad, self.name)
    vars(twin).update(vars(self))
    return twin


@method
def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    """As a pickle; and tensors that share memory have copies that do."""
    *own, grad, attributes = __reduce__(self)[2]
    twin = memo[id(self)] = object.__new__(type(self))
    __setstate__(twin, (*own, copy.deepcopy(grad, memo), None))
    __setstate__(twin, copy.deepcopy(attributes, memo))  # last, as they may lead back to the twin
    if self._alias is not None and active_trace.get() is None:
        _share_as_originals(self, twin, memo)
    return twin


def _share_as_originals(tensor: Tensor, twin: Tensor, memo: dict[Any, Any]) -> None:
    storage = alias_of(tensor).storage
    pairs = memo.setdefault(("copies", storage), [])
    pairs.append((tensor, twin))
    if len(pairs) == 1:  # a part that is copied alone does not take the whole along
        return
    if len(pairs) == 2:
        memo[storage] = Storage(storage.array.copy("K"))
        memo[storage].has_copies = storage.has_copies
    for original, duplicate in pairs if len(pairs) == 2 else pairs[-1:]:
        path = alias_of(original).path
        memo[storage].join(duplicate, path)
        duplicate._array = follower(memo[storage].array, on_array)(path)
