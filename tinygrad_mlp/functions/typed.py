"""PyTorch's older ways to make a tensor: ``FloatTensor`` and its kin, ``new`` and ``Variable``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tinygrad_mlp.core.dtypes import NAMED, set_default_dtype
from tinygrad_mlp.core.errors import check_device
from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.tensor import Tensor, method
from tinygrad_mlp.functions.construction import from_array, tensor
from tinygrad_mlp.functions.creation import zeros
from tinygrad_mlp.functions.registry import public


class TensorKind(type):
    """The type of a class that makes plain Tensors, and counts those of its dtype as instances."""

    dtype: np.dtype | None

    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, Tensor) and (cls.dtype is None or thing.dtype == cls.dtype)


class _Typed(Tensor if TYPE_CHECKING else object, metaclass=TensorKind):  # type: ignore[misc]
    dtype: ClassVar[np.dtype]

    def __new__(cls, *data: Any, device: Any = None) -> Any:
        return _from_data_or_sizes(data, cls.dtype, device)


class BoolTensor(_Typed):
    """A tensor of booleans from the given data, or zeros of the given sizes."""

    dtype = NAMED["bool"]


class ByteTensor(_Typed):
    """A uint8 tensor of the given data, or zeros of the given sizes."""

    dtype = NAMED["uint8"]


class CharTensor(_Typed):
    """An int8 tensor of the given data, or zeros of the given sizes."""

    dtype = NAMED["int8"]


class ShortTensor(_Typed):
    """An int16 tensor of the given data, or zeros of the given sizes."""

    dtype = NAMED["short"]


class IntTensor(_Typed):
    """An int32 tensor of the given data, or zeros of the given sizes."""

    dtype = NAMED["int"]


class LongTensor(_Typed):
    """An int64 tensor of the given data, or zeros of the given sizes."""

    dtype = NAMED["long"]


class HalfTensor(_Typed):
    """A float16 tensor of the given data, or zeros of the given sizes."""

    dtype = NAMED["half"]


class FloatTensor(_Typed):
    """A float32 tensor of the given data, or zeros of the given sizes."""

    dtype = NAMED["float"]


class DoubleTensor(_Typed):
    """A float64 tensor of the given data, or zeros of the given sizes."""

    dtype = NAMED["double"]


_DTYPES = {f"torch.{kind.__name__}": kind.dtype for kind in _Typed.__subclasses__()}


class Variable(metaclass=TensorKind):
    """A leaf on the memory of ``data``. Every Tensor counts as a Variable."""

    dtype = None

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:  # type: ignore[misc]
        """``volatile`` has no effect, as in PyTorch."""
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable needs a Tensor, not {type(data).__name__}. Use tg.tensor.")
        return data.detach().requires_grad_(requires_grad)


def _from_data_or_sizes(data: tuple[Any, ...], dtype: np.dtype, device: Any) -> Tensor:
    check_device(device)
    if len(data) != 1 or isinstance(data[0], int | np.integer | Size):
        return zeros(*(data or [0]), dtype=dtype)
    (values,) = data
    if isinstance(values, np.ndarray):
        return from_array(values, dtype)
    return Tensor(values.astype(dtype)) if isinstance(values, Tensor) else tensor(values, dtype)


def _dtype_of(kind: Any) -> Any:
    """The dtype that is meant by ``FloatTensor``, by "torch.FloatTensor" or by a dtype."""
    if kind is Tensor:
        return Tensor().dtype
    if isinstance(kind, str):
        return _DTYPES.get(kind, kind)
    return kind.dtype if isinstance(kind, TensorKind | Tensor) else kind


@method
def new(self: Tensor, *data: Any, device: Any = None) -> Tensor:
    """A tensor in this one's dtype: of the given data, or zeros of the given sizes."""
    return _from_data_or_sizes(data, self.dtype, device)


def _type(self: Tensor, dtype: Any = None, non_blocking: Any = False) -> Any:
    """The tensor in another dtype. With none given, a name such as "torch.FloatTensor"."""
    if dtype is not None:
        return self.astype(_dtype_of(dtype))
    return next((name for name, own in _DTYPES.items() if own == self.dtype), self.dtype.name)


Tensor.type = _type  # type: ignore[assignment]


@public(method=False)
def set_default_tensor_type(t: Any) -> None:
    """``set_default_dtype``, from ``FloatTensor``, ``DoubleTensor`` or one of their names."""
    set_default_dtype(_dtype_of(t))
