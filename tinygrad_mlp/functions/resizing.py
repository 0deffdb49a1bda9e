"""The in-place methods that change a tensor's shape."""

from __future__ import annotations

import math
from typing import Any

from tinygrad_mlp.core.modes import grad_enabled
from tinygrad_mlp.core.mutation import set_data
from tinygrad_mlp.core.storage import alias_of
from tinygrad_mlp.core.tensor import Tensor, method, showing
from tinygrad_mlp.functions.arguments import Dims
from tinygrad_mlp.functions.creation import new_shape
from tinygrad_mlp.functions.joining import pad
from tinygrad_mlp.functions.registry import Function


def _rearranged(x: Tensor, view: Function) -> Tensor:
    """Make ``x`` what ``view`` makes of it."""
    if not (x.requires_grad and grad_enabled.get()):
        set_data(x, view(x.detach()))
    elif x.is_leaf:
        raise RuntimeError(
            "A leaf that requires grad cannot change its shape in place. Leave out the "
            "underscore, as in y = x.unsqueeze(0)."
        )
    else:
        result = view(_handed_over(x))
        set_data(x, result)
        x._node, x._alias = result._node, alias_of(result)
    return x


def _handed_over(x: Tensor) -> Tensor:
    """A tensor that takes the place of ``x`` in its memory, and as the base of its views."""
    storage, path, base = alias_of(x)
    storage.join(heir := showing(x._array, x), path, base)
    for view, alias in storage.tensors():
        if alias.base is x:
            view._alias = alias._replace(base=heir)
    return heir


@method
def unsqueeze_(self: Tensor, dim: int) -> Tensor:
    """``unsqueeze``, applied to this tensor itself."""
    return _rearranged(self, lambda x: x.unsqueeze(dim))


@method
def squeeze_(self: Tensor, dim: Dims = None) -> Tensor:
    """``squeeze``, applied to this tensor itself."""
    return _rearranged(self, lambda x: x.squeeze(dim))


@method
def transpose_(self: Tensor, dim0: int, dim1: int) -> Tensor:
    """``transpose``, applied to this tensor itself."""
    return _rearranged(self, lambda x: x.transpose(dim0, dim1))


@method
def t_(self: Tensor) -> Tensor:
    """``t``, applied to this tensor itself."""
    return _rearranged(self, Tensor.t)


@method
def resize_(self: Tensor, *sizes: Any, memory_format: Any = None) -> Tensor:
    """Take a new shape. The elements keep their order, and are cut off or followed by zeros."""
    shape = new_shape(sizes)
    count, missing = math.prod(shape), math.prod(shape) - self.numel()

    def resized(x: Tensor) -> Tensor:
        return (pad(x.flatten(), (0, missing)) if missing > 0 else x.flatten()[:count]).view(shape)

    return _rearranged(self, resized)


@method
def set_(self: Tensor, source: Tensor) -> Tensor:
    """Take the shape of ``source``, and share its memory from now on."""
    if source.dtype != self.dtype:
        raise TypeError(f"set_ needs a tensor of {self.dtype}, not of {source.dtype}.")
    if grad_enabled.get() and (self.requires_grad or source.requires_grad):
        raise RuntimeError("set_ has no gradient. Call it under no_grad, or use copy_.")
    set_data(self, source.detach())
    return self


@method
def resize(self: Tensor, *sizes: Any) -> Tensor:
    """PyTorch's older name for ``reshape``."""
    return self.reshape(*sizes)


@method
def resize_as_(self: Tensor, the_template: Tensor, *, memory_format: Any = None) -> Tensor:
    """``resize_``, to the shape of another tensor."""
    return resize_(self, the_template.shape)
