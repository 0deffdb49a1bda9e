"""``GraphArray``: what NumPy code gets in place of an array, so that it can be differentiated.

A Tensor cannot play that part, as its methods and dtypes are PyTorch's: ``x.std()`` divides by
n - 1, ``x.max(0)`` gives indices too, and ``x[0]`` is a view. A GraphArray gives what the array
would. Where the array would have met a Tensor or one of our functions, the result is a Tensor.
"""

from __future__ import annotations

import dis
import functools
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tinygrad_mlp.core.cuts import DroppedGradient
from tinygrad_mlp.core.dtypes import default_dtype, float64
from tinygrad_mlp.core.modes import active_trace, check_thread
from tinygrad_mlp.core.mutation import set_items, split_index
from tinygrad_mlp.core.record import apply
from tinygrad_mlp.core.tensor import Tensor, as_tensor, constant
from tinygrad_mlp.functions.conversion import is_differentiating
from tinygrad_mlp.functions.operators import KNOWN_TYPES, is_foreign
from tinygrad_mlp.functions.registry import Function
from tinygrad_mlp.interop.methods import ATTRIBUTES, METHODS
from tinygrad_mlp.ops.indexing import getitem
from tinygrad_mlp.support.callsite import user_position
from tinygrad_mlp.support.tree import leaves, map_leaves

_PLAIN = KNOWN_TYPES - {Tensor}


class GraphArray(NDArrayOperatorsMixin):
    """Acts as a NumPy array, or with no axes as a NumPy scalar, and keeps its values in a Tensor.

    What an array lacks, such as ``.tanh()``, ``.sum(dim=0)`` or ``.backward()``, is the Tensor's.
    """

    __slots__ = ("_tensor",)
    __pandas_priority__ = Tensor.__pandas_priority__

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that ``isinstance`` takes the branch that it would take
        return np.ndarray if self._tensor.ndim else numbers.Real

    def __as_tensor__(self) -> Tensor:
        return self._tensor

    def __array_ufunc__(self, ufunc: np.ufunc, how: str, *inputs: Any, **kwargs: Any) -> Any:
        if not kwargs and how == "__call__" and _all_float64(inputs) and is_followed(self._tensor):
            operands = map(unwrapped, inputs)
            return map_leaves(stand_in, self._tensor.__array_ufunc__(ufunc, how, *operands))
        for target in kwargs.get("out", ()):
            _refuse_stale_views(target, inputs)
        if how != "__call__" or any(isinstance(x, Tensor) or is_foreign(type(x)) for x in inputs):
            return call(getattr(ufunc, how), inputs, kwargs)
        return call(ufunc, inputs, kwargs, functools.partial(_in_numpys_dtypes, ufunc))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        x = self._tensor
        if name == "shape":
            return tuple(x.shape)
        if name in ("dtype", "ndim", "size"):
            return getattr(x, name)
        if name in METHODS:
            return functools.partial(self._call_method, name)
        if name in ATTRIBUTES:
            return call(operator.attrgetter(name), (self,), {}, ATTRIBUTES[name])
        if hasattr(np.ndarray, name) and not (is_followed(x) and hasattr(x, name)):
            return getattr(np.asarray(x), name)
        return getattr(x, name)

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """NumPy's method, unless the arguments are such as only PyTorch's takes."""
        numpys = getattr(np.ndarray, name)
        try:
            return call(numpys, (self, *args), kwargs, METHODS[name])
        except (TypeError, ValueError):
            blank = np.zeros(self.shape, self.dtype)
            if not hasattr(Tensor, name) or _succeeds(lambda: numpys(blank, *args, **kwargs)):
                raise
        return getattr(self._tensor, name)(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        x = self._tensor
        if not is_followed(x):
            values = np.asarray(x._array)
            found = values[key]
            if not np.may_share_memory(found, values):
                return as_buffer(found) if is_differentiating() else found
        index, arrays = split_index(key)  # a Tensor would take its integers first
        part = apply(getitem, x, *arrays, index=index)
        is_view = part.ndim and not (type(key) is int and _is_shuffling())  # a scalar is none
        return stand_in(part if is_view else part.clone())

    def __setitem__(self, key: Any, values: Any) -> None:
        is_plain = type(values) in _PLAIN and not is_followed(self._tensor)
        if is_plain:
            self._tensor.numpy()[key] = values
        else:
            _refuse_stale_views(self, values)
            set_items(self._tensor, key, values)

    def __len__(self) -> int:
        return len(self._tensor)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._tensor.__array__(dtype, copy)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._text())

    def __str__(self) -> str:
        return str(self._text())

    def __format__(self, spec: str) -> str:
        return format(self._text(), spec)

    def _text(self) -> Any:
        return np.asarray(self._tensor._peek("Printing", "text"))[()]


def _is_shuffling() -> bool:
    """Whether NumPy's ``shuffle`` is asking for a row. Swapping two views would lose one."""
    code, offset = user_position()
    return "shuffle" in code.co_names and dis.opname[code.co_code[offset]] in ("CALL", "PRECALL")


def _refuse_stale_views(target: Any, values: Any) -> None:
    """A plain array on the same memory would show the new values, but without their gradient."""
    alias = target._tensor._alias if type(target) is GraphArray else None
    is_lent = alias and alias.storage.loans and is_differentiating()
    if is_lent and any(getattr(x, "requires_grad", False) for x in leaves(values)):
        raise DroppedGradient(
            "A plain array, as from np.asarray, shares this buffer's memory, and there the "
            "gradient would be lost. Use the buffer itself, or give that array a copy."
        )


def _forwarded(name: str) -> Function:
    return lambda self, *args, **kwargs: getattr(self._tensor, name)(*args, **kwargs)


def _arithmetic(name: str) -> Function:
    """An operator that spares the commonest case the way through NumPy's dispatch."""
    tensors, numpys = getattr(Tensor, name), getattr(NDArrayOperatorsMixin, name)

    def operate(self: GraphArray, other: Any) -> Any:
        if self._tensor.requires_grad and _all_float64((self, other)):
            return GraphArray(tensors(self._tensor, unwrapped(other)))
        return numpys(self, other)

    return operate


def _in_place(name: str) -> Function:
    """A NumPy scalar never changes: ``total += x`` makes a new one."""
    change, make = getattr(GraphArray, f"__i{name}__"), getattr(GraphArray, f"__{name}__")
    return lambda self, other: (change if self.ndim else make)(self, other)


_CONVERSIONS = "bool float int index round floor ceil contains dlpack dlpack_device"
for _name in _CONVERSIONS.split():
    setattr(GraphArray, f"__{_name}__", _forwarded(f"__{_name}__"))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow"):
    setattr(GraphArray, f"__{_name}__", _arithmetic(f"__{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(GraphArray, f"__i{_name}__", _in_place(_name))


def call(function: Function, args: Any, kwargs: Any, on_tensors: Function | None = None) -> Any:
    """NumPy's ``function``, on arguments that hold GraphArrays or Tensors.

    ``on_tensors`` is what it means for Tensors, if the function would not find that out itself.
    """
    parts = [x for argument in (*args, *kwargs.values()) for x in leaves(argument)]
    given: list[Any] = [x for x in parts if isinstance(x, (GraphArray, Tensor))]
    has_tensors = any(isinstance(x, Tensor) for x in given)
    if not has_tensors and not any(is_followed(x._tensor) for x in given):
        arrays = {id(x): x._tensor.numpy() for x in given}
        result = _with_operands(function, args, kwargs, given, arrays)
        # A view has to be one of the Tensor, as a gradient may yet be written through it.
        made = [y for y in leaves(result) if type(y) is np.ndarray]
        if not any(np.may_share_memory(y, array) for y in made for array in arrays.values()):
            return map_leaves(as_buffer, result) if made and is_differentiating() else result
        del arrays, result, made
    tensors = {id(x): x._tensor for x in given if type(x) is GraphArray}
    result = _with_operands(on_tensors or function, args, kwargs, given, tensors)
    return result if has_tensors else map_leaves(stand_in, result)


def _with_operands(
    function: Function, args: Any, kwargs: Any, given: list[Any], operands: dict[int, Any]
) -> Any:
    """Call with an operand in the place of each GraphArray. ``out=`` comes back as it was given."""
    swapped = functools.partial(map_leaves, lambda x: operands.get(id(x), x))
    kwargs = kwargs and swapped(kwargs)
    result = function(*map(swapped, args), **kwargs)
    out = leaves(kwargs.get("out"))[0]
    return next((x for x in given if result is out is operands.get(id(x), x)), result)


def _in_numpys_dtypes(ufunc: np.ufunc, *inputs: Any, **kwargs: Any) -> Any:
    """A ufunc on Tensors, whose operands are first given the dtypes that NumPy would give them."""
    with default_dtype(float64):
        xs = [x if _is_weak(x) else as_tensor(x) for x in inputs]
    kinds = [
        x.dtype if isinstance(x, Tensor) else float if isinstance(x, float) else int for x in xs
    ]
    dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    xs = [x if _is_weak(x) else x.astype(dtype) for x, dtype in zip(xs, dtypes, strict=False)]
    return ufunc(*xs, **kwargs)


def _is_weak(x: Any) -> bool:
    """Whether this is a Python number, which leaves the dtype to the other operands."""
    return isinstance(x, int | float) and not isinstance(x, bool | np.generic)


def _all_float64(operands: Sequence[Any]) -> bool:
    """The commonest case, in which NumPy's dtypes and PyTorch's agree."""
    for x in operands:
        kind = type(x)
        if kind is GraphArray or kind is np.ndarray:
            if (x if kind is np.ndarray else x._tensor).dtype is not float64:
                return False
        elif kind not in (float, int, np.float64):
            return False
    return True


def is_followed(x: Tensor) -> bool:
    """Whether a graph or a trace has to see what is done with ``x``."""
    check_thread(x)
    return x.requires_grad or active_trace.get() is not None


def _succeeds(action: Callable[[], object]) -> bool:
    try:
        action()
    except Exception:
        return False
    return True


def stand_in(x: Any) -> Any:
    """A Tensor as NumPy code is to see it. Floats stay ready for gradients to be written in."""
    if not isinstance(x, Tensor):
        return x
    return GraphArray(x) if x.dtype.kind == "f" else as_array(x)


def as_array(x: Tensor) -> Any:
    """A copy as a NumPy array or scalar, or a GraphArray if something still has to follow it."""
    return GraphArray(x) if is_followed(x) else np.array(x._array)[()]


def as_buffer(array: Any) -> Any:
    """A new array of floats as a GraphArray, so that gradients can be written into it."""
    holds_floats = type(array) is np.ndarray and array.dtype.char in "efd" and array.dtype.isnative
    return GraphArray(constant(array)) if holds_floats else array


def unwrapped(x: Any) -> Any:
    """The Tensor of a GraphArray. Anything else is itself."""
    return x._tensor if type(x) is GraphArray else x
