"""``Size``: the type of a tensor's shape."""

from __future__ import annotations

import math
from typing import Any, SupportsIndex, overload

_item = tuple.__getitem__


class Size(tuple[int, ...]):
    """A shape: a tuple that has ``numel``, and that ``Tensor(size)`` takes as sizes, not values."""

    __slots__ = ()

    def numel(self) -> int:
        """How many elements a tensor of this shape has."""
        return math.prod(self)

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> Size: ...
    def __getitem__(self, key: Any) -> Any:
        return Size(_item(self, key)) if type(key) is slice else _item(self, key)

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented
