"""``Tensor``: an array that remembers how it was computed.

This file holds what a tensor is. Its constructor, operators and maths are added by ``functions/``,
and ``backward`` by ``passes``.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat, starmap
from typing import TYPE_CHECKING, Any, TypeVar, Union

import numpy as np

from tinygrad_mlp.core.dtypes import dtype_or_default, is_mixed_table, to_array
from tinygrad_mlp.core.errors import ShapeError, check_device
from tinygrad_mlp.core.modes import active_trace, check_thread, private_traces
from tinygrad_mlp.core.node import Handle, Node
from tinygrad_mlp.core.pending import Pending, settle
from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.storage import Alias, Storage, keep
from tinygrad_mlp.ops import elementwise, shape
from tinygrad_mlp.ops.op import Array
from tinygrad_mlp.support.callsite import warn

if TYPE_CHECKING:
    from tinygrad_mlp.stubs.methods import TensorMethods
else:
    TensorMethods = object

Function = TypeVar("Function", bound=Callable[..., Any])


class Tensor(TensorMethods):
    """An n-dimensional array that records the ops applied to it, so that they can be reversed.

    As in PyTorch, ``Tensor([1, 2])`` holds floats, ``Tensor(2, 3)`` has that shape, and
    ``Tensor(tensor)`` is a view. Arrays are copied, and keep their dtype. ``tg.tensor`` is the
    plainer way to make one.
    """

    __slots__ = ("__dict__", "__weakref__", "_alias", "_array", "_node")
    __pandas_priority__ = 5000  # so that ``frame * tensor`` stays on the graph

    _array: Array
    _node: Node | None
    _alias: Alias | None

    @property
    def shape(self) -> Size:
        """The size of each axis."""
        # Hot paths read the plain tuple, self._array.shape, which is quicker to get and to index.
        return Size(self._array.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements, a NumPy dtype."""
        return self._array.dtype

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A 0-d tensor has no length. Use .item() to get its number.")
        return self._array.shape[0]

    # The graph

    def _leaf(self) -> Node:
        """The tensor's node. One that has none yet becomes a leaf."""
        if self._node is None:
            self._node = Node()
            self._node.requires_grad = False
        return self._node

    @property
    def name(self) -> str | None:
        """What pictures and reports call this tensor."""
        return self._node.name if self._node else None

    @name.setter
    def name(self, name: str | None) -> None:
        self._leaf().name = None if name is None else str(name)

    def named(self, name: str) -> Tensor:
        """Set ``name`` and return the tensor, for use within an expression."""
        self.name = name
        return self

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded."""
        return self._node is not None and self._node.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        if bool(flag) == self.requires_grad:
            return
        if not self.is_leaf:
            raise RuntimeError("Only a leaf can stop requiring grad. Use detach() instead.")
        if self.dtype.kind != "f":
            raise TypeError(
                f"Only floating-point tensors can require grad, and this one is {self.dtype}. "
                "Write 1.0 rather than 1, or convert it with .float()."
            )
        self._leaf().requires_grad = bool(flag)
        if self._alias is not None:  # a view that becomes a leaf starts its own history
            self._alias = self._alias._replace(base=None)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Set ``requires_grad`` and return the tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The node of the op that made this tensor, or None for a leaf."""
        return self._node if self._node and self._node.op else None

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor has no recorded history."""
        return self.grad_fn is None

    # Any stands for None, so that a use needs no check first. Jedi cannot read `Tensor | Any`.
    @property
    def grad(self) -> Union[Tensor, Any]:  # noqa: UP007
        """The Tensor that backward passes have added up, or None. See also ``retain_grad``."""
        if trace := active_trace.get():
            trace.note_grad(self._leaf(), reads=True)
        node = self._node
        if node is not None and node.grad is None and not node.retains_grad:
            warn(
                f"Only leaves get a .grad, and this tensor was made by {node}. Call retain_grad() "
                "on it before backward(). To keep a weight a leaf, update it in place, with "
                "`w -= ...` under no_grad(), and call requires_grad_() after any scaling."
            )
        return node and node.own_grad()

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None:
            gradient = as_tensor(gradient, self.dtype)
            if gradient.shape != self.shape:
                raise ShapeError(f"A tensor of shape {self.shape} got a .grad of {gradient.shape}.")
        if trace := active_trace.get():
            trace.note_grad(self._leaf(), writes=True)
        (self._node or self._leaf()).grad = gradient

    def _differentiable_node(self, action: str) -> Node:
        if self._node is None or not self._node.requires_grad:
            raise RuntimeError(f"{action} needs a tensor that requires grad.")
        return self._node

    def retain_grad(self) -> None:
        """Have backward passes fill ``.grad``, though this is not a leaf."""
        self._differentiable_node("retain_grad()").retains_grad = True

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Handle:
        """Call ``hook`` with this tensor's gradient. What it returns replaces the gradient."""
        node = self._differentiable_node("register_hook()")
        if node.hooks is None:
            node.hooks = {}
        return Handle(node.hooks, hook)

    def detach(self) -> Tensor:
        """A tensor on the same memory, with no history."""
        return elementwise.detach(self)

    def detach_(self) -> Tensor:
        """Drop the history, and become a leaf that does not require grad."""
        name, self._node = self.name, None
        self._alias = self._alias and self._alias._replace(base=None)
        if name is not None:
            self.name = name
        return self

    def clone(self, *, memory_format: Any = None) -> Tensor:
        """A copy that gradients flow through."""
        return elementwise.clone(self)

    def astype(self, dtype: Any) -> Tensor:
        """The tensor in another dtype, or itself if it has that dtype."""
        if self._array.dtype == dtype:
            return self
        return elementwise.astype(self, dtype=dtype_or_default(dtype))

    def _peek(self, how: str, kind: str = "values") -> Array:
        """The array, for Python to read. See ``trace.Escape`` for ``kind``."""
        if private_traces:
            check_thread(self)
        if trace := active_trace.get():
            trace.escape(f"{how} reads the values of a tensor", self, kind, how)
        return settle(self)

    __hash__ = object.__hash__


def method(function: Function) -> Function:
    """Make a function whose first argument is a tensor a method of Tensor too."""
    setattr(Tensor, function.__name__, function)
    return function


_blanks = starmap(object.__new__, repeat((Tensor,)))  # quicker than a call of object.__new__


def wrap(array: Array, node: Node | None = None) -> Tensor:
    """A Tensor round the result of an op. Nobody may write to ``array`` afterwards."""
    tensor = next(_blanks)
    tensor._array = array
    tensor._node = node
    tensor._alias = None
    return tensor


def constant(array: Array) -> Tensor:
    """A Tensor round a new array that no op made. Nobody may write to it afterwards."""
    trace = active_trace.get()
    return wrap(array if trace is None else trace.constant(array))


def snapshot(tensor: Tensor) -> Tensor:
    """The tensor's values and history as they are now, whatever is written to it later."""
    return showing(keep(tensor), tensor)


def showing(array: Array, tensor: Tensor) -> Tensor:
    """A new Tensor round ``array``, which has the values of ``tensor``, with the same history."""
    trace = active_trace.get()
    return wrap(
        array if trace is None else trace.label(array, trace.value_of(tensor)), tensor._node
    )


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """``data`` as a Tensor, sharing its memory and history where that is possible."""
    if device is not None:
        check_device(device)
    if isinstance(data, Tensor):
        return data if dtype is None or dtype is data._array.dtype else data.astype(dtype)
    if hasattr(data, "__as_tensor__"):
        return as_tensor(data.__as_tensor__(), dtype)
    if holds_tensors(data):
        items = [as_tensor(item, dtype) for item in data]
        if (rows := stacked_data(items)) is not None:
            return wrap(rows)
        return shape.concatenate(*[item[None] for item in items], axis=0)
    array = to_array(data, dtype)
    if isinstance(data, list | tuple | int | float | np.generic):
        return constant(array if array.ndim else array[()])
    converted = array.dtype != data.dtype if type(data) is np.ndarray else is_mixed_table(data)
    if converted and not active_trace.get():
        return wrap(array)  # the conversion made a copy that is ours alone
    trace = active_trace.get()
    tensor = wrap(array if trace is None else trace.constant(array, lent=True))
    Storage(tensor._array, loans=1).join(tensor)
    return tensor


def stacked_data(tensors: list[Tensor]) -> Array | None:
    """The values of like tensors in one new array, if nothing needs to see that as an op for each.

    Batches are collated like this. A history, a trace or a value that is put off gives None.
    """
    check_thread(*tensors)
    arrays = [x._array for x in tensors if x._node is None and type(x._array) is not Pending]
    are_alike = len(arrays) == len(tensors) and len({(x.shape, x.dtype) for x in arrays}) == 1
    return np.array(arrays, order="C") if are_alike and active_trace.get() is None else None


def holds_tensors(data: Any) -> bool:
    """Whether a nested list has a tensor in it. It may hold millions of numbers."""
    if not isinstance(data, list | tuple):
        return False
    kinds = set(map(type, data))
    if kinds <= {float, int}:
        return False
    found = any(issubclass(kind, Tensor) or hasattr(kind, "__as_tensor__") for kind in kinds)
    return found or any(map(holds_tensors, data))
