"""Python's operators on Tensors. Each applies one op."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.core.mutation import assign, set_data, set_items, split_index
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor, method
from tinygrad_mlp.core.views import is_position
from tinygrad_mlp.functions.products import matmul
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.ops import elementwise, indexing, logic
from tinygrad_mlp.ops.indexing import Index
from tinygrad_mlp.ops.op import Op

_PLAIN_PARTS = frozenset({int, slice})
KNOWN_TYPES = frozenset({Tensor, float, int, bool, np.ndarray, np.float32, np.float64})
"""The commonest types of operand, which need no look from ``is_foreign``."""


def is_foreign(kind: type) -> bool:
    """Whether a type is none that we convert, so that it should get its own turn at an operator."""
    if issubclass(kind, Tensor | np.ndarray | np.generic | int | float | complex | Sequence):
        return False
    if hasattr(kind, "__as_tensor__") or hasattr(kind, "__pandas_priority__"):
        return False
    return hasattr(kind, "__array_ufunc__") or not hasattr(kind, "__array__")


def _define(name: str, function: Any) -> None:
    setattr(Tensor, f"__{name}__", function)


def _arithmetic(name: str, symbol: str, function: Function) -> None:
    def operator(x: Tensor, y: Any) -> Any:
        if type(y) not in KNOWN_TYPES and hasattr(y, f"__r{name}__") and is_foreign(type(y)):
            return NotImplemented
        return function(x, y)

    def in_place(x: Tensor, y: Any) -> Any:
        result = operator(x, y)
        return result if result is NotImplemented else assign(x, result, f"{symbol}=")

    _define(name, operator)
    _define(f"r{name}", lambda x, y: function(y, x))
    _define(f"i{name}", in_place)


def _comparison(op: Op) -> None:
    def operator(x: Tensor, y: Any) -> Any:
        if type(y) not in KNOWN_TYPES and (isinstance(y, str) or is_foreign(type(y))):
            return NotImplemented
        return apply(op, x, y)

    _define(op.name, operator)


_arithmetic("add", "+", partial(apply, elementwise.add))
_arithmetic("sub", "-", partial(apply, elementwise.sub))
_arithmetic("mul", "*", partial(apply, elementwise.mul))
_arithmetic("truediv", "/", partial(apply, elementwise.div))
_arithmetic("floordiv", "//", partial(apply, elementwise.floor_divide))
_arithmetic("mod", "%", partial(apply, elementwise.remainder))
_arithmetic("pow", "**", partial(apply, elementwise.pow_))
_arithmetic("and", "&", partial(apply, logic.bitwise_and))
_arithmetic("or", "|", partial(apply, logic.bitwise_or))
_arithmetic("xor", "^", partial(apply, logic.bitwise_xor))
_arithmetic("rshift", ">>", partial(apply, logic.right_shift))
_arithmetic("lshift", "<<", partial(apply, logic.left_shift))
_arithmetic("matmul", "@", matmul)
for _op in (logic.eq, logic.ne, logic.lt, logic.le, logic.gt, logic.ge):
    _comparison(_op)
_define("neg", lambda x: apply(elementwise.neg, x))
_define("abs", lambda x: apply(elementwise.abs_, x))
_define("invert", lambda x: apply(logic.bitwise_not, x))
_define("pos", lambda x: x)
_define("divmod", lambda x, y: (x // y, x % y))
_define("contains", lambda x, value: bool((x == value).any()))
_define("round", lambda x, digits=None: round(x.item(), digits))


def _refuse_byte_mask(x: Tensor, key: Any) -> None:
    """Older PyTorch code has masks of uint8, which to NumPy are positions."""
    first = key[0] if type(key) is tuple and key else key
    is_bytes = isinstance(first, Tensor) and first.dtype.char == "B" and first.ndim > 0
    if is_bytes and first.shape == x.shape[: first.ndim] and (first <= 1).all():
        raise IndexError(
            "This uint8 index of zeros and ones could be a mask or positions. Say which, with "
            ".bool() or .long()."
        )


def _apart(index: Index, arrays: list[Tensor]) -> tuple[list[Any], list[Any]] | None:
    """A key for the integers and then one for the arrays, if that differs from one for both.

    That is PyTorch's order. To NumPy an integer is an array, and arrays that are apart come first.
    """
    picks = [i for i, part in enumerate(index) if part == indexing.ARRAY or type(part) is int]
    if picks[-1] - picks[0] < len(picks):
        return None
    first: list[Any] = []
    second: list[Any] = []
    for part in indexing.fill(index, arrays):
        if isinstance(part, Tensor) and not is_position(part):
            first += [slice(None)] * (part.ndim if part.dtype == bool else 1)
            second.append(part)
        else:
            first.append(part)
            second += (
                [] if isinstance(part, int | Tensor) else [... if part is ... else slice(None)]
            )
    return (first, second) if 0 < sum(isinstance(p, Tensor) for p in second) < len(picks) else None


@method
def __setitem__(self: Tensor, key: Any, values: Any) -> None:
    if type(key) is not int:
        _refuse_byte_mask(self, key)
    if type(key) is tuple and len(key) > 2 and not _PLAIN_PARTS.issuperset(map(type, key)):
        index, arrays = split_index(key)
        if arrays and (keys := _apart(index, arrays)):
            self, key = self[*keys[0]], tuple(keys[1])
    set_items(self, key, values)


@method
def __getitem__(self: Tensor, key: Any) -> Tensor:
    index, arrays = split_index(key)
    if arrays:
        _refuse_byte_mask(self, key)
        if len(index) > 2 and (keys := _apart(index, arrays)):
            return self[*keys[0]][*keys[1]]
    return apply(indexing.getitem, self, *arrays, index=index)


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    return (self[i] for i in range(len(self)))


Tensor.data = property(  # type: ignore[assignment, method-assign]
    Tensor.detach,
    lambda x, values: set_data(x, as_tensor(values)),
    doc="The same as ``detach()``. Assigning to it swaps the values and leaves the history.",
)
