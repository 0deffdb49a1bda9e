"""Casts between dtypes, copies, and questions about a tensor's dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import NAMED, common_dtype
from tinygrad_mlp.core.errors import check_device
from tinygrad_mlp.core.tensor import Tensor, as_tensor, method
from tinygrad_mlp.functions.arguments import operand
from tinygrad_mlp.functions.registry import public


@method
def to(
    self: Tensor,
    *targets: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Tensor:
    """The tensor in another dtype, or in that of another tensor. The device must be the CPU."""
    check_device(device)
    for target in targets:
        if isinstance(target, Tensor):
            dtype = target.dtype
        elif isinstance(target, np.dtype | type):
            dtype = target
        elif isinstance(target, str) and target in NAMED:
            dtype = NAMED[target]
        else:
            check_device(target)
    result = as_tensor(self, dtype)
    return result.clone() if copy and result is self else result


def _add_cast(name: str, dtype: np.dtype) -> None:
    def cast(self: Tensor) -> Tensor:
        return self.astype(dtype)

    cast.__name__ = cast.__qualname__ = name
    cast.__doc__ = f"The tensor as {dtype}."
    method(cast)


for _name in ("bool", "short", "int", "long", "half", "float", "double"):
    _add_cast(_name, NAMED[_name])
_add_cast("byte", NAMED["uint8"])
_add_cast("char", NAMED["int8"])


@public(function=False)
def type_as(self: Tensor, other: Any) -> Tensor:
    """The tensor in the dtype of ``other``, or in the dtype that ``other`` is."""
    return self.type(other.dtype if isinstance(other, np.ndarray) else other)


@method
def copy(self: Tensor) -> Tensor:
    """NumPy's name for ``clone``."""
    return self.clone()


@method
def element_size(self: Tensor) -> int:
    """The bytes of one element."""
    return self.dtype.itemsize


@public()
def is_floating_point(input: Tensor) -> bool:
    """Whether the elements are floats."""
    return input.dtype.kind == "f"


@public()
def is_complex(input: Tensor) -> bool:
    """False: there are no complex tensors."""
    return False


@public("resolve_conj")
def conj(input: Tensor) -> Tensor:
    """The tensor itself, as its elements are real."""
    return input


@public(method=False)
def result_type(tensor: Any, other: Any) -> np.dtype:
    """The dtype in which arithmetic on two tensors or numbers is done."""
    return common_dtype([operand(tensor), operand(other)], floating=False)


@public(method=False)
def is_tensor(obj: Any) -> bool:
    """Whether ``obj`` is a Tensor."""
    return isinstance(obj, Tensor)


@public(method=False)
def clone(input: Any, *, memory_format: Any = None) -> Tensor:
    """A copy that gradients flow through."""
    return as_tensor(input).clone()


@public(method=False)
def detach(input: Any) -> Tensor:
    """A tensor on the same memory, with no history."""
    return as_tensor(input).detach()


def real(input: Tensor) -> Tensor:
    """The tensor itself."""
    return input


public(method=False)(real)


def _bytes(x: Tensor) -> int:
    """The bytes of all the elements."""
    return x.numel() * x.dtype.itemsize


for _name, _getter in {"itemsize": element_size, "nbytes": _bytes, "real": real}.items():
    setattr(Tensor, _name, property(_getter))
