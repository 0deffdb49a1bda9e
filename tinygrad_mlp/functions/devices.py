"""PyTorch's devices, layouts and memory formats, for dense tensors on the CPU."""

from __future__ import annotations

import enum
import re
from typing import Any, Self

import numpy as np

from tinygrad_mlp.core.errors import check_device
from tinygrad_mlp.core.tensor import Tensor, method


class Device(str):
    """The name of a device, such as "cpu" or "cuda:0". Only the CPU can hold a tensor."""

    def __new__(cls, type: Any, index: int | None = None) -> Self:
        """From a name, a name and an index, or the index of a GPU."""
        name = f"cuda:{type}" if isinstance(type, int) else str(type)
        name += "" if index is None else f":{index}"
        if not re.fullmatch(r"(cpu|cuda|mps|xpu|xla|hpu|mtia|meta)(:\d+)?", name):
            raise ValueError(f'A device has a name such as "cpu" or "cuda:0", not {name!r}.')
        return super().__new__(cls, name)

    @property
    def type(self) -> str:
        """The name without its index."""
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        """The number after the colon, if there is one."""
        return int(self.partition(":")[2]) if ":" in self else None

    def __enter__(self) -> Self:
        check_device(self)
        return self

    def __exit__(self, *exception: object) -> None:
        pass


CPU = Device("cpu")


class Layout(enum.Enum):
    """How a tensor is stored. There are only dense ones."""

    strided = enum.auto()


class MemoryFormat(enum.Enum):
    """The order that a program would like elements to have in memory. It changes no value."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()


strided = Layout.strided
contiguous_format, preserve_format, channels_last, channels_last_3d = MemoryFormat

# Programs compare with these dtypes, but no tensor can have them.
cfloat = complex64 = np.dtype("complex64")
cdouble = complex128 = np.dtype("complex128")


@method
def cpu(self: Tensor, memory_format: Any = None) -> Tensor:
    """The tensor itself, which is on the CPU already."""
    return self


@method
def cuda(self: Tensor, *_: Any, **__: Any) -> None:
    """Raise, as there is only the CPU."""
    check_device("cuda")


@method
def pin_memory(self: Tensor) -> Tensor:
    """The tensor itself: pinning only speeds up copies to a GPU."""
    return self


@method
def get_device(self: Tensor) -> int:
    """-1, which stands for the CPU."""
    return -1


@method
def is_contiguous(self: Tensor, memory_format: Any = None) -> bool:
    """Whether the elements lie in memory row by row, without gaps."""
    return self._array.flags.c_contiguous


@method
def contiguous(self: Tensor, memory_format: Any = None) -> Tensor:
    """The tensor itself if it is contiguous, and otherwise a copy that is."""
    return self if is_contiguous(self) else self.clone()


_ANSWERS = {"device": CPU, "is_cpu": True, "layout": Layout.strided}
_ANSWERS |= dict.fromkeys(
    ("is_cuda", "is_mps", "is_xpu", "is_meta", "is_sparse", "is_nested"), False
)
for _name, _answer in _ANSWERS.items():
    setattr(Tensor, _name, _answer)
