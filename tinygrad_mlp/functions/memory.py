"""Raw memory: addresses, and bytes read as numbers. Libraries for file formats ask for these."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_mlp.core.dtypes import reinterpreted
from tinygrad_mlp.core.storage import alias_of
from tinygrad_mlp.core.tensor import Tensor, as_tensor, method, wrap
from tinygrad_mlp.functions.arranging import in_memory_order
from tinygrad_mlp.functions.creation import factory, leaf


class UntypedStorage:
    """A block of bytes, which ``asarray`` takes."""

    def __init__(self, data: np.ndarray) -> None:
        self._bytes = data

    @classmethod
    def from_file(cls, filename: Any, shared: bool = False, nbytes: int = 0) -> UntypedStorage:
        """The first ``nbytes`` of a file, mapped into memory. If ``shared``, writes reach it."""
        return cls(np.asarray(np.memmap(filename, np.uint8, "r+" if shared else "c", shape=nbytes)))

    def untyped(self) -> UntypedStorage:
        """Itself."""
        return self

    def data_ptr(self) -> int:
        """The address of the first byte."""
        return self._bytes.ctypes.data

    def nbytes(self) -> int:
        """The number of bytes."""
        return self._bytes.size

    size = __len__ = nbytes

    def __getitem__(self, key: int | slice) -> Any:
        part = self._bytes[key]
        return UntypedStorage(part) if isinstance(key, slice) else int(part)

    def __as_tensor__(self) -> Tensor:
        return as_tensor(self._bytes)


def _memory(x: Tensor, how: str) -> np.ndarray:
    x._peek(how)
    return alias_of(x).storage.array  # which gives even a 0-d tensor an array of its own


@method
def untyped_storage(self: Tensor) -> UntypedStorage:
    """All the memory that this tensor is a view of, as bytes that can only be read."""
    data = _memory(self, "untyped_storage()").ravel("K").view(np.uint8)
    data.flags.writeable = False
    return UntypedStorage(data)


@method
def storage(self: Tensor) -> Tensor:
    """All the memory that this tensor is a view of, as a vector with no history."""
    whole = wrap(_memory(self, "storage()"))
    alias_of(self).storage.join(whole)
    return in_memory_order(whole).reshape(-1)


@method
def data_ptr(self: Tensor) -> int:
    """The address of the first element, to compare with another's. A write may move both."""
    memory = _memory(self, "data_ptr()")
    return (self._array if memory.ndim or self.ndim else memory).ctypes.data


@method
def storage_offset(self: Tensor) -> int:
    """How many elements into its ``storage()`` this tensor starts."""
    return (data_ptr(self) - alias_of(self).storage.array.ctypes.data) // self.dtype.itemsize


@factory
def frombuffer(
    buffer: Any, *, dtype: Any, count: int = -1, offset: int = 0, **options: Any
) -> Tensor:
    """A vector on the memory of ``buffer``, from the byte ``offset`` on."""
    data = np.frombuffer(buffer, dtype, count, offset)
    return leaf(as_tensor(reinterpreted(data, dtype)), **options)
